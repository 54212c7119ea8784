"""The block, a delta and a turn's boundary, for callers who have ordinary mappings."""

from collections.abc import Mapping
from typing import NamedTuple

from addenda.context._api import Data, Place, current_map, static_map, to_plain_dict
from addenda.errors import StateError
from addenda.renderers._dialects import NEWEST_DIALECT, dialect_numbered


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
