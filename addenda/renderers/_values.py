"""How the model is shown a value, a program's output, and a cell's whole result.

`render_value` is the one serializer for what a cell or a tool gives back. It cuts a big value by
structure, so what is shown is still a valid literal that says what is missing. The work done
depends on the room, not on the size of the value.

Data that is mostly text, such as a file's lines, `grep`'s matches or a command's output, is shown
as text. As a literal it would be one long line of escapes, which a model misreads and then
miscopies. A program's output is shown as a terminal would leave it: without colours, and with no
earlier redraws.
"""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from attrs import frozen

from addenda.renderers._dialects._align import common_length
from addenda.renderers._literals import literal

if TYPE_CHECKING:  # a worker imports this module, and has no use for events
    from addenda.events import CellEnded

DEFAULT_CHARS = 4000
_LEAST_CHARS = 60
_LEAST_KEPT = 10  # characters at each end of a text
NO_OUTPUT = "[no output]"

_MOST_PARTS = 20
_MORE_LINES = "[{:,} more lines are not shown]"
_HEADING = re.compile(r"^\[([^\n]{1,500}), lines (\d{1,12})-(\d{1,12})( of \d+)?\]$", re.MULTILINE)

_REDRAWN = "[lines that were redrawn show only their last state]"
_MOVE = re.compile(r"(\n|\x1b\[\d{0,4}[ABEF])")  # to another row
_LETTERS = re.compile(r"[A-Za-z]+")
_LINE_START = re.compile(r"\x1b\[[01]?G")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\a\x1b\n]*+(?:\a|\x1b\\)|[()][\w]|[78=>])")


# Values


class Fitted(NamedTuple):
    """Text that was made to fit a limit."""

    text: str
    cut: bool  # something was left out


def render_value(value: object, limit: int = DEFAULT_CHARS, *, recall: str | None = None) -> str:
    """Show `value` in at most about `limit` characters.

    A bare string is shown as it is. Objects other than Python's containers are shown by `repr`. If
    the value is cut and `recall` names a place, the text says to recall that place for the rest.
    """
    return fit_value(value, limit, recall=recall).text


def fit_value(value: object, limit: int, *, recall: str | None = None) -> Fitted:
    """Show `value` as `render_value` does, and also say whether anything was left out."""
    if isinstance(value, str) or not _is_data(value):
        text = value if isinstance(value, str) else _repr(value)
        shown = cut_text(text, limit, recall=recall)
        return Fitted(shown, cut=shown != text)
    if (whole := _show(value, _Cut(limit, limit, 100), limit)) is not None and not whole[1]:
        return Fitted(whole[0], cut=False)
    hint = f"\n# cut to fit; the whole value is recall({literal(recall)})" if recall else ""
    return Fitted(_largest_cut(value, max(limit - len(hint), _LEAST_CHARS)) + hint, cut=True)


def render_data(value: object, limit: int) -> str:
    """Show `value` as `render_value` does, but as a literal even if it is a bare string."""
    return render_value([value], limit)[1:-1]


