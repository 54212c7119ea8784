"""The results of a comparison or a probe: in words, in tables, and as CSV.

The words give the answer first, then what else the figures show, then what they rest on. They are
computed from the rows that the tables show. The terminal and the page share both.
"""

import csv
import io
import json
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs
from attrs import evolve, frozen

from addenda import __version__
from addenda._util.figures import wilson_interval
from addenda._util.text import no_formula
from addenda._util.wording import counted, listed
from addenda.lab._cache._compare import Comparison, Row, groups, varied
from addenda.lab._cache._live import Measurement, Trial
from addenda.lab._cache._probe import Answer
from addenda.lab._cache._recording import SWITCHES, arm_name
from addenda.lab._cache._strategies import OURS, STRATEGIES
from addenda.models._prices import lifetime_name

FORMAT = 1
# The columns of the CSV files. Within a format, a new one goes at the end, and none moves.
_COMPARED = (
    "format source cache strategy ttl pause fold state churn tokens cached written computed "
    "hit_rate cost dollars relative folds predicted_cached first_token_seconds "
    "session requests lifetime rules tokenizer error version command"
)
_PROBED = (
    "format model strategy state trial deltas kind key expected reply verdict max_output_tokens "
    "version command"
)
_MOST_LOSSES = 4

# In words.

Case = list[Row]  # every arm, on one cache in one set of conditions


def answers(comparison: Comparison, live: Measurement | None = None) -> Iterator[str]:
    """Give the headlines: what was measured, how often addenda loses, and what is cheapest."""
    recorded, swept = groups(comparison, swept=False), groups(comparison, swept=True)
    has_rivals = len(recorded[0]) > 1
    yield from _measured_answer(live) if live else ()
    if has_rivals and len(recorded + swept) > 1:
        yield _score(recorded + swept)
    if comparison.cheapest:
        first = {case[0].cache: case[0] for case in recorded}
        said = {row.cache: _settings(row, first[row.cache]) for row in comparison.cheapest}
        about = f" settings for {comparison.cheapest[0].strategy}" if has_rivals else ""
    else:
        said = {case[0].cache: _strategy(case) for case in recorded if has_rivals}
        about = " as recorded" if swept else " in simulation" if live else ""
    yield from (f"cheapest{about}: {words}, on {caches}" for caches, words in _by_words(said))


def findings(comparison: Comparison, live: Measurement | None = None) -> Iterator[str]:
    """Say where addenda loses, when a fold would pay, and what stopped a live arm."""
    cases = groups(comparison, swept=False) + groups(comparison, swept=True)
    losses = sorted(filter(_is_lost, cases), key=lambda c: _best(c).cost / _ours(c).cost)
    for case in losses[:_MOST_LOSSES]:
        ours, best = _ours(case), _best(case)
        yield (
            f"{ours.strategy} loses on {ours.cache}, {ours.conditions}: "
            f"{best.strategy} costs {_less(best.cost, ours.cost)} it does."
        )
    if rest := losses[_MOST_LOSSES:]:
        yield f"It loses by less in {counted(len(rest), 'more case')}; the tables name each winner."
    evens = {
        even.cache: f"would free {even.tokens_freed:,} tokens, and "
        + (f"pays after {even.requests:,} more requests" if even.requests else "never pays")
        for even in comparison.break_evens
    }
    yield from (f"On {caches}, a fold now {words}." for caches, words in _by_words(evens))
    for trial in live.trials if live else ():
        if trial.error:
            yield f"{trial.strategy} stopped after {len(trial.reported)} requests: {trial.error}"


def probe_answer(given: Sequence[Answer]) -> Iterator[str]:
    """Give a probe's headlines: each depth at which another strategy was right more often."""
    verdicts, names = _verdicts(given), list(dict.fromkeys(answer.strategy for answer in given))
    ours = OURS if OURS in names else names[0]
    lost = False
    for (depth, name), its in verdicts.items():
        own = verdicts[depth, ours]
        if its["right"] > own["right"]:
            lost, is_clear = True, _interval(its)[0] > _interval(own)[1]
            yield (
                f"{ours} loses after {counted(depth, 'delta')}: {own['right']} of {own.total()} "
                f"right, against {its['right']} for {name}"
                + ("" if is_clear else "; the intervals overlap, so more --trials may differ")
            )
    if not lost:
        right = [answer.verdict == "right" for answer in given if answer.strategy == ours]
        others = ", and no other strategy more often at any depth" if names[1:] else ""
        yield f"{ours} was right {sum(right)} of {counted(len(right), 'time')}{others}"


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
    for rules, (row, *_) in zip(comparison.caches, groups(comparison, swept=False), strict=False):
        if row.lifetime and row.lifetime != rules.ttl:
            yield f"As recorded, entries on {rules.name} last {lifetime_name(row.lifetime)}."
    if live:
        yield (
            f"Measured arms ran in a shuffled order, without pauses or reasoning, with markers "
            f"where the wire puts them. They were predicted with the "
            f"{live.rules.name} rules and {live.tokenizer}. "
            "Figures are means over repeats, with their standard deviation."
        )


