"""Markdown from a model: drawn as it streams, and unable to drive the terminal."""

import re
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import Markdown, TableElement

from addenda.frontends._terminal.output import inert, styled

# Without HTML, of which nothing would be shown: `list<int>` stays whole.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})(.*)")
_LONGEST = 30_000  # characters in one block; the parser would hold up the session


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in getattr(table, "columns", ()):
                column.overflow = "fold"  # and not cut
            yield table


class _Markdown(Markdown):
    elements: ClassVar = Markdown.elements | {"table_open": _Table}


def markdown(text: str) -> RenderableType:
    if len(text) > _LONGEST:
        return styled(text)
    drawn = _Markdown("", code_theme="ansi_dark", hyperlinks=False)
    drawn.parsed = _PARSER.parse(inert(text))
    _make_inert(drawn.parsed)  # again, since parsing decodes entities and escapes in links
    return drawn


def _make_inert(tokens: list[Token]) -> None:
    for token in tokens:
        token.content = inert(token.content)
        _make_inert(token.children or [])


def settled_length(text: str) -> int:
    """How much of `text` is whole blocks, which no more of it could change."""
    settled = position = 0
    fence, after_blank = "", False
    for line in text.splitlines(keepends=True):
        if after_blank and not line[0].isspace():
            settled = position
        position += len(line)
        if marks := _FENCE.match(line):
            closes = marks[1].startswith(fence) and not marks[2].strip()
            fence = marks[1] if not fence else "" if closes else fence
        after_blank = not fence and not line.strip()
    return settled
