"""The parts of a reply's text: its thought, what it only quotes, and the fence that runs."""

import re

from attrs import frozen

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
# Not a Markdown parser: Markdown ends a fence inside a string, or inside a README being shown.
_FENCE = re.compile(r"[ \t]*+(?:(?:[-*+]|\d{1,9}[.)])[ \t]++)?(`{3,}+|~{3,}+)(.*)")
_PYTHON = re.compile(r"(?:python3?|py)(?![\w-])(.*)", re.IGNORECASE)
_OPENED_MID_LINE = re.compile(r"```(?:python3?|py)[ \t]*$", re.IGNORECASE)
_ASIDES = {"<think>": "</think>", "<thinking>": "</thinking>", "<!--": "-->"}
_ASIDE = re.compile(r"`[^`\n]*`|(<think>|<thinking>|<!--)")
_THOUGHT = re.compile(r"\s*<(think|thinking)>.*?(?:</\1>|\Z)\s*", re.DOTALL)
_END_OF_THOUGHT = re.compile(
    r"(?:</(?:\w+:)?think(?:ing)?>|\[/THINK\]|◁/think▷|<\|channel\|>final<\|message\|>)"
)
_QUOTED_IN_LINE = re.compile(r"(?<!`)(`{1,3}+)[^`\n]++\1|<!--.*?(?:-->|$)")
_QUOTES = re.compile(r"""\\.|#|\"\"\"|'''|["']""")


@frozen
class Fence:
    """The fence that runs."""

    code: str
    start: int  # in the reply, of its opening line
    end: int  # in the reply, just past the closing fence


class BrokenFence(Exception):
    """A fence was meant to run, but where its code starts or ends is not certain."""


class FenceWatch:
    """Follows a reply as it arrives, to tell when its cell is whole."""

    _MOST_LOOKS = 20  # each reads the reply again

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._after_marks = False
        self._looks = 0

    def is_closed_by(self, piece: str) -> bool:
        """Add `piece`, and say whether the fence that runs is now closed, with its line ended."""
        self._pieces.append(piece)
        self._after_marks = self._after_marks or "``" in "".join(self._pieces[-2:])
        if not self._after_marks or "\n" not in piece or self._looks == self._MOST_LOOKS:
            return False
        self._after_marks, self._looks = "`" in piece.rpartition("\n")[2], self._looks + 1
        try:
            return first_fence("".join(self._pieces).rpartition("\n")[0]) is not None
        except BrokenFence:
            return False


def without_thought(text: str) -> str:
    """A reply without the thought that some servers leave at its start.

    Some templates open the thought themselves, so that the reply only closes it.
    """
    if thought := _THOUGHT.match(text):
        return text[thought.end() :]
    return text[_end_of_unopened_thought(text) :].lstrip("\n")


def _end_of_unopened_thought(text: str) -> int:
    """Where the words start, after a closing tag that is not just named. Else 0."""
    tag = _END_OF_THOUGHT.search(text) and _END_OF_THOUGHT.search(mask_quoted(text))
    if not tag or "<think" in (before := text[: tag.start()]):
        return 0
    after = text[tag.end() :]
    in_sentence = re.search(r"[\w,:] \Z", before[-2:]) and re.match(r"[,.;)]| [a-z]|\Z", after)
    if in_sentence or before.endswith(('"', "'", "(", "*", "\n    ")):
        return 0
    return len(text) - len(after.lstrip())


def mask_quoted(text: str) -> str:
    """`text` with a backtick for each character of its fences, code spans, quotes and comments."""
    pieces, position = [], 0
    while line := _LINE.match(text, position):
        end, words = line.end(), line[0].lstrip()
        if (opening := _FENCE.match(line[0])) and "`" not in opening[2]:
            end = _skip_fence(text, end, opening[1])
        elif words.startswith("<!--") and "-->" not in words:
            end = close + len("-->") if (close := text.find("-->", end)) >= 0 else len(text)
        elif not words.startswith(">"):
            pieces.append(_QUOTED_IN_LINE.sub(lambda quoted: "`" * len(quoted[0]), line[0]))
            position = end
            continue
        pieces.append("`" * (end - position))
        position = end
    return "".join(pieces)


def first_fence(text: str) -> Fence | None:
    """Not one that is quoted, inside another fence, commented out, or only thought."""
    fence = _first_fence(text, 0)
    # Some templates open the thinking themselves, so that the reply only closes it.
    if fence and "<think" not in text[: fence.end]:
        rest = text[fence.end :]
        if words_start := _end_of_unopened_thought(rest):
            return _first_fence(text, fence.end + words_start)
    return fence


def sound_fence(text: str) -> Fence | None:
    """`first_fence`, or None where that is not certain."""
    try:
        return first_fence(text)
    except BrokenFence:
        return None


def _first_fence(text: str, position: int) -> Fence | None:
    line_end = 0
    while position < len(text):
        # A line may hold many asides, so it is neither copied nor measured again after each.
        if position >= line_end:
            line_end = _LINE.match(text, position).end()  # type: ignore[union-attr]
        start, position = position, line_end
        if opening := _FENCE.match(text, start, line_end):
            python = _PYTHON.match(opening[2].strip())
            if python and not python[1]:
                return _read_code(
                    text, start, position, opening[1], indent=opening.start(1) - start
                )
            if python and python[1].strip() != "show":
                raise BrokenFence("only `show` may follow ```python on its line")
            position = position if "`" in opening[2] else _skip_fence(text, position, opening[1])
        elif aside := next((a for a in _ASIDE.finditer(text, start, line_end) if a[1]), None):
            close = text.find(_ASIDES[aside[1]], aside.end())
            if close < 0:
                if text.find("```", position) >= 0 and not _THOUGHT.match(text, start, line_end):
                    raise BrokenFence(f"its {aside[1]} is never closed")
                return None
            position = close + len(_ASIDES[aside[1]])
        elif _OPENED_MID_LINE.search(words := text[start:line_end].strip()) and words[0] != ">":
            raise BrokenFence("its ```python fence does not start on a line of its own")
    return None


def _skip_fence(text: str, position: int, marks: str) -> int:
    """Past a fence that is only shown. A fence with a language inside it is a nested one."""
    depth = 1
    while depth and (line := _LINE.match(text, position)):
        position = line.end()
        if (inner := _FENCE.match(line[0])) and inner[1].startswith(marks):
            depth += 1 if inner[2].strip() else -1
    return position


def _read_code(text: str, start: int, position: int, marks: str, indent: int) -> Fence:
    closing = re.compile(rf"[ \t]*+{marks}{marks[0]}*+\s*")
    margin = re.compile(rf"^[ \t]{{0,{indent}}}")
    code: list[str] = []
    quote = ""
    while line := _LINE.match(text, position):
        if not quote and closing.fullmatch(line[0]):
            return Fence("\n".join(code), start, position + len(line[0].rstrip()))
        code.append(margin.sub("", line[0].rstrip("\r\n")))
        position, quote = line.end(), _open_quote(code[-1], quote)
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
