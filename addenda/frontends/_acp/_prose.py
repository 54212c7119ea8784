"""Sorting a reply's text, as it arrives, into thoughts, words, and a fence that is a cell."""

import re
from collections.abc import Iterator
from typing import Literal

from addenda._util.log import ignoring
from addenda.renderers._api import BrokenFence, first_fence

Piece = tuple[Literal["text", "reasoning"], str]

_TAGS = ("<think>", "<thinking>")
_MARKS = re.compile(r"```|~~~|`{1,2}\Z|~{1,2}\Z")
_OPENING = re.compile(r"(?:`{3,}|~{3,})[ \t]*(?:python3?|py)[ \t\r]*$", re.I | re.M)


class Prose:
    """What was sent cannot be taken back, so text is held until it is clear what it is."""

    def __init__(self, *, fenced: bool) -> None:
        self._fenced = fenced
        self._held = ""
        self._closing_tag = ""
        self._begun = False

    def add(self, text: str) -> Iterator[Piece]:
        self._held += text
        if not self._begun and not self._closing_tag:
            start = self._held.lstrip()
            if tag := next((tag for tag in _TAGS if start.startswith(tag)), None):
                self._held, self._closing_tag = start.removeprefix(tag), f"</{tag[1:]}"
            elif any(tag.startswith(start) for tag in _TAGS):
                return
            else:
                self._held, self._begun = start, True
        if tag := self._closing_tag:
            thought, closed, rest = self._held.partition(tag)
            if closed:
                self._held = self._closing_tag = ""
                yield "reasoning", thought
                yield from self.add(rest)
            else:
                yield "reasoning", self._release(max(len(thought) - len(tag), 0))
        else:
            marks = _MARKS.search(self._held) if self._fenced else None
            yield "text", self._release(marks.start() if marks else len(self._held))

    def end(self) -> Piece:
        with ignoring(BrokenFence):
            if self._fenced and first_fence(self._held) and (cell := _OPENING.search(self._held)):
                return "text", self._held[: cell.start()]
        return "reasoning" if self._closing_tag else "text", self._held

    def _release(self, count: int) -> str:
        released, self._held = self._held[:count], self._held[count:]
        return released
