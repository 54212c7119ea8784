"""Pure functions that write state as text: literals, the block, deltas, boundaries and values."""

from addenda.renderers._dialects._statements import is_block
from addenda.renderers._for_people import render_prompt, render_usage
from addenda.renderers._tracker import (
    Boundary,
    Tracker,
    render_block,
    render_boundary,
    render_delta,
    render_projected_block,
)
from addenda.renderers._values import render_value

__all__ = [
    "Boundary",
    "Tracker",
    "is_block",
    "render_block",
    "render_boundary",
    "render_delta",
    "render_projected_block",
    "render_prompt",
    "render_usage",
    "render_value",
]
