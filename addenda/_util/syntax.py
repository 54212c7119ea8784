"""Parsing Python in a process that has several threads."""

import ast
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_MOST_RETRIES = 100


def parse_python(text: str) -> ast.Module:
    """Parse a module with `ast.parse`, safely beside other threads."""
    return _despite_other_parses(ast.parse, text)


def parse_literal(text: str) -> Any:
    """Evaluate a literal with `ast.literal_eval`, safely beside other threads."""
    return _despite_other_parses(ast.literal_eval, text)


def _despite_other_parses(parse: Callable[[str], T], text: str) -> T:
    """Parse, and try again if another parse got in the way.

    Python 3.11 counts the depth of all parses in one place, and fails if two overlap. A lock
    would not help, since the other parse may be the application's, or a traceback's.
    """
    for _ in range(_MOST_RETRIES):
        with contextlib.suppress(SystemError):
            return parse(text)
    return parse(text)
