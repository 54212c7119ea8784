"""The model's Markdown, which is drawn as it streams and cannot drive the terminal."""

import re
from collections.abc import Iterator
from typing import ClassVar

from attrs import frozen
from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.markdown import CodeBlock, Markdown, TableElement
from rich.syntax import Syntax

from addenda.frontends._terminal.output import inert, styled

# HTML is not parsed, since rich would show none of it. So `list<int>` stays whole.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_FENCE = re.compile(r"[ \t]*(`{3,}|~{3,})(.*)")
_LONGEST = 30_000  # characters in one block; the parser would hold up the session
_INDENT = 4  # columns, at most, for each level of a list or a quotation


@frozen
class Unwrapped:
    """Something with a line to be copied. If that does not fit, only the terminal wraps it.

    A line that is broken by us is copied as several, and a command then no longer runs.
    """

    what: RenderableType
    widest: int = _LONGEST  # the columns that such a line needs
    length: int = _LONGEST  # those within which nothing would be wrapped

    def __rich__(self) -> RenderableType:
        return self.what


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in getattr(table, "columns", ()):
                column.overflow = "fold"  # and not cut
            yield table


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).rstrip()  # with no margin, which would be copied with it
        yield Syntax(code, self.lexer_name, theme=self.theme, word_wrap=True)


class _Markdown(Markdown):
    elements: ClassVar = Markdown.elements | {
        "table_open": _Table,
        "fence": _Code,
        "code_block": _Code,
    }


def markdown(text: str) -> RenderableType:
    return styled(text) if len(text) > _LONGEST else _drawn(_parsed(text))


def blocks_of(text: str) -> Iterator[RenderableType]:
    """Each paragraph, list, table or piece of code in a text."""
    if len(text) > _LONGEST:
        yield styled(text)
        return
    block: list[Token] = []
    for token in _parsed(text):
        block.append(token)
        if token.level == 0 and token.nesting != 1:
            widest = max(_widths_of_code(block), default=0)
            length = widest + sum(cell_len(each.content) for each in block if each.children)
            is_table = token.type == "table_close"
            yield _drawn(block) if is_table else Unwrapped(_drawn(block), widest, length)
            block = []


def _widths_of_code(block: list[Token]) -> Iterator[int]:
    for token in block:
        inline = (child.content for child in token.children or () if child.type == "code_inline")
        lines = token.content.split("\n") if token.type in ("fence", "code_block") else inline
        yield from (cell_len(line.expandtabs(4)) + _INDENT * token.level for line in lines)


def _parsed(text: str) -> list[Token]:
    tokens = _PARSER.parse(inert(text))
    _make_inert(tokens)  # again, since parsing decodes entities and escapes in links
    return tokens


def _drawn(tokens: list[Token]) -> Markdown:
    drawn = _Markdown("", code_theme="ansi_dark", hyperlinks=False)
    drawn.parsed = tokens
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
