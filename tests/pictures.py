"""Images for tests, and cells that show them."""

import io

from PIL import Image


def picture(size=(40, 30), colour="red", kind="PNG", **options):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def showing(number, size=(40, 30)):
    """A cell that shows an image which no other number gives."""
    return f"from PIL import Image; display(Image.new('RGB', {size}, ({number}, 0, 0)))"


def decoded(data):
    return Image.open(io.BytesIO(data))
