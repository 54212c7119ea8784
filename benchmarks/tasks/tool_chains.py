"""Tools that return structured data, where one's result is another's argument.

Their docstrings have an `Args` part because smolagents requires one.
"""

import random

from benchmarks.tasks.scenario import Question, Scenario


def customer_spending():
    """Look a record up, then filter and sum a list."""
    rng = random.Random(11)
    customers = {f"{name}@example.com": 500 + n for n, name in enumerate(["ana", "ben", "mia"])}
    orders = {
        number: [
            {
                "order_id": 100 * number + n,
                "status": rng.choice(["delivered", "delivered", "cancelled"]),
                "total": rng.randrange(500, 20_000) / 100,
            }
            for n in range(14)
        ]
        for number in customers.values()
    }

    def find_customer(email: str) -> dict:
        """Find a customer. Returns {"customer_id", "email"}.

        Args:
            email: The customer's address.
        """
        return {"customer_id": customers[email], "email": email}

    def list_orders(customer_id: int) -> list:
        """List a customer's orders. Each is {"order_id", "status", "total"}.

        Args:
            customer_id: From find_customer.
        """
        return [dict(order) for order in orders[customer_id]]

    spent = sum(order["total"] for order in orders[502] if order["status"] == "delivered")
    prompt = "How much has mia@example.com spent on orders that were delivered?"
    return Scenario((Question(prompt, (spent,)),), tools=(find_customer, list_orders))


def every_page():
    """A list comes in pages."""
    rng = random.Random(12)
    labels = [rng.sample(["bug", "docs", "feature", "urgent"], 2) for _ in range(87)]

    def list_issues(page: int = 1) -> dict:
        """One page of the tracker: {"issues": [{"number", "labels"}], "next_page": int or None}.

        Args:
            page: Which page, from 1.
        """
        numbers = range(10 * (page - 1), min(10 * page, len(labels)))
        issues = [{"number": 900 + n, "labels": list(labels[n])} for n in numbers]
        return {"issues": issues, "next_page": page + 1 if 10 * page < len(labels) else None}

    count = sum("bug" in pair for pair in labels)
    prompt = 'How many issues in the tracker have the label "bug"?'
    return Scenario((Question(prompt, (count,)),), tools=(list_issues,))


def unknown_fields():
    """The tools do not say what their records hold, so the model has to look."""
    people = {
        17: {"name": "Iris Vale", "reports_to": 31, "contact": {"extension": 4410}},
        31: {"name": "Omar Reed", "reports_to": 58, "contact": {"extension": 4127}},
        58: {"name": "Lena Frost", "reports_to": None, "contact": {"extension": 4893}},
    }

    def search_people(name: str) -> list:
        """Search the staff directory.

        Args:
            name: A name, or part of one.
        """
        found = [n for n, person in people.items() if name.lower() in person["name"].lower()]
        return [{"person_id": n, "name": people[n]["name"]} for n in found]

    def get_person(person_id: int) -> dict:
        """A person's full record.

        Args:
            person_id: Their number in the directory.
        """
        return {"person_id": person_id, **people[person_id]}

    prompt = "What is the phone extension of Iris Vale's manager?"
    return Scenario((Question(prompt, (4127,)),), tools=(search_people, get_person))


def stock_value():
    """Three tools, one of them called for each item of a list."""
    rng = random.Random(14)
    counts = {f"SKU-{n}": rng.randint(3, 80) for n in range(210, 222)}
    euros = {sku: rng.randrange(100, 5000) / 100 for sku in counts}

    def list_stock() -> list:
        """What is in the warehouse. Each item is {"sku", "count"}."""
        return [{"sku": sku, "count": count} for sku, count in counts.items()]

    def get_price(sku: str) -> dict:
        """An article's price: {"amount", "currency"}.

        Args:
            sku: The article.
        """
        return {"amount": euros[sku], "currency": "EUR"}

    def exchange_rate(source: str, target: str) -> float:
        """How many units of `target` one unit of `source` buys.

        Args:
            source: A currency code, such as GBP.
            target: Another currency code.
        """
        in_dollars = {"USD": 1.0, "EUR": 1.25, "GBP": 1.5}
        return in_dollars[source] / in_dollars[target]

    value = 1.25 * sum(counts[sku] * euros[sku] for sku in counts)
    prompt = "What is all the stock in the warehouse worth, in US dollars? Give two decimals."
    return Scenario((Question(prompt, (value,)),), tools=(list_stock, get_price, exchange_rate))


def cancel_bookings():
    """It is judged by what the tools were made to do."""
    rng = random.Random(15)
    bookings = [
        {"booking_id": f"B{n}", "room": rng.choice(["Oak", "Elm"]), "attendees": rng.randint(1, 6)}
        for n in range(40, 58)
    ]
    cancelled = set()

    def list_bookings() -> list:
        """Today's bookings. Each is {"booking_id", "room", "attendees"}."""
        return [dict(booking) for booking in bookings if booking["booking_id"] not in cancelled]

    def cancel_booking(booking_id: str) -> dict:
        """Cancel one booking. This cannot be undone.

        Args:
            booking_id: From list_bookings.
        """
        cancelled.add(booking_id)
        return {"cancelled": booking_id}

    def wrong_effect():
        small = {b["booking_id"] for b in bookings if b["room"] == "Oak" and b["attendees"] < 4}
        return None if cancelled == small else f"cancelled {sorted(cancelled)}, not {sorted(small)}"

    prompt = "Cancel every booking of the room Oak that has fewer than 4 attendees."
    return Scenario(
        (Question(prompt),), tools=(list_bookings, cancel_booking), wrong_effect=wrong_effect
    )


SEEN = (customer_spending, every_page, unknown_fields)
UNSEEN = (stock_value, cancel_bookings)
