"""An audit in words, as one self-contained page, and as CSV.

It says where the money went, then the main finding, and then each cause with its remedy.
"""

import csv
import io
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import resources

import jinja2
from attrs import frozen

from addenda._util.text import no_formula
from addenda._util.wording import counted
from addenda.lab._audit._breaks import Cause
from addenda.lab._audit._results import Audit, Finding, Request, total
from addenda.lab._audit._rewrites import Rewrite
from addenda.lab._audit._spending import Spending, spending, spending_by
from addenda.lab._audit._what_if import Change, about_unpriced, outcome_of

FORMAT = 1
_MOST_BARS, _MOST_LISTED, _MOST_ROWS = 2000, 200, 100
_COLUMNS = ("format", "place", "conversation", "model", "time", "counted", "input", "read")
_MORE_COLUMNS = ("written", "output", "dollars", "cause", "lost_tokens", "lost_dollars", "path")

_MOST = 0.8  # the share of misses that must have something, for it to be what they have in common
_LEAST_SAVING = 0.0001  # dollars
_FEWEST_REWRITES = 2
_FEWEST = 3  # the fewest misses among which a likeness means anything
_LOOK_CLOSER = "Put `addenda cache record` in front of the agent, to see which bytes differ."
_AT_THE_START = (
    "So look for what changes at the very start of the prompt{when}: a clock in the system prompt, "
    "tools in another order, or a restart that builds either anew. " + _LOOK_CLOSER
)
_NOT_THE_AGENT = (
    "Nothing in the requests accounts for that, so the cause is at the server: it evicted the "
    "entry, or a gateway sent the request to another machine or account."
)
_REMEDIES: dict[Cause, str] = {
    "timestamp": "Move the time into the newest message, or state it once and keep it.",
    "random id": "Move the id into the newest message, or out of the prompt.",
    "tool order": "Send the tools in a fixed order.",
    "key order": "Write schemas and arguments with their keys in a fixed order.",
    "dropped reasoning": "Send earlier reasoning back as it came.",
    "edited history": "Append corrections, and rewrite old messages seldom and many at once.",
    "changed model": "Each model has its own cache, so switch when the prompt is short.",
    "changed tools": "Declare all tools from the start, and say in a message which are allowed.",
    "changed system prompt": "Keep the system prompt fixed, and put what changes in messages.",
    "changed setting": "Choose the level of reasoning once, or change it when the prompt is short.",
    "missing marker": "Put `cache_control` on the system prompt and on the newest message.",
    "expired": "A longer lifetime, or renewals of the cache, would have kept it, at a price.",
    "compaction": "That is a compaction's price; `cache compare` prices other thresholds.",
    "unexplained": _LOOK_CLOSER,
}

# In words.


@frozen
class Share:
    """All the findings of one cause."""

    cause: Cause
    findings: tuple[Finding, ...]  # worst first
    remedy: str

    @property
    def loss(self) -> str:
        return loss_of(self.findings)


def shares(report: Audit) -> list[Share]:
    by_cause = defaultdict[Cause, list[Finding]](list)
    for finding in worst_first(report):
        by_cause[finding.broken.cause].append(finding)
    found = [Share(cause, tuple(its), _remedy(report, cause)) for cause, its in by_cause.items()]
    weigh = _weigher(report)
    return sorted(found, key=lambda share: sum(map(weigh, share.findings)), reverse=True)


def _remedy(report: Audit, cause: Cause) -> str:
    if cause == "unexplained":
        return _in_common(report)
    if cause != "expired" or not (paid := outcome_of(report, Change()).dollars):
        return _REMEDIES[cause]
    outcomes = (outcome_of(report, change) for change in (Change(ttl=3600), Change(keep_warm=True)))
    best = min(outcomes, key=lambda outcome: outcome.dollars or 0.0)
    if (saved := paid - (best.dollars or 0.0)) < _LEAST_SAVING:
        return "By simulation, neither a longer lifetime nor renewals of the cache would have paid."
    return f"By simulation, {best.settings} would have saved {money(saved)}."


def worst_first(report: Audit) -> list[Finding]:
    return sorted(report.findings, key=_weigher(report), reverse=True)


def _weigher(report: Audit) -> Callable[[Finding], float]:
    """Choose how to rank findings: by dollars, or by tokens if the cost is unknown or zero."""
    if report.cost:
        return lambda finding: finding.cost or 0.0
    return lambda finding: finding.broken.tokens


def headline(report: Audit) -> str:
    if not report.findings:
        return f"Nothing was lost that a cache could have served. {bill(report)}".strip()
    worst = shares(report)[0]
    why = (
        "for no reason that the log states" if worst.cause == "unexplained" else f"({worst.cause})"
    )
    requests = counted(len(worst.findings), "request")
    return f"{requests} lost the cache {why}: {worst.loss}. {worst.remedy}"


