"""The one projection from what the host knows to the session dict.

The prompt's text and the sandbox's live dict are both made from its result.
"""

from collections.abc import Mapping

from addenda.context._plain import Data, to_plain_dict

# An application's keys stand between these two groups, in alphabetical order.
STATIC_KEYS = (
    "id",
    "workspace",
    "access",
    "env",
    "routing",
    "tools",
    "instructions",
    "warnings",
    "symbols",
    "memory",
)
TURN_KEYS = ("turn", "goal", "notes", "utilization")
RESERVED_KEYS = frozenset(STATIC_KEYS + TURN_KEYS)

_ABSENT_WHEN_EMPTY = frozenset(
    {"tools", "instructions", "warnings", "goal", "notes", "utilization"}
)
# Left out if a caller's state has them: the model has no use for them, and a clock would put a
# delta in every step.
_HIDDEN = (("env", "host", "clock"), ("goal", "id"))


def current_map(state: Mapping[str, object]) -> Data:
    """The whole dict: plain, ordered, and without what the model should not see."""
    plain = to_plain_dict(state)
    for path in _HIDDEN:
        _hide(plain, path)
    order = (*STATIC_KEYS, *sorted(plain.keys() - RESERVED_KEYS), *TURN_KEYS)
    return {
        key: plain[key]
        for key in order
        if key in plain and (plain[key] or key not in _ABSENT_WHEN_EMPTY)
    }


def static_map(state: Mapping[str, object]) -> Data:
    """The part of the dict that a block freezes."""
    return without_turn_keys(current_map(state))


def without_turn_keys(projected: Data) -> Data:
    return {key: value for key, value in projected.items() if key not in TURN_KEYS}


def _hide(node: Data, path: tuple[str, ...]) -> None:
    key, rest = path[0], path[1:]
    if not rest:
        node.pop(key, None)
    elif isinstance(child := node.get(key), dict) and child:
        _hide(child, rest)
        if not child:
            del node[key]
