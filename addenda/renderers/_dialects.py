"""Dialects: the ways in which a prompt states the dict, each with its inverse.

A session's system text records its dialect, and all that is appended to that prompt is written in
it. So a dialect never changes once it is released, and tests hold its golden bytes. A later dialect
must also read what the earlier ones wrote, so that a view may split any message with the newest.
A digest is not part of a dialect: it is the same in all of them.
"""

from collections.abc import Callable, Sequence

from attrs import frozen

from addenda.context._api import (
    Change,
    Data,
    Message,
    Place,
    Prompt,
    Span,
    System,
    applied,
    apply,
    sendable,
)
from addenda.errors import StateError
from addenda.renderers._block import render_projected_block
from addenda.renderers._delta import diff
from addenda.renderers._reading import read_block, read_changes
from addenda.renderers._sections import boundary_changes, render_section, split_section


@frozen
class Told:
    """A message of the host's, the changes that it states, and the dict once they are made."""

    text: str
    changes: list[Change]
    state: Data


@frozen(kw_only=True)
class Dialect:
    """The functions that write a block and its sections, and those that read them back."""

    number: int
    render_block: Callable[[Data], str]
    read_block: Callable[[str], Data]
    diff: Callable[[Data, Data], list[Change]]
    boundary_changes: Callable[[Data, Data], list[Change]]
    render_section: Callable[[Place | Span, Sequence[Change], str], str]
    split_section: Callable[[str], tuple[str, str]]
    read_changes: Callable[[str], list[Change]]

    def tell(
        self, place: Place, before: Data, after: Data, body: str, *, opens_turn: bool = False
    ) -> Told:
        """The message that brings a reader from `before` to `after`, and then says `body`."""
        changes = (self.boundary_changes if opens_turn else self.diff)(before, after)
        text = sendable(self.render_section(place, changes, body))
        return Told(text, changes, applied(before, changes))

    def advance(self, state: Data, message: Message) -> list[Change]:
        """Bring `state` past `message`, and return the changes that did it."""
        if message.role == "assistant":
            return []
        changes = self.read_changes(self.split_section(message.text)[0])
        try:
            apply(state, changes)
        except (LookupError, TypeError) as error:
            raise StateError(f"the delta does not fit the dict: {error!r}") from None
        return changes


DIALECT_1 = Dialect(
    number=1,
    render_block=render_projected_block,
    read_block=read_block,
    diff=diff,
    boundary_changes=boundary_changes,
    render_section=render_section,
    split_section=split_section,
    read_changes=read_changes,
)
NEWEST_DIALECT = DIALECT_1
_DIALECTS = {dialect.number: dialect for dialect in [DIALECT_1]}


def dialect_of(system: System) -> Dialect:
    if system.dialect not in _DIALECTS:
        raise StateError(f"the prompt is in dialect {system.dialect}, which needs a newer addenda")
    return _DIALECTS[system.dialect]


def state_of(prompt: Prompt) -> Data:
    """The dict that running `prompt`'s block and deltas gives."""
    dialect = dialect_of(prompt.system)
    state = dialect.read_block(prompt.system.block)
    for message in prompt.messages:
        dialect.advance(state, message)
    return state


def body_of(message: Message) -> str:
    """What a message says, without the section with which a message of the host's opens."""
    if message.role == "assistant":
        return message.text
    return NEWEST_DIALECT.split_section(message.text)[1]
