"""A clock or an id on top of requests that continue no other, and would else share their start."""

import os

from attrs import evolve

from addenda.context._api import estimate_tokens
from addenda.lab._audit._blocks import CLOCK, UUID, Layout
from addenda.lab._audit._breaks import Break, break_between
from addenda.lab._audit._lineage import Placed

_LEAST_LOST = 200  # tokens
_SIGN_CHARS = 500  # of a request's start, by which others like it are found
_MOST_REMEMBERED = 1000


class Openings:
    """Remembers how recent conversations began, to compare each new one with them."""

    def __init__(self) -> None:
        self._last: dict[str, Placed] = {}  # by how it starts, clocks and ids aside

    def add(self, placed: Placed) -> tuple[Placed | None, Break | None]:
        """The last request that started like this one, and the clock or id that kept them apart."""
        text = _text(placed.layout)
        sign = _timeless(text[: 2 * _SIGN_CHARS])[:_SIGN_CHARS]
        earlier, self._last[sign] = self._last.pop(sign, None), placed
        if len(self._last) > _MOST_REMEMBERED:
            del self._last[next(iter(self._last))]
        broken = earlier and break_between(earlier.layout, placed.layout)
        if not earlier or not broken or broken.cause not in ("timestamp", "random id"):
            return earlier, None
        texts = [_text(earlier.layout), text]
        lost = _shared_tokens([*map(_timeless, texts)]) - _shared_tokens(texts)
        return earlier, evolve(broken, tokens=lost) if lost >= _LEAST_LOST else None


def _text(layout: Layout) -> str:
    return "\n".join(block.key for block in layout.blocks)


def _timeless(text: str) -> str:
    return CLOCK.sub("", UUID.sub("", text))


def _shared_tokens(texts: list[str]) -> int:
    return estimate_tokens(os.path.commonprefix(texts))  # noqa: RUF071
