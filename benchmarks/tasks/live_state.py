"""Several turns about an application's state, which changes between them."""

import copy
import random

from benchmarks.tasks.scenario import Question, Scenario


def _asked(state, prompt, *expect):
    """A question about the state as it is now."""
    return Question(prompt, expect, copy.deepcopy(state))


def shopping_cart():
    """A list grows, and then one of its numbers changes."""
    items = [
        {"name": "notebook", "price": 4.35, "quantity": 3},
        {"name": "desk lamp", "price": 27.9, "quantity": 1},
        {"name": "ink", "price": 8.15, "quantity": 4},
    ]
    state = {"cart": {"items": items}}

    def total():
        return sum(item["price"] * item["quantity"] for item in items)

    questions = [_asked(state, "What does my cart come to?", total())]
    items.append({"name": "stapler", "price": 12.45, "quantity": 2})
    questions.append(_asked(state, "I added something. What is the total now?", total()))
    items[0]["quantity"] = 11
    questions.append(_asked(state, "And now?", total()))
    return Scenario(tuple(questions))


def parcel_tracking():
    """Each answer can be read off the state, with no sum."""
    parcel = {"id": "PX-2291", "city": "Rotterdam", "carrier": "Nordpost", "pickup_code": None}
    state = {"parcel": parcel, "customer": {"name": "Ada", "language": "en"}}
    questions = [_asked(state, "Which city is my parcel in?", "Rotterdam")]
    parcel |= {"city": "Gdansk", "carrier": "Baltica"}
    questions.append(_asked(state, "Where is it now, and who carries it?", "Gdansk", "Baltica"))
    parcel |= {"city": "Tartu", "pickup_code": 73914}
    questions.append(_asked(state, "Is there a pickup code yet? What is it?", 73914))
    return Scenario(tuple(questions))


def ticket_queue():
    """Records in a list change their fields."""
    rng = random.Random(23)
    tickets = [
        {"id": 300 + n, "status": "open" if n % 3 else "closed", "minutes": rng.randint(11, 95)}
        for n in range(12)
    ]
    state = {"tickets": tickets}

    def open_minutes():
        return sum(ticket["minutes"] for ticket in tickets if ticket["status"] == "open")

    prompt = "How many minutes of work are there in the open tickets, in all?"
    questions = [_asked(state, prompt, open_minutes())]
    tickets[1]["status"] = tickets[7]["status"] = "closed"
    tickets.append({"id": 312, "status": "open", "minutes": 140})
    questions.append(_asked(state, "Some tickets changed. How many minutes now?", open_minutes()))
    del tickets[4]
    tickets[0]["status"] = "open"
    questions.append(_asked(state, "They changed again. How many now?", open_minutes()))
    return Scenario(tuple(questions))


def server_load():
    """A dict of records, where another is the worst each time."""
    rng = random.Random(24)
    names = ["alder", "birch", "cedar", "hazel", "larch", "maple", "rowan", "willow"]
    servers = {name: {"latency_ms": rng.randint(101, 380), "zone": "eu"} for name in names}
    state = {"servers": servers}

    def slowest():
        name = max(servers, key=lambda name: servers[name]["latency_ms"])
        return name, servers[name]["latency_ms"]

    questions = [_asked(state, "Which server is slowest, and what is its latency?", *slowest())]
    servers["hazel"]["latency_ms"], servers["birch"]["latency_ms"] = 912, 640
    questions.append(_asked(state, "Which is slowest now, and at what latency?", *slowest()))
    del servers["hazel"]
    questions.append(_asked(state, "One was retired. Same question again.", *slowest()))
    return Scenario(tuple(questions))


def monthly_budget():
    """Two parts of the state are needed, and each changes in its turn."""
    expenses = [
        {"what": "rent", "amount": 840.0},
        {"what": "groceries", "amount": 213.47},
        {"what": "train", "amount": 58.9},
        {"what": "dentist", "amount": 126.25},
    ]
    budget = {"limit": 1900, "expenses": expenses}
    state = {"budget": budget}

    def left():
        return budget["limit"] - sum(expense["amount"] for expense in expenses)

    questions = [_asked(state, "How much of my budget is left?", left())]
    expenses += [{"what": "boots", "amount": 94.99}, {"what": "cinema", "amount": 23.5}]
    questions.append(_asked(state, "I spent some more. How much is left now?", left()))
    budget["limit"] = 2250
    questions.append(_asked(state, "I changed the limit. What is left?", left()))
    return Scenario(tuple(questions))


SEEN = (shopping_cart, parcel_tracking, ticket_queue, server_load)
UNSEEN = (monthly_budget,)
