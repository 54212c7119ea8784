"""Plain data as Python literals, and the test of whether two values are the same.

A literal is one line of Python that evaluates back to the value, types and key order included.

No delta is due between two values that are the same. In that test 1, 1.0 and True differ, NaN is
the same as NaN, and the order of a dict's keys does not count.
"""

import hashlib
import math
import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from addenda.context._data._plain import RUN, Data, are_exact_copies, describe_bulk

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


# Comparing values


def same(old: Any, new: Any) -> bool:
    """Whether two values are the same.

    It agrees with `identity`, but builds nothing, since most of a large value has not changed.
    """
    if old is new:
        return True
    if (kind := type(old)) is not type(new):
        return False
    if kind is dict:
        return old.keys() == new.keys() and all(map(same, old.values(), map(new.get, old)))
    if kind is list:
        return len(old) == len(new) and all(map(same, old, new))
    return bool(repr(old) == repr(new) if kind is float else old == new)


def identity(value: Any) -> Hashable:
    """A key that is equal for values that are the same."""
    kind = type(value)
    if kind is dict:
        return frozenset([(key, identity(item)) for key, item in value.items()])
    if kind is list:
        return tuple([identity(item) for item in value])
    if kind is float or kind is bool:
        return repr(value).encode()
    scalar: Hashable = value
    return scalar


def likeness(old: Any, new: Any) -> int:
    """How many fields two records have in common."""
    if type(old) is not dict or type(new) is not dict:
        return 0
    return sum(key in old and old[key] == item for key, item in new.items())


def middles(old: list[Any], new: list[Any]) -> tuple[range, range]:
    """The indexes that are left of each list, without the start and the end that the two share."""
    start = _shared_start(old, new)
    end = _shared_start(old[start:][::-1], new[start:][::-1])
    return range(start, len(old) - end), range(start, len(new) - end)


def _shared_start(old: list[Any], new: list[Any]) -> int:
    length = min(len(old), len(new))
    for start in range(0, length, RUN):
        stop = min(start + RUN, length)
        if stop - start < RUN or not are_exact_copies(old[start:stop], new[start:stop]):
            for index in range(start, stop):
                if not same(old[index], new[index]):
                    return index
    return length
