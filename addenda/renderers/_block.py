"""The block: the dict, shown once and frozen, at the end of the system text."""

import re

from addenda.context._api import Data
from addenda.renderers._literals import literal

_OPENING_LINE = "# The live `session` dict, as it began. Each later <context> section updates it."
_BLOCK = re.compile(r"<context>\n(`{3,})python\n#.*\nsession = (.*)\n\1\n</context>")


def render_whole_block(state: Data) -> str:
    """With every key of `state`, in its order."""
    code = f"{_OPENING_LINE}\nsession = {literal(state)}"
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
