"""What an audit finds, and what a provider's counts show: what was lost, why, at what cost."""

import functools
import re
from collections.abc import Iterable

from attrs import Factory, evolve, frozen

from addenda.context._messages import Usage
from addenda.context._window import is_a_miss
from addenda.lab._audit._breaks import Break, Cause
from addenda.lab._audit._formats import Entry
from addenda.lab._audit._rewrites import Rewrite
from addenda.models._presets import PRESETS, is_claude
from addenda.models._prices import LONG_WRITE, listed_prices, priced
from addenda.models._protocol import Prices

LEAST_CACHED = 1024  # tokens, at the hosted services
_ESTIMATES_ERROR = 1.5  # the factor by which a share of the text may differ from that of the tokens
# A log names its model but not who serves it, so the maker's prices are taken.
_PROVIDERS = ("anthropic", "openai", "google", "deepseek")


@frozen
class Finding:
    """A break or a cache miss between two requests of a log."""

    earlier: str  # where the two requests are in the log, such as "line 7"
    later: str
    conversation: int
    model: str
    broken: Break
    cost: float | None  # US dollars; None where the model's prices are unknown


@frozen(kw_only=True)
class Request:
    """One request of a log. Unless it is `counted` by the provider, its tokens are estimates."""

    place: str
    conversation: int
    model: str
    usage: Usage
    counted: bool
    prices: Prices | None
    session: str = ""
    reasoning: int = 0  # of the output's tokens
    is_aside: bool = False  # such as a summary, or a renewal of the cache
    rewrite: Rewrite | None = None
    pause: float | None = None  # seconds since its conversation last used the cache
    has_body: bool = False  # so its bytes were compared with those of the request before
    time: float | None = None
    earlier: int | None = None  # the index of the request that it follows
    after: tuple[str, ...] = ()  # what happened since, such as "user message"
    lifetime: int | None = None  # of what it left in the cache, in seconds
    finding: int | None = None  # its index among the findings


@frozen
class Audit:
    """What `audit` found in a log."""

    requests: int
    conversations: int
    compared: int  # how many requests continue, repeat or branch from an earlier one
    skipped: dict[str, int]  # how many entries were skipped, for each reason
    findings: tuple[Finding, ...]
    series: tuple[Request, ...] = ()  # without those that were cancelled before they had counts
    notes: tuple[str, ...] = ()
    first_skipped: dict[str, str] = Factory(dict)  # where the first one is, for each reason
    framework: str = ""  # that sent the requests, if it has an adapter

    @property
    def tokens(self) -> int:
        """The tokens lost in all the findings."""
        return sum(finding.broken.tokens for finding in self.findings)

    @property
    def cost(self) -> float | None:
        """The cost of all the findings, in US dollars. None if the cost of any is unknown."""
        return total(finding.cost for finding in self.findings)

    @property
    def paid(self) -> float | None:
        """The bill, in US dollars. None unless the log has counts, and all prices are known."""
        costs = [request.usage.cost for request in self.series if request.counted]
        return total(costs) if costs else None

    @property
    def hit_rate(self) -> float:
        """The share of the prompts' tokens that a cache served."""
        usages = [request.usage for request in self.series if is_summed(self, request)]
        sent = sum(usage.input or 0 for usage in usages)
        return sum(usage.cache_read or 0 for usage in usages) / (sent or 1)

    @functools.cached_property
    def _has_counts(self) -> bool:
        return any(request.counted for request in self.series)


def is_summed(report: Audit, request: Request) -> bool:
    """Whether a request is in a log's sums. Estimates are never added to a provider's counts."""
    return request.counted or not report._has_counts


def total(costs: Iterable[float | None]) -> float | None:
    listed = list(costs)
    return None if None in listed else sum(cost or 0.0 for cost in listed)


# Reading a provider's counts.


def lost_between(earlier: Entry, later: Entry) -> int | None:
    """The tokens of `later` that `earlier` had sent and no cache served. None without counts."""
    before, now = earlier.usage, later.usage
    if not before or not now or not before.input or not now.input or now.cache_read is None:
        return None
    return max(min(before.input, now.input) - now.cache_read, 0)


