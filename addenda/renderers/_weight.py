"""How many tokens a dict takes, and which part of it is to blame if that is too many."""

from typing import Any

from addenda.context._api import Data, KeyPath, estimate_tokens
from addenda.errors import StateError
from addenda.renderers._literals import literal
from addenda.renderers._statements import render_path


def check_weight(state: Data, budget: int, whose: str) -> None:
    """Raise `StateError`, naming the largest part, if `state` takes more than `budget` tokens."""
    if (tokens := _tokens(state)) > budget:
        path, share = _largest(state, ())
        raise StateError(
            f"{whose} takes about {tokens:,} tokens, over its budget of {budget:,}; "
            f"the largest part is {render_path(path)[:200]}, with {share:,}"
        )


def _tokens(value: object) -> int:
    return estimate_tokens(literal(value))


def _largest(value: Data | list[Any], path: KeyPath) -> tuple[KeyPath, int]:
    """Go down for as long as one part holds most of the weight."""
    parts: dict[Any, Any] = dict(value.items() if isinstance(value, dict) else enumerate(value))
    sizes = {key: _tokens(part) for key, part in parts.items()}
    key = max(sizes, key=sizes.__getitem__)
    if path and sizes[key] * 2 <= (total := _tokens(value)):
        return path, total
    if isinstance(parts[key], dict | list) and parts[key]:
        return _largest(parts[key], (*path, key))
    return (*path, key), sizes[key]
