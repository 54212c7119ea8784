"""The host's end of `display`: the pictures that the running cell has shown."""

import threading

from addenda.context._api import Image, image_of

MOST_IMAGES = 10  # of one cell


class Gallery:
    """It reads only a picture's header, since the bytes are the cell's."""

    def __init__(self) -> None:
        self._images: list[Image] = []
        self._left_out = 0
        self._lock = threading.Lock()

    def add(self, data: bytes) -> None:
        image = image_of(data)
        with self._lock:
            if image in self._images:  # as when a cell shows a figure, and also ends with it
                return
            if len(self._images) < MOST_IMAGES:
                self._images.append(image)
            else:
                self._left_out += 1

    def take(self) -> tuple[tuple[Image, ...], list[str]]:
        """The pictures since the last call, and the lines that tell of them."""
        with self._lock:
            images, left_out, self._images, self._left_out = self._images, self._left_out, [], 0
        lines = [f"shown: {image}" for image in images]
        if left_out:
            lines.append(f"{left_out:,} more images were not shown: a cell has {MOST_IMAGES}")
        return tuple(images), lines