def cause_of_miss(earlier: Entry, later: Entry, lost: int, opening: int) -> Cause | None:
    """Infer why tokens were lost, from what else the log records, if the counts agree with that.

    `opening` is the size of the conversation's first prompt, which others may have kept in the
    cache. Gives None if the loss is no more than any cache's rounding.
    """
    assert earlier.usage
    assert later.usage
    read, lifetime = later.usage.cache_read or 0, lifetime_of(earlier)
    expected = lost + read
    if not is_a_miss(lost, expected) or (lifetime and expected < _minimum(later.model)):
        return None
    if earlier.model != later.model:
        return "changed model"
    if "compaction" in later.after and (later.usage.input or 0) < (earlier.usage.input or 0):
        return "compaction"
    if later.after & {"edit", "compaction"}:
        return "edited history"
    held = (earlier.usage.cache_read or 0) + (earlier.usage.cache_write or 0)
    states_writes = is_claude(later.model) and (earlier.usage.cache_write is not None or not held)
    if states_writes and is_a_miss(expected - held, expected) and read <= held:
        return "missing marker"
    if read > min(opening, expected / 2):  # the other two causes lose the whole conversation
        return "unexplained"
    if lifetime and (pause_between(earlier, later) or 0) > lifetime:
        return "expired"
    return "changed setting" if earlier.setting != later.setting else "unexplained"


def fits_a_break(entry: Entry, before_it: float) -> bool:
    """Whether the counts agree with a break in the text, before which lies this share of it."""
    assert entry.usage
    read, expected = entry.usage.cache_read or 0, before_it * (entry.usage.input or 0)
    if read > expected * _ESTIMATES_ERROR + LEAST_CACHED:
        return False
    # Claude reads only up to a marker, which may stand well before the break.
    return is_claude(entry.model) or read >= expected / _ESTIMATES_ERROR - 2 * LEAST_CACHED


def _minimum(model: str) -> int:
    minimums = PRESETS["anthropic"].cache_minimums if is_claude(model) else ()
    return next((least for name, least in minimums if re.search(name, model)), LEAST_CACHED)


def pause_between(earlier: Entry, later: Entry) -> float | None:
    last_used = later.renewed_at or earlier.time
    return None if last_used is None or later.time is None else later.time - last_used


def lifetime_of(entry: Entry) -> int | None:
    """The seconds for which the model's maker promises to keep an unused cache entry, if known."""
    if is_claude(entry.model):
        return 3600 if entry.lasts_an_hour else 300
    if re.search(r"gpt-(?:5\.[6-9]|[6-9])", entry.model):
        return 1800
    return 300 if re.search(r"(?:^|/)(?:gpt-\d|o\d)", entry.model) else None


def prices_of(entry: Entry, tokens: int, given: Prices | None) -> Prices | None:
    if given or entry.prices:
        return given or entry.prices
    listed = _listed(entry.model, round(tokens, -3))
    if listed and entry.lasts_an_hour:
        short = min(entry.short_writes / ((entry.usage and entry.usage.cache_write) or 1), 1)
        rates = listed.cache_write or listed.input, listed.input * LONG_WRITE["1h"]
        return evolve(listed, cache_write=short * rates[0] + (1 - short) * rates[1])
    return listed


def paid_for(usage: Usage, prices: Prices | None, *, are_given: bool) -> float | None:
    """What a request cost: the log's own figure, unless it has none or the user gave prices."""
    if prices and (are_given or usage.cost is None):
        return priced(
            evolve(usage, cost=None, output=usage.output or 0), None, "", None, prices
        ).cost
    return usage.cost


def cost_of_loss(tokens: int, written: int, prices: Prices | None) -> float | None:
    """How much more these tokens cost than reading them from the cache would have.

    `written` of them were written to the cache, and the rest were fresh.
    """
    if prices is None:
        return None
    read = prices.input if prices.cache_read is None else prices.cache_read
    written = min(written, tokens)
    paid = written * (prices.cache_write or prices.input) + (tokens - written) * prices.input
    return (paid - tokens * read) / 1e6


@functools.lru_cache(maxsize=1024)
def _listed(model: str, prompt_tokens: int) -> Prices | None:
    name = model.rpartition("/")[2]
    found = (listed_prices(provider, name, prompt_tokens) for provider in _PROVIDERS)
    return next(filter(None, found), None)
