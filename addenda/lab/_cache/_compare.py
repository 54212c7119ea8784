"""One recorded session, priced under each strategy, cache and swept condition."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import attrs
from attrs import evolve, frozen

from addenda import __version__
from addenda.context._messages import Prompt
from addenda.errors import ConfigError
from addenda.lab._cache import _recording
from addenda.lab._cache._recording import GIST_TOKENS, STEPS_KEPT, Request
from addenda.lab._cache._rules import CACHES, Rules, rules_named
from addenda.lab._cache._simulator import Traffic
from addenda.lab._cache._strategies import OURS, STRATEGIES
from addenda.lab._cache._switches import arm_name, arms, prompts_of
from addenda.lab._cache._tokens import TextTokenizer
from addenda.lab._history import History
from addenda.lab._pool import run_all

MOST_POINTS = 500
_HIGHEST = {"ttl": 1e7, "pause": 1e7, "fold": 1e8, "state": 100_000, "churn": 1}
_STATE, _CHURN = 500, 0.05  # for the one of the two that is not swept

Arm = tuple[str, str | None]


@frozen
class Conditions:
    """None means as recorded."""

    ttl: float | None = None  # seconds, for the caches whose entries expire
    pause: float | None = None  # seconds from each request to the next
    fold: float | None = None  # tokens, above which the prompt is folded
    state: float | None = None  # tokens of a made-up dict, in place of the session's
    churn: float | None = None  # the share of that dict's entries that change at each step

    @property
    def set(self) -> dict[str, float]:
        return {name: value for name, value in attrs.asdict(self).items() if value is not None}

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in self.set.items()) or "as recorded"


@frozen
class Row:
    conditions: Conditions
    cache: str
    strategy: str
    tokens: int
    cached: int
    written: int
    computed: int  # not served from the cache
    hit_rate: float
    cost: float  # in fresh tokens
    dollars: float | None
    folds: int  # simulated ones
    running_cost: tuple[float, ...] = ()  # after each request; only as recorded
    relative: float = 1.0  # its cost over the first strategy's


@frozen
class BreakEven:
    """Of one fold at the session's end. `requests` is None where it never pays."""

    cache: str
    tokens_freed: int
    requests: int | None


@frozen
class Comparison:
    session: str
    requests: int
    version: str
    tokenizer: str
    caches: tuple[Rules, ...]
    swept: tuple[str, ...]
    assumptions: tuple[str, ...]
    rows: tuple[Row, ...]
    break_evens: tuple[BreakEven, ...]

    def groups(self) -> list[list[Row]]:
        """The rows that share their conditions and their cache."""
        grouped = itertools.groupby(self.rows, lambda row: (row.conditions, row.cache))
        return [list(rows) for _, rows in grouped]

    def losses(self) -> list[tuple[Row, Row]]:
        """Ours and the cheapest arm, wherever that is another."""
        pairs = (
            (row, min(rows, key=lambda row: row.cost))
            for rows in self.groups()
            for row in rows
            if row.strategy == OURS
        )
        return [(ours, best) for ours, best in pairs if best.cost < ours.cost]


def compare(
    history: History,
    *,
    strategies: Iterable[str] = tuple(STRATEGIES),
    switches: Iterable[str] = (),
    caches: Iterable[str | Rules] = tuple(CACHES),
    sweep: Mapping[str, Sequence[float]] | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
) -> Comparison:
    """Simulate the session as recorded, and at each combination of the values in `sweep`."""
    chosen, rules = arms(strategies, switches), tuple(dict.fromkeys(map(rules_named, caches)))
    points, requests = _points(sweep or {}), _recording.recorded(history)
    if not rules:
        raise ConfigError("choose at least one cache")
    rows = _rows(requests, chosen, rules, Conditions())
    if points:
        work = functools.partial(_swept_rows, history, chosen, rules)
        done = dict(run_all(work, points, scheduler=scheduler, workers=workers))
        rows += [row for index in sorted(done) for row in done[index]]
    tokenizer = TextTokenizer()
    return Comparison(
        history.path.parent.name,
        len(requests),
        __version__,
        tokenizer.name,
        rules,
        tuple(sweep or ()),
        tuple(_assumptions(sweep or {}, chosen, requests)),
        tuple(rows),
        tuple(_break_evens(requests[-1].prompt, rules, tokenizer)),
    )


