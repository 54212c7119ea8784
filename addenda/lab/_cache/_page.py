"""A comparison as one self-contained page."""

import itertools
from collections.abc import Iterator
from importlib import resources

from attrs import evolve

from addenda.lab._cache._charts import line_chart
from addenda.lab._cache._compare import Comparison, Row
from addenda.lab._cache._live import Measurement
from addenda.lab._cache._report import basis, findings, tables

_MOST_SWEEP_CHARTS = 48
_AXES = {
    "ttl": "an entry's lifetime, in seconds",
    "pause": "seconds between requests",
    "fold": "fold threshold, in tokens",
    "state": "the state's size, in tokens",
    "churn": "share of the state that changes at each step",
}


def as_page(comparison: Comparison, live: Measurement | None = None, command: str = "") -> str:
    import jinja2

    source = resources.files("addenda.lab._cache").joinpath("page.html").read_text("utf-8")
    sections = {
        "Measured": list(live_charts(live)) if live else [],
        "Simulated, as recorded": list(_running_charts(comparison)),
        "Simulated sweeps": list(itertools.islice(sweep_charts(comparison), _MOST_SWEEP_CHARTS)),
    }
    template = jinja2.Environment(autoescape=True).from_string(source)
    return template.render(
        comparison=comparison,
        sections=sections,
        tables=tables(comparison, live),
        findings=findings(comparison, live),
        basis=basis(comparison, live),
        command=command,
    )


def live_charts(live: Measurement) -> Iterator[str]:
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


def sweep_charts(comparison: Comparison) -> Iterator[str]:
    """Along the first swept condition, one chart for each cache and each value of the others."""
    charts: dict[str, list[list[Row]]] = {}
    for rows in comparison.groups()[len(comparison.caches) :]:
        rest = evolve(rows[0].conditions, **{comparison.swept[0]: None})
        charts.setdefault(rows[0].cache + (f", {rest}" if rest.set else ""), []).append(rows)
    for name, points in charts.items():
        along = comparison.swept[0]
        xs = [rows[0].conditions.set[along] for rows in points]
        series = {arm[0].strategy: [row.cost for row in arm] for arm in zip(*points, strict=True)}
        yield line_chart(f"{name}: simulated cost in fresh tokens", _AXES[along], xs, series)


def _running_charts(comparison: Comparison) -> Iterator[str]:
    for rows in comparison.groups()[: len(comparison.caches)]:
        title = f"{rows[0].cache}: simulated cost so far, in fresh tokens"
        series = {row.strategy: row.running_cost for row in rows}
        yield line_chart(title, "request", range(1, comparison.requests + 1), series)
