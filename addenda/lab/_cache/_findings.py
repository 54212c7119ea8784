"""A comparison in words: the answer first, then what else it shows, then what it rests on."""

from collections.abc import Iterable, Iterator

from addenda._util.wording import counted
from addenda.lab._cache._live import Measurement
from addenda.lab._cache._results import Comparison, Row, groups, varied
from addenda.lab._cache._strategies import OURS, STRATEGIES
from addenda.lab._cache._switches import SWITCHES, arm_name
from addenda.models._api import lifetime_name

_MOST_LOSSES = 4


def answers(comparison: Comparison) -> Iterator[str]:
    """For each cache, the cheapest settings if those were swept, and else the cheapest strategy."""
    recorded = {rows[0].cache: rows for rows in groups(comparison, swept=False)}
    about = "cheapest"
    if comparison.cheapest:
        said = {row.cache: _settings(row, recorded[row.cache][0]) for row in comparison.cheapest}
        if any(len(rows) > 1 for rows in recorded.values()):  # another may be cheaper still
            about = f"cheapest settings for {comparison.cheapest[0].strategy}"
    else:
        said = {cache: _strategy(rows) for cache, rows in recorded.items() if len(rows) > 1}
    return (f"{about}: {words}, on {caches}" for caches, words in _merged(said))


def findings(comparison: Comparison, live: Measurement | None = None) -> Iterator[str]:
    swept = groups(comparison, swept=True)
    pairs = ((row, min(rows, key=_cost)) for rows in swept for row in rows if row.strategy == OURS)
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
    yield from (f"On {caches}, a fold now {words}." for caches, words in _merged(evens))
    for trial in live.trials if live else ():
        if trial.error:
            yield f"{trial.strategy} stopped after {len(trial.reported)} requests: {trial.error}"


def key(comparison: Comparison) -> dict[str, str]:
    """What each arm does."""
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
    best, *others = sorted(rows, key=_cost)
    spoiled = {arm_name(rows[0].strategy, switch) for switch in SWITCHES}
    rivals = [row for row in others if row.strategy not in spoiled] or others
    other = next((row for row in rivals if row.strategy == OURS), rivals[0])
    saving = f"{1 - best.cost / other.cost:.0%} less than {other.strategy}"
    return f"{best.strategy} ({price(best)}, {saving})"


def _cost(row: Row) -> float:
    return row.cost


def _merged(by_cache: dict[str, str]) -> Iterator[tuple[str, str]]:
    for words in dict.fromkeys(by_cache.values()):
        yield listed(cache for cache, its in by_cache.items() if its == words), words
