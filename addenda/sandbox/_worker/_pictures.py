"""How a cell shows a picture: `display`, `plt.show()`, its last value, or a tool's result.

The worker makes each one fit to send, so that the host never decodes what a cell made.
"""

import base64
import contextlib
import io
import os
import sys
from collections.abc import Callable
from typing import Any

from addenda.context._scaling import MAX_SOURCE_BYTES, encoded, fitted, looks_like_an_image
from addenda.errors import StateError
from addenda.sandbox._worker._imports import after_import

_START_BYTES = 12


class Pictures:
    """`send` hands the host the bytes of one."""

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
        """The image that `read` found, and those that an MCP server gave."""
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
    """By IPython's convention. The type is asked, since some objects claim every attribute."""
    for method in ("_repr_png_", "_repr_jpeg_"):
        if callable(getattr(type(value), method, None)):
            form = None
            with contextlib.suppress(Exception):  # it may need a program, and its text will do
                form = getattr(value, method)()
            data = form[0] if isinstance(form, tuple) else form
            if data:
                return base64.b64decode(data) if isinstance(data, str) else bytes(data)
    return None