def _points(sweep: Mapping[str, Sequence[float]]) -> list[Conditions]:
    for name, values in sweep.items():
        if name not in _HIGHEST:
            raise ConfigError(f"{name!r:.40} cannot be swept; choose {', '.join(_HIGHEST)}")
        if not values or not all(0 <= value <= _HIGHEST[name] for value in values):
            raise ConfigError(f"{name} takes numbers from 0 to {_HIGHEST[name]:,.0f}")
    if (count := math.prod(map(len, sweep.values()))) > MOST_POINTS:
        raise ConfigError(f"the sweep has {count:,} points, and the most is {MOST_POINTS}")
    fixed = {"state": _STATE, "churn": _CHURN} if sweep.keys() & {"state", "churn"} else {}
    combinations = itertools.product(*(sorted(set(values)) for values in sweep.values()))
    points = (fixed | dict(zip(sweep, values, strict=True)) for values in combinations)
    return [Conditions(**point) for point in points if point]


def _swept_rows(
    history: History, chosen: list[Arm], caches: tuple[Rules, ...], at: Conditions
) -> list[Row]:
    requests = _recording.recorded(history, folds=at.fold is None and at.state is None)
    if at.pause is not None:
        requests = _recording.paused(requests, at.pause)
    if at.state is not None:
        requests = _recording.with_state(requests, at.state, at.churn or 0)
    folds = 0
    if at.fold is not None:
        pairs = list(_recording.folded(requests, at.fold, TextTokenizer().size))
        requests, folds = [request for request, _ in pairs], sum(fold for _, fold in pairs)
    lasting = tuple(_lasting(rules, at.ttl) for rules in caches)
    return [evolve(row, running_cost=()) for row in _rows(requests, chosen, lasting, at, folds)]


def _lasting(rules: Rules, ttl: float | None) -> Rules:
    """A lifetime costs what the shortest one on offer that covers it does."""
    if ttl is None or rules.ttl is None:
        return rules
    offers = ((rules.ttl, rules.write), *rules.longer)
    return evolve(rules, ttl=ttl, write=next((w for t, w in offers if ttl <= t), offers[-1][1]))


def _rows(
    requests: list[Request],
    chosen: list[Arm],
    caches: tuple[Rules, ...],
    at: Conditions,
    folds: int = 0,
) -> list[Row]:
    tokenizer, times = TextTokenizer(), [request.time for request in requests]
    by_cache: dict[Rules, list[Row]] = {rules: [] for rules in caches}
    for strategy, switch in chosen:
        traffic = Traffic(prompts_of(requests, strategy, switch), tokenizer)
        for rules, rows in by_cache.items():
            uses = traffic.simulate(rules, times, hindsight=strategy != OURS)
            tokens, cached, written = map(sum, zip(*map(attrs.astuple, uses), strict=True))
            cost = rules.billed(tokens, cached, written) + folds * GIST_TOKENS * rules.output
            running = itertools.accumulate(rules.billed(*attrs.astuple(use)) for use in uses)
            row = Row(
                at,
                rules.name,
                arm_name(strategy, switch),
                tokens,
                cached,
                written,
                tokens - cached,
                round(cached / tokens, 4),
                round(cost, 1),
                None if rules.dollars is None else round(cost * rules.dollars / 1e6, 6),
                folds,
                tuple(round(total, 1) for total in running),
            )
            rows.append(evolve(row, relative=round(cost / rows[0].cost, 3)) if rows else row)
    return [row for rows in by_cache.values() for row in rows]


def _break_evens(
    prompt: Prompt, caches: Iterable[Rules], tokenizer: TextTokenizer
) -> Iterable[BreakEven]:
    after = _recording.fold_settled(prompt)
    if not after or (freed := tokenizer.size(prompt) - tokenizer.size(after)) <= 0:
        return
    rewritten = tokenizer.size(after) - tokenizer.size(evolve(after, messages=after.messages[:1]))
    for rules in caches:
        once = rewritten * (rules.write - rules.read) + GIST_TOKENS * rules.output
        each = freed * rules.read
        yield BreakEven(rules.name, freed, math.ceil(once / each) if each else None)


def _assumptions(
    sweep: Mapping[str, object], chosen: list[Arm], requests: list[Request]
) -> Iterable[str]:
    yield "The model would have replied the same under every strategy; replies are not priced."
    yield "Each arm starts cold, and entries are lost only as the rules say."
    yield (
        "Rivals' markers are placed with hindsight, so they never pay for a write that is not "
        "needed again. Addenda's stand where it really puts them."
    )
    yield "Snapshots leave out the token counter, and the words that explain deltas."
    yield (
        f"A simulated fold keeps the first message and the last {STEPS_KEPT} steps, and the model "
        f"writes a gist of about {GIST_TOKENS} tokens. Every arm folds where addenda would."
    )
    if sweep.keys() & {"state", "churn"}:
        yield (
            f"A swept state replaces the session's dict by numbers of about "
            f"{_recording.ENTRY_TOKENS} tokens an entry, and undoes its recorded folds."
        )
    reasoned = any(message.opaque for message in requests[-1].prompt.messages)
    if not reasoned and any(switch == "stripped-reasoning" for _, switch in chosen):
        yield "This session holds no reasoning, so stripping it changes nothing."
