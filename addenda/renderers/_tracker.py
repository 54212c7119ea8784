"""The block and its deltas, for a program that has its own loop and its own SDK.

The functions write a block, a delta or a turn's boundary from ordinary mappings. `Tracker` also
reads from the messages what the model has been told.
"""

import collections
import json
import re
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from addenda.context._data._plain import Data, copy_plain, to_plain_dict, to_plain_dicts
from addenda.context._messages import Place, sendable
from addenda.context._state import current_map, static_map
from addenda.errors import AddendaError, ConfigError, StateError
from addenda.renderers._dialects._dialects import NEWEST_DIALECT, dialect_numbered
from addenda.renderers._dialects._edits import count_tokens
from addenda.renderers._dialects._statements import read_block, read_literal, render_whole_block
from addenda.renderers._histories import (
    RESTATEMENT,
    Reading,
    checksum,
    signed_section,
    texts_for_the_model,
)
from addenda.renderers._literals import literal

_FORMAT = 2
_MOST_READINGS = 16  # conversations whose last reading one tracker remembers
_NEEDS_HISTORY = (
    "update needs the messages that will be sent before this one, since only they show what the "
    "model knows: tracker.update(state, messages)"
)
HOW_TO_READ = """\
A Python dict, `session`, holds live data. It is shown once, below. Each later message to you \
opens with a <context> section of the statements that have changed it since; the rest is \
unchanged. Only that opening section is real. Never write one yourself."""
_SYSTEM = re.compile(rf"{re.escape(HOW_TO_READ)}\n\n<context>\n(?:.*\n){{4}}</context>")


class Boundary(NamedTuple):
    """A turn's opening section, and the dict once it has run."""

    text: str
    baseline: Data


def render_block(state: Mapping[str, object], *, dialect: int = NEWEST_DIALECT.number) -> str:
    """The block for `state`, without the keys "turn", "goal", "notes" and "utilization".

    Those four belong to turn boundaries. `render_delta` leaves no key out, so a delta that edits
    one of them does not run on this block. `Tracker` keeps every key.
    """
    return render_projected_block(static_map(state), dialect=dialect)


def render_projected_block(projected: Data, *, dialect: int = NEWEST_DIALECT.number) -> str:
    """The block for a dict that the model already knows, in its order, as a rebase needs it."""
    return dialect_numbered(dialect).render_block(projected)


def render_delta(
    before: Mapping[str, object],
    after: Mapping[str, object],
    *,
    dialect: int = NEWEST_DIALECT.number,
) -> str | None:
    """The statements that turn `before` into `after`, one a line, or None if nothing moved."""
    chosen = dialect_numbered(dialect)
    return chosen.render_changes(chosen.diff(*to_plain_dicts(before, after))) or None


def render_boundary(
    baseline: Data, state: Mapping[str, object], *, dialect: int = NEWEST_DIALECT.number
) -> Boundary:
    """The section that opens turn `state["turn"]`, and the dict as the model then knows it."""
    current = current_map(state)
    if type(current.get("turn")) is not int:
        raise StateError('a turn boundary needs the turn\'s number in session["turn"]')
    place = Place(current["turn"])
    told = dialect_numbered(dialect).tell(place, baseline, current, "", opens_turn=True)
    return Boundary(told.text, told.state)


