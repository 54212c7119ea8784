"""What takes the place of folded messages and of dead deltas: a gist, and the net delta.

The messages that follow were written against the dict as the folded ones left it, so the net
delta must give exactly that dict, key order included.
"""

from collections.abc import Sequence
from typing import Any

from attrs import evolve

from addenda.context._data._plain import Data
from addenda.context._messages import Message, Prompt, Span, sendable
from addenda.context._state import TURN_KEYS, Assign, Change, Delete, KeyPath, applied
from addenda.events import Folded, Rebased
from addenda.renderers._dialects._dialects import Dialect, dialect_of, section_of, state_of


def fold(prompt: Prompt, start: int, stop: int, body: str) -> Folded:
    """Replace the messages from `start` up to `stop` by one, which says `body`."""
    before, after = _state_before(prompt, start), _state_before(prompt, stop)
    changes = net_changes(dialect_of(prompt.system), before, after)
    return Folded(start, stop, _gist_message(prompt, start, stop, changes, body))


def rebase(prompt: Prompt, stop: int, body: str) -> Folded:
    """Fold all before `stop` into a new block, and one section with that moment's own keys."""
    state = _state_before(prompt, stop)
    system = evolve(prompt.system, block=dialect_of(prompt.system).render_block(state))
    return Folded(0, stop, _gist_message(prompt, 0, stop, _turn_keys_of(state), body), system)


def drop_dead_deltas(prompt: Prompt, start: int, *, new_block: bool = False) -> Rebased:
    """Empty each section from the message `start` on, and state their net delta in the last one.

    The last message must be the host's. With `new_block`, `start` must be 0.
    """
    dialect, state, system = dialect_of(prompt.system), state_of(prompt), None
    if new_block:
        system = evolve(prompt.system, block=dialect.render_block(state))
        changes = _turn_keys_of(state)
    else:
        changes = net_changes(dialect, _state_before(prompt, start), state)
    *earlier, last = (m for m in prompt.messages[start:] if m.role != "assistant")
    emptied = [(message, dialect.render_section(message.place, [], "")) for message in earlier]
    sections = [*emptied, (last, dialect.render_section(last.place, changes, ""))]
    return Rebased(start, tuple((len(section_of(m)), text) for m, text in sections), system)


def _turn_keys_of(state: Data) -> list[Change]:
    """The assignments of a turn's own keys, which a new block leaves out."""
    return [Assign((key,), value) for key, value in state.items() if key in TURN_KEYS]


def net_changes(dialect: Dialect, before: Data, after: Data) -> list[Change]:
    """The changes that give exactly `after`, with its keys in their order."""
    changes = dialect.diff(before, after)
    return changes + _reorder(applied(before, changes), after, ())


def _reorder(have: Any, want: Any, path: KeyPath) -> list[Change]:
    """The changes that put the keys of `have` in the order of `want`, which is equal to it.

    A key moves to the end by being removed and set again.
    """
    if isinstance(want, list):
        pairs = enumerate(zip(have, want, strict=True))
        return [change for i, (old, new) in pairs for change in _reorder(old, new, (*path, i))]
    if not isinstance(want, dict):
        return []
    changes: list[Change] = []
    remaining = iter(have)
    for key, value in want.items():
        if key in remaining:  # consumes it, so once one key is out of order, all later ones are
            changes += _reorder(have[key], value, (*path, key))
        else:
            changes += [Delete((*path, key)), Assign((*path, key), value)]
    return changes


def _state_before(prompt: Prompt, index: int) -> Data:
    return state_of(evolve(prompt, messages=prompt.messages[:index]))


def _gist_message(
    prompt: Prompt, start: int, stop: int, changes: Sequence[Change], body: str
) -> Message:
    span = Span(Span.of(prompt.messages[start]).first, Span.of(prompt.messages[stop - 1]).last)
    text = sendable(dialect_of(prompt.system).render_section(span, changes, body))
    return Message("user", span.first, text, kind="gist", until=span.last)
