"""Images: how prompts, events and journals hold one, and how any image is made fit to send.

An image is made fit once, since a prompt never changes what it has sent. Only `fitted` and
`encoded` decode one, and the host does that only to the user's own images. A cell's images are made
fit in the worker, and the host reads only their headers.
"""

import base64
import functools
import hashlib
import io
import math
import struct
import warnings
from collections.abc import Callable
from typing import Any

from attrs import field, frozen

from addenda.errors import JournalError, StateError

# Every provider takes an image within these, however many others a request has.
MAX_SIDE = 1568
MAX_IMAGE_BYTES = 3_500_000
PNG_START, JPEG_START = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff"
_PATCH = 28  # pixels a side, for each token
_JPEG_FRAMES = range(0xC0, 0xC3)

# What may be given, to be made fit.
MAX_SOURCE_BYTES = 64 << 20
_MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
_ORIENTATION = 0x0112  # the EXIF tag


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
    """Whether the image's bytes can still be read."""
    return image._source is not None and image._source() is not None


def in_base64(image: Image) -> str:
    return base64.b64encode(image.data).decode()


def image_tokens(image: Image) -> int:
    """The tokens that an image costs by Claude's rule, which charges the most of any provider."""
    return math.ceil(image.width / _PATCH) * math.ceil(image.height / _PATCH)


def image_of(data: bytes) -> Image:
    """Make an `Image` of bytes whose header shows them fit to send, or raise `StateError`."""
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


# Making an image fit to send


def looks_like_an_image(start: bytes) -> bool:
    is_webp = start[:4] == b"RIFF" and start[8:12] == b"WEBP"
    is_bmp = start[:2] == b"BM" and start[6:10] == bytes(4)
    others = PNG_START, JPEG_START, b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*"
    return is_webp or is_bmp or start.startswith(others)


def fitted(data: bytes) -> bytes:
    """Convert an image file to a PNG or a JPEG within the limits, or raise `StateError`."""
    if len(data) > MAX_SOURCE_BYTES:
        raise StateError(f"the image has more than {MAX_SOURCE_BYTES >> 20} MB")
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:  # in a project's own environment
        try:
            image_of(data)
        except StateError as error:
            raise StateError(f"{error}, and Pillow is not here to convert it") from None
        return data
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(io.BytesIO(data), formats=_FORMATS)  # our own limit is lower
        with picture:
            return data if _is_fit(picture, len(data)) else encoded(picture)
    except StateError:
        raise
    except Image.DecompressionBombError:
        raise StateError(f"the image has more than {_MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise StateError(f"the image is damaged, or none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each decoder raises errors of its own
        raise StateError(f"the image is damaged: {error}") from None


def encoded(picture: Any) -> bytes:
    """Encode a Pillow image, upright and scaled: as a PNG, or a JPEG if a photograph or large."""
    from PIL import ImageOps

    _check_pixels(picture)
    is_photograph = picture.format in ("JPEG", "MPO")
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith(("I", "F")):  # more than eight bits, which `convert` would clip
        most = max(picture.convert("F").getextrema()[1], 1e-9)
        picture = picture.convert("F").point(lambda value: value * (255 / most))
    picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    picture.thumbnail((MAX_SIDE, MAX_SIDE))
    if not is_photograph:
        picture.save(file := io.BytesIO(), "PNG")
        if file.tell() <= MAX_IMAGE_BYTES:
            return file.getvalue()
    picture.convert("RGB").save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def _is_fit(picture: Any, size: int) -> bool:
    """Whether an image can be sent as it is.

    Even such an image is decoded, since a provider would refuse a damaged one.
    """
    _check_pixels(picture)
    picture.load()
    is_upright = picture.getexif().get(_ORIENTATION, 1) == 1
    is_usual = picture.format in ("PNG", "JPEG") and picture.mode in ("RGB", "RGBA", "L", "P")
    return is_usual and is_upright and max(picture.size) <= MAX_SIDE and size <= MAX_IMAGE_BYTES


def _check_pixels(picture: Any) -> None:
    if picture.width * picture.height > _MAX_PIXELS:
        size = f"{picture.width} x {picture.height}"
        raise StateError(f"the image, of {size}, has more than {_MAX_PIXELS:,} pixels")
