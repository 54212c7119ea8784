"""An image, as prompts, events and journals hold it. Nothing here decodes one."""

import base64
import functools
import hashlib
import math
import struct
from collections.abc import Callable

from attrs import field, frozen

from addenda.errors import JournalError, StateError

# Every provider takes an image within these, however many others a request has.
MAX_SIDE = 1568
MAX_IMAGE_BYTES = 3_500_000
PNG_START, JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_PATCH = 28  # pixels a side, for each token
_JPEG_FRAMES = range(0xC0, 0xC3)


@frozen
class Image:
    """A PNG or a JPEG. A journal holds these fields, and the blob store the bytes."""

    blob: str  # the SHA-256 of its bytes
    media_type: str
    width: int
    height: int
    size: int  # in bytes
    _source: Callable[[], bytes | None] | None = field(default=None, eq=False, repr=False)

    @property
    def data(self) -> bytes:
        """The file's bytes."""
        if (data := self._source() if self._source else None) is None:
            raise JournalError(f"the image {self.blob[:12]} is no longer in the blob store")
        return data

    @property
    def url(self) -> str:
        """A `data:` URL, as for the `src` of an `img`."""
        return f"data:{self.media_type};base64,{in_base64(self)}"

    def __str__(self) -> str:
        return (
            f"{self.media_type.removeprefix('image/').upper()} image, {self.width} x {self.height}"
        )

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {self.media_type: in_base64(self)}


def is_kept(image: Image) -> bool:
    """Whether its bytes can still be had."""
    return image._source is not None and image._source() is not None


def in_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def image_tokens(image: Image) -> int:
    """By Claude's rule, which is the dearest of the providers'."""
    return math.ceil(image.width / _PATCH) * math.ceil(image.height / _PATCH)


def image_of(data: bytes) -> Image:
    """For bytes that are fit to send as they are, going by their header. Else a `StateError`."""
    try:
        media_type, width, height = _header_of(data)
    except (struct.error, IndexError):
        raise StateError("the image is damaged") from None
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE and len(data) <= MAX_IMAGE_BYTES):
        raise StateError(f"the image, of {width} x {height} and {len(data):,} bytes, is too large")
    name = hashlib.sha256(data).hexdigest()
    return Image(name, media_type, width, height, len(data), functools.partial(bytes, data))


def _header_of(data: bytes) -> tuple[str, int, int]:
    if data.startswith(PNG_START) and data[12:16] == b"IHDR" and b"IEND" in data:
        width, height = struct.unpack_from("!II", data, 16)
        return "image/png", width, height
    if not data.startswith(JPEG_START) or b"\xff\xd9" not in data:
        raise StateError("the image is not a whole PNG or JPEG")
    at = 2
    while data[at + 1] not in _JPEG_FRAMES:  # each segment is a marker, and then its length
        at += 2 + struct.unpack_from("!H", data, at + 2)[0]
    height, width = struct.unpack_from("!HH", data, at + 5)
    return "image/jpeg", width, height
