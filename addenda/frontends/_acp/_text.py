"""Editors render Markdown. Only the model's prose is meant as such; all else stays text."""

import re

from acp import schema

from addenda.context._api import sendable
from addenda.frontends._terminal.output import inert
from addenda.renderers._api import fenced


def text_block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=sendable(text))


def verbatim(text: str, language: str = "text") -> str:
    return fenced(inert(text).rstrip("\n"), language)


def escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<&~]", r"\\\g<0>", inert(text))


def one_line(text: str, limit: int = 100) -> str:
    line = inert(" ".join(text[: limit * 10].split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"
