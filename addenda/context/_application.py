"""An application's own part of the session dict, which it gives as `context=`."""

import contextlib
from collections.abc import Collection, Iterator, Mapping

from addenda.context._plain import Data, to_plain
from addenda.errors import ConfigError, StateError


def check_context(context: object) -> None:
    if context is not None and not callable(context) and not isinstance(context, Mapping):
        kind = type(context).__name__
        raise ConfigError(f"context must be a mapping or a function that returns one, not {kind}")


@contextlib.contextmanager
def reading_context() -> Iterator[None]:
    """Whatever the application's function raises becomes one line that blames it."""
    try:
        yield
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise StateError(f"the application's context failed: {reason}") from error


def plain_context(given: object, reserved: Collection[str]) -> Data:
    state = to_plain(given, "session")
    if not isinstance(state, dict):
        raise StateError(f"the application's context is a {type(given).__name__}, not a mapping")
    if taken := sorted(key for key in state if key in reserved):
        raise StateError(f"the application's context may not set the reserved key {taken[0]!r}")
    return state
