"""The one serializer for what a cell or a tool gives back.

A big value is cut by structure, so what is shown is still a valid literal that says what is
missing. The work done depends on the room, not on the size of the value.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from attrs import frozen

from addenda.renderers._literals import literal

DEFAULT_CHARS = 4000
_LEAST_CHARS = 60
_LEAST_KEPT = 10  # characters at each end of a text


class Fitted(NamedTuple):
    """Text that was made to fit a limit."""

    text: str
    cut: bool  # something was left out


def render_value(value: object, limit: int = DEFAULT_CHARS, *, recall: str | None = None) -> str:
    """`value` in about `limit` characters at most. A cut says to `recall` that place for the rest.

    A bare string is shown as it is. Objects other than Python's containers are shown by `repr`.
    """
    return fit_value(value, limit, recall=recall).text


def fit_value(value: object, limit: int, *, recall: str | None = None) -> Fitted:
    """`render_value`, for a caller that must know whether anything was left out."""
    if isinstance(value, str) or not _is_data(value):
        text = value if isinstance(value, str) else _repr(value)
        shown = cut_text(text, limit, recall=recall)
        return Fitted(shown, cut=shown != text)
    if (whole := _show(value, _Cut(limit, limit, 100), limit)) is not None and not whole[1]:
        return Fitted(whole[0], cut=False)
    hint = f"\n# cut to fit; the whole value is recall({literal(recall)})" if recall else ""
    return Fitted(_largest_cut(value, max(limit - len(hint), _LEAST_CHARS)) + hint, cut=True)


def render_data(value: object, limit: int) -> str:
    """Like `render_value`, but a literal even for a bare string."""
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
    """Search for the mildest cut that fits. Depth goes last: it hides the most."""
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