def bill(report: Audit) -> str:
    """The least that could have been paid, and the hit rate. Empty for a log without counts."""
    if not any(request.counted for request in report.series):
        return ""
    if all(request.usage.cache_read is None for request in report.series if request.counted):
        served = "The server did not say what its cache served."
    else:
        served = f"The cache served {report.hit_rate:.1%} of the prompts' tokens."
    if not report.paid or report.cost is None:
        return served
    least = money(report.paid - report.cost)
    return f"With no miss, the bill would have been {least}. {served}" if report.cost else served


def loss_of(findings: tuple[Finding, ...]) -> str:
    tokens = counted(sum(finding.broken.tokens for finding in findings), "token")
    cost = total(finding.cost for finding in findings)
    return f"about {tokens} lost" + ("" if cost is None else f" ({money(cost)})")


def money(dollars: float) -> str:
    if 0 < dollars < 0.0001:
        return "under $0.0001"
    return f"${dollars:,.2f}" if dollars >= 1 else f"${dollars:,.4f}"


def remarks(report: Audit) -> Iterator[str]:
    yield from report.notes
    if report.cost is None or spending(report).unpriced:
        yield about_unpriced(report)
    if estimated := sum(not request.counted for request in report.series):
        where = (
            "so there is no bill" if estimated == len(report.series) else "which the sums leave out"
        )
        yield f"The log has no counts for {counted(estimated, 'request')}, {where}."
    if not report.compared and not report.findings:
        yield "No request continues another, so nothing was compared."
    if uncounted := report.requests - len(report.series):
        yield f"{counted(uncounted, 'request')} ended before the provider sent any counts."
    yield from about_skipped(report)


def about_skipped(report: Audit) -> Iterator[str]:
    for why, count in report.skipped.items():
        where = f"{'the first is ' * (count > 1)}{report.first_skipped.get(why)}"
        yield f"Skipped {count:,} ({where}): {why}."


@frozen
class Table:
    """Texts in rows, the first of which has the headings."""

    rows: list[list[str]]
    more: int  # rows that are left out


def where_it_went(report: Audit) -> str:
    """The bill and its parts, the largest first. Empty for a log without counts."""
    whole = spending(report)
    if whole.total:
        parts = sorted(whole.dollars.items(), key=lambda pair: -pair[1])
        said = (f"{part} {money(cost)} ({cost / whole.total:.0%})" for part, cost in parts if cost)
        unknown = whole.unpriced + len(report.series) - whole.requests
        but = f", without {counted(unknown, 'request')} of no known price" * bool(unknown)
        return f"Paid {money(whole.total)}{but}: {', '.join(said)}."
    said = (f"{part} {tokens:,}" for part, tokens in whole.tokens.items() if tokens)
    return f"Tokens used: {', '.join(said)}." if whole.requests else ""


def tables(report: Audit, most: int | None) -> list[Table]:
    """The bill by session, model and day; in tokens, if nothing has a price."""
    whole, found = spending(report), []
    parts = [
        part for part, amount in (whole.dollars if whole.total else whole.tokens).items() if amount
    ]
    places = 2 if whole.total >= 1 else 4

    def cells(row: Spending) -> list[str]:
        if not whole.total:
            return [f"{n:,}" for n in (sum(row.tokens.values()), *(row.tokens[p] for p in parts))]
        if row.unpriced == row.requests:
            return ["unknown", *[""] * len(parts)]
        return [f"${n:,.{places}f}" for n in (row.total, *(row.dollars[p] for p in parts))]

    for group, rows in spending_by(report).items() if whole.requests else ():
        shown = rows[-(most or 0) :] if group == "day" else rows[:most]
        body = [[row.name, f"{row.requests:,}", *cells(row)] for row in shown]
        found.append(Table([[group, "requests", "in all", *parts], *body], len(rows) - len(shown)))
    return found


@frozen
class AboutDeltas:
    """The part that a log's prompts write again and again, and what deltas would have saved."""

    part: Rewrite | None
    saved_tokens: int  # that no cache served
    saved_dollars: float | None
    text: str


