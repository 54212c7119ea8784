"""Runs of steps, as people and models write them: `t2`, `t2/i3-i9`, `t1-t3`."""

import re
from collections.abc import Iterable

from attrs import frozen

from addenda.context._messages import Message, Place
from addenda.errors import ConfigError

_END_OF_TURN = 10**9
_SPAN = re.compile(r"t(\d{1,9})(?:/i(\d{1,9}))?(?:-(?:t(\d{1,9})(?:/i(\d{1,9}))?|i(\d{1,9})))?")


@frozen
class Span:
    """Both ends are included. Step 0 is a turn's own message."""

    first: Place
    last: Place

    @classmethod
    def of(cls, message: Message) -> "Span":
        last = message.until or message.place
        return cls(Place(message.place.turn, message.place.step), Place(last.turn, last.step))

    def covers(self, other: "Span") -> bool:
        return self.first <= other.first and other.last <= self.last

    def touches(self, other: "Span") -> bool:
        return self.first <= other.last and other.first <= self.last

    def __str__(self) -> str:
        first, last = self.first, self.last
        if last.step == _END_OF_TURN:
            return f"{first}" + ("" if first == Place(last.turn) else f"-t{last.turn}")
        if first.turn == last.turn and first.step:
            return f"{first}" + ("" if first == last else f"-i{last.step}")
        return f"{first}" + ("" if first == last else f"-{last}")


def parse_spans(steps: str | Iterable[str]) -> list[Span]:
    """From one text, a list of them, or several with commas between."""
    words = re.findall(r"[^\s,]+", steps if isinstance(steps, str) else " ".join(steps))
    if not 0 < len(words) <= 1000:
        raise ConfigError("name from 1 to 1,000 steps or ranges, such as t2 or t2/i3-i9")
    return [_parse(word) for word in words]


def _parse(word: str) -> Span:
    if match := _SPAN.fullmatch(word):
        turn, step, to_turn, to_step, same_turn_step = match.groups()
        last_step = to_step if to_turn else same_turn_step or step
        last = Place(int(to_turn or turn), _END_OF_TURN if last_step is None else int(last_step))
        if (first := Place(int(turn), int(step or 0))) <= last:
            return Span(first, last)
    raise ConfigError(f"{word!r:.40} is not a run of steps; write t2, t2/i3, t2/i3-i9 or t1-t3")
