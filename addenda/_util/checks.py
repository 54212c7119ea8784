"""Checks of arguments, each with one wording wherever it is needed. They name what is wrong."""

import re
import typing
from collections.abc import Callable
from typing import Any

from addenda._util.wording import listed
from addenda.errors import ConfigError

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # as HTTP allows one


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise ConfigError(f"{name} must be True or False, not {flag!r:.40}")


def check_counts(least: int = 1, **counts: object) -> None:
    """None passes, since it stands for no limit or for the default."""
    for name, count in counts.items():
        if count is not None and not (type(count) is int and least <= count < 1 << 30):
            raise ConfigError(f"{name} must be a whole number from {least}, not {count!r:.40}")


def check_amounts(**amounts: object) -> None:
    for name, amount in amounts.items():
        if amount is not None and not (isinstance(amount, int | float) and amount > 0):
            raise ConfigError(f"{name} must be a number above 0, not {amount!r:.40}")


def required_count(least: int) -> Callable[..., None]:
    """Like `check_counts`, for a number that may not be None."""

    def check(**counts: object) -> None:
        check_counts(least, **{name: count or 0 for name, count in counts.items()})

    return check


def one_of(choices: Any) -> Callable[..., None]:
    """The check that a value is one of those of the `Literal` type `choices`."""
    allowed = typing.get_args(choices)

    def check(**values: object) -> None:
        for name, value in values.items():
            if value not in allowed:
                raise ConfigError(
                    f"{name} must be {listed([*map(str, allowed)], 'or')}, not {value!r:.40}"
                )

    return check
