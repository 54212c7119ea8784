"""Dialect 2's deltas: edits of strings, appends and moves, each chosen where it is shortest."""

from addenda.renderers._edits._cost import count_tokens
from addenda.renderers._edits._values import find_edits, text_edits

__all__ = ["count_tokens", "find_edits", "text_edits"]
