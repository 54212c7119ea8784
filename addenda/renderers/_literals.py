"""Plain data as one line of Python that evaluates back to it, types and key order included."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from addenda.context._plain import Data
from addenda.context._rich import describe_bulk

# Beyond this, `int()` may refuse to read decimal digits (640 at the lowest setting).
_DECIMAL_BITS = 2000
_ESCAPED = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
    r"|[\u202a-\u202e\u2066-\u2069\ufeff]"  # invisible, and they reorder what a reader sees
    r"|<(?=/?context)"  # no value may look like a section's tag
)
_SHORT_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r", "\t": "\\t"}


def literal(value: Any) -> str:
    if isinstance(value, str):
        for character, escape in _SHORT_ESCAPES.items():  # too common to call a function for each
            if character in value:
                value = value.replace(character, escape)
        return f'"{_ESCAPED.sub(_escape, value)}"'
    if isinstance(value, dict):
        return "{" + ", ".join([f"{literal(k)}: {literal(v)}" for k, v in value.items()]) + "}"
    if isinstance(value, list):
        return "[" + ", ".join([literal(item) for item in value]) + "]"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, int) and value.bit_length() > _DECIMAL_BITS:
        return hex(value)
    if value is None or isinstance(value, int | float):
        return repr(value)
    return describe_bulk(value) or repr(value)  # rich data, which is only ever shown


def text_literal(text: str) -> str:
    """A string's literal, in single quotes if that saves escapes, as it does in JSON or TOML."""
    if text.count('"') <= text.count("'"):
        return literal(text)
    parts = (literal(part)[1:-1].replace("'", "\\'") for part in text.split('"'))
    return "'" + '"'.join(parts) + "'"


def render_arguments(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """The arguments of a call, as they would stand between its parentheses."""
    return ", ".join([*map(literal, args), *(f"{k}={literal(v)}" for k, v in kwargs.items())])


def shorter_than(value: Any, chars: int) -> bool:
    """Whether `value`'s literal has fewer than `chars` characters, in time bounded by `chars`."""
    return _left(value, chars) > 0


def laid_out(value: Any, indent: str = "") -> str:
    """The literal over several lines, for people."""
    if not isinstance(value, dict | list) or not value or shorter_than(value, 76 - len(indent)):
        return literal(value)
    inner = indent + "    "
    if isinstance(value, list):
        return "[\n" + "".join(f"{inner}{laid_out(v, inner)},\n" for v in value) + indent + "]"
    items = (f"{inner}{literal(key)}: {laid_out(v, inner)},\n" for key, v in value.items())
    return "{\n" + "".join(items) + indent + "}"


def digest(state: Data) -> dict[str, str]:
    """A hash of each key's value, in the dict's order, so that a mismatch names its key."""
    return {
        str(key): hashlib.blake2b(
            literal(value).encode(errors="replace"), digest_size=6
        ).hexdigest()
        for key, value in state.items()
    }


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def _left(value: Any, chars: int) -> int:
    if isinstance(value, str) and len(value) >= chars:
        return 0
    if not isinstance(value, dict | list) or not value:
        return chars - len(literal(value))
    # Each key and each item brings two characters of punctuation.
    for item in value:
        chars = _left(item, chars - 2)
        if isinstance(value, dict):
            chars = _left(value[item], chars - 2)
        if chars <= 0:
            break
    return chars
