"""What a log's session would have cost with one thing changed.

Each request starts from its real counts and its real cost, and only what the change would have done
to it is simulated. So with nothing changed, the result is the real bill.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from attrs import evolve, frozen

from addenda.context._messages import Usage
from addenda.context._window import GIST_SHARE, KEPT_SHARE, MOST_GIST_TOKENS
from addenda.errors import ConfigError
from addenda.lab._audit._results import LEAST_CACHED, Audit, Request, is_summed
from addenda.models._presets import is_claude
from addenda.models._prices import LONG_WRITE, lifetime_name, priced
from addenda.models._protocol import Prices

_FOLDS = (50_000, 100_000)
_NOT_FOR_CHANGING_THE_PROMPT = ("expired", "compaction", "changed model")


@frozen
class Change:
    """One way in which the session could have been run otherwise."""

    only_grows: bool = False
    deltas: bool = False
    ttl: float | None = None
    keep_warm: bool = False
    fold: float | None = None

    def __str__(self) -> str:
        names = {
            "a prompt that only grows": self.only_grows,
            "deltas": self.deltas,
            f"a lifetime of {lifetime_name(self.ttl or 1)}": self.ttl,
            "renewals of the cache": self.keep_warm,
            f"a fold above {self.fold or 0:,.0f} tokens": self.fold,
        }
        return next((name for name, is_chosen in names.items() if is_chosen), "as it was paid")


@frozen
class Outcome:
    """What the session costs with one change."""

    settings: str
    dollars: float | None  # None if some prices are unknown
    uncached: int  # the prompts' tokens that no cache served
    hit_rate: float
    extra_requests: int  # for gists and renewals


def what_if(report: Audit, sweep: Mapping[str, Sequence[float]]) -> list[Outcome]:
    """The real bill, and then the simulated outcome of each change."""
    if others := sorted(sweep.keys() - {"ttl", "fold"}):
        raise ConfigError(
            f"for another agent's log, --sweep takes ttl and fold, not {others[0]:.40}"
        )
    if not all(0 < value < math.inf for values in sweep.values() for value in values):
        raise ConfigError("--sweep takes numbers above 0")
    if not any(request.counted for request in report.series):
        raise ConfigError("this log lacks the provider's counts; `cache audit` reads it")
    if unpriced := about_unpriced(report):
        raise ConfigError(unpriced)
    changes = [Change(), Change(only_grows=True)]
    changes += [Change(deltas=True)] * any(request.rewrite for request in report.series)
    changes += [*(Change(ttl=ttl) for ttl in sweep.get("ttl", [3600])), Change(keep_warm=True)]
    changes += [Change(fold=tokens) for tokens in sweep.get("fold", _FOLDS)]
    return [outcome_of(report, change) for change in changes]


def about_unpriced(report: Audit) -> str:
    """Which models have no known prices, and what to do. Empty if all have."""
    summed = [request for request in report.series if is_summed(report, request)]
    if not (models := sorted({f"{each.model:.60}" for each in summed if not each.prices})):
        return ""
    advice = "--prices gives one set for the whole log"
    return f"The prices of {', '.join(models[:5]) or 'its model'} are unknown; {advice}."


def outcome_of(report: Audit, change: Change) -> Outcome:
    sent = read = extra_requests = 0
    dollars = 0.0
    for request, (own, *extras) in zip(report.series, _simulate(report, change), strict=True):
        if not is_summed(report, request):
            continue
        sent, read = sent + (own.input or 0), read + (own.cache_read or 0)
        extra_requests += len(extras)
        if prices := request.prices:
            listed = _cost(request.usage, prices)
            paid = listed if request.usage.cost is None else request.usage.cost
            simulated = sum(_cost(usage, _prices(request, change)) for usage in (own, *extras))
            dollars += paid * simulated / listed if listed else paid
    is_priced = not about_unpriced(report)
    hit_rate = read / (sent or 1)
    return Outcome(
        str(change), dollars if is_priced else None, sent - read, hit_rate, extra_requests
    )


def _simulate(report: Audit, change: Change) -> Iterator[list[Usage]]:
    """Yield the usages for each request: its own, and then those of any renewals or a gist."""
    sizes: list[int] = []  # of each simulated prompt
    bases: dict[int, int] = {}  # the size of each conversation's first prompt, which a fold keeps
    for request in report.series:
        size = real_size = request.usage.input or 0
        uncached, extras = size - (request.usage.cache_read or 0), []
        base = bases.setdefault(request.conversation, size)
        if request.earlier is not None:
            earlier, held = report.series[request.earlier], sizes[request.earlier]
            if "compaction" in request.after:
                size = min(size, size if held == earlier.usage.input else held)
            else:
                size = max(held + size - (earlier.usage.input or 0), min(base, real_size))
            is_alive, renewals = _after_pause(earlier, request, change)
            extras += [Usage(held, held, 0, 1)] * renewals
            uncached -= _recovered(report, request, change, is_alive=is_alive)
            if change.deltas and (part := request.rewrite):
                size = max(size - part.tokens + part.replaced + part.delta, held)
                is_cached = is_alive and not (request.lifetime and held < LEAST_CACHED)
                uncached = size - held if is_cached else size
            if change.ttl and not is_alive and change.ttl < (earlier.lifetime or 0):
                uncached = size
        if change.fold and size > max(change.fold, 2 * base) and not request.is_aside:
            gist = int(min(change.fold * GIST_SHARE, MOST_GIST_TOKENS))
            extras.append(evolve(_with_prompt(request, size, uncached), output=gist))
            size = base + gist + int(change.fold * KEPT_SHARE)
            uncached = size - base
        sizes.append(size)
        yield [_with_prompt(request, size, uncached), *extras]


def _recovered(report: Audit, request: Request, change: Change, *, is_alive: bool) -> int:
    """The tokens that a request lost, and that the change would have had the cache serve."""
    if request.finding is None:
        return 0
    broken = report.findings[request.finding].broken
    if broken.cause == "expired":
        return broken.tokens * bool(is_alive and (change.ttl or change.keep_warm))
    is_the_servers = broken.cause == "unexplained" and request.has_body
    is_the_prompts = broken.cause not in _NOT_FOR_CHANGING_THE_PROMPT and not is_the_servers
    return broken.tokens * (change.only_grows and is_the_prompts)


def _after_pause(earlier: Request, later: Request, change: Change) -> tuple[bool, int]:
    """Whether the entry is sure to be there still, and how many renewals were sent meanwhile."""
    lifetime, prices = change.ttl or earlier.lifetime, earlier.prices
    if not lifetime or later.pause is None:
        return True, 0
    needed = max(math.ceil(later.pause / lifetime) - 1, 0)
    if not change.keep_warm or not prices or not prices.cache_read:
        return not needed, 0
    # Renewals go on for as long as they have cost less than writing the entry again would.
    worth = int((prices.cache_write or prices.input) / prices.cache_read) - 1
    return needed <= worth, min(needed, worth)


def _with_prompt(request: Request, size: int, uncached: int) -> Usage:
    """A request's usage with another prompt. Of what is not cached, the same share is written."""
    real, uncached = request.usage, min(max(uncached, 0), size)
    written = (
        (real.cache_write or 0) * uncached // ((real.input or 0) - (real.cache_read or 0) or 1)
    )
    return Usage(size, size - uncached, written, real.output)


def _prices(request: Request, change: Change) -> Prices:
    assert request.prices
    if not change.ttl or not is_claude(request.model):
        return request.prices
    factor = LONG_WRITE["1h"] if change.ttl > 300 else 1.25
    return evolve(request.prices, cache_write=request.prices.input * factor)


def _cost(usage: Usage, prices: Prices) -> float:
    unpriced = evolve(usage, cost=None, output=usage.output or 0)
    return priced(unpriced, None, "", None, prices).cost or 0.0
