"""What another agent's session would have cost with other settings, simulated from its counts.

Each request keeps its recorded time, its reply and the tokens that it added to the prompt. The
simulated prompt only grows, except where the log records a compaction or a change of model.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from attrs import evolve, frozen

from addenda.context._messages import Usage
from addenda.context._window import GIST_SHARE, KEPT_SHARE, MOST_GIST_TOKENS
from addenda.errors import ConfigError
from addenda.lab._audit._results import LEAST_CACHED, Audit, Request
from addenda.models._presets import is_claude
from addenda.models._prices import LONG_WRITE, lifetime_name, priced
from addenda.models._protocol import Prices

_FOLDS = (50_000, 100_000)


@frozen
class Settings:
    """One way of running the session that is to be priced."""

    ttl: float | None = None  # as recorded
    keep_warm: bool = False
    fold: float | None = None

    def __str__(self) -> str:
        changes = [f"a lifetime of {lifetime_name(self.ttl)}"] if self.ttl else []
        changes += ["keep_warm"] if self.keep_warm else []
        changes += [f"a fold above {self.fold:,.0f} tokens"] if self.fold else []
        return f"that, with {' and '.join(changes)}" if changes else "a prompt that only grows"


@frozen
class Outcome:
    """What the session costs with one choice of settings."""

    settings: str
    dollars: float
    hit_rate: float
    extra_requests: int  # for gists and renewals


@frozen
class WhatIf:
    """A session's cost under several settings.

    The first outcome is the real bill, and the others are simulated.
    """

    outcomes: tuple[Outcome, ...]
    # The relative error of the simulated cache reads against the counted ones: over all requests,
    # and over those that neither changed a setting nor missed for no known reason.
    error: float | None
    error_where_explained: float | None


def what_if(report: Audit, sweep: Mapping[str, Sequence[float]]) -> WhatIf:
    if others := sorted(sweep.keys() - {"ttl", "fold"}):
        raise ConfigError(
            f"for another agent's log, --sweep takes ttl and fold, not {others[0]:.40}"
        )
    if not all(0 < value < math.inf for values in sweep.values() for value in values):
        raise ConfigError("--sweep takes numbers above 0")
    if not all(request.counted for request in report.series):
        raise ConfigError("this log lacks the provider's counts; `cache audit` reads it")
    if report.paid is None or not all(request.prices for request in report.series):
        raise ConfigError("some models' prices are unknown; --prices gives them")
    arms = [Settings(), *(Settings(ttl) for ttl in sweep.get("ttl", [3600]))]
    arms += [Settings(keep_warm=True), *(Settings(fold=n) for n in sweep.get("fold", _FOLDS))]
    outcomes = [Outcome("as it was paid", report.paid, report.hit_rate, 0)]
    for settings in arms:
        steps = list(_simulate(report.series, settings))
        own = [usages[-1] for usages in steps]
        hit_rate = sum(u.cache_read or 0 for u in own) / sum(u.input or 0 for u in own)
        dollars = sum(usage.cost or 0 for usages in steps for usage in usages)
        outcomes.append(Outcome(str(settings), dollars, hit_rate, sum(map(len, steps)) - len(own)))
    return WhatIf(
        tuple(outcomes), _error(report, ()), _error(report, ("unexplained", "changed setting"))
    )


def _error(report: Audit, left_out: Sequence[str]) -> float | None:
    simulated = counted = 0
    for request, usages in zip(report.series, _simulate(report.series, Settings()), strict=True):
        found = None if request.finding is None else report.findings[request.finding]
        if not found or found.broken.cause not in left_out:
            simulated += usages[-1].cache_read or 0
            counted += request.usage.cache_read or 0
    return simulated / counted - 1 if counted else None


def _simulate(series: Sequence[Request], settings: Settings) -> Iterator[list[Usage]]:
    """Yield the usages for each request: any renewals, any request for a gist, then its own."""
    sizes: list[int] = []  # of each simulated prompt
    bases: dict[int, int] = {}  # the size of each conversation's first prompt, which a fold keeps
    for request in series:
        size, cached, extras = request.usage.input or 0, 0, []
        base = bases.setdefault(request.conversation, size)
        if request.earlier is None:
            cached = request.usage.cache_read or 0
        else:
            earlier, held = series[request.earlier], sizes[request.earlier]
            is_alive, renewals = _after_pause(earlier, request, settings)
            extras += [_usage(earlier, settings, held, held, 1)] * renewals
            if "compaction" in request.after:
                size, held = min(size, held), base
            else:
                size = max(held + size - (earlier.usage.input or 0), base)
            cached = min(held, size) if is_alive and earlier.model == request.model else 0
        if settings.fold and size > max(settings.fold, 2 * base):
            gist = int(min(settings.fold * GIST_SHARE, MOST_GIST_TOKENS))
            extras.append(_usage(request, settings, size, cached, gist))
            size, cached = base + gist + int(settings.fold * KEPT_SHARE), base
        sizes.append(size)
        yield [*extras, _usage(request, settings, size, cached, request.usage.output or 0)]


def _after_pause(earlier: Request, later: Request, settings: Settings) -> tuple[bool, int]:
    """Whether the entry is still there, and how many renewals were sent meanwhile."""
    lifetime, prices = settings.ttl or earlier.lifetime, earlier.prices
    if not lifetime or earlier.time is None or later.time is None:
        return True, 0
    needed = max(math.ceil((later.time - earlier.time) / lifetime) - 1, 0)
    if not settings.keep_warm or not prices or not prices.cache_read:
        return not needed, 0
    # Renewals go on for as long as they have cost less than writing the entry again would.
    worth = int((prices.cache_write or prices.input) / prices.cache_read) - 1
    return needed <= worth, min(needed, worth)


def _usage(request: Request, settings: Settings, size: int, cached: int, output: int) -> Usage:
    prices = request.prices or Prices(0, 0)
    if is_claude(request.model):
        is_long = (settings.ttl or request.lifetime or 0) > 300
        prices = evolve(prices, cache_write=prices.input * (LONG_WRITE["1h"] if is_long else 1.25))
    cached = 0 if request.lifetime and cached < LEAST_CACHED else cached
    return priced(Usage(size, cached, size - cached, output), None, "", None, prices)
