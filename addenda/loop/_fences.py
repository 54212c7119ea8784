"""Finding the one fence of a reply that is meant to run."""

import functools
import re
from typing import TYPE_CHECKING

from attrs import frozen

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

_RUNS = ("python", "py", "python3")
_NOT_SAID = re.compile(
    r"^[ \t]*(?:<(think|thinking)>.*?(?:</\1>|\Z)|<!--.*?(?:-->|\Z))", re.DOTALL | re.MULTILINE
)
_OPENED_MID_LINE = re.compile(
    r"[^\s`][ \t]*(?<!`)`{3,}+(?:python3?|py)[ \t]*$", re.I | re.MULTILINE
)
_THOUGHT_ENDS = re.compile(r"^</think>", re.MULTILINE)
_QUOTES = re.compile(r"""\\.|#|\"\"\"|'''|["']""")


@frozen
class Fence:
    code: str
    end: int  # in the reply, just past the closing fence


class BrokenFence(Exception):
    """A fence was meant to run, but where its code starts or ends is not certain."""


def first_fence(text: str) -> Fence | None:
    """Not one that is quoted, inside another fence, commented out, or only thought."""
    fence = _first_fence(text, 0)
    # Some templates open the thinking themselves, so that the reply only closes it.
    close = fence and _THOUGHT_ENDS.search(text, fence.end)
    if close and "<think>" not in text[: close.start()]:
        return _first_fence(text, close.end())
    return fence


def _first_fence(text: str, start: int) -> Fence | None:
    lines = re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text)
    said = _blank(text[:start]) + _NOT_SAID.sub(lambda hidden: _blank(hidden[0]), text[start:])
    quoted = 0
    for token in _parser().parse(said):
        quoted += token.nesting if token.type.startswith("blockquote") else 0
        if quoted or not token.map:
            continue
        if token.type == "fence" and token.info.strip().lower() in _RUNS:
            return _read_code(lines, token.map[0], token.markup)
        if token.type == "inline" and _OPENED_MID_LINE.search(token.content):
            raise BrokenFence("its ```python fence does not start on a line of its own")
    return None


def _blank(text: str) -> str:
    return re.sub(r"[^\r\n]+", "", text)


def _read_code(lines: list[str], opening: int, markup: str) -> Fence:
    """Markdown would close the fence inside a string that holds one, and run half a cell."""
    indent = max(lines[opening].find(markup), 0)
    closing = re.compile(rf"[ \t]*{markup}{markup[0]}*\s*")
    code: list[str] = []
    quote = ""
    for number in range(opening + 1, len(lines)):
        line = lines[number]
        if not quote and closing.fullmatch(line):
            end = sum(map(len, lines[:number])) + len(line.rstrip())
            return Fence("\n".join(code), end)
        code.append(re.sub(rf"^[ \t]{{0,{indent}}}", "", line.rstrip("\r\n")))
        quote = _open_quote(code[-1], quote)
    raise BrokenFence("its ```python fence is never closed, or ends inside a string")


def _open_quote(line: str, quote: str) -> str:
    """The quote of the string that is still open after `line`, given the one open before it."""
    position = 0
    while match := _QUOTES.search(line, position):
        position = match.end()
        if quote and match[0].startswith(quote):
            position, quote = match.start() + len(quote), ""
        elif not quote and match[0] == "#":
            break
        elif not quote and match[0][0] != "\\":
            quote = match[0]
    return quote if len(quote) == 3 or line.endswith("\\") else ""


@functools.cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    # Models indent fences under list items freely, so indentation alone makes no code block.
    return MarkdownIt("commonmark", {"html": False}).disable(["code", "inline", "reference"])
