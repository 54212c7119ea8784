"""Reading figures from another program's JSON, and the confidence interval of a share.

A figure that another program reports may be missing or absurd, and is then read as None.
"""

import math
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
    is_a_count = type(value) in (int, float) and 0 <= value < _IMPLAUSIBLE and value == int(value)
    return int(value) if is_a_count else None


def dollars(fields: Any, *path: str) -> float | None:
    """A reported cost, or None if there is none that could be true."""
    value = field_at(fields, *path)
    return float(value) if type(value) in (int, float) and 0 <= value < _IMPLAUSIBLE else None


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% Wilson interval of a share, which stays inside 0 to 1 even for few trials."""
    z2 = 1.96**2
    centre = (right + z2 / 2) / (total + z2)
    half = math.sqrt(z2 * (right * (total - right) / total + z2 / 4)) / (total + z2)
    return max(centre - half, 0), min(centre + half, 1)
