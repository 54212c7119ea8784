"""An audit as one self-contained page, and as CSV."""

import csv
import io
import math
from collections.abc import Sequence
from importlib import resources

import jinja2
from attrs import frozen

from addenda._util.text import no_formula
from addenda.lab._audit import _explaining as words
from addenda.lab._audit._results import Audit, Request

FORMAT = 1
_MOST_BARS, _MOST_LISTED = 2000, 200
_COLUMNS = ("format", "place", "conversation", "model", "time", "counted", "input", "read")
_MORE_COLUMNS = ("written", "output", "dollars", "cause", "lost_tokens", "lost_dollars", "path")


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
        words=words,
        bars=bars,
        each=each,
        top=max(request.usage.input or 0 for request in report.series) or 1,
        listed=words.worst_first(report)[:_MOST_LISTED],
        is_estimated=not all(request.counted for request in report.series),
    )


def as_csv(report: Audit) -> str:
    """A row for each request."""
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
    """Of several requests, the one of which the cache served least stands for all."""
    request = max(run, key=lambda r: (r.usage.input or 0) - (r.usage.cache_read or 0))
    read, written = request.usage.cache_read or 0, request.usage.cache_write or 0
    parts = {"read": read, "written": written, "fresh": (request.usage.input or 0) - read - written}
    cause = None if request.finding is None else report.findings[request.finding].broken.cause
    return _Bar(request, parts, cause)