def _price(row: Row) -> str:
    return f"{row.cost:,.0f} tokens" if row.dollars is None else f"${row.dollars:,.4f}"


def _ours(case: Case) -> Row:
    """Find the row that the others are held against: addenda's, or else the first."""
    return next((row for row in case if row.strategy == OURS), case[0])


def _best(case: Case) -> Row:
    return min([_ours(case), *case], key=lambda row: row.cost)


def _is_lost(case: Case) -> bool:
    return _best(case) is not _ours(case)


def _score(cases: list[Case]) -> str:
    name, among = _ours(cases[0]).strategy, f"{len(cases)} simulated cases"
    if winners := Counter(_best(case).strategy for case in filter(_is_lost, cases)):
        to = listed([f"to {winner} in {n}" for winner, n in winners.most_common()], "and")
        return f"{name} loses in {winners.total()} of {among}: {to}"
    ties = sum(len(_cheapest(case)) > 1 for case in cases)
    return f"{name} is cheapest in all {among}" + (f", but ties in {ties}" if ties else "")


def _measured_answer(live: Measurement) -> Iterator[str]:
    """Rank the arms that every repeat finished, if the endpoint says what its cache served."""
    computed = {
        name: statistics.mean(trial.computed or 0 for trial in trials)
        for name, trials in _by_arm(live).items()
        if all(trial.computed is not None and not trial.error for trial in trials)
    }
    if len(computed) > 1:
        best, *others = sorted(computed, key=computed.__getitem__)
        other = OURS if OURS in others else others[0]
        margin = f"{computed[best]:,.0f}, {_less(computed[best], computed[other])} {other}"
        yield f"fewest tokens computed: {best} ({margin}), measured on {live.model}"


def _less(cost: float, other: float) -> str:
    """Word how `cost` compares with one that is no lower, as in "7% less than"."""
    if cost == other:
        return "the same as"
    share = 1 - cost / other
    figure = f"{share:.0%}" if 0.01 <= share <= 0.99 else f"{share:.2%}"
    return f"{figure if share >= 0.0001 else 'a trifle'} less than"


def _settings(best: Row, recorded: Row) -> str:
    at = best.conditions
    if not varied(at):
        return f"as recorded ({_price(best)})"
    flags = [] if at.ttl is None else [f"--cache-ttl {lifetime_name(at.ttl)}"]
    flags += [] if at.fold is None else [f"--fold-above {at.fold:.0f}"]
    folds, saving = counted(best.folds, "fold"), _less(best.cost, recorded.cost)
    return f"{' '.join(flags)} ({_price(best)}, {folds}, {saving} as recorded)"


def _strategy(case: Case) -> str:
    best = _best(case)
    others = sorted((row for row in case if row is not best), key=lambda row: row.cost)
    spoiled = {arm_name(case[0].strategy, switch) for switch in SWITCHES}
    rivals = [row for row in others if row.strategy not in spoiled] or others
    other = _ours(case) if _is_lost(case) else rivals[0]
    return f"{best.strategy} ({_price(best)}, {_less(best.cost, other.cost)} {other.strategy})"


