"""One recorded session, priced under each strategy, cache and swept condition."""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import attrs
from attrs import evolve, frozen

from addenda import __version__
from addenda._util.wording import listed
from addenda.context._messages import Prompt
from addenda.context._window import FOLD_ABOVE
from addenda.errors import ConfigError
from addenda.lab._cache import _recording
from addenda.lab._cache._recording import GIST_TOKENS, STEPS_KEPT, Arm, Request, arms, fold_settled
from addenda.lab._cache._simulator import TextTokenizer, Traffic, Use, rules_of
from addenda.lab._cache._strategies import OURS, STRATEGIES, Choice, forgets
from addenda.lab._pool import run_all
from addenda.lab._sessions._history import History
from addenda.models._prices import CACHES, Rules, billed, lasting, lifetime_name, lifetimes

MOST_POINTS = 500
SETTINGS = {"ttl", "fold"}  # the conditions that a user can choose
_HIGHEST = {"ttl": 1e7, "pause": 1e7, "fold": 1e8, "state": 100_000, "churn": 1}
_STATE, _CHURN = 500, 0.05  # the default for each, when only the other is swept
_HEADROOM = 1.25  # nearer than this to what a fold leaves, folds would follow at every step
_WORTH_A_POOL = 10_000  # simulated requests; fewer are done before processes would have started

# The results.


@frozen(kw_only=True)
class Conditions:
    """One point of a sweep. A field that is None stays as it was recorded."""

    ttl: float | None = None  # seconds; always a lifetime that the cache offers
    pause: float | None = None  # seconds from each request to the next
    fold: float | None = None  # tokens, above which the prompt is folded
    state: float | None = None  # tokens of a made-up dict, in place of the session's
    churn: float | None = None  # the share of that dict's entries that change at each step

    def __str__(self) -> str:
        words = (
            f"{name} {lifetime_name(value) if name == 'ttl' else f'{value:.10g}'}"
            for name, value in varied(self).items()
        )
        return ", ".join(words) or "as recorded"


@frozen(kw_only=True)
class Row:
    """The whole session under one strategy, on one simulated cache, in one set of conditions."""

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
    folds: int
    running_cost: tuple[float, ...] = ()  # after each request; empty in a swept row
    relative: float = 1.0  # its cost over the first strategy's
    lifetime: float | None = None  # seconds that an entry lasted, whether swept or as recorded


@frozen
class BreakEven:
    """How many more requests it takes for a fold at the session's end to pay for itself.

    `requests` is None where it never pays.
    """

    cache: str
    tokens_freed: int
    requests: int | None


@frozen(kw_only=True)
class Comparison:
    """What `compare` and `tune` give. The rows for the recorded conditions come first."""

    session: str
    requests: int
    version: str
    tokenizer: str
    caches: tuple[Rules, ...]
    swept: tuple[str, ...]
    assumptions: tuple[str, ...]
    rows: tuple[Row, ...]
    break_evens: tuple[BreakEven, ...]
    # The first strategy's best row on each cache, if nothing but `ttl` and `fold` was swept.
    cheapest: tuple[Row, ...]


def varied(conditions: Conditions) -> dict[str, float]:
    return {name: value for name, value in attrs.asdict(conditions).items() if value is not None}


def groups(comparison: Comparison, *, swept: bool) -> list[list[Row]]:
    """Group the swept rows, or else the recorded ones, by their conditions and their cache."""
    rows = (row for row in comparison.rows if bool(varied(row.conditions)) == swept)
    return [list(arms) for _, arms in itertools.groupby(rows, lambda r: (r.conditions, r.cache))]


# Comparing.

Sweep = Mapping[str, Sequence[float]]
Case = tuple[Conditions, Rules]


