"""Data frames of pandas and polars, as a model sees them. Neither library is imported here."""

import sys
from collections.abc import Iterator
from typing import Any

from addenda.sandbox._worker._imports import after_import

# What `print` shows. By default the libraries fit a terminal, which hides most columns.
_PRINTED_COLUMNS, _PRINTED_CELL_CHARS, _NO_WRAPPING = 50, 100, 30_000
_FEWEST_COLUMNS = 4
# For a cell's value, in the order in which they give way: rows, and characters of one value.
_SIZES = ((60, 1000), (60, _PRINTED_CELL_CHARS), (10, _PRINTED_CELL_CHARS), (6, 40))
_MOST_COLUMNS = 1000
_FIRST_VALUES = 3
_LONG_NAME = 40  # characters, on average


def widen_printed_frames() -> None:
    """Have the libraries print whole rows, once a cell imports them."""

    def widen_pandas(pandas: Any) -> None:
        for option, value in _pandas_options(_PRINTED_COLUMNS, _PRINTED_CELL_CHARS).items():
            pandas.set_option(option, value)

    after_import("pandas", widen_pandas)
    after_import(
        "polars", lambda pl: pl.Config(**_polars_options(_PRINTED_COLUMNS, _PRINTED_CELL_CHARS))
    )


def columns_of(value: Any) -> list[Any] | None:
    """None if `value` is no data frame."""
    return list(value.columns) if _library_of(value) else None


def describe_frame(value: Any, limit: int) -> str | None:
    """Its shape, and its columns with their types, in at most `limit` characters."""
    if not _library_of(value):
        return None
    rows, width = value.shape
    text = f"DataFrame, {rows} rows x {width} columns"
    for number, (name, kind) in enumerate(zip(value.columns, value.dtypes, strict=True)):
        column = f"{', ' if number else ': '}{name!r} {kind}"
        if len(text + column) > limit - len(", ..."):
            return f"{text}, ..."
        text += column
    return text


def render_frame(value: Any, limit: int) -> str | None:
    """As much of a frame as fits in `limit` characters. Rows give way before columns do."""
    if not (library := _library_of(value)):
        return None
    if sum(len(str(name)) for name in value.columns) > _LONG_NAME * max(
        value.shape[1], _FEWEST_COLUMNS
    ):
        return _column_by_column(value)
    text = ""
    for columns, rows, cell_chars in _layouts(min(value.shape[1], _MOST_COLUMNS)):
        with _displaying(library, columns, rows, cell_chars):
            if len(text := repr(value)) <= limit:
                break
    return text


def _column_by_column(frame: Any) -> str:
    """For a survey, whose columns are named by questions. As a table it would be mostly spaces."""
    first = frame.head(_FIRST_VALUES)
    columns = (column for _, column in first.items()) if hasattr(first, "iloc") else first
    lines = [f"{column.name!r}: {column.to_list()!r:.{_PRINTED_CELL_CHARS}}" for column in columns]
    rows, width = frame.shape
    return "\n".join([f"DataFrame, {rows} rows x {width} columns, which start with:", *lines])


def _layouts(columns: int) -> Iterator[tuple[int, int, int]]:
    for rows, cell_chars in _SIZES:
        yield max(columns, 1), rows, cell_chars
    while columns > _FEWEST_COLUMNS:
        columns = columns * 3 // 4
        yield columns, *_SIZES[-1]


def _library_of(value: object) -> str | None:
    for name in ("pandas", "polars"):
        kind = getattr(sys.modules.get(name), "DataFrame", None)
        if isinstance(kind, type) and issubclass(type(value), kind):
            return name
    return None


def _displaying(library: str, columns: int, rows: int, cell_chars: int) -> Any:
    """The library's own context manager, within which a frame is shown at that size."""
    module: Any = sys.modules[library]
    options = (_polars_options if library == "polars" else _pandas_options)(columns, cell_chars)
    if rows < _SIZES[0][0]:  # else as the cell has them
        names = ["tbl_rows"] if library == "polars" else ["display.max_rows", "display.min_rows"]
        options |= dict.fromkeys(names, rows)
    if library == "polars":
        return module.Config(**options)
    return module.option_context(*(part for pair in options.items() for part in pair))


def _pandas_options(columns: int, cell_chars: int) -> dict[str, int]:
    return {
        "display.max_columns": columns,
        "display.max_colwidth": cell_chars,
        "display.width": _NO_WRAPPING,
    }


def _polars_options(columns: int, cell_chars: int) -> dict[str, int]:
    return {"tbl_cols": columns, "fmt_str_lengths": cell_chars, "tbl_width_chars": _NO_WRAPPING}
