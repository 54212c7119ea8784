"""What an audit finds, as data."""

from collections.abc import Iterable

from attrs import frozen

from addenda.context._api import Usage
from addenda.lab._audit._breaks import Break
from addenda.models._api import Prices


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
    compared: int  # the requests that continue, repeat or branch from an earlier one
    skipped: dict[str, int]  # how many entries, for each reason
    findings: tuple[Finding, ...]
    series: tuple[Request, ...] = ()  # without those that were cancelled before they had counts
    notes: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        """Those that all the findings lost."""
        return sum(finding.broken.tokens for finding in self.findings)

    @property
    def cost(self) -> float | None:
        """Of all the findings. None if that of any is unknown."""
        return total(finding.cost for finding in self.findings)

    @property
    def paid(self) -> float | None:
        """The bill, in US dollars. None unless the log has counts, and all prices are known."""
        costs = [request.usage.cost for request in self.series if request.counted]
        return total(costs) if costs else None

    @property
    def hit_rate(self) -> float:
        """The share of the prompts' tokens that a cache served."""
        sent = sum(request.usage.input or 0 for request in self.series)
        return sum(request.usage.cache_read or 0 for request in self.series) / (sent or 1)


def total(costs: Iterable[float | None]) -> float | None:
    listed = list(costs)
    return None if None in listed else sum(cost or 0.0 for cost in listed)
