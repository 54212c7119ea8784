"""A worker's reports, checked before the host believes their shape or their size."""

import itertools
from collections.abc import Sequence
from typing import Any

from attrs import evolve, frozen

from addenda.context._bounds import Bounds
from addenda.context._plain import Data, to_plain
from addenda.errors import StateError
from addenda.sandbox._channel import MAX_VALUE_ITEMS, Garbage

MAX_SYMBOL_CHARS = 500
_MOST_CALLS_NAMED = 8
_MOST_PACKAGES = _MOST_LOST = 100
_LONGEST_PATH = 4096


@frozen
class Report:
    """What a worker says when a cell has ended."""

    value: Any = None
    shown: str = ""
    error: str | None = None
    refused: bool = False
    cut: bool = False  # `shown` or `error` leaves something out
    kept: Sequence[str] = ()
    memory: Data | None = None
    symbols: dict[str, str] | None = None
    notices: Sequence[str] = ()
    uncompiled: Sequence[str] = ()  # installed modules that had no bytecode
    idle: bool = False  # the cell is known to have changed nothing
    threads: bool = False  # the worker has several
    new_kind: bool = False  # a variable is of a type that no save has met

    def noting(self, *notices: str) -> "Report":
        return evolve(self, notices=[*self.notices, *notices]) if notices else self


@frozen
class Surroundings:
    """Where cells stand."""

    folder: str  # their working folder; empty if it has been removed
    packages: tuple[str, ...]  # the well-known ones that they can import


@frozen
class Save:
    """One save of the variables. The host cannot read `index`, which says what is in `blobs`."""

    index: str
    blobs: tuple[str, ...]
    unsaved: dict[str, str]  # the variables that are not in it, each with the reason


@frozen
class Restored:
    """What a restore brought back, and what it could not."""

    after: str | None = None  # the cell after which they were saved, if any came back
    lost: Sequence[str] = ()
    python: str | None = None  # another version, which alone can read them
    used_modules: bool = False
    had_temp_files: bool = False
    foreign: bool = False  # they were imported, and nothing confines the worker
    lacked_memory: bool = False


_NOTHING = Report()


def read_report(fields: Data, bounds: Bounds) -> Report:
    if not fields:
        return _NOTHING
    try:
        report = Report(**fields)
        if type(report.value) in (list, dict):
            to_plain(report.value, max_items=MAX_VALUE_ITEMS)
    except (TypeError, StateError):
        raise Garbage from None
    chars = bounds.result_chars + 200
    if not (
        _is_text(report.shown, chars)
        and (report.error is None or _is_text(report.error, chars))
        and (report.memory is None or _is_dict(report.memory, max(bounds.memory_chars, 100_000)))
        and (report.symbols is None or _is_table(report.symbols, bounds.symbols + 1))
        and _are_lines(report.kept)
        and _are_lines(report.uncompiled, most=5000)
        and _are_lines(report.notices)
    ):
        raise Garbage
    return report


def read_digest(fields: Data, state: Data) -> dict[str, str]:
    """It is journaled at every step, so it may be little larger than that of `state`."""
    digest: dict[str, str] = fields.get("digest", ())
    if not _is_dict(digest, len(state) + 100) or not all(
        (key in state or len(key) <= 100) and _is_text(hashed, 100)
        for key, hashed in digest.items()
    ):
        raise Garbage
    return digest


def read_surroundings(fields: Data) -> Surroundings:
    match fields:
        case {"folder": str(folder), "packages": list(names)} if len(names) <= _MOST_PACKAGES:
            if all(_is_text(name, 40) for name in names):
                return Surroundings(folder[:_LONGEST_PATH], tuple(names))
    raise Garbage


def read_save(fields: Data) -> Save:
    match fields:
        case {"index": str(index), "blobs": list(blobs), "unsaved": dict(unsaved)}:
            if all(_is_text(name, 64) for name in blobs):
                named = itertools.islice(unsaved.items(), _MOST_LOST)
                return Save(index, tuple(blobs), {n[:80]: _cut(why, 80) for n, why in named})
    raise Garbage


def read_restored(value: Any, after: str | None) -> Restored:
    """Format 1 keeps `after` among the pickles, so there the worker says it."""
    match value:
        case {"lost": list(names)}:
            return Restored(
                after=after or _cut(value.get("after"), 40),
                lost=[name[:80] for name in names[:_MOST_LOST] if type(name) is str],
                used_modules=bool(value.get("used_modules")),
                had_temp_files=bool(value.get("had_temp_files")),
            )
        case {"python": str(version)}:
            return Restored(python=version[:20])
    return Restored()


def calls_notice(completed: Sequence[str], unfinished: Sequence[str]) -> list[str]:
    """For a cell that was stopped: no call is repeated for it, so it must know which were made."""
    kinds = (
        ("tool calls that had completed, and stay done", completed),
        ("tool calls cut short, with unknown effects", unfinished),
    )
    return [f"{what}: {_listed(calls)}" for what, calls in kinds if calls]


def _listed(calls: Sequence[str]) -> str:
    earlier = len(calls) - _MOST_CALLS_NAMED
    return (f"{earlier:,} earlier ones; " if earlier > 0 else "") + "; ".join(
        calls[-_MOST_CALLS_NAMED:]
    )


def _cut(value: object, chars: int) -> str:
    return value[:chars] if type(value) is str else ""


def _is_text(value: object, chars: int) -> bool:
    return type(value) is str and len(value) <= chars


def _are_lines(value: object, most: int = 30) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return not value or (len(value) <= most and all(_is_text(line, 1000) for line in value))


def _is_dict(value: object, size: int) -> bool:
    return type(value) is dict and len(value) <= size


def _is_table(value: Any, size: int) -> bool:
    return _is_dict(value, size) and all(
        len(key) <= 100 and _is_text(item, MAX_SYMBOL_CHARS) for key, item in value.items()
    )
