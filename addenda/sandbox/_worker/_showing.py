"""A cell's last value, in the form that a model reads best."""

import contextlib

from addenda._util.sequences import common_length
from addenda.renderers._texts import as_text
from addenda.renderers._values import Fitted, fit_value
from addenda.sandbox._worker._frames import render_frame


def show_value(value: object, limit: int, place: str) -> Fitted:
    """A table, text or a literal, in about `limit` characters."""
    text = None
    with contextlib.suppress(Exception):  # `fit_value` copes with a value that misbehaves
        text = render_frame(value, limit) or as_text(value)
    shown = fit_value(text or value, limit, recall=place)
    match value:
        case {"path": str(), "line": int(first), "text": str()} if text and shown.cut:
            # The first line is the heading, and the last may have been cut in the middle.
            whole_lines = max(text.count("\n", 0, common_length(text, shown.text)) - 1, 0)
            hint = f"[read with line={first + whole_lines} goes on from the cut]"
            return Fitted(f"{shown.text}\n{hint}", cut=True)
    return shown
