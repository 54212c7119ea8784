"""The images that a chat's message names by their paths, typed or dropped on the terminal."""

import os
import re

from addenda.context._api import Image
from addenda.errors import ConfigError
from addenda.loop import Agent
from addenda.loop._api import MOST_GIVEN, read_images

# A terminal quotes a dropped file's path, or puts a backslash before each space.
_WORD = re.compile(r"""(?<!\w)(["'`])([^\n]{1,1000}?)\1|((?:\\.|[^\s\\"'`])+)""")
_ENDINGS = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")


def images_named_in(message: str, agent: Agent) -> list[Image]:
    """One that cannot be read is only a warning, since the message may be about just that."""
    images: list[Image] = []
    for name in dict.fromkeys(map(_as_path, _WORD.finditer(message))):
        path = os.path.join(agent.workspace or "", os.path.expanduser(name))
        if name.lower().endswith(_ENDINGS) and os.path.isfile(path) and len(images) < MOST_GIVEN:
            try:
                images += read_images([path])
            except ConfigError as error:
                agent.warn(f"not attached: {error}")
    return images


def _as_path(word: re.Match[str]) -> str:
    return word[2] or re.sub(r"\\(.)", r"\1", word[3].lstrip("(@").rstrip(".,;:!?)"))
