"""What a comparison finds."""

import itertools

import attrs
from attrs import frozen

from addenda.models._api import Rules, lifetime_name


@frozen(kw_only=True)
class Conditions:
    """One point of a sweep. None means as recorded."""

    ttl: float | None = None  # seconds; always a lifetime that the cache offers
    pause: float | None = None  # seconds from each request to the next
    fold: float | None = None  # tokens, above which the prompt is folded
    state: float | None = None  # tokens of a made-up dict, in place of the session's
    churn: float | None = None  # the share of that dict's entries that change at each step

    def __str__(self) -> str:
        words = (
            f"{name} {lifetime_name(value) if name == 'ttl' else f'{value:.10g}'}"
            for name, value in varied(self).items()
        )
        return ", ".join(words) or "as recorded"


@frozen(kw_only=True)
class Row:
    """The whole session under one strategy, on one simulated cache, in one set of conditions."""

    conditions: Conditions
    cache: str
    strategy: str
    tokens: int
    cached: int
    written: int
    computed: int  # not served from the cache
    hit_rate: float
    cost: float  # in fresh tokens
    dollars: float | None
    folds: int
    running_cost: tuple[float, ...] = ()  # after each request; only as recorded
    relative: float = 1.0  # its cost over the first strategy's


@frozen
class BreakEven:
    """Of one fold at the session's end. `requests` is None where it never pays."""

    cache: str
    tokens_freed: int
    requests: int | None


@frozen(kw_only=True)
class Comparison:
    """What `compare` and `tune` give. The rows as recorded come first."""

    session: str
    requests: int
    version: str
    tokenizer: str
    caches: tuple[Rules, ...]
    swept: tuple[str, ...]
    assumptions: tuple[str, ...]
    rows: tuple[Row, ...]
    break_evens: tuple[BreakEven, ...]
    # The first strategy's best row on each cache, if nothing but `ttl` and `fold` was swept.
    cheapest: tuple[Row, ...]


def varied(conditions: Conditions) -> dict[str, float]:
    return {name: value for name, value in attrs.asdict(conditions).items() if value is not None}


def groups(comparison: Comparison, *, swept: bool) -> list[list[Row]]:
    """The rows that share their conditions and their cache."""
    rows = (row for row in comparison.rows if bool(varied(row.conditions)) == swept)
    return [list(arms) for _, arms in itertools.groupby(rows, lambda r: (r.conditions, r.cache))]
