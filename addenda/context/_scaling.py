"""Making any image fit to send. That is done once, since a prompt never changes what it has sent.

It decodes, so the host does it only to the user's own images. A cell's are done in the worker.
"""

import io
from typing import Any

from addenda.context._images import JPEG_START, MAX_IMAGE_BYTES, MAX_SIDE, PNG_START, image_of
from addenda.errors import StateError

MAX_SOURCE_BYTES = 64 << 20
_MAX_PIXELS = 80_000_000
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF")
_ORIENTATION = 0x0112  # the EXIF tag


def looks_like_an_image(start: bytes) -> bool:
    is_webp = start[:4] == b"RIFF" and start[8:12] == b"WEBP"
    is_bmp = start[:2] == b"BM" and start[6:10] == bytes(4)
    others = PNG_START, JPEG_START, b"GIF87a", b"GIF89a", b"II*\0", b"MM\0*"
    return is_webp or is_bmp or start.startswith(others)


def fitted(data: bytes) -> bytes:
    """An image file as a PNG or a JPEG within the limits, or a `StateError` that says why not."""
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
        with Image.open(io.BytesIO(data), formats=_FORMATS) as picture:
            return data if _is_fit(picture, len(data)) else encoded(picture)
    except StateError:
        raise
    except Image.DecompressionBombError:
        raise StateError(f"the image has more than {_MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise StateError(f"the image is damaged, or none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # each decoder has its own
        raise StateError(f"the image is damaged: {error}") from None


def encoded(picture: Any) -> bytes:
    """An image of Pillow's, upright and scaled. It is a PNG unless it is a photograph."""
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
    """One that is fit is decoded all the same, since a provider would refuse a damaged one."""
    _check_pixels(picture)
    picture.load()
    is_upright = picture.getexif().get(_ORIENTATION, 1) == 1
    is_usual = picture.format in ("PNG", "JPEG") and picture.mode in ("RGB", "RGBA", "L", "P")
    return is_usual and is_upright and max(picture.size) <= MAX_SIDE and size <= MAX_IMAGE_BYTES


def _check_pixels(picture: Any) -> None:
    if picture.width * picture.height > _MAX_PIXELS:
        size = f"{picture.width} x {picture.height}"
        raise StateError(f"the image, of {size}, has more than {_MAX_PIXELS:,} pixels")
