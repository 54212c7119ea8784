"""A comparison as one self-contained page."""

import itertools
from collections.abc import Iterator
from importlib import resources

import jinja2
from attrs import evolve

from addenda.lab._cache._charts import line_chart
from addenda.lab._cache._findings import answers, basis, findings, key, listed
from addenda.lab._cache._live import Measurement
from addenda.lab._cache._report import tables
from addenda.lab._cache._results import Comparison, Row, groups, varied

_AXES = {
    "ttl": "an entry's lifetime, in seconds",
    "pause": "seconds between requests",
    "fold": "fold threshold, in tokens",
    "state": "the state's size, in tokens",
    "churn": "share of the state that changes at each step",
}


def as_page(comparison: Comparison, live: Measurement | None = None, command: str = "") -> str:
    source = resources.files("addenda.lab._cache").joinpath("page.html").read_text("utf-8")
    sections = {
        "Measured": list(_live_charts(live)) if live else [],
        "Simulated, as recorded": list(_running_charts(comparison)),
        "Simulated sweeps": list(_sweep_charts(comparison)),
    }
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(
        comparison=comparison,
        sections=sections,
        tables=tables(comparison, live),
        answers=answers(comparison),
        key=key(comparison),
        findings=findings(comparison, live),
        basis=basis(comparison, live),
        command=command,
    )


def _live_charts(live: Measurement) -> Iterator[str]:
    """Of each arm's last repeat."""
    series = {
        trial.strategy: list(
            itertools.accumulate((u.input or 0) - (u.cache_read or 0) for u in trial.reported)
        )
        for trial in live.trials
        if trial.computed is not None
    }
    if series:
        requests = range(1, max(map(len, series.values())) + 1)
        yield line_chart("Prompt tokens computed so far, measured", "request", requests, series)


def _sweep_charts(comparison: Comparison) -> Iterator[str]:
    """Along one condition. A line is an arm or, if there is only one, a value of the others."""
    along = next((name for name in comparison.swept if name != "ttl"), "ttl")
    charts: dict[str, dict[str, list[Row]]] = {}
    for rows in groups(comparison, swept=True):
        rest = evolve(rows[0].conditions, **{along: None})
        for row in rows:
            chart, line = row.cache, row.strategy
            if varied(rest):
                chart, line = (f"{chart}, {rest}", line) if rows[1:] else (chart, str(rest))
            charts.setdefault(chart, {}).setdefault(line, []).append(row)
    for name, lines in charts.items():
        first = next(iter(lines.values()))
        xs = [varied(row.conditions)[along] for row in first]
        series = {line: [row.dollars or row.cost for row in its] for line, its in lines.items()}
        yield line_chart(f"{name}: cost in {_unit(first[0])}", _AXES[along], xs, series)


def _running_charts(comparison: Comparison) -> Iterator[str]:
    """Caches that give the same lines share a chart."""
    charts: dict[tuple[object, ...], list[list[Row]]] = {}
    for rows in groups(comparison, swept=False):
        charts.setdefault(tuple((r.dollars, r.running_cost) for r in rows), []).append(rows)
    for alike in charts.values():
        rows = alike[0]
        each = rows[0].dollars / rows[0].cost if rows[0].dollars else 1
        title = f"{listed(its[0].cache for its in alike)}: cost so far, in {_unit(rows[0])}"
        series = {row.strategy: [cost * each for cost in row.running_cost] for row in rows}
        yield line_chart(title, "request", range(1, comparison.requests + 1), series)


def _unit(row: Row) -> str:
    return "dollars" if row.dollars else "tokens computed"
