"""Sections: the labelled delta with which each of the host's messages opens.

Only that opening section counts, so nothing that a user types or a cell prints can pass for one.
"""

import re
from collections.abc import Sequence

from addenda.context._api import Change, Place, Span
from addenda.errors import StateError
from addenda.renderers._statements import render_changes, render_joined

_SECTION = re.compile(
    r"<context [^>\n]*/>\n?"  # first, or a body could go on where a quiet section has ended
    r"|<context [^>\n]*>\n((?>(?:(?!</context>)[^\n]*\n)*))</context>\n?"
)


def render_section(place: Place | Span, changes: Sequence[Change], body: str = "") -> str:
    """As dialect 1 writes it: a line for each change, between two tags even if there is none."""
    return _joined(f"<context {place}>", render_changes(changes), "</context>", body)


def render_short_section(place: Place | Span, changes: Sequence[Change], body: str = "") -> str:
    """As dialect 2 writes it. If nothing moved, it is one tag, which leaves out a step's turn."""
    if not changes:
        label = str(place).rpartition("/")[2] if isinstance(place, Place) else place
        return _joined(f"<context {label}/>", body)
    return _joined(f"<context {place}>", render_joined(changes), "</context>", body)


def split_section(text: str) -> tuple[str, str]:
    """A host message's statements and its body, in any dialect."""
    match = _SECTION.match(text)
    if not match:
        raise StateError("the message does not open with a <context> section")
    return (match[1] or "").removesuffix("\n"), text[match.end() :]


def _joined(*parts: str) -> str:
    return "\n".join(filter(None, parts))
