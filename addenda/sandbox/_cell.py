"""What running a cell gives."""

from typing import Any

from attrs import field, frozen

from addenda.context._api import CellStatus, Image
from addenda.renderers._api import Fitted, render_result
from addenda.sandbox._refusals import Grant


@frozen(kw_only=True)
class Cell:
    """The result of one cell. docs/reference/sandbox.md describes the fields."""

    place: str  # such as "t1/i2", by which `recall` knows it
    status: CellStatus
    stdout: str = ""
    stderr: str = ""
    value: Any = None  # the last expression's, as plain data, or else as its text
    shown: str = ""  # that value as a model reads it
    error: str | None = None
    notices: tuple[str, ...] = ()  # what the host adds: what was kept, undone or lost
    killed: bool = False
    dropped_bytes: int = 0
    seconds: float = 0.0
    images: tuple[Image, ...] = ()  # that it showed
    # Of stdout and stderr, each only where some of it was dropped.
    _printed_chars: tuple[int | None, int | None] = field(default=(None, None), repr=False)
    _outcome_cut: bool = field(default=False, repr=False)  # `shown` or `error` is not whole
    _refused: tuple[Grant, ...] = field(default=(), repr=False)  # what it lacked

    def render(self, limit: int = 12_000) -> str:
        """The whole result in about `limit` characters, as a model reads it."""
        return fit_result(self, limit).text


def fit_result(cell: Cell, limit: int) -> Fitted:
    """`Cell.render`, for a caller that must know whether anything was left out."""
    outcome = cell.error or cell.shown
    text, output_cut = render_result(
        cell.place, cell.stdout, cell.stderr, outcome, cell.notices, limit, cell._printed_chars
    )
    return Fitted(text, cut=output_cut or cell._outcome_cut)


def grants_lacked(cell: Cell) -> tuple[Grant, ...]:
    return cell._refused
