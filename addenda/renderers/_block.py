"""The block: the dict, shown once and frozen, at the end of the system text."""

import re
from collections.abc import Mapping

from addenda.context._api import Data, static_map, without_turn_keys
from addenda.renderers._literals import literal

_OPENING_LINE = "# The live `session` dict, as it began. Each later <context> section updates it."
_BLOCK = re.compile(r"<context>\n(`{3,})python\n#.*\nsession = (.*)\n\1\n</context>")


def render_block(state: Mapping[str, object]) -> str:
    """The block for `state`, without the keys "turn", "goal", "notes" and "utilization".

    Those four belong to turn boundaries. `render_delta` leaves no key out, so a delta that edits
    one of them does not run on this block: give your own keys other names.
    """
    return render_projected_block(static_map(state))


def render_projected_block(projected: Data) -> str:
    """The block for a dict that the model already knows, in its order, as a rebase needs it."""
    code = f"{_OPENING_LINE}\nsession = {literal(without_turn_keys(projected))}"
    return f"<context>\n{fenced(code)}\n</context>"


def is_block(text: str) -> bool:
    """Whether `text` is a block, and nothing more."""
    return block_literal(text) is not None


def block_literal(text: str) -> str | None:
    match = _BLOCK.fullmatch(text.strip())
    return match and match[2]


def fenced(code: str, language: str = "python") -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`+", code)), 0)
    return f"{fence}{language}\n{code}\n{fence}"