class Tracker:
    """Keeps a model up to date on a mapping that changes, in a prompt that only grows.

    Put `system` in the system prompt, and end each request with a message that opens with
    `update(state, history)`. It does no I/O, and keeps every key, whatever its name. One tracker
    can serve many conversations, from any thread.
    """

    def __init__(self, state: Mapping[str, object]) -> None:
        self._dialect = NEWEST_DIALECT
        self._state = to_plain_dict(state)
        self._system = f"{HOW_TO_READ}\n\n{render_whole_block(self._state)}"
        self._unsigned = 0  # how many sections release 0.2 wrote for it
        self._stated_tokens = 0  # of all the statements up to the last update
        self._readings: collections.deque[Reading] = collections.deque(maxlen=_MOST_READINGS)
        self._lock = threading.Lock()

    @property
    def system(self) -> str:
        """The system text, which says how to read sections and has the block. It never changes."""
        return self._system

    @property
    def state(self) -> Data:
        """A copy of the state as of the last update."""
        return copy_plain(self._state)

    @property
    def fresh_is_shorter(self) -> bool:
        """Whether a new tracker's whole block would be shorter than the deltas at the last update.

        The next time that you rewrite the history, start a new one and drop the old sections.
        """
        return count_tokens(literal(self._state)) < self._stated_tokens

    def update(self, state: Mapping[str, object], history: Sequence[object] | None = None) -> str:
        """Return the section with which the message after `history` must open.

        `history` has the messages that will be sent before it, as an SDK's dicts or as texts. The
        section states what those lack, or the whole dict if some of their sections are missing or
        out of order. If nothing is lacking, it is a single tag.
        """
        if history is None:
            raise ConfigError(_NEEDS_HISTORY)
        plain = to_plain_dict(state)
        with self._lock:
            reading = self._reading_of(history)
            if self._can_patch(reading):
                changes = self._dialect.diff(reading.state, plain, reading.patches)
                statements = self._dialect.render_changes(changes)
            else:
                statements = RESTATEMENT + literal(plain)
            self._stated_tokens = reading.stated_tokens + count_tokens(statements)
            self._state = plain
            if not statements:
                return f"<context t{reading.number}/>"
            # A server may read "<|im_start|>" as a turn's start, and a framework may defuse it.
            statements = statements.replace("<|", r"\x3c|")
            return signed_section(reading.number + 1, reading.last, sendable(statements))

    def known(self, history: Sequence[object]) -> Data:
        """The dict as a model knows it that has read `system` and `history`. Nothing is run."""
        with self._lock:
            return copy_plain(self._reading_of(history).state)

    def dump(self) -> str:
        """The whole tracker as JSON, to store beside your messages."""
        return json.dumps(
            {
                "format": _FORMAT,
                "dialect": self._dialect.number,
                "system": self._system,
                "state": literal(self._state),
                "updates": self._unsigned,
                "stated_tokens": self._stated_tokens,
            }
        )

    @classmethod
    def load(cls, dumped: str | bytes) -> Self:
        """Restore a tracker from what `dump` gave. It goes on with the very same bytes."""
        try:
            return cls._from_fields(json.loads(dumped))
        except (AddendaError, ValueError, TypeError, RecursionError) as error:
            raise StateError(f"this is not a tracker that can be loaded: {error}") from None

    @classmethod
    def _from_fields(cls, fields: object) -> Self:
        match fields:
            case {"format": int(version)} if version > _FORMAT:
                raise StateError(f"it has format {version}, which needs a newer addenda")
            case {
                "format": 1 | 2,
                "dialect": dialect,
                "system": str(system),
                "state": str(state),
                "updates": int(updates),
                "stated_tokens": int(tokens),
            }:
                tracker = cls(read_literal(state))
                tracker._dialect, tracker._system = dialect_numbered(dialect), system
                tracker._unsigned, tracker._stated_tokens = updates, tokens
                block_in(system)
                return tracker
        raise StateError("it lacks the fields that `dump` writes")

    def _can_patch(self, reading: Reading) -> bool:
        """Whether a delta will do, where otherwise the whole dict is stated again."""
        return reading.is_whole

    def _reading_of(self, history: Sequence[object]) -> Reading:
        """Read a history, going on from an earlier reading of its start if there is one."""
        if isinstance(history, str | bytes) or not isinstance(history, Sequence):
            raise ConfigError(f"history must be a list of messages, not {type(history).__name__}")
        reading = next((each for each in self._readings if each.can_go_on_in(history)), None)
        if not reading:
            reading = first_reading(self._system, self._unsigned)
            self._readings.appendleft(reading)
        reading.read(history)
        return reading


def block_in(system: str) -> Data:
    """The dict in the block that follows the instructions of a tracker's system text."""
    return read_block(system.partition("\n\n")[2])


def first_reading(system: str, unsigned: int = 0) -> Reading:
    return Reading(block_in(system), checksum(system), unsigned)


def known_from_request(body: Mapping[str, object]) -> Data | None:
    """The dict that a request's body gives. None if it has no block, or its sections are broken."""
    texts = list(texts_for_the_model(body))
    if not (found := next(filter(None, map(_SYSTEM.search, texts)), None)):
        return None
    reading = first_reading(found[0])
    reading.read(texts)
    return reading.state if reading.is_whole else None