def about_deltas(report: Audit) -> AboutDeltas | None:
    """None for a log that does not hold its prompts."""
    if not any(request.has_body and request.earlier is not None for request in report.series):
        return None
    parts = [request.rewrite for request in report.series if request.rewrite]
    if len(parts) < _FEWEST_REWRITES:
        text = "Deltas would save nothing: no part of the prompt is written again and again."
        return AboutDeltas(None, 0, 0.0, text)
    real, ours = outcome_of(report, Change()), outcome_of(report, Change(deltas=True))
    part, tokens = max(reversed(parts), key=lambda each: each.tokens), real.uncached - ours.uncached
    dollars = real.dollars - (ours.dollars or 0) if real.dollars else None
    text = f"{counted(len(parts), 'request')} wrote a part of about {part.tokens:,} "
    text += f"tokens again, as at {part.path}. "
    if (tokens if dollars is None else dollars) <= 0:
        return AboutDeltas(
            part, tokens, dollars, f"{text}Deltas would save nothing, by simulation."
        )
    of_bill = (
        f", and save {money(dollars)} of {money(real.dollars)}" if dollars and real.dollars else ""
    )
    text += f"By simulation, deltas would leave {ours.uncached:,} uncached tokens"
    text += f" of {real.uncached:,}{of_bill}. "
    adapters = report.framework or "pydantic_ai, .langchain or .openai_agents"
    own_loop = "" if report.framework else ", and addenda.Tracker to a loop of your own"
    text += f"LiveState in addenda.adapters.{adapters} adds them in one line{own_loop}."
    return AboutDeltas(part, tokens, dollars, text)


def _in_common(report: Audit) -> str:
    """What the unexplained misses share, and where that points."""
    followers = [r for r in report.series if r.earlier is not None and r.counted]
    missed = [
        request
        for request in followers
        if request.finding is not None
        and report.findings[request.finding].broken.cause == "unexplained"
    ]

    def most(holds: Iterable[bool]) -> int:
        number = sum(holds)
        return number if number >= _MOST * len(missed) else 0

    def before(request: Request) -> Request:
        return report.series[request.earlier or 0]

    if all(request.has_body for request in missed):
        return _NOT_THE_AGENT
    if len(missed) < _FEWEST:
        return _LOOK_CLOSER
    facts, when = [], ""
    for mark in ("user message", "new version"):
        usual = sum(mark in request.after for request in followers) / len(followers)
        number = sum(mark in request.after for request in missed)
        if number / len(missed) > max(0.5, 2 * usual):
            facts.append(f"{number:,} came first after a {mark}, as {usual:.0%} of all requests do")
            when = " between turns"
    if cold := most(not request.usage.cache_read for request in missed):
        facts.append(f"{cold:,} read nothing, not even the system prompt")
    if number := most((r.usage.input or 0) < (before(r).usage.input or 0) for r in missed):
        facts.append(f"{number:,} were shorter than the request before, so something was removed")
    pauses = [request.pause for request in missed if request.pause is not None]
    if pauses:
        facts.append(f"the median pause before one was {statistics.median(pauses):,.0f} s")
    advice = _AT_THE_START.format(when=when) if cold else _LOOK_CLOSER
    return f"What they have in common: {'; '.join(facts)}. {advice}" if facts else advice


# As a page and as CSV.


@frozen
class _Bar:
    request: Request
    parts: dict[str, int]  # tokens, from the bottom up
    cause: str | None


def as_page(report: Audit, name: str) -> str:
    source = resources.files("addenda.lab._audit").joinpath("page.html").read_text("utf-8")
    each = math.ceil(len(report.series) / _MOST_BARS)
    runs = (report.series[n : n + each] for n in range(0, len(report.series), each))
    bars = [_bar(report, run) for run in runs]
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(
        name=name,
        report=report,
        words={f.__name__: f for f in (bill, headline, loss_of, remarks, shares, where_it_went)},
        tables=tables(report, _MOST_ROWS),
        deltas=about_deltas(report),
        bars=bars,
        each=each,
        top=max(request.usage.input or 0 for request in report.series) or 1,
        listed=worst_first(report)[:_MOST_LISTED],
        is_estimated=not all(request.counted for request in report.series),
    )


def as_csv(report: Audit) -> str:
    """Render an audit as CSV, with a row for each request."""
    writer = csv.writer(out := io.StringIO(), lineterminator="\n")
    writer.writerow([*_COLUMNS, *_MORE_COLUMNS])
    for request in report.series:
        usage, found = request.usage, request.finding
        row: list[object] = [FORMAT, request.place, request.conversation, request.model]
        row += [request.time, request.counted, usage.input, usage.cache_read, usage.cache_write]
        row += [usage.output, usage.cost]
        if found is not None:
            broken = report.findings[found].broken
            row += [broken.cause, broken.tokens, report.findings[found].cost, broken.path]
        writer.writerow(map(no_formula, row + [None] * 4 * (found is None)))
    return out.getvalue()


def _bar(report: Audit, run: Sequence[Request]) -> _Bar:
    """Make one bar for a run of requests, from the one with the most uncached tokens."""
    request = max(run, key=lambda r: (r.usage.input or 0) - (r.usage.cache_read or 0))
    read, written = request.usage.cache_read or 0, request.usage.cache_write or 0
    parts = {"read": read, "written": written, "fresh": (request.usage.input or 0) - read - written}
    cause = None if request.finding is None else report.findings[request.finding].broken.cause
    return _Bar(request, parts, cause)
