"""A comparison in words, in tables, and as CSV.

The words give the answer first, then what else the comparison shows, then what it rests on. The
terminal and the page share the words and the tables.
"""

import csv
import io
import statistics
from collections.abc import Iterable, Iterator, Sequence

import attrs
from attrs import evolve, frozen

from addenda._util.text import no_formula
from addenda._util.wording import counted
from addenda.lab._cache._compare import Comparison, Conditions, Row, groups, varied
from addenda.lab._cache._live import Measurement, Trial
from addenda.lab._cache._recording import SWITCHES, arm_name
from addenda.lab._cache._strategies import OURS, STRATEGIES
from addenda.models._prices import lifetime_name

FORMAT = 1
_FIGURES = ("tokens", "cached", "written", "computed", "hit_rate", "cost", "dollars", "relative")
_MOST_LOSSES = 4

# In words.


def answers(comparison: Comparison) -> Iterator[str]:
    """Name, for each cache, the cheapest settings if swept, or else the cheapest strategy."""
    recorded = {rows[0].cache: rows for rows in groups(comparison, swept=False)}
    about = "cheapest"
    if comparison.cheapest:
        said = {row.cache: _settings(row, recorded[row.cache][0]) for row in comparison.cheapest}
        if any(len(rows) > 1 for rows in recorded.values()):  # another may be cheaper still
            about = f"cheapest settings for {comparison.cheapest[0].strategy}"
    else:
        said = {cache: _strategy(rows) for cache, rows in recorded.items() if len(rows) > 1}
    return (f"{about}: {words}, on {caches}" for caches, words in _merged_findings(said))


def findings(comparison: Comparison, live: Measurement | None = None) -> Iterator[str]:
    swept = groups(comparison, swept=True)
    pairs = (
        (row, min(rows, key=_cost_of)) for rows in swept for row in rows if row.strategy == OURS
    )
    losses = [(ours, best) for ours, best in pairs if best.cost < ours.cost]
    for ours, best in sorted(losses, key=lambda pair: pair[1].cost / pair[0].cost)[:_MOST_LOSSES]:
        yield (
            f"{ours.strategy} loses on {ours.cache}, {ours.conditions}: {best.strategy} "
            f"costs {1 - best.cost / ours.cost:.1%} less."
        )
    if losses[_MOST_LOSSES:]:
        yield f"In all it loses in {len(losses)} of the {len(swept)} swept cases."
    evens = {
        even.cache: f"would free {even.tokens_freed:,} tokens, and "
        + (f"pays after {even.requests:,} more requests" if even.requests else "never pays")
        for even in comparison.break_evens
    }
    yield from (f"On {caches}, a fold now {words}." for caches, words in _merged_findings(evens))
    for trial in live.trials if live else ():
        if trial.error:
            yield f"{trial.strategy} stopped after {len(trial.reported)} requests: {trial.error}"


def key(comparison: Comparison) -> dict[str, str]:
    """Describe each arm, which is a strategy with or without a switch, for the report's legend."""
    names = dict.fromkeys(row.strategy for row in comparison.rows)
    known: dict[str, object] = {arm_name(next(iter(names)), s): f for s, f in SWITCHES.items()}
    known |= STRATEGIES
    return {name: (known[name].__doc__ or "") if name in known else "Your own." for name in names}


def basis(comparison: Comparison, live: Measurement | None = None) -> Iterator[str]:
    yield f"addenda {comparison.version}; tokens counted by {comparison.tokenizer}."
    yield from comparison.assumptions
    yield from (f"{rules}." for rules in comparison.caches)
    if live:
        yield (
            f"Measured arms ran in a shuffled order, without pauses or reasoning, with markers "
            f"where the wire puts them. They were predicted with the "
            f"{live.rules.name} rules and {live.tokenizer}. "
            "Figures are means over repeats, with their standard deviation."
        )


def price(row: Row) -> str:
    return f"{row.cost:,.0f} tokens" if row.dollars is None else f"${row.dollars:,.4f}"


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last


def _settings(best: Row, recorded: Row) -> str:
    at = best.conditions
    if not varied(at):
        return f"as recorded ({price(best)})"
    flags = [] if at.ttl is None else [f"--cache-ttl {lifetime_name(at.ttl)}"]
    flags += [] if at.fold is None else [f"--fold-above {at.fold:.0f}"]
    folds = counted(best.folds, "fold")
    saving = f"{1 - best.cost / recorded.cost:.0%} less than as recorded"
    return f"{' '.join(flags)} ({price(best)}, {folds}, {saving})"


def _strategy(rows: list[Row]) -> str:
    best, *others = sorted(rows, key=_cost_of)
    spoiled = {arm_name(rows[0].strategy, switch) for switch in SWITCHES}
    rivals = [row for row in others if row.strategy not in spoiled] or others
    other = next((row for row in rivals if row.strategy == OURS), rivals[0])
    saving = f"{1 - best.cost / other.cost:.0%} less than {other.strategy}"
    return f"{best.strategy} ({price(best)}, {saving})"


def _cost_of(row: Row) -> float:
    return row.cost


def _merged_findings(by_cache: dict[str, str]) -> Iterator[tuple[str, str]]:
    for words in dict.fromkeys(by_cache.values()):
        yield listed(cache for cache, its in by_cache.items() if its == words), words


# As tables and as CSV.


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
    """Title each cache's table, and merge the tables that have the same figures."""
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
