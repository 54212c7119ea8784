"""A worker's reports, checked before the host believes their shape or their size."""

from collections.abc import Sequence
from typing import Any

from attrs import frozen

from addenda.context._bounds import Bounds
from addenda.context._plain import Data
from addenda.sandbox._channel import Garbage

_MOST_CALLS_NAMED = 8


@frozen
class Report:
    value: Any = None
    shown: str = ""
    error: str | None = None
    refused: bool = False
    kept: Sequence[str] = ()
    memory: Data | None = None
    symbols: dict[str, str] | None = None
    notices: Sequence[str] = ()


_NOTHING = Report()


def read_report(fields: Data, bounds: Bounds) -> Report:
    if not fields:
        return _NOTHING
    try:
        report = Report(**fields)
    except TypeError:
        raise Garbage from None
    chars = bounds.result_chars + 200
    if not (
        _is_text(report.shown, chars)
        and (report.error is None or _is_text(report.error, chars))
        and (report.memory is None or type(report.memory) is dict)
        and (report.symbols is None or _is_table(report.symbols, bounds.symbols + 1))
        and _are_lines(report.kept)
        and _are_lines(report.notices)
    ):
        raise Garbage
    return report


def read_digest(fields: Data) -> dict[str, str]:
    if not _is_table(fields.get("digest"), 1_000_000, chars=1_000_000):
        raise Garbage
    digest: dict[str, str] = fields["digest"]
    return digest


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


def _is_text(value: object, chars: int) -> bool:
    return type(value) is str and len(value) <= chars


def _are_lines(value: object) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return not value or (len(value) <= 30 and all(_is_text(line, 1000) for line in value))


def _is_table(value: object, size: int, chars: int = 100) -> bool:
    return (
        type(value) is dict
        and len(value) <= size
        and all(len(key) <= chars and _is_text(item, chars) for key, item in value.items())
    )
