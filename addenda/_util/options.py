"""Keyword options that are declared once, with their type, default, check and flag.

The declaration is a `TypedDict` whose types are `Annotated` with an `Option`. Type checkers read
the types, the library reads the defaults and checks, and the command line reads the flags.
"""

import difflib
import functools
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from attrs import evolve, frozen

Keywords = TypeVar("Keywords", bound=Mapping[str, object])


@frozen
class Option:
    """One keyword. With `help`, it is also a flag, a key of settings files and a variable."""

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
    """`given`, checked, and with every default filled in. `owner` is the class that took them."""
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
    """Options may hold a key, which a debugger or a crash report would show."""

    def __repr__(self) -> str:
        return f"<{len(self)} options>"