def _by_words(by_cache: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    for words in dict.fromkeys(by_cache.values()):
        yield listed([cache for cache, its in by_cache.items() if its == words], "and"), words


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
    sweeps = [[case for case in recorded + swept if case[0].cache == r[0].cache] for r in recorded]
    if swept and len(recorded[0]) == 1:
        yield from _merged(_rows([row for (row,) in cases], one_arm=True) for cases in sweeps)
    else:
        yield from _merged(_rows(case, one_arm=False) for case in recorded)
        yield from _merged(_cases(cases) for cases in sweeps if cases[1:])
    if live:
        trials = _by_arm(live)
        yield Table(
            f"Measured on {live.model}",
            ("strategy", "requests", "computed", "cached", "predicted", "off by", "first token"),
            [_measured(trials[row.strategy]) for row in recorded[0] if row.strategy in trials],
        )


def probe_table(model: str, given: Sequence[Answer]) -> Table:
    rows = []
    for (depth, name), its in _verdicts(given).items():
        counts = (str(its[verdict]) for verdict in ("right", "stale", "other"))
        rows.append((name, str(depth), *counts, "{:.0%} to {:.0%}".format(*_interval(its))))
    title = f"Answers of {model}; stale is a value that the key had earlier"
    return Table(title, ("strategy", "deltas", "right", "stale", "other", "95% interval"), rows)


def as_csv(
    results: Comparison | Sequence[Answer], live: Measurement | None = None, command: str = ""
) -> str:
    """Write the results of `compare`, `tune` or `probe` as CSV. Each row holds its settings.

    `live` adds what `measure` gave to a comparison. `command` says how to repeat the experiment.
    """
    if isinstance(results, Comparison):
        columns, lines = _COMPARED, _lines(results, live)
    else:
        columns, lines = _PROBED, map(attrs.asdict, results)
    out = io.StringIO()
    writer = csv.DictWriter(out, columns.split(), extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    about = {"format": FORMAT, "version": __version__, "command": command}
    writer.writerows({k: no_formula(v) for k, v in (about | line).items()} for line in lines)
    return out.getvalue()


def _lines(comparison: Comparison, live: Measurement | None) -> Iterator[dict[str, object]]:
    about = attrs.asdict(comparison, recurse=False)
    rules = {each.name: json.dumps(attrs.asdict(each)) for each in comparison.caches}
    for row in comparison.rows:
        figures = attrs.asdict(row, recurse=False) | varied(row.conditions)
        yield about | figures | {"source": "simulated", "rules": rules[row.cache]}
    if live:
        about |= {"source": "measured", "cache": live.model, "tokenizer": live.tokenizer}
        about |= {"rules": json.dumps(attrs.asdict(live.rules))}
        for trial in live.trials:
            usage = trial.usage
            yield about | {
                "strategy": trial.strategy,
                "requests": len(trial.reported),
                "tokens": usage.input,
                "cached": usage.cache_read,
                "written": usage.cache_write,
                "computed": trial.computed,
                "dollars": usage.cost,
                "predicted_cached": trial.predicted_cached,
                "first_token_seconds": _wait(trial),
                "error": trial.error,
            }


def _merged(by_cache: Iterable[tuple[str, Table]]) -> Iterator[Table]:
    """Title each cache's table, and merge the tables that have the same figures."""
    pairs = list(by_cache)
    for index, (_, table) in enumerate(pairs):
        if all(table != earlier for _, earlier in pairs[:index]):
            caches = listed([cache for cache, its in pairs if its == table], "and")
            yield evolve(table, title=f"Simulated on {caches}{table.title}")


def _rows(rows: list[Row], *, one_arm: bool) -> tuple[str, Table]:
    """Tabulate one cache's rows: an arm in each of its conditions, or else each arm of a case."""
    first = rows[0]
    leading = ("conditions", "folds") if one_arm else ("strategy", "tokens")
    cells = [
        (
            str(row.conditions) if one_arm else row.strategy,
            f"{row.folds if one_arm else row.tokens:,}",
            f"{row.computed:,}",
            f"{row.hit_rate:.1%}",
            _cost(row),
            f"{row.cost / first.cost:.2f}x",
        )
        for row in rows
    ]
    return first.cache, Table(
        f": {first.strategy}" if one_arm else "",
        (*leading, "computed", "hit rate", _cost_heading(first), "relative"),
        cells,
        best=frozenset((index, 4) for index in _cheapest(rows)),
    )


def _cases(cases: list[Case]) -> tuple[str, Table]:
    """Tabulate one cache's cases, with a column for each arm."""
    first = cases[0][0]
    cells = [
        (
            str(case[0].conditions),
            _cost(case[0]),
            *(f"{row.cost / case[0].cost:.2f}x" for row in case[1:]),
            _best(case).strategy if len(_cheapest(case)) == 1 or _is_lost(case) else "a tie",
        )
        for case in cases
    ]
    return first.cache, Table(
        f", swept: {first.strategy}'s {_cost_heading(first)}, and the others' relative to it",
        ("conditions", *(row.strategy for row in cases[0]), "cheapest"),
        cells,
        best=frozenset((n, i + 1) for n, case in enumerate(cases) for i in _cheapest(case)),
    )


def _cheapest(rows: list[Row]) -> list[int]:
    least = min(row.cost for row in rows)
    return [index for index, row in enumerate(rows) if row.cost == least]


def _cost_heading(row: Row) -> str:
    return "cost in tokens" if row.dollars is None else "cost in $"


def _cost(row: Row) -> str:
    return f"{row.cost:,.0f}" if row.dollars is None else f"{row.dollars:,.4f}"


def _verdicts(given: Iterable[Answer]) -> dict[tuple[int, str], Counter[str]]:
    """Count a probe's verdicts for each number of deltas and each strategy."""
    counts: dict[tuple[int, str], Counter[str]] = {}
    for answer in sorted(given, key=lambda answer: answer.deltas):
        counts.setdefault((answer.deltas, answer.strategy), Counter())[answer.verdict] += 1
    return counts


def _interval(verdicts: Counter[str]) -> tuple[float, float]:
    return wilson_interval(verdicts["right"], verdicts.total())


def _by_arm(live: Measurement) -> dict[str, list[Trial]]:
    names = sorted({trial.strategy for trial in live.trials})
    return {name: [trial for trial in live.trials if trial.strategy == name] for name in names}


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
