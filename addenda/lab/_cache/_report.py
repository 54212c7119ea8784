"""A comparison as tables of text, which the terminal and the page share, and as CSV."""

import csv
import io
import statistics
from collections.abc import Iterator, Sequence

import attrs
from attrs import frozen

from addenda.lab._cache._compare import Comparison, Conditions, Row
from addenda.lab._cache._live import Measurement, Trial

FORMAT = 1
_FIGURES = ("tokens", "cached", "written", "computed", "hit_rate", "cost", "dollars", "relative")


@frozen
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    best: frozenset[tuple[int, int]] = frozenset()  # cells, by row and column


def tables(comparison: Comparison, live: Measurement | None = None) -> Iterator[Table]:
    groups = comparison.groups()
    for rows in groups[: len(comparison.caches)]:
        yield Table(
            f"Simulated {rows[0].cache} cache",
            ("strategy", "tokens", "computed", "hit rate", "cost", "relative"),
            [_cells(row) for row in rows],
            best=frozenset((index, 5) for index in _cheapest(rows)),
        )
    for rules in comparison.caches if comparison.swept else ():
        swept = [rows for rows in groups[len(comparison.caches) :] if rows[0].cache == rules.name]
        first, *others = (row.strategy for row in swept[0])
        yield Table(
            f"Simulated {rules.name} cache, swept: the cost of {first}, and others relative to it",
            ("conditions", first, *others),
            [
                (str(rows[0].conditions), _cost(rows[0]), *(f"{r.relative:.2f}x" for r in rows[1:]))
                for rows in swept
            ],
            best=frozenset((n, i + 1) for n, rows in enumerate(swept) for i in _cheapest(rows)),
        )
    if live:
        names = dict.fromkeys(row.strategy for row in groups[0])
        yield Table(
            f"Measured on {live.model}",
            ("strategy", "requests", "computed", "cached", "predicted", "off by", "first token"),
            [_measured([t for t in live.trials if t.strategy == name]) for name in names],
        )


def findings(comparison: Comparison, live: Measurement | None = None) -> Iterator[str]:
    losses = comparison.losses()
    for ours, best in losses[:8]:
        yield (
            f"{ours.strategy} does not win on {ours.cache}, {ours.conditions}: {best.strategy} "
            f"costs {1 - best.cost / ours.cost:.1%} less."
        )
    if losses[8:]:
        yield f"It also loses in {len(losses) - 8} more of the {len(comparison.groups())} cases."
    for even in comparison.break_evens:
        pays = f"pays after {even.requests:,} more requests" if even.requests else "never pays"
        yield f"On {even.cache}, a fold now would free {even.tokens_freed:,} tokens, and {pays}."
    for trial in live.trials if live else ():
        if trial.error:
            yield f"{trial.strategy} stopped after {len(trial.reported)} requests: {trial.error}"


def basis(comparison: Comparison, live: Measurement | None = None) -> Iterator[str]:
    yield f"addenda {comparison.version}; tokens counted by {comparison.tokenizer}."
    yield "Where a cache has no price, cost is in tokens computed."
    yield from comparison.assumptions
    yield from (f"{rules}." for rules in comparison.caches)
    if live:
        yield (
            f"Measured arms ran in a shuffled order, without pauses or reasoning, with markers "
            f"where the wire puts them. They were predicted with the "
            f"{live.rules.name} rules and {live.tokenizer}. "
            "Figures are means over repeats, with their standard deviation."
        )


def as_csv(comparison: Comparison, live: Measurement | None = None) -> str:
    swept = tuple(attrs.fields_dict(Conditions))
    extra = ("folds", "predicted_cached", "first_token_seconds")
    out = io.StringIO()
    columns = ("format", "source", "cache", "strategy", *swept, *_FIGURES, *extra)
    writer = csv.DictWriter(out, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    lines = [
        {"source": "simulated", **attrs.asdict(row, recurse=False), **row.conditions.set}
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
        writer.writerow({"format": FORMAT} | {key: _no_formula(v) for key, v in line.items()})
    return out.getvalue()


def _no_formula(value: object) -> object:
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value


def _cheapest(rows: list[Row]) -> list[int]:
    least = min(row.cost for row in rows)
    return [index for index, row in enumerate(rows) if row.cost == least]


def _cost(row: Row) -> str:
    return f"{row.cost:,.0f}" if row.dollars is None else f"${row.dollars:,.4f}"


def _cells(row: Row) -> tuple[str, ...]:
    counts = (f"{row.tokens:,}", f"{row.computed:,}", f"{row.hit_rate:.1%}")
    return (row.strategy, *counts, _cost(row), f"{row.relative:.2f}x")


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
