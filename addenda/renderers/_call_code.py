"""The code in a tool call, through the ways in which servers and models garble it.

A server garbles every call in the same way, so asking again would not help. A repair is made
only where the call cannot be what was meant as it stands.
"""

import ast
import json
import re
import warnings

from addenda._util.log import ignoring
from addenda._util.syntax import parse_python
from addenda.renderers._fences import BrokenFence, first_fence
from addenda.renderers._written_calls import PARSE_ERRORS, read_object

_LONGEST_REPAIRED = 100_000
_OPENING_FENCE = re.compile(r"\A\s*(`{3,}|~{3,})[ \t]*(?:python3?|py|ipython)?[ \t\r]*\n", re.I)
_COMMENT_STRING_OR_ESCAPE = re.compile(
    r"""\#(?>(?:(?!\\n).)*) | ('''|\"\"\"|'|")(?>(?:\\.|(?!\1).)*)\1? | (?P<escape>\\[nt])""",
    re.VERBOSE,
)


def code_in(arguments: str) -> str:
    """The cell that a call's arguments hold. A `ValueError` says why there is none."""
    data = _read_arguments(arguments)
    if not isinstance(data, dict) or not isinstance(code := data.get("code"), str):
        raise ValueError('a call has no string as its "code"')
    return code if len(code) > _LONGEST_REPAIRED else _unfenced(_with_line_breaks(code))


def parse_code(code: str) -> ast.Module | None:
    """The tree of `code`, or None if it is not Python. Nothing is run."""
    with ignoring(*PARSE_ERRORS), warnings.catch_warnings(action="ignore"):
        return parse_python(code)
    return None


def _read_arguments(arguments: str) -> object:
    text = arguments.strip()
    if not text.startswith(("{", "[", '"')) and "(" in text and parse_code(text):
        return {"code": text}  # some models were trained on a `python` tool that takes bare code
    try:
        data, end = read_object(text)
        if isinstance(data, str):  # encoded twice
            data, _ = read_object(data.strip())
    except ValueError as error:
        raise ValueError(f"a call's arguments are not valid JSON ({error})") from None
    if not re.fullmatch(r"(?:[\s\]}]|<[^<>]*>)*+", text[end:]):  # stray closers do no harm
        raise ValueError("a call's arguments are not valid JSON (more follows them)")
    if isinstance(data, dict) and "code" not in data:
        return data.get("arguments") or data.get("parameters")
    return data


def _unfenced(code: str) -> str:
    """The inside of a fence that holds all of `code`."""
    as_python, found = _OPENING_FENCE.subn(r"\1python\n", code)
    with ignoring(BrokenFence):
        fence = first_fence(as_python) if found else None
        if fence and not as_python[fence.end :].strip():
            return fence.code
    return code


def _with_line_breaks(code: str) -> str:
    """Code that was escaped twice is one line, with a backslash and an n for each break."""
    if "\n" in code.strip() or "\\n" not in code:
        return code
    as_given = parse_code(code)
    unescaped = [_COMMENT_STRING_OR_ESCAPE.sub(_unescape, code)]
    with ignoring(ValueError):
        unescaped.insert(0, json.loads(f'"{code}"', strict=False))
    for candidate in unescaped:
        tree = parse_code(_unfenced(candidate))
        # If the line is Python as it stands, a break matters only where a comment hid code.
        if tree and (as_given is None or _actions(tree) > _actions(as_given)):
            return candidate
    return code


def _unescape(match: re.Match[str]) -> str:
    return {"\\n": "\n", "\\t": "\t"}[match[0]] if match["escape"] else match[0]


def _actions(tree: ast.Module) -> int:
    """Its statements but bare names, which the words of a comment can pass for."""
    return sum(
        not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name))
        for statement in tree.body
    )
