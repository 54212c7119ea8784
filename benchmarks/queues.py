"""A generated ticket queue, sorted by priority, with the shortest JSON Patch for each change."""

import copy
import random

WORDS = [
    "order",
    "invoice",
    "parcel",
    "login",
    "refund",
    "late",
    "missing",
    "broken",
    "twice",
    "wrong",
    "charged",
    "cannot",
]
PEOPLE = ["ana", "bo", "chen", "dara", None]


class Queue:
    def __init__(self, size, seed=0):
        self._chance, self._next_id = random.Random(seed), 1000
        self._tickets = sorted((self._new() for _ in range(size)), key=self._rank)

    def state(self):
        return {"tickets": copy.deepcopy(self._tickets)}

    def change(self):
        """One thing happens to one ticket. Gives the operations that say so."""
        chance, tickets = self._chance, self._tickets
        ticket = tickets[at := chance.randrange(len(tickets))]
        match chance.choice(
            ["state", "state", "assignee", "priority", "priority", "open", "close"]
        ):
            case "open":
                tickets.append(ticket := self._new())
                tickets.sort(key=self._rank)
                return [{"op": "add", "path": f"/tickets/{tickets.index(ticket)}", "value": ticket}]
            case "close":
                del tickets[at]
                return [{"op": "remove", "path": f"/tickets/{at}"}]
            case field:
                choices = {"state": ["open", "pending", "solved"], "assignee": PEOPLE}
                others = [v for v in choices.get(field, range(1, 6)) if v != ticket[field]]
                ticket[field] = chance.choice(others)
        patch = [{"op": "replace", "path": f"/tickets/{at}/{field}", "value": ticket[field]}]
        tickets.sort(key=self._rank)
        if (now := tickets.index(ticket)) != at:
            patch.append({"op": "move", "from": f"/tickets/{at}", "path": f"/tickets/{now}"})
        return patch

    def _new(self):
        self._next_id += 1
        return {
            "id": self._next_id,
            "subject": " ".join(self._chance.sample(WORDS, 4)),
            "priority": self._chance.randint(1, 5),
            "state": "open",
            "assignee": self._chance.choice(PEOPLE),
        }

    @staticmethod
    def _rank(ticket):
        return ticket["priority"], ticket["id"]
