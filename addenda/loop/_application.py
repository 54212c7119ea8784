"""The embedding program's part of the dict: `context=`, read before each step."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from addenda._util.aio import awaited
from addenda.context._api import RESERVED_KEYS, Data, KeyPath, estimate_tokens, to_plain
from addenda.errors import ConfigError, StateError
from addenda.renderers._api import literal, render_path

State = Mapping[str, Any]
Context = State | Callable[[], State] | Callable[[], Awaitable[State]]


def check_context(context: Context | None) -> None:
    if context is not None and not callable(context) and not isinstance(context, Mapping):
        kind = type(context).__name__
        raise ConfigError(f"context must be a mapping or a function that returns one, not {kind}")


async def read_context(context: Context | None, budget: int) -> Data:
    if context is None:
        return {}
    try:
        given = await awaited(context()) if callable(context) else context
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise StateError(f"the application's context failed: {reason}") from error
    state = to_plain(given, "session")
    if not isinstance(state, dict):
        raise StateError(f"the application's context is a {type(given).__name__}, not a mapping")
    if reserved := sorted(state.keys() & RESERVED_KEYS):
        raise StateError(f"the application's context may not set the reserved key {reserved[0]!r}")
    if (tokens := _tokens(state)) > budget:
        path, share = _largest(state, ())
        raise StateError(
            f"the application's context takes about {tokens:,} tokens, over its budget of "
            f"{budget:,}; the largest part is {render_path(path)[:200]}, with {share:,}"
        )
    return state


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
