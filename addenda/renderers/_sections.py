"""Sections: the labelled delta with which each of the host's messages opens.

Only that opening section counts, so nothing that a user types or a cell prints can pass for one.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from addenda.context._api import (
    TURN_KEYS,
    Assign,
    Change,
    Data,
    Delete,
    Place,
    Span,
    applied,
    current_map,
    without_turn_keys,
)
from addenda.errors import StateError
from addenda.renderers._delta import diff, render_change

_SECTION = re.compile(r"<context [^>\n]*>\n((?>(?:(?!</context>)[^\n]*\n)*))</context>\n?")


class Boundary(NamedTuple):
    """A turn's opening section, and the dict once it has run."""

    text: str
    baseline: Data


def render_boundary(baseline: Data, state: Mapping[str, object]) -> Boundary:
    """The section that opens turn `state["turn"]`, and the dict as the model then knows it."""
    current = current_map(state)
    if type(current.get("turn")) is not int:
        raise StateError('a turn boundary needs the turn\'s number in session["turn"]')
    changes = boundary_changes(baseline, current)
    return Boundary(render_section(Place(current["turn"]), changes), applied(baseline, changes))


def boundary_changes(baseline: Data, current: Data) -> list[Change]:
    """The turn's own keys are restated even when unchanged: they belong beside the user's words."""
    changes: list[Change] = []
    for key in TURN_KEYS:
        if key in current:
            changes.append(Assign((key,), current[key]))
        elif key in baseline:
            changes.append(Delete((key,)))
    return changes + diff(without_turn_keys(baseline), without_turn_keys(current))


def render_section(place: Place | Span, changes: Sequence[Change], body: str = "") -> str:
    lines = [f"<context {place}>", *map(render_change, changes), "</context>"]
    return "\n".join([*lines, body] if body else lines)


def split_section(text: str) -> tuple[str, str]:
    """A host message's statements and its body."""
    match = _SECTION.match(text)
    if not match:
        raise StateError("the message does not open with a <context> section")
    return match[1].removesuffix("\n"), text[match.end() :]
