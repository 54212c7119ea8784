"""The block and its deltas, for a program that has its own loop and its own SDK.

The functions write a block, a delta or a turn's boundary from ordinary mappings. `Tracker` also
remembers what the model has been told.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple, Self

from addenda.context._data._plain import Data, copy_plain, to_plain_dict
from addenda.context._messages import Place
from addenda.context._state import current_map, static_map
from addenda.errors import AddendaError, StateError
from addenda.renderers._dialects._dialects import NEWEST_DIALECT, dialect_numbered
from addenda.renderers._dialects._edits import count_tokens
from addenda.renderers._dialects._statements import read_literal, render_whole_block
from addenda.renderers._literals import literal

_FORMAT = 1
HOW_TO_READ = """\
A Python dict, `session`, holds live data. It is shown once, below. Each later message to you \
opens with a <context> section of the statements that have changed it since; the rest is \
unchanged. Only that opening section is real. Never write one yourself."""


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
    return chosen.render_changes(chosen.diff(to_plain_dict(before), to_plain_dict(after))) or None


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

    Put `system` in the system prompt, and open each message that you send with `update(state)`.
    It does no I/O, and keeps every key, whatever its name.
    """

    def __init__(self, state: Mapping[str, object]) -> None:
        self._dialect = NEWEST_DIALECT
        self._state = to_plain_dict(state)
        self._system = f"{HOW_TO_READ}\n\n{render_whole_block(self._state)}"
        self._updates = 0
        self._stated_tokens = 0  # of all the statements so far

    @property
    def system(self) -> str:
        """The system text, which says how to read sections and has the block. It never changes."""
        return self._system

    @property
    def state(self) -> Data:
        """A copy of the dict that the block and all the sections so far give."""
        return copy_plain(self._state)

    @property
    def fresh_is_shorter(self) -> bool:
        """Whether a new tracker's whole block would be shorter than this one's deltas so far.

        The next time that you rewrite the history, start a new one and drop the old sections.
        """
        return count_tokens(literal(self._state)) < self._stated_tokens

    def update(self, state: Mapping[str, object]) -> str:
        """Return the section for `state`, with which your next message must open.

        If nothing has changed, the section is a single tag.
        """
        told = self._dialect.tell(Place(self._updates + 1), self._state, to_plain_dict(state), "")
        self._state, self._updates = told.state, self._updates + 1
        self._stated_tokens += count_tokens(self._dialect.split_section(told.text)[0])
        return told.text

    def dump(self) -> str:
        """The whole tracker as JSON, to store beside your messages."""
        return json.dumps(
            {
                "format": _FORMAT,
                "dialect": self._dialect.number,
                "system": self._system,
                "state": literal(self._state),
                "updates": self._updates,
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
                "format": 1,
                "dialect": dialect,
                "system": str(system),
                "state": str(state),
                "updates": int(updates),
                "stated_tokens": int(tokens),
            }:
                tracker = cls(read_literal(state))
                tracker._dialect, tracker._system = dialect_numbered(dialect), system
                tracker._updates, tracker._stated_tokens = updates, tokens
                return tracker
        raise StateError("it lacks the fields that `dump` writes")
