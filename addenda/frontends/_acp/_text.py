"""Editors render Markdown. Only the model's prose is meant as such; all else stays text."""

import re
from collections.abc import Iterable, Iterator

from acp import schema

from addenda._util.log import ignoring
from addenda.context._api import Image, in_base64, sendable
from addenda.errors import JournalError
from addenda.frontends._terminal.output import inert
from addenda.renderers._api import fenced


def text_block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=sendable(text))


def image_blocks(images: Iterable[Image]) -> Iterator[schema.ImageContentBlock]:
    """Those that are still in the blob store."""
    for image in images:
        with ignoring(JournalError):
            yield schema.ImageContentBlock(data=in_base64(image), mime_type=image.media_type)


def verbatim(text: str, language: str = "text") -> str:
    return fenced(inert(text).rstrip("\n"), language)


def escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<&~]", r"\\\g<0>", inert(text))


def one_line(text: str, limit: int = 100) -> str:
    line = inert(" ".join(text[: limit * 10].split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"
