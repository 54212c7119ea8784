"""The changing states that the probe asks about. Every answer is a number of three digits."""

import random
from typing import Protocol

from attrs import frozen

from addenda.context._api import Data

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


@frozen
class Fact:
    """Something to ask. `kind` is the way in which it changes."""

    kind: str
    key: str
    question: str
    value: int


class World(Protocol):
    """It starts the same in every trial, so that a cache serves its block. `chance` moves it."""

    def state(self) -> Data: ...
    def facts(self) -> list[Fact]: ...
    def change(self, chance: random.Random) -> None: ...


class _Numbers:
    """No number comes twice, so that a guess shows."""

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