def cut_text(
    text: str, limit: int, *, recall: str | None = None, of: str = "", whole: int | None = None
) -> str:
    """`text`, or its head and tail around a line that counts what is left out.

    `whole` is the length that the text had, if its middle was lost before it came here.
    """
    if len(text) <= max(limit, 2 * _LEAST_KEPT):
        return text
    held = "them" if whole is None else "the first and last of them"
    hint = f"; recall({literal(recall)}{of and ', ' + literal(of)}) has {held}" if recall else ""
    room = max((limit - len(hint) - 50) // 2, _LEAST_KEPT)
    head, tail = text[:room], text[-room:]
    # Whole lines read better, unless they would cost much of the room.
    if (end := head.rfind("\n")) > room // 2:
        head = head[:end]
    if 0 <= (start := tail.find("\n")) < room // 2:
        tail = tail[start + 1 :]
    left_out = (whole or len(text)) - len(head) - len(tail)
    shortened = f"{head}\n[... {left_out:,} characters left out{hint}]\n{tail}"
    return text if whole is None and len(shortened) >= len(text) else shortened


@frozen
class _Cut:
    items: int  # kept of each container
    chars: int  # kept of each string
    depth: int


def _largest_cut(value: object, limit: int) -> str:
    """Search for the mildest cut that fits. Depth is reduced last, since that hides the most."""
    for depth in (12, 6, 3, 2, 1):
        best, low, high = None, 1, limit
        while high - low >= low >> 8:  # a large cut need not be the very mildest
            items = (low + high) // 2
            if shown := _show(value, _Cut(items, 20 * items + 20, depth), limit):
                best, low = shown[0], items + 1
            else:
                high = items - 1
        if best is not None:
            return best
    return literal(f"... {type(value).__name__[:30]} left out")


def _show(value: object, cut: _Cut, limit: int) -> tuple[str, bool] | None:
    """The text and whether anything was left out, or None if it does not fit."""
    writer = _Writer(cut, limit)
    try:
        writer.write(value, cut.depth)
    except _Full:
        return None
    return "".join(writer.pieces), writer.left_out


class _Full(Exception):
    pass


_BRACKETS: dict[type, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    set: ("{", "}"),
    frozenset: ("frozenset({", "})"),
    deque: ("deque([", "])"),
}


def _is_data(value: object) -> bool:
    scalar = value is None or type(value) in (bool, int, float, str)
    return scalar or isinstance(value, dict | list) or type(value) in _BRACKETS


class _Writer:
    def __init__(self, cut: _Cut, room: int) -> None:
        self.pieces: list[str] = []
        self.left_out = False
        self._cut = cut
        self._room = room
        self._ancestors: set[int] = set()

    def write(self, value: Any, depth: int) -> None:
        if type(value) is str:
            self._put(literal(self._shortened(value)))
        elif not _is_data(value):
            self._put(self._shortened(_repr(value)))
        elif value is None or isinstance(value, int | float):
            self._number(value)
        elif id(value) in self._ancestors:
            self._put('"... itself"')
        elif not value:
            self._put(literal(value) if isinstance(value, dict | list) else repr(value))
        else:
            self._ancestors.add(id(value))
            keep = self._cut.items if depth else 0
            (self._mapping if isinstance(value, dict) else self._sequence)(value, keep, depth - 1)
            self._ancestors.remove(id(value))

    def _number(self, value: float | None) -> None:
        if isinstance(value, int) and value.bit_length() > 4 * max(self._cut.chars, 100):
            self._put(self._marker(f"an int of {value.bit_length():,} bits"))
        else:
            self._put(literal(value))

    def _mapping(self, value: Mapping[Any, Any], keep: int, depth: int) -> None:
        self._put("{")
        for index, (key, item) in enumerate(itertools.islice(value.items(), keep)):
            self._put(", " if index else "")
            self.write(key, depth)
            self._put(": ")
            self.write(item, depth)
        if len(value) > keep:
            marker = "..."
            while marker in value:
                marker += "."
            self._put(f'{", " if keep else ""}"{marker}": "{len(value) - keep:,} more keys"')
            self.left_out = True
        self._put("}")

    def _sequence(self, value: Any, keep: int, depth: int) -> None:
        opening, closing = _BRACKETS.get(type(value), ("[", "]"))
        unordered = isinstance(value, set | frozenset)
        tail = 0 if unordered or len(value) <= keep else keep // 4
        head = list(itertools.islice(value, keep - tail))
        self._put(opening)
        self._items(_sorted_if_possible(head) if unordered else head, depth, first=True)
        if len(value) > keep:
            self._put((", " if head else "") + self._marker(f"{len(value) - keep:,} more items"))
            self._items((value[-back] for back in range(tail, 0, -1)), depth, first=False)
        self._put(",)" if type(value) is tuple and (len(value) == 1 or not keep) else closing)

    def _items(self, items: Iterable[Any], depth: int, first: bool) -> None:
        for item in items:
            self._put("" if first else ", ")
            self.write(item, depth)
            first = False

    def _shortened(self, text: str) -> str:
        keep = self._cut.chars
        if len(text) <= keep + 30:
            return text
        self.left_out = True
        head, tail = text[: keep - keep // 4], text[-(keep // 4) :]
        return f"{head}... {len(text) - keep:,} more characters ...{tail}"

    def _marker(self, what: str) -> str:
        self.left_out = True
        return f'"... {what}"'

    def _put(self, text: str) -> None:
        self._room -= len(text)
        if self._room < 0:
            raise _Full
        self.pieces.append(text)


def _sorted_if_possible(items: list[Any]) -> list[Any]:
    try:
        return sorted(items)
    except TypeError:
        return sorted(items, key=_repr)


def _repr(value: object) -> str:
    try:
        return repr(value)
    except Exception as error:
        return f"<{type(value).__name__}, whose repr raised {type(error).__name__}>"


# A cell's result


def as_told(cell: "CellEnded") -> str:
    """The body of the message that gives a cell's result."""
    return f"{cell.result}\n{cell.reminder}" if cell.reminder else cell.result


def render_result(
    place: str,
    stdout: str,
    stderr: str,
    outcome: str,
    notices: Sequence[str],
    limit: int,
    printed_chars: tuple[int | None, int | None] = (None, None),
) -> Fitted:
    """Write a cell's result, as the model reads it below the section.

    What was printed comes first, then the `outcome` (a value or an error), then the host's notices.
    """
    stdout, stderr = as_on_screen(stdout), as_on_screen(stderr)
    room = max(limit - len(outcome), limit // 3)
    stderr_room = min(len(stderr), max(room // 3, room - len(stdout)))
    out = cut_text(stdout, room - stderr_room, recall=place, of="stdout", whole=printed_chars[0])
    err = cut_text(stderr, stderr_room, recall=place, of="stderr", whole=printed_chars[1])
    parts = [with_cut_located(stdout, out), f"[stderr]\n{err}" if err else "", outcome]
    parts += (f"[{line}]" for line in notices)
    text = "\n".join(part.removesuffix("\n") for part in parts if part)
    return Fitted(text or NO_OUTPUT, cut=(out, err) != (stdout, stderr))


def render_bytes(size: float) -> str:
    """A size for people, such as "312 bytes", "9.1 kB" or "240 MB"."""
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.1f} {unit}" if size < 9.95 and unit != "bytes" else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


# Data that is mostly text


def as_text(value: Any) -> str | None:
    """Show `value` as text, or return None if it reads better as a literal."""
    if (text := tool_result_as_text(value)) is not None:
        return text
    if not isinstance(value, dict | list | tuple) or len(value) > _MOST_PARTS:
        return None
    parts = dict(value.items() if isinstance(value, dict) else enumerate(value))
    texts = {key: _lines_of(part) for key, part in parts.items()}
    if all(text is None for text in texts.values()):
        return None
    if not all(_is_scalar(key) and (texts[key] or _is_scalar(parts[key])) for key in parts):
        return None
    return "\n".join(
        f"[{literal(key)}]:\n{text}" if text else f"[{literal(key)}]: {literal(parts[key])}"
        for key, text in texts.items()
    )


def tool_result_as_text(value: Any) -> str | None:
    """Show a result of `read`, `grep` or `shell` as text, or return None for any other value.

    Such a result is recognised by its keys. Any other keys that it has follow in brackets.
    """
    match value:
        case {"path": str(), "line": int(), "end_line": int(), "text": str(text), **rest}:
            place = f"{value['path']}, lines {value['line']}-{value['end_line']}"
            lines = rest.pop("lines", None)
            total = f" of {lines}" if lines else ""
            unseen = lines - value["end_line"] if isinstance(lines, int) else 0
            more = _MORE_LINES.format(unseen) if unseen > 0 else ""
            return _joined(f"[{place}{total}]", text, more, *_others(rest))
        case {"exit_code": int() | None as code, "stdout": str(out), "stderr": str(err), **rest}:
            out, err = as_on_screen(out), as_on_screen(err)
            return _joined(out, err and f"[stderr]\n{err}", *_others({"exit_code": code, **rest}))
        case {"matches": list(matches), **rest} if lines := _match_lines(matches):
            return _joined(lines, *_others(rest))
        case [_, _, *_] if isinstance(value, list):
            return _match_lines(value)
    return None


def with_cut_located(whole: str, shown: str) -> str:
    """Add to `shown`, which is `whole` with its middle cut out, the line where the cut starts.

    If the cut is in a file that `read` gave, that file's heading then names only the lines before.
    """
    if shown == whole:
        return shown
    head = whole[: common_length(whole, shown)]
    if "\n" not in head:
        return shown
    *_, heading = None, *_HEADING.finditer(head)
    line = int(heading[2]) + head.count("\n", heading.end()) - 1 if heading else 0
    if not heading or line > int(heading[3]):
        return (
            f"{shown.rstrip()}\n[the cut starts in line {head.count(chr(10)) + 1:,} of this output]"
        )
    path, last = heading[1], max(line - 1, int(heading[2]))
    shown = f"{shown[: heading.start(3)]}{last}{shown[heading.end(3) :]}"
    return f"{shown.rstrip()}\n[read({literal(path)}, line={line}) goes on from the cut]"


def _match_lines(matches: list[Any]) -> str | None:
    """Write matches as `grep` does: `path:12: text`, and `path-11- text` for their context."""
    lines: dict[tuple[object, object], str] = {}
    for found in matches:
        fields: dict[str, Any] = found
        match found:
            case {"path": str(path), "line": int(at), "text": text, **rest} if _is_context(rest):
                before, after = fields.get("before", []), fields.get("after", [])
                for number, near in enumerate([*before, text, *after], at - len(before)):
                    lines.setdefault((path, number), f"{path}-{number}- {near}")
                lines[path, at] = f"{path}:{at}: {text}"
            case _:
                return None
    return "\n".join(lines.values()) or None


def _is_context(fields: dict[Any, Any]) -> bool:
    return all(key in ("before", "after") and type(near) is list for key, near in fields.items())


def _lines_of(part: object) -> str | None:
    """One part of a container as lines of text, or None if it should stay a literal.

    A short text keeps its quotes and escapes, which may be what the model is looking at.
    """
    if isinstance(part, str):
        return part.removesuffix("\n") if part.strip().count("\n") >= 2 else None
    return tool_result_as_text(part)


def _is_scalar(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _others(fields: dict[Any, Any]) -> list[str]:
    return [f"[{key}: {value!r}]" for key, value in fields.items()]


def _joined(*parts: str) -> str:
    return "\n".join(part.removesuffix("\n") for part in parts if part)


# A program's output


def as_on_screen(output: str) -> str:
    """`output` with each progress bar at its last frame, and without escape sequences."""
    if "\x1b" not in output and "\r" not in output:
        return output
    rows, row, was_redrawn = [""], 0, False
    text, *rest = _MOVE.split(output)
    for move, piece in [("", text), *zip(rest[::2], rest[1::2], strict=True)]:
        if move.startswith("\x1b"):
            count = int(move[2:-1] or 1)
            row = max(row - count, 0) if move[-1] in "AF" else min(row + count, len(rows) - 1)
        elif move and (row := row + 1) == len(rows):
            rows.append("")
        parts = _ESCAPE.sub("", _LINE_START.sub("\r", piece)).split("\r")
        frames = [part for part in parts if part.strip()] or parts[:1]
        shown = frames[-1] if _is_redrawn(piece, frames) else "\n".join(frames)
        if shown:
            was_redrawn = was_redrawn or bool(rows[row]) or shown != "\n".join(frames)
            rows[row] = shown
    text = "\n".join(rows)
    return f"{text.rstrip()}\n{_REDRAWN}" if was_redrawn else text


def _is_redrawn(line: str, frames: list[str]) -> bool:
    """Whether carriage returns separate a display's frames, and not an old file's lines."""
    if len(frames) < 2 or "\x1b" in line or line.startswith("\r"):
        return True
    return _LETTERS.findall(frames[0]) == _LETTERS.findall(frames[1])
