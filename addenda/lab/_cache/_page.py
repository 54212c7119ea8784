"""A comparison as one self-contained page, with its charts.

The charts are SVG, drawn at a phone's width so that their text is never shrunk.
"""

import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from importlib import resources

import jinja2
from attrs import evolve

from addenda._util.wording import listed
from addenda.lab._cache._compare import Comparison, Row, groups, varied
from addenda.lab._cache._live import Measurement
from addenda.lab._cache._report import answers, basis, findings, key, tables

_AXES = {
    "ttl": "an entry's lifetime, in seconds",
    "pause": "seconds between requests",
    "fold": "fold threshold, in tokens",
    "state": "the state's size, in tokens",
    "churn": "share of the state that changes at each step",
}

_WIDTH, _LEFT, _RIGHT, _PLOT, _LINE = 340, 54, 310, 170, 17  # pixels
_LETTERS = 38  # in a line of a title or a label
_COLOURS = ("#2f81f7", "#e5534b", "#c69026", "#2da44e", "#a371f7", "#db61a2", "#1b9aaa", "#8b949e")
_STYLE = (
    ".chart{font:12px system-ui,sans-serif;fill:#57606a}.chart .paper{fill:#fff}"
    ".chart .head{font-size:13px;font-weight:600;fill:#1f2328}.chart line{stroke:#8884}"
    "@media(prefers-color-scheme:dark){.chart{fill:#9da7b1}.chart .paper{fill:#161b22}"
    ".chart .head{fill:#e6edf3}}"
)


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
        answers=answers(comparison, live),
        key=key(comparison),
        findings=findings(comparison, live),
        basis=basis(comparison, live),
        command=command,
    )


def _live_charts(live: Measurement) -> Iterator[str]:
    """Chart the measured tokens of each arm's last repeat."""
    series = {
        trial.strategy: list(
            itertools.accumulate((u.input or 0) - (u.cache_read or 0) for u in trial.reported)
        )
        for trial in live.trials
        if trial.computed is not None and trial.reported
    }
    if series:
        requests = range(1, max(map(len, series.values())) + 1)
        yield line_chart("Prompt tokens computed so far, measured", "request", requests, series)


def _sweep_charts(comparison: Comparison) -> Iterator[str]:
    """Chart the cost along one swept condition.

    Each line is an arm or, if there is only one arm, a value of the other conditions.
    """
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
    """Chart the cost so far at each request. Caches that give the same lines share a chart."""
    charts: dict[tuple[object, ...], list[list[Row]]] = {}
    for rows in groups(comparison, swept=False):
        charts.setdefault(tuple((r.dollars, r.running_cost) for r in rows), []).append(rows)
    for alike in charts.values():
        rows = alike[0]
        each = rows[0].dollars / rows[0].cost if rows[0].dollars else 1
        caches = listed([its[0].cache for its in alike], "and")
        title = f"{caches}: cost so far, in {_unit(rows[0])}"
        series = {row.strategy: [cost * each for cost in row.running_cost] for row in rows}
        yield line_chart(title, "request", range(1, comparison.requests + 1), series)


def _unit(row: Row) -> str:
    return "dollars" if row.dollars else "fresh tokens"


# Drawing.


def line_chart(
    title: str, x_name: str, xs: Sequence[float], series: Mapping[str, Sequence[float]]
) -> str:
    """Draw each series as a line over evenly spaced `xs`, on a scale that starts at zero."""
    ticks = _ticks(max(value for line in series.values() for value in line) or 1)
    heading = textwrap.wrap(title, _LETTERS)
    bottom = 24 + _LINE * len(heading) + _PLOT

    def x(index: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * index / max(len(xs) - 1, 1), 1)

    def y(value: float) -> float:
        return round(bottom - _PLOT * value / ticks[-1], 1)

    parts = [_text(14, 24 + _LINE * n, words, 'class="head"') for n, words in enumerate(heading)]
    parts.append(_text((_LEFT + _RIGHT) / 2, bottom + 35, x_name, 'text-anchor="middle"'))
    for tick in ticks:
        parts.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>')
        parts.append(_text(_LEFT - 6, y(tick) + 4, _short(tick), 'text-anchor="end"'))
    every = 1 if len(xs) <= 6 else round(_ticks(len(xs))[1])
    for index in range(every - 1, len(xs), every):
        parts.append(_text(x(index), bottom + 18, f"{xs[index]:,.10g}", 'text-anchor="middle"'))
    colours, label_y = dict(zip(series, itertools.cycle(_COLOURS))), bottom + 42
    for name, line in sorted(series.items(), key=lambda item: -item[1][-1]):
        points = " ".join(f"{x(index)},{y(value)}" for index, value in enumerate(line))
        colour = colours[name]
        parts += [
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>',
            f'<circle cx="{x(len(line) - 1)}" cy="{y(line[-1])}" r="3" fill="{colour}"/>',
            f'<circle cx="19" cy="{label_y + _LINE - 4}" r="4" fill="{colour}"/>',
            _text(_WIDTH - 14, label_y + _LINE, _short(line[-1]), 'text-anchor="end"'),
        ]
        for words in textwrap.wrap(name, _LETTERS):
            parts.append(_text(30, label_y := label_y + _LINE, words, 'class="name"'))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" class="chart" role="img" '
        f'viewBox="0 0 {_WIDTH} {label_y + 14}" aria-label="{escape(title)}">'
        f'<style>{_STYLE}</style><rect class="paper" width="100%" height="100%" rx="8"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x}" y="{round(y, 1)}" {attributes}>{escape(text)}</text>'


def _ticks(most: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(power * n for n in (1, 2, 5, 10) if power * n * 5 >= most * 0.999)
    return [step * n for n in range(math.ceil(most / step) + 1)]


def _short(value: float) -> str:
    size, unit = (1e6, "M") if value >= 999_500 else (1e3, "k") if value >= 999.5 else (1, "")
    return f"{value / size:.3g}{unit}"
