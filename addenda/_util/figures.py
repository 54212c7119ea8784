"""Figures in JSON that another program wrote, which may be missing or absurd."""

from typing import Any

_IMPLAUSIBLE = 1 << 40


def field_at(value: Any, *path: str) -> Any:
    """What nested objects hold at `path`, or None."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def count(fields: Any, *path: str) -> int | None:
    """A reported number of tokens, or None if there is none that could be true."""
    value = field_at(fields, *path)
    return value if type(value) is int and 0 <= value < _IMPLAUSIBLE else None


def dollars(fields: Any, *path: str) -> float | None:
    """A reported cost, or None if there is none that could be true."""
    value = field_at(fields, *path)
    return float(value) if type(value) in (int, float) and 0 <= value < _IMPLAUSIBLE else None
