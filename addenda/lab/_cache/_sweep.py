"""The conditions that a comparison tries."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from addenda.context._api import FOLD_ABOVE
from addenda.errors import ConfigError
from addenda.lab._cache._recording import Request, fold_settled
from addenda.lab._cache._results import Conditions
from addenda.lab._cache._tokens import TextTokenizer
from addenda.models._api import Rules, lifetime_name, lifetimes

Sweep = Mapping[str, Sequence[float]]

MOST_POINTS = 500
SETTINGS = {"ttl", "fold"}  # what a user can choose; the rest only happens to them
_HIGHEST = {"ttl": 1e7, "pause": 1e7, "fold": 1e8, "state": 100_000, "churn": 1}
_STATE, _CHURN = 500, 0.05  # for the one of the two that is not swept
_HEADROOM = 1.25  # nearer than this to what a fold leaves, folds would follow at every step


def points(sweep: Sweep) -> list[Conditions]:
    """Every combination, but for `ttl`, which changes the cache and not the requests."""
    for name, values in sweep.items():
        if name not in _HIGHEST:
            raise ConfigError(f"{name!r:.40} cannot be swept; choose {', '.join(_HIGHEST)}")
        lowest = int(name == "fold")  # as for `--fold-above`, which the answer may name
        if not values or not all(lowest <= value <= _HIGHEST[name] for value in values):
            raise ConfigError(f"{name} takes numbers from {lowest} to {_HIGHEST[name]:,.0f}")
    if (count := math.prod(map(len, sweep.values()))) > MOST_POINTS:
        raise ConfigError(f"the sweep has {count:,} points, and the most is {MOST_POINTS}")
    axes: Sweep = {name: sorted(set(values)) for name, values in sweep.items() if name != "ttl"}
    if axes.keys() & {"state", "churn"}:
        axes = {"state": [_STATE], "churn": [_CHURN], **axes}
    combinations = itertools.product(*axes.values()) if sweep else ()
    return [Conditions(**dict(zip(axes, values, strict=True))) for values in combinations]


def check_offered(ttls: Iterable[float], caches: Collection[Rules]) -> None:
    for ttl in ttls:
        if not any(ttl in lifetimes(rules) for rules in caches):
            offers = (
                f"{rules.name} has {' and '.join(map(lifetime_name, lifetimes(rules))) or 'none'}"
                for rules in caches
            )
            raise ConfigError(f"no cache offers a ttl of {lifetime_name(ttl)}: {', '.join(offers)}")


def thresholds(unfolded: Sequence[Request], limit: int | None) -> list[int]:
    """Doubling, from the lowest that a fold can keep to, up to one that is never reached."""
    size, last = TextTokenizer().size, unfolded[-1].prompt
    lowest = size(fold_settled(last) or last) * _HEADROOM
    found = [next(n for n in (1000 << power for power in itertools.count()) if n >= lowest)]
    while found[-1] < size(last):
        found.append(found[-1] * 2)
    return sorted({min(n, int(limit * FOLD_ABOVE)) if limit else n for n in found})
