"""What a way of saying something costs, in tokens.

The count is an estimate that needs no vocabulary, so that a delta is the same on every machine.
It cuts text about where the tokenizers of today's models do.
"""

import re
from collections.abc import Sequence
from typing import Any

from addenda.context._api import Assign, Change
from addenda.renderers._literals import literal, shorter_than
from addenda.renderers._statements import render_joined

_LONGEST_TOKEN = 16  # characters
_TOKEN = re.compile(
    r"""
    [ _.\\/<-]?[A-Z]?[a-z]{1,10}    # a word, with the space or the sign before it
    | [ _]?[A-Z]{1,3}
    | [0-9]{1,3}
    | [ ]?[!-/:-@\[-`{-~]{1,4}\n?   # signs
    | [ ]?[\u00c0-\u1fff]{1,3}      # letters of other alphabets
    | \s{1,16}
    | .
    """,
    re.VERBOSE,
)
_LEAST_MOVED = 6  # tokens; that a smaller value went from here and came there is mere chance


def count_tokens(text: str) -> int:
    return _TOKEN.subn("", text)[1]


def cost(changes: Sequence[Change]) -> int:
    return count_tokens(render_joined(changes))


def cheaper(changes: list[Change], whole: Assign) -> list[Change]:
    """`changes`, or the one assignment that does the same. The time is bounded by `changes`."""
    if not changes or changes == [whole]:
        return changes
    tokens = cost(changes)
    is_near = shorter_than(whole.value, tokens * _LONGEST_TOKEN)
    return [whole] if is_near and cost([whole]) < tokens else changes


def is_worth_moving(value: Any) -> bool:
    is_long = not shorter_than(value, _LEAST_MOVED * _LONGEST_TOKEN)
    return is_long or count_tokens(literal(value)) >= _LEAST_MOVED
