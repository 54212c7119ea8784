"""The probe, which asks whether a model knows the current values after many deltas.

It compares deltas with other strategies, such as re-rendering the state. The states are made up,
and every answer is a number of three digits.
"""

import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, Protocol

from attrs import evolve, frozen

from addenda._util.aio import always_yes, do_nothing
from addenda.context._data._plain import Data
from addenda.context._messages import Message, Place, Prompt, System
from addenda.errors import ConfigError
from addenda.lab._cache._live import Bill, bill_for, sender_to
from addenda.lab._cache._simulator import TextTokenizer, Use
from addenda.lab._cache._strategies import OURS, Choice, StepReader, make_strategy, named
from addenda.models._protocol import Model, ModelSettings
from addenda.renderers._dialects._dialects import NEWEST_DIALECT
from addenda.renderers._dialects._patches import Patches
from addenda.renderers._replies._code import without_thought
from addenda.renderers._tracker import HOW_TO_READ

MOST_DELTAS, MOST_TRIALS = 400, 100

_ITEMS = ("pens", "ink", "paper", "clips")
_DESKS = ("110", "220", "330")
_TOPICS = ("refund", "login", "invoice", "delivery", "password", "damage", "address", "discount")
_CLAUSES = {
    "How many hours may a refund take, by the policy?": "A refund is paid within {} hours.",
    "From how many euros is delivery free, by the policy?": "Delivery is free from {} euros.",
    "How many days does the warranty last, by the policy?": "The warranty lasts for {} days.",
    "How many points does a review earn, by the policy?": "Each review earns {} points.",
    "How many items may one order hold, by the policy?": "One order holds at most {} items.",
}

# The states that are asked about.


@frozen
class Fact:
    """A question about the state, with its answer. `kind` is the way in which the value changes."""

    kind: str
    key: str
    question: str
    value: int


class World(Protocol):
    """A made-up state that changes at random, for the probe to ask about.

    It starts the same in every trial, so that a cache serves its block.
    """

    def state(self) -> Data: ...
    def facts(self) -> list[Fact]: ...
    def change(self, chance: random.Random) -> None: ...


class _Numbers:
    """Draws numbers of three digits. None comes twice, so that a guess can be recognised."""

    def __init__(self) -> None:
        self._unused = [n for n in range(100, 1000) if str(n) not in _DESKS]

    def draw(self, chance: random.Random) -> int:
        return self._unused.pop(chance.randrange(len(self._unused)))


class Stock:
    """Four numbers, of which two change at each step."""

    def __init__(self) -> None:
        self._numbers, start = _Numbers(), random.Random(0)
        self._stock = {item: self._numbers.draw(start) for item in _ITEMS}

    def state(self) -> Data:
        return {"stock": dict(self._stock)}

    def facts(self) -> list[Fact]:
        return [
            Fact("number", item, f'What is session["stock"]["{item}"] now?', count)
            for item, count in self._stock.items()
        ]

    def change(self, chance: random.Random) -> None:
        self._stock |= {item: self._numbers.draw(chance) for item in chance.sample(_ITEMS, 2)}


class HelpDesk:
    """Tickets at three desks, and a policy. A step changes an amount, a desk or a clause."""

    def __init__(self) -> None:
        self._numbers, start = _Numbers(), random.Random(0)
        self._clauses = {question: self._numbers.draw(start) for question in _CLAUSES}
        self._desks: dict[str, list[Data]] = {desk: [] for desk in _DESKS}
        for number, topic in enumerate(_TOPICS):
            ticket = {"id": 4011 + 7 * number, "topic": topic, "amount": self._numbers.draw(start)}
            self._desks[_DESKS[number % len(_DESKS)]].append(ticket)

    def state(self) -> Data:
        policy = " ".join(_CLAUSES[asked].format(value) for asked, value in self._clauses.items())
        desks = {desk: [*map(dict, tickets)] for desk, tickets in self._desks.items()}
        return {"desks": desks, "policy": policy}

    def facts(self) -> list[Fact]:
        facts = [Fact("text", asked, asked, value) for asked, value in self._clauses.items()]
        for desk, tickets in self._desks.items():
            for ticket in tickets:
                name = f"ticket {ticket['id']}"
                amount, where = f"What is the amount of {name} now?", f"Which desk has {name} now?"
                facts.append(Fact("record", f"amount of {name}", amount, ticket["amount"]))
                facts.append(Fact("move", f"desk of {name}", where, int(desk)))
        return facts

    def change(self, chance: random.Random) -> None:
        desk, ticket = chance.choice([(d, t) for d, ts in self._desks.items() for t in ts])
        match chance.choice(["record", "move", "text"]):
            case "record":
                ticket["amount"] = self._numbers.draw(chance)
            case "move":
                self._desks[desk].remove(ticket)
                self._desks[chance.choice([d for d in _DESKS if d != desk])].append(ticket)
            case _:
                self._clauses[chance.choice(list(_CLAUSES))] = self._numbers.draw(chance)


