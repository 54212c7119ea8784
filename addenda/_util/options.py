"""Keyword options, each declared once with its type, default, check and flag.

The declaration is a `TypedDict` whose types are `Annotated` with an `Option`. Type checkers read
the types, the library reads the defaults and checks, and the command line reads the flags.

The common checks are here too, so that each has one wording wherever it is needed. A check takes
its values as keywords, so that its error can name the one that is wrong.
"""

import difflib
import functools
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from attrs import evolve, frozen

from addenda._util.wording import listed
from addenda.errors import ConfigError

HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)  # as HTTP allows one

Keywords = TypeVar("Keywords", bound=Mapping[str, object])


@frozen
class Option:
    """The declaration of one keyword.

    With `help`, it is also a flag, a key of settings files and an environment variable.
    """

    default: Any = None
    check: Callable[..., object] | None = None  # called as check(NAME=value), and raises
    help: str | None = None
    metavar: str | None = None
    flag_type: Any = None  # where a flag cannot take all that the keyword can
    flag: str | None = None  # where it is not the keyword's name, with hyphens
    type: Any = None  # filled in from the annotation


@functools.cache
def options_of(keywords: type) -> dict[str, Option]:
    """Each option that the `TypedDict` declares, by name."""
    options = {}
    for name, hint in typing.get_type_hints(keywords, include_extras=True).items():
        kind, option = typing.get_args(hint)
        options[name] = evolve(option, type=kind)
    return options


def read_options(keywords: type[Keywords], given: Mapping[str, object], owner: str) -> Keywords:
    """Check the `given` options, and fill in every default. Errors name the class `owner`."""
    options = options_of(keywords)
    if unknown := sorted(given.keys() - options.keys()):
        near = difflib.get_close_matches(unknown[0], options, 1)
        hint = f"; did you mean {near[0]}?" if near else f"; help({owner}) lists them"
        raise TypeError(f"{owner}() got an unexpected keyword argument {unknown[0]!r}{hint}")
    for name, value in given.items():
        if check := options[name].check:
            check(**{name: value})
    chosen = _Unprinted({name: given.get(name, option.default) for name, option in options.items()})
    return typing.cast(Keywords, chosen)


class _Unprinted(dict[str, object]):
    """Options whose `repr` hides the values, lest a debugger or a crash report show a key."""

    def __repr__(self) -> str:
        return f"<{len(self)} options>"


# Checks


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise ConfigError(f"{name} must be True or False, not {flag!r:.40}")


def check_counts(least: int = 1, **counts: object) -> None:
    """Check that each count is a whole number from `least`, or None: no limit, or the default."""
    for name, count in counts.items():
        if count is not None and not (type(count) is int and least <= count < 1 << 30):
            raise ConfigError(f"{name} must be a whole number from {least}, not {count!r:.40}")


def check_amounts(**amounts: object) -> None:
    for name, amount in amounts.items():
        if amount is not None and not (isinstance(amount, int | float) and amount > 0):
            raise ConfigError(f"{name} must be a number above 0, not {amount!r:.40}")


def required_count(least: int) -> Callable[..., None]:
    """Make a check like `check_counts`, for a number that may not be None."""

    def check(**counts: object) -> None:
        check_counts(least, **{name: count or 0 for name, count in counts.items()})

    return check


def one_of(choices: Any) -> Callable[..., None]:
    """Make a check that a value is a member of the `Literal` type `choices`."""
    allowed = typing.get_args(choices)

    def check(**values: object) -> None:
        for name, value in values.items():
            if value not in allowed:
                raise ConfigError(
                    f"{name} must be {listed([*map(str, allowed)], 'or')}, not {value!r:.40}"
                )

    return check
