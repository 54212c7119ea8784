"""How a cell shows things: its last value, data frames and pictures.

Frames of pandas and polars are laid out for a model to read. Neither library is imported here.

A picture comes from `display`, `plt.show()`, a cell's last value or a tool's result. The worker
makes each one fit to send, so that the host never decodes what a cell made.
"""

import base64
import contextlib
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from addenda.context._data._images import MAX_SOURCE_BYTES, encoded, fitted, looks_like_an_image
from addenda.errors import StateError
from addenda.renderers._values import Fitted, as_text, fit_value, with_cut_located
from addenda.sandbox._worker._imports import after_import

# What `print` shows. By default the libraries fit a terminal, which hides most columns.
_PRINTED_COLUMNS, _PRINTED_CELL_CHARS, _NO_WRAPPING = 50, 100, 30_000
_FEWEST_COLUMNS = 4
# The sizes to try for a cell's value, largest first: rows, and characters of one entry.
_SIZES = ((60, 1000), (60, _PRINTED_CELL_CHARS), (10, _PRINTED_CELL_CHARS), (6, 40))
_MOST_COLUMNS = 1000
_FIRST_VALUES = 3
_LONG_NAME = 40  # characters, on average

_START_BYTES = 12  # of a file, enough to tell whether it is an image


def show_value(value: object, limit: int, place: str) -> Fitted:
    """Render a cell's last value as a table, text or a literal, in about `limit` characters."""
    text = None
    with contextlib.suppress(Exception):  # `fit_value` copes with a value that misbehaves
        text = render_frame(value, limit) or as_text(value)
    shown = fit_value(text or value, limit, recall=place)
    if shown.cut and text and isinstance(value, dict | list | tuple):
        return Fitted(with_cut_located(text, shown.text), cut=True)
    return shown


# Data frames


def widen_printed_frames() -> None:
    """Have pandas and polars print whole rows, once a cell imports them."""

    def widen_pandas(pandas: Any) -> None:
        for option, value in _pandas_options(_PRINTED_COLUMNS, _PRINTED_CELL_CHARS).items():
            pandas.set_option(option, value)

    after_import("pandas", widen_pandas)
    after_import(
        "polars", lambda pl: pl.Config(**_polars_options(_PRINTED_COLUMNS, _PRINTED_CELL_CHARS))
    )


def columns_of(value: Any) -> list[Any] | None:
    """The column names of a data frame, or None for any other value."""
    return list(value.columns) if _library_of(value) else None


def describe_frame(value: Any, limit: int) -> str | None:
    """Describe a frame's shape and its typed columns in at most `limit` characters."""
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
    """Render a frame with one line for each column.

    This suits a survey, whose columns are named by questions. As a table it would be mostly spaces.
    """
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
        if _is_a(value, name, "DataFrame"):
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


# Pictures


class Pictures:
    """Shows the pictures of cells, by handing the bytes of each to the host through `send`."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send

    def display(self, *values: object) -> None:
        """Show each value: a figure, an image, or an image's bytes or path as a picture."""
        for value in values:
            if not self.show(value) and not self._show_file(value):
                print(repr(value))

    def show(self, value: Any) -> bool:
        """Show `value` if it has a picture's form. Returns whether it has."""
        if figure := _figure_of(value):
            figure.savefig(file := io.BytesIO(), format="png", bbox_inches="tight")
            self._send_fitted(fitted, file.getvalue())
        elif _is_a(value, "PIL.Image", "Image"):
            self._send_fitted(encoded, value)
        elif data := _notebook_form(value):
            self._send_fitted(fitted, data)
        else:
            return False
        return True

    def show_in_result(self, tool: str, result: Any) -> None:
        """Show the images in a tool's result: one that `read` found, or an MCP server's."""
        beside = result.get("_content") if type(result) is dict else None
        parts = beside if type(beside) is list else result if type(result) is list else [result]
        for part in parts[:100]:
            match part:
                case {"binary": True, "path": str(path)} if tool == "read":
                    self._show_file(path)
                case {"type": "image", "data": str(text), "mime_type": str()}:
                    # The call has had its effects, so a bad image must not lose its result.
                    with contextlib.suppress(ValueError):
                        self._send_fitted(fitted, base64.b64decode(text))

    def take_over_show(self) -> None:
        """Have `plt.show()` show the open figures and close them, as a notebook's does."""

        def adapt(pyplot: Any) -> None:
            def show(*_: object, **__: object) -> None:
                try:
                    self.display(*map(pyplot.figure, pyplot.get_fignums()))
                finally:
                    pyplot.close("all")

            show.__module__, show.__qualname__ = pyplot.__name__, "show"
            pyplot.show = show
            pyplot.Figure.show = lambda figure, *_, **__: self.display(figure)

        after_import("matplotlib.pyplot", adapt)

    def _show_file(self, value: object) -> bool:
        if isinstance(value, str | os.PathLike) and os.path.isfile(value):
            with open(value, "rb") as file:
                start = file.read(_START_BYTES)
                value = start + file.read(MAX_SOURCE_BYTES) if looks_like_an_image(start) else b""
        if is_image := isinstance(value, bytes) and looks_like_an_image(value):
            self._send_fitted(fitted, value)
        return is_image

    def _send_fitted(self, fit: Callable[[Any], bytes], source: object) -> None:
        try:
            self._send(fit(source))
        except StateError as error:
            raise ValueError(str(error)) from None


def _is_a(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def _figure_of(value: Any) -> Any:
    if _is_a(value, "matplotlib.figure", "Figure"):
        return value
    if _is_a(value, "matplotlib.axes", "Axes") or _is_a(value, "seaborn.axisgrid", "_BaseGrid"):
        return value.figure.figure  # the first may be a part of the whole
    return None


def _notebook_form(value: Any) -> bytes | None:
    """The image that `value` offers by IPython's `_repr_png_` or `_repr_jpeg_`, if any.

    The methods are looked up on its type, since some objects claim every attribute.
    """
    for method in ("_repr_png_", "_repr_jpeg_"):
        if callable(getattr(type(value), method, None)):
            form = None
            with contextlib.suppress(Exception):  # it may need a program, and its text will do
                form = getattr(value, method)()
            data = form[0] if isinstance(form, tuple) else form
            if data:
                return base64.b64decode(data) if isinstance(data, str) else bytes(data)
    return None
