"""Where a log's money went: its bill in parts, in all and by session, model and day."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import date

from attrs import frozen

from addenda.lab._audit._results import Audit, Request

PARTS = ("output", "reasoning", "new input", "cache writes", "cache reads")
NOT_SPLIT = "not split"  # a cost that the log states, for a model whose prices are unknown

_GROUPS: dict[str, Callable[[Request], str]] = {
    "session": lambda request: request.session,
    "model": lambda request: request.model or "unknown",
    "day": lambda request: str(date.fromtimestamp(request.time)) if request.time else "unknown",
}


@frozen
class Spending:
    """What some requests used, by part. The dollars leave out those that have no price."""

    name: str
    requests: int
    tokens: dict[str, int]
    dollars: dict[str, float]
    unpriced: int  # requests

    @property
    def total(self) -> float:
        return sum(self.dollars.values())


def spending(report: Audit) -> Spending:
    return _sum("in all", (request for request in report.series if request.counted))


def spending_by(report: Audit) -> dict[str, list[Spending]]:
    """The rows for each way of grouping. Days are in order, and others the dearest first."""
    tables = {}
    for group, name_of in _GROUPS.items():
        members = defaultdict(list)
        for request in (request for request in report.series if request.counted):
            members[name_of(request)].append(request)
        rows = [_sum(name, requests) for name, requests in sorted(members.items())]
        tables[group] = rows if group == "day" else sorted(rows, key=lambda row: -row.total)
    return tables


def _sum(name: str, requests: Iterable[Request]) -> Spending:
    tokens, dollars = dict.fromkeys(PARTS, 0), dict.fromkeys((*PARTS, NOT_SPLIT), 0.0)
    count = unpriced = 0
    for request in requests:
        count, unpriced = count + 1, unpriced + (request.usage.cost is None)
        for part, number in (used := _tokens_of(request)).items():
            tokens[part] += number
        for part, cost in _dollars_of(request, used).items():
            dollars[part] += cost
    return Spending(name, count, tokens, dollars, unpriced)


def _tokens_of(request: Request) -> dict[str, int]:
    usage, reasoning = request.usage, request.reasoning
    read, written = usage.cache_read or 0, usage.cache_write or 0
    new = max((usage.input or 0) - read - written, 0)
    return dict(
        zip(PARTS, ((usage.output or 0) - reasoning, reasoning, new, written, read), strict=True)
    )


def _dollars_of(request: Request, tokens: dict[str, int]) -> dict[str, float]:
    """Share a request's cost among the parts as its prices do, even if it was billed otherwise."""
    listed: dict[str, float] = {}
    if prices := request.prices:
        write, read = (
            prices.input if r is None else r for r in (prices.cache_write, prices.cache_read)
        )
        rates = (prices.output, prices.output, prices.input, write, read)
        listed = {part: tokens[part] * rate for part, rate in zip(PARTS, rates, strict=True)}
    cost, whole = request.usage.cost or 0.0, sum(listed.values())
    return (
        {part: cost * each / whole for part, each in listed.items()} if whole else {NOT_SPLIT: cost}
    )
