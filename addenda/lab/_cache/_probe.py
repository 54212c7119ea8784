"""Does a model know the current values after many deltas, as well as when they are re-rendered?"""

import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

from attrs import frozen

from addenda._util.callbacks import always_yes, do_nothing
from addenda._util.figures import wilson_interval
from addenda.context._api import Message, Place, Prompt, System
from addenda.errors import ConfigError
from addenda.lab._cache._bill import Bill, bill_for
from addenda.lab._cache._probe_states import WORLDS, Fact, World
from addenda.lab._cache._report import Table
from addenda.lab._cache._sending import sender_to
from addenda.lab._cache._simulator import Use
from addenda.lab._cache._steps import StepReader
from addenda.lab._cache._strategies import OURS, make_strategy
from addenda.lab._cache._tokens import TextTokenizer
from addenda.models._api import Model, ModelSettings
from addenda.renderers._api import HOW_TO_READ, NEWEST_DIALECT, without_thought

MOST_DELTAS, MOST_TRIALS = 400, 100


@frozen
class Answer:
    """What the model said that one key holds, after so many deltas."""

    strategy: str
    deltas: int
    key: str
    expected: int
    reply: str
    verdict: Literal["right", "stale", "other"]  # stale: a value that the key had earlier
    kind: str = "number"  # how the key changes: as a "number", "record", "move" or "text"


@frozen
class _Question:
    deltas: int
    fact: Fact
    earlier: tuple[int, ...]  # the values that it has had
    prompt: Prompt


def probe(
    model: str | Model,
    settings: ModelSettings | None = None,
    *,
    deltas: Iterable[int] = (1, 10, 50),
    trials: int = 5,
    strategies: Iterable[str] = (OURS, "rerender"),
    confirm: Callable[[Bill], bool] = always_yes,
    progress: Callable[[Answer], object] = do_nothing,
    state: str = "stock",
) -> list[Answer] | None:
    """Ask for each number that the deltas have changed. None if `confirm` declines.

    `state` is "stock", four numbers, or "desk", which has records, moves and an edited text.
    """
    if state not in WORLDS:
        raise ConfigError(f"there is no state {state!r:.40}; choose {' or '.join(WORLDS)}")
    depths = set(deltas)
    if not depths or not all(1 <= depth <= MOST_DELTAS for depth in depths):
        raise ConfigError(f"the numbers of deltas must be from 1 to {MOST_DELTAS}")
    if not 1 <= trials <= MOST_TRIALS:
        raise ConfigError(f"trials must be from 1 to {MOST_TRIALS}")
    rewriters = {name: make_strategy(name) for name in strategies}
    settings, answers = settings or ModelSettings(), []

    def asked() -> Iterator[tuple[str, _Question, Prompt]]:
        for (name, strategy), trial in itertools.product(rewriters.items(), range(trials)):
            for question in _questions(WORLDS[state](), random.Random(trial), depths):
                yield name, question, strategy.rewrite(StepReader().read(question.prompt))

    with sender_to(model, settings) as sender:
        route, size = sender.route, TextTokenizer().size
        sizes = (size(prompt) for *_, prompt in asked())
        if not confirm(bill_for(route, settings, [Use(n, 0, n) for n in sizes])):
            return None
        for name, question, prompt in asked():
            reply, _ = sender.send(prompt)
            answers.append(_judged(name, question, without_thought(reply.text)))
            progress(answers[-1])
    return answers


def probe_table(model: str, answers: Sequence[Answer]) -> Table:
    rows = []
    for depth, name in sorted({(answer.deltas, answer.strategy) for answer in answers}):
        verdicts = [a.verdict for a in answers if (a.deltas, a.strategy) == (depth, name)]
        counts = [verdicts.count(verdict) for verdict in ("right", "stale", "other")]
        low, high = wilson_interval(counts[0], len(verdicts))
        rows.append((name, str(depth), *map(str, counts), f"{low:.0%} to {high:.0%}"))
    title = f"Answers of {model}; stale is a value that the key had earlier"
    return Table(title, ("strategy", "deltas", "right", "stale", "other", "95% interval"), rows)


def _judged(strategy: str, question: _Question, reply: str) -> Answer:
    fact, first = question.fact, re.search(r"\b\d{3}\b", reply)
    said = int(first[0]) if first else None
    verdict: Literal["right", "stale", "other"] = (
        "right" if said == fact.value else "stale" if said in question.earlier else "other"
    )
    return Answer(strategy, question.deltas, fact.key, fact.value, reply, verdict, fact.kind)


def _questions(world: World, chance: random.Random, depths: set[int]) -> Iterator[_Question]:
    """A conversation such as `Tracker` gives, and at each depth, a question after it."""
    known, dialect = world.state(), NEWEST_DIALECT
    block = dialect.render_block(known)
    system = System(None, HOW_TO_READ, "", block, dialect.number, about_sections=HOW_TO_READ)
    held = {fact.key: [fact.value] for fact in world.facts()}
    messages: list[Message] = []
    for step in range(1, max(depths) + 1):
        world.change(chance)
        told = dialect.tell(Place(step), known, world.state(), "Wait.")
        known = told.state
        messages.append(Message("user", Place(step), told.text, kind="turn"))
        messages.append(Message("assistant", Place(step), "OK."))
        for fact in world.facts():
            values = held[fact.key]
            values += [fact.value] if fact.value != values[-1] else []
            if step in depths and len(values) > 1:
                ask = f"{fact.question} Give only the number."
                text = dialect.render_section(Place(step + 1), [], ask)
                question = Message("user", Place(step + 1), text, kind="turn")
                prompt = Prompt(system, (*messages, question), cached_messages=len(messages) - 1)
                yield _Question(step, fact, tuple(values[:-1]), prompt)
