"""A cell's last value, in the form that a model reads best."""

import contextlib

from addenda.renderers._texts import as_text, with_cut_located
from addenda.renderers._values import Fitted, fit_value
from addenda.sandbox._worker._frames import render_frame


def show_value(value: object, limit: int, place: str) -> Fitted:
    """A table, text or a literal, in about `limit` characters."""
    text = None
    with contextlib.suppress(Exception):  # `fit_value` copes with a value that misbehaves
        text = render_frame(value, limit) or as_text(value)
    shown = fit_value(text or value, limit, recall=place)
    if shown.cut and text and isinstance(value, dict | list | tuple):
        return Fitted(with_cut_located(text, shown.text), cut=True)
    return shown