def compare(
    history: History,
    *,
    strategies: Iterable[Choice] = tuple(STRATEGIES),
    switches: Iterable[str] = (),
    caches: Iterable[str | Rules] = tuple(CACHES),
    sweep: Sweep | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
) -> Comparison:
    """Simulate the session as recorded, and at each combination of the values in `sweep`."""
    chosen, offered = arms(strategies, switches), rules_of(caches)
    sweep = sweep or {}
    points, ttls = _points_of(sweep), sorted(set(sweep.get("ttl", ())))
    check_offered(ttls, offered)
    requests, route = _recording.recorded(history), history.route()
    used = {rules: lasting(rules, route.cache_seconds if route else None) for rules in offered}
    rows = _rows(requests, chosen, [(Conditions(), rules) for rules in used.values()])
    work = functools.partial(_swept_rows, history, chosen, used, ttls)
    if scheduler or workers or len(points) * len(chosen) * len(requests) > _WORTH_A_POOL:
        done = dict(run_all(work, points, scheduler=scheduler, workers=workers))
    else:
        done = dict(enumerate(map(work, points)))
    swept = (row for index in sorted(done) for row in done[index])
    rows += sorted(swept, key=lambda row: row.conditions.ttl or 0)
    tokenizer = TextTokenizer()
    return Comparison(
        session=history._stored.id,
        requests=len(requests),
        version=__version__,
        tokenizer=tokenizer.name,
        caches=offered,
        swept=tuple(sweep),
        assumptions=tuple(_assumptions(sweep, chosen, requests)),
        rows=tuple(rows),
        break_evens=tuple(_break_evens(requests[-1].prompt, used.values(), tokenizer)),
        cheapest=tuple(_cheapest(rows)) if sweep and sweep.keys() <= SETTINGS else (),
    )


def tune(history: History, *, caches: Iterable[str | Rules] = tuple(CACHES)) -> Comparison:
    """Try each lifetime on offer with each likely fold threshold. The answer is in `.cheapest`."""
    offered, route = rules_of(caches), history.route()
    unfolded = _recording.recorded(history, folds=False)
    sweep: Sweep = {
        "ttl": [ttl for rules in offered for ttl in lifetimes(rules)],
        "fold": thresholds(unfolded, route.context_limit if route else None),
    }
    sweep = {name: values for name, values in sweep.items() if values}
    return compare(history, strategies=[OURS], caches=offered, sweep=sweep)


def _swept_rows(
    history: History,
    chosen: list[Arm],
    used: dict[Rules, Rules],
    ttls: Sequence[float],
    at: Conditions,
) -> list[Row]:
    requests = _recording.recorded(history, folds=at.fold is None and at.state is None)
    if at.state is not None:
        requests = _recording.with_state(requests, at.state, at.churn or 0)
    if at.fold is not None:
        requests = list(_recording.folded(requests, at.fold, TextTokenizer().size))
    if at.pause is not None:
        requests = _recording.paused(requests, at.pause)
    cases: list[Case] = []
    for rules, as_recorded in used.items():
        its = [(evolve(at, ttl=t), lasting(rules, t)) for t in ttls if t in lifetimes(rules)]
        cases += its or ([(at, as_recorded)] if varied(at) else [])
    return [evolve(row, running_cost=()) for row in _rows(requests, chosen, cases)]


def _rows(requests: list[Request], chosen: list[Arm], cases: list[Case]) -> list[Row]:
    tokenizer, times = TextTokenizer(), [request.time for request in requests]
    by_case: dict[Case, list[Row]] = {case: [] for case in cases}
    for arm in chosen:
        is_ours = arm.strategy == OURS
        as_recorded = Traffic(arm.prompts(requests), tokenizer)
        for (at, rules), rows in by_case.items():
            traffic = as_recorded
            if is_ours and (sent := _recording.rebased(requests, rules)) is not requests:
                traffic = Traffic(arm.prompts(sent), tokenizer)
            uses = traffic.simulate(rules, times, hindsight=not is_ours)
            row = _row(arm.name, at, rules, requests, uses)
            rows.append(evolve(row, relative=round(row.cost / rows[0].cost, 3)) if rows else row)
    return [row for rows in by_case.values() for row in rows]


def _row(arm: str, at: Conditions, rules: Rules, requests: list[Request], uses: list[Use]) -> Row:
    tokens, cached, written = map(sum, zip(*map(attrs.astuple, uses), strict=True))
    costs = (
        billed(rules, *attrs.astuple(use)) + request.after_fold * GIST_TOKENS * rules.output
        for request, use in zip(requests, uses, strict=True)
    )
    running = tuple(round(total, 1) for total in itertools.accumulate(costs))
    return Row(
        conditions=at,
        cache=rules.name,
        strategy=arm,
        tokens=tokens,
        cached=cached,
        written=written,
        computed=tokens - cached,
        hit_rate=round(cached / tokens, 4),
        cost=running[-1],
        dollars=None if rules.dollars is None else round(running[-1] * rules.dollars / 1e6, 6),
        folds=sum(request.after_fold for request in requests),
        running_cost=running,
        lifetime=rules.ttl,
    )


def _cheapest(rows: list[Row]) -> Iterator[Row]:
    """Find the first strategy's cheapest row on each cache.

    A tie goes to the earlier row, which favours changing nothing.
    """
    first = [row for row in rows if row.strategy == rows[0].strategy]
    for cache in dict.fromkeys(row.cache for row in first):
        if len(its := [row for row in first if row.cache == cache]) > 1:
            yield min(its, key=lambda row: row.cost)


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
        yield BreakEven(rules.name, freed, max(math.ceil(once / each), 1) if each else None)