WORLDS: dict[str, type[World]] = {"stock": Stock, "desk": HelpDesk}

# Asking and judging.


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
    # The settings that it was asked with.
    model: str = ""
    state: str = "stock"
    trial: int = 0  # from 0; the seed of its history
    max_output_tokens: int | None = None


@frozen
class _Question:
    trial: int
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
    strategies: Iterable[Choice] = (OURS, "rerender"),
    confirm: Callable[[Bill], bool] = always_yes,
    progress: Callable[[Answer], object] = do_nothing,
    state: str = "stock",
) -> list[Answer] | None:
    """Ask a model for each number that the deltas have changed.

    `state` is "stock", four numbers, or "desk", which has records, moves and an edited text. Gives
    None if `confirm` declines the bill.
    """
    if state not in WORLDS:
        raise ConfigError(f"there is no state {state!r:.40}; choose {' or '.join(WORLDS)}")
    depths = set(deltas)
    if not depths or not all(1 <= depth <= MOST_DELTAS for depth in depths):
        raise ConfigError(f"the numbers of deltas must be from 1 to {MOST_DELTAS}")
    if not 1 <= trials <= MOST_TRIALS:
        raise ConfigError(f"trials must be from 1 to {MOST_TRIALS}")
    chosen, settings, answers = named(strategies), settings or ModelSettings(), []

    def asked() -> Iterator[tuple[str, _Question, Prompt]]:
        for (name, choice), trial in itertools.product(chosen.items(), range(trials)):
            strategy = make_strategy(name, choice)
            for question in _questions(WORLDS[state](), trial, depths):
                yield name, question, strategy.rewrite(StepReader().read(question.prompt))

    with sender_to(model, settings) as sender:
        sizes = map(TextTokenizer().size, (prompt for *_, prompt in asked()))
        bill = bill_for(sender.route, settings, [Use(n, 0, n) for n in sizes])
        if not confirm(bill):
            return None
        most = settings.max_output_tokens
        for name, question, prompt in asked():
            answer = _judged(name, question, without_thought(sender.send(prompt)[0].text))
            answers.append(evolve(answer, model=bill.model, state=state, max_output_tokens=most))
            progress(answers[-1])
    return answers


def _judged(strategy: str, asked: _Question, reply: str) -> Answer:
    fact, first = asked.fact, re.search(r"\b\d{3}\b", reply)
    said = int(first[0]) if first else None
    verdict: Literal["right", "stale", "other"] = (
        "right" if said == fact.value else "stale" if said in asked.earlier else "other"
    )
    return Answer(
        strategy, asked.deltas, fact.key, fact.value, reply, verdict, fact.kind, trial=asked.trial
    )


def _questions(world: World, trial: int, depths: set[int]) -> Iterator[_Question]:
    """Build a conversation such as `Tracker` gives, and yield the questions at each depth."""
    chance = random.Random(trial)
    known, dialect, patches = world.state(), NEWEST_DIALECT, Patches()
    block = dialect.render_block(known)
    system = System(None, HOW_TO_READ, "", block, dialect.number, about_sections=HOW_TO_READ)
    held = {fact.key: [fact.value] for fact in world.facts()}
    messages: list[Message] = []
    for step in range(1, max(depths) + 1):
        world.change(chance)
        told = dialect.tell(Place(step), known, world.state(), "Wait.", patches=patches)
        known = told.state
        patches.note(told.changes)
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
                yield _Question(trial, step, fact, tuple(values[:-1]), prompt)
