"""A comparison as tables of text, which the terminal and the page share, and as CSV."""

import csv
import io
import statistics
from collections.abc import Iterable, Iterator, Sequence

import attrs
from attrs import evolve, frozen

from addenda._util.text import no_formula
from addenda.lab._cache._findings import listed
from addenda.lab._cache._live import Measurement, Trial
from addenda.lab._cache._results import Comparison, Conditions, Row, groups, varied

FORMAT = 1
_FIGURES = ("tokens", "cached", "written", "computed", "hit_rate", "cost", "dollars", "relative")


@frozen
class Table:
    """Figures as text, ready for the terminal or the page."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    best: frozenset[tuple[int, int]] = frozenset()  # cells, by row and column


def tables(comparison: Comparison, live: Measurement | None = None) -> Iterator[Table]:
    recorded, swept = groups(comparison, swept=False), groups(comparison, swept=True)
    sweeps = [[rows for rows in swept if rows[0].cache == arms[0].cache] for arms in recorded]
    names = [row.strategy for row in recorded[0]]
    if swept and len(names) == 1:
        for_each = zip(recorded, sweeps, strict=True)
        yield from _merged(
            _one_arm([first, *(row for (row,) in rest)]) for (first,), rest in for_each
        )
    else:
        yield from _merged(map(_arms, recorded))
        yield from _merged(map(_swept_arms, filter(None, sweeps)))
    if live:
        yield Table(
            f"Measured on {live.model}",
            ("strategy", "requests", "computed", "cached", "predicted", "off by", "first token"),
            [_measured([t for t in live.trials if t.strategy == name]) for name in names],
        )


def as_csv(comparison: Comparison, live: Measurement | None = None) -> str:
    swept = tuple(attrs.fields_dict(Conditions))
    extra = ("folds", "predicted_cached", "first_token_seconds")
    out = io.StringIO()
    columns = ("format", "source", "cache", "strategy", *swept, *_FIGURES, *extra)
    writer = csv.DictWriter(out, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    lines = [
        {"source": "simulated", **attrs.asdict(row, recurse=False), **varied(row.conditions)}
        for row in comparison.rows
    ]
    for trial in live.trials if live else ():
        usage = trial.usage
        lines.append(
            {"source": "measured", "cache": live and live.model, "strategy": trial.strategy}
            | {"tokens": usage.input, "cached": usage.cache_read, "written": usage.cache_write}
            | {"computed": trial.computed, "dollars": usage.cost}
            | {"predicted_cached": trial.predicted_cached, "first_token_seconds": _wait(trial)}
        )
    for line in lines:
        writer.writerow({"format": FORMAT} | {key: no_formula(v) for key, v in line.items()})
    return out.getvalue()


def _merged(by_cache: Iterable[tuple[str, Table]]) -> Iterator[Table]:
    """Caches that give the same figures share a table."""
    pairs = list(by_cache)
    for index, (_, table) in enumerate(pairs):
        if all(table != earlier for _, earlier in pairs[:index]):
            caches = listed(cache for cache, its in pairs if its == table)
            yield evolve(table, title=f"Simulated on {caches}{table.title}")


def _arms(rows: list[Row]) -> tuple[str, Table]:
    return rows[0].cache, Table(
        "",
        ("strategy", "tokens", "computed", "hit rate", _cost_heading(rows[0]), "relative"),
        [(row.strategy, f"{row.tokens:,}", *_cells(row, rows[0])) for row in rows],
        best=frozenset((index, 4) for index in _cheapest(rows)),
    )


def _one_arm(rows: list[Row]) -> tuple[str, Table]:
    return rows[0].cache, Table(
        f": {rows[0].strategy}",
        ("conditions", "folds", "computed", "hit rate", _cost_heading(rows[0]), "relative"),
        [(str(row.conditions), f"{row.folds:,}", *_cells(row, rows[0])) for row in rows],
        best=frozenset((index, 4) for index in _cheapest(rows)),
    )


def _swept_arms(swept: list[list[Row]]) -> tuple[str, Table]:
    first = swept[0][0]
    return first.cache, Table(
        f", swept: {first.strategy}'s {_cost_heading(first)}, and the others' relative to it",
        ("conditions", *(row.strategy for row in swept[0])),
        [
            (str(rows[0].conditions), _cost(rows[0]), *(f"{r.relative:.2f}x" for r in rows[1:]))
            for rows in swept
        ],
        best=frozenset((n, i + 1) for n, rows in enumerate(swept) for i in _cheapest(rows)),
    )


def _cheapest(rows: list[Row]) -> list[int]:
    least = min(row.cost for row in rows)
    return [index for index, row in enumerate(rows) if row.cost == least]


def _cost_heading(row: Row) -> str:
    return "cost in tokens" if row.dollars is None else "cost in $"


def _cost(row: Row) -> str:
    return f"{row.cost:,.0f}" if row.dollars is None else f"{row.dollars:,.4f}"


def _cells(row: Row, first: Row) -> tuple[str, ...]:
    return (f"{row.computed:,}", f"{row.hit_rate:.1%}", _cost(row), f"{row.cost / first.cost:.2f}x")


def _wait(trial: Trial) -> float | None:
    waits = trial.first_token_seconds
    return round(statistics.mean(waits), 4) if waits else None


def _measured(trials: list[Trial]) -> tuple[str, ...]:
    cached = [trial.usage.cache_read for trial in trials]
    predicted = [trial.predicted_cached for trial in trials]
    errors = [100 * (p - c) / c if c else None for p, c in zip(predicted, cached, strict=True)]
    return (
        trials[0].strategy,
        _spread([len(trial.reported) for trial in trials]),
        _spread([trial.computed for trial in trials]),
        _spread(cached),
        _spread(predicted),
        _spread(errors, "z.2f", "%"),
        _spread([_wait(trial) for trial in trials], ".2f", " s"),
    )


def _spread(values: Sequence[float | None], form: str = ",.0f", unit: str = "") -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "unknown"
    spread = f" ± {statistics.stdev(known):{form}}" if len(known) > 1 else ""
    return f"{statistics.mean(known):{form}}{spread}{unit}"