def _assumptions(sweep: Sweep, chosen: list[Arm], requests: list[Request]) -> Iterable[str]:
    yield "The model would have replied the same in every case; replies are not priced."
    yield "Each arm starts cold, and entries are lost only as the rules say."
    yield "Addenda drops dead deltas where the loop would on that cache, by its default rule."
    if any(arm.strategy != OURS for arm in chosen):
        yield (
            "Rivals' markers are placed with hindsight, so they never pay for a write that is not "
            "needed again. Addenda's stand where it really puts them."
        )
        yield "Snapshots leave out the token counter, and the words that explain deltas."
    if lossy := _forgetful(chosen, requests):
        yield (
            f"Part of the conversation is left out by {listed(lossy, 'and')}. "
            "What the model would forget is not priced."
        )
    yield f"Each fold is charged for a gist of {GIST_TOKENS} tokens."
    if "fold" in sweep:
        yield (
            f"Swept folds replace the recorded ones. Each takes one more request, and keeps the "
            f"first message and the last {STEPS_KEPT} steps. Every arm folds where addenda would. "
            "What the model forgets, or must read again, is not priced."
        )
    if sweep.keys() & {"state", "churn"}:
        yield (
            f"A swept state replaces the session's dict by numbers of about "
            f"{_recording.ENTRY_TOKENS} tokens an entry, and undoes its recorded folds."
        )
    reasoned = any(message.opaque for message in requests[-1].prompt.messages)
    if not reasoned and any(arm.switch == "stripped-reasoning" for arm in chosen):
        yield "This session holds no reasoning, so stripping it changes nothing."


def _forgetful(chosen: list[Arm], requests: list[Request]) -> list[str]:
    """Name the rivals that leave out part of the conversation when it is at its longest."""
    longest = max(range(len(requests)), key=lambda n: len(requests[n].prompt.messages))
    rivals = (arm for arm in chosen if arm.strategy != OURS and not arm.switch)
    sent = {a.name: next(itertools.islice(a.prompts(requests), longest, None)) for a in rivals}
    return [name for name, prompt in sent.items() if forgets(requests[longest].prompt, prompt)]


# The points of a sweep.


def _points_of(sweep: Sweep) -> list[Conditions]:
    """Check a sweep, and list every combination of its values.

    `ttl` is left out, since it changes the cache and not the requests.
    """
    for name, values in sweep.items():
        if name not in _HIGHEST:
            raise ConfigError(f"{name!r:.40} cannot be swept; choose {', '.join(_HIGHEST)}")
        lowest = int(name == "fold")  # as for `--fold-above`, which the answer may name
        if not values or not all(lowest <= value <= _HIGHEST[name] for value in values):
            raise ConfigError(f"{name} takes numbers from {lowest} to {_HIGHEST[name]:,.0f}")
    if (count := math.prod(map(len, sweep.values()))) > MOST_POINTS:
        raise ConfigError(f"the sweep has {count:,} points, and the most is {MOST_POINTS}")
    axes: Sweep = {name: sorted(set(values)) for name, values in sweep.items() if name != "ttl"}
    if axes.keys() & {"state", "churn"}:
        axes = {"state": [_STATE], "churn": [_CHURN], **axes}
    combinations = itertools.product(*axes.values()) if sweep else ()
    return [Conditions(**dict(zip(axes, values, strict=True))) for values in combinations]


def check_offered(ttls: Iterable[float], caches: Collection[Rules]) -> None:
    for ttl in ttls:
        if not any(ttl in lifetimes(rules) for rules in caches):
            offers = (
                f"{rules.name} has {' and '.join(map(lifetime_name, lifetimes(rules))) or 'none'}"
                for rules in caches
            )
            raise ConfigError(f"no cache offers a ttl of {lifetime_name(ttl)}: {', '.join(offers)}")


def thresholds(unfolded: Sequence[Request], limit: int | None) -> list[int]:
    """Choose the fold thresholds to try.

    They double, from the lowest that a fold can stay under, up to one that is never reached.
    """
    size, last = TextTokenizer().size, unfolded[-1].prompt
    lowest = size(fold_settled(last) or last) * _HEADROOM
    found = [next(n for n in (1000 << power for power in itertools.count()) if n >= lowest)]
    while found[-1] < size(last):
        found.append(found[-1] * 2)
    return sorted({min(n, int(limit * FOLD_ABOVE)) if limit else n for n in found})
