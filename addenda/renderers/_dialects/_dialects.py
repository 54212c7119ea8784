"""Dialects: the ways in which a prompt states the dict, each with its inverse.

A session's system text records its dialect, and all that is appended to that prompt is written in
it. So a released dialect never gains or loses a form of statement, though it may learn to choose
among them better. A later dialect must also read what the earlier ones wrote, so that a view may
split any message with the newest. A digest is not part of a dialect: it is the same in all of them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from attrs import frozen

from addenda.context._data._plain import Data
from addenda.context._messages import Message, Place, Prompt, Span, System, sendable
from addenda.context._state import (
    TURN_KEYS,
    Assign,
    Change,
    Delete,
    KeyPath,
    applied,
    apply,
    without_turn_keys,
)
from addenda.context._window import estimate_tokens
from addenda.errors import ConfigError, StateError
from addenda.renderers._dialects._assignments import diff
from addenda.renderers._dialects._edits import find_edits
from addenda.renderers._dialects._patches import Patches
from addenda.renderers._dialects._statements import (
    read_block,
    read_changes,
    render_changes,
    render_joined,
    render_path,
    render_section,
    render_short_section,
    render_whole_block,
    split_section,
)
from addenda.renderers._literals import literal

_BYTES_A_TOKEN = 3.5  # as in `estimate_tokens`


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
    find_changes: Callable[[Data, Data, Patches | None], list[Change]]
    render_changes: Callable[[Sequence[Change]], str]
    render_section: Callable[[Place | Span, Sequence[Change], str], str]
    states_every_token: bool  # `utilization` is exact at each step, and not only at a turn's start
    may_rebase: bool  # the loop may drop dead deltas by itself
    # These are the same in every dialect so far.
    read_block: Callable[[str], Data] = read_block
    split_section: Callable[[str], tuple[str, str]] = split_section
    read_changes: Callable[[str], list[Change]] = read_changes

    def render_block(self, state: Data) -> str:
        """The block for a dict that the model already knows, in its order."""
        return render_whole_block(without_turn_keys(state))

    def diff(self, before: Data, after: Data, patches: Patches | None = None) -> list[Change]:
        """The changes from `before` to `after`, for a reader who has had `patches`."""
        return self.find_changes(before, after, patches)

    def boundary_changes(
        self, before: Data, after: Data, patches: Patches | None = None
    ) -> list[Change]:
        """The changes with which a turn opens.

        A turn's own keys are restated even when unchanged, since they belong beside the user's
        words.
        """
        changes: list[Change] = []
        for key in TURN_KEYS:
            if key in after:
                changes.append(Assign((key,), after[key]))
            elif key in before:
                changes.append(Delete((key,)))
        return changes + self.diff(without_turn_keys(before), without_turn_keys(after), patches)

    def tell(
        self,
        place: Place,
        before: Data,
        after: Data,
        body: str,
        *,
        opens_turn: bool = False,
        patches: Patches | None = None,
    ) -> Told:
        """The message that brings a reader from `before` to `after`, and then says `body`."""
        changes = (self.boundary_changes if opens_turn else self.diff)(before, after, patches)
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
            raise StateError(f"the delta does not fit the dict: {error!r:.200}") from None
        return changes


DIALECT_1 = Dialect(
    number=1,
    find_changes=lambda before, after, _: diff(before, after),
    render_changes=render_changes,
    render_section=render_section,
    states_every_token=True,
    may_rebase=False,
)
DIALECT_2 = Dialect(
    number=2,
    find_changes=find_edits,
    render_changes=render_joined,
    render_section=render_short_section,
    states_every_token=False,
    may_rebase=True,
)
NEWEST_DIALECT = DIALECT_2
_DIALECTS = {dialect.number: dialect for dialect in [DIALECT_1, DIALECT_2]}


def dialect_numbered(dialect: object) -> Dialect:
    """The dialect with the number that a user has asked for, or a `ConfigError`."""
    if type(dialect) is not int or dialect not in _DIALECTS:
        known = " or ".join(map(str, _DIALECTS))
        raise ConfigError(f"dialect must be {known}, not {dialect!r:.40}")
    return _DIALECTS[dialect]


def dialect_of(system: System) -> Dialect:
    if system.dialect not in _DIALECTS:
        raise StateError(f"the prompt is in dialect {system.dialect}, which needs a newer addenda")
    return _DIALECTS[system.dialect]


def state_of(prompt: Prompt, patches: Patches | None = None) -> Data:
    """The dict that running `prompt`'s block and deltas gives. They are noted in `patches`."""
    dialect = dialect_of(prompt.system)
    state = dialect.read_block(prompt.system.block)
    for message in prompt.messages:
        changes = dialect.advance(state, message)
        if patches:
            patches.note(changes)
    return state


def body_of(message: Message) -> str:
    """What a message says, without the section with which a message of the host's opens."""
    if message.role == "assistant":
        return message.text
    return NEWEST_DIALECT.split_section(message.text)[1]


def section_of(message: Message) -> str:
    """The section with which a message of the host's opens, without the line break after it."""
    return message.text.removesuffix(body_of(message)).removesuffix("\n")


# The tokens that a dict takes


def check_weight(state: Data, budget: int) -> None:
    """Raise `StateError`, naming the largest part, if `state` takes more than `budget` tokens."""
    # What holds one text many times is small in memory, but may be too large to write out.
    weigh = _tokens if _least_tokens(state) <= budget else _least_tokens
    if (tokens := weigh(state)) > budget:
        path, share = _largest(state, (), weigh)
        raise StateError(
            f"the application's context takes about {tokens:,.0f} tokens, over its budget of "
            f"{budget:,}; the largest part is {render_path(path)[:200]}, with {share:,.0f}"
        )


def _tokens(value: object) -> float:
    return estimate_tokens(literal(value))


def _least_tokens(value: object) -> float:
    """A lower bound of `_tokens`, found without writing the literal."""
    if isinstance(value, str):
        return (len(value) + 2) / _BYTES_A_TOKEN
    if isinstance(value, dict | list):
        keys_and_items = [*value, *value.values()] if isinstance(value, dict) else value
        return sum(map(_least_tokens, keys_and_items), 2 * len(keys_and_items) / _BYTES_A_TOKEN)
    return (value.bit_length() // 4 if isinstance(value, int) else 3) / _BYTES_A_TOKEN


def _largest(
    value: Data | list[Any], path: KeyPath, weigh: Callable[[object], float]
) -> tuple[KeyPath, float]:
    """The path and tokens of the largest part, going down while one part holds most of them."""
    parts: dict[Any, Any] = dict(value.items() if isinstance(value, dict) else enumerate(value))
    sizes = {key: weigh(part) for key, part in parts.items()}
    key = max(sizes, key=sizes.__getitem__)
    if path and sizes[key] * 2 <= (total := weigh(value)):
        return path, total
    if isinstance(parts[key], dict | list) and parts[key]:
        return _largest(parts[key], (*path, key), weigh)
    return (*path, key), sizes[key]
