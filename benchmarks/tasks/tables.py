"""Questions about messy tables. Each answer comes from the records, not from the file."""

import csv
import datetime
import io
import random
import statistics

from benchmarks.tasks.scenario import Question, Scenario


def _table(header, rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def _day(number):
    return datetime.date(2025, 1, 1) + datetime.timedelta(number)


def dollar_amounts():
    """Amounts are written with a dollar sign and commas."""
    rng = random.Random(1)
    regions = ["North", "South", "East", "West"]
    sales = [(rng.choice(regions), rng.randrange(2000, 400_000)) for _ in range(240)]
    rows = [
        (1000 + n, _day(n), region, f"${cents / 100:,.2f}")
        for n, (region, cents) in enumerate(sales)
    ]
    total = sum(cents for region, cents in sales if region == "North") / 100
    return Scenario(
        (Question("What were the total sales in the North, according to sales.csv?", (total,)),),
        {"sales.csv": _table(("Order No", "Date", "Sales Region", "Amount (USD)"), rows)},
    )


def semicolons():
    """Semicolons part the fields, and some readings are missing."""
    rng = random.Random(2)
    rows = [
        (_day(n // 3), station, rng.choice([round(rng.uniform(2, 29), 1)] * 9 + ["NA"]))
        for n, station in enumerate(["Bergen", "Lyon", "Porto"] * 90)
    ]
    mean = statistics.mean(t for _, station, t in rows if station == "Lyon" and t != "NA")
    prompt = "In weather.csv, what is the mean temperature in Lyon? Give two decimals."
    return Scenario(
        (Question(prompt, (mean,)),),
        {"weather.csv": _table(("day", "station", "temp_c"), rows, ";")},
    )


def many_columns():
    """The columns that matter are in the middle of fourteen, under short names."""
    rng = random.Random(3)
    header = "id badge site floor desk dept annual_pay level hired left_on car remote shift union"
    staff = [
        (rng.choice(["Engineering", "Sales", "Support"]), rng.randrange(40_000, 140_000, 250))
        for _ in range(600)
    ]
    rows = [
        (
            *(n, f"B{7 * n:05}", rng.choice(["HQ", "Annex"]), n % 6, n % 47, dept, pay),
            *(rng.randint(1, 5), _day(-3 * n), "", rng.choice("YN"), rng.choice("YN"), "day", "N"),
        )
        for n, (dept, pay) in enumerate(staff, start=1)
    ]
    count = sum(dept == "Engineering" and pay > 75_000 for dept, pay in staff)
    prompt = (
        "How many people in Engineering earn more than 75,000 a year? The data is in staff.csv."
    )
    return Scenario((Question(prompt, (count,)),), {"staff.csv": _table(header.split(), rows)})


def two_files():
    """Two tables must be joined, on a key that each names in its own way."""
    rng = random.Random(4)
    countries = {f"C{n:03}": rng.choice(["Chile", "Kenya", "Norway", "Japan"]) for n in range(40)}
    orders = [
        (n, rng.choice(list(countries)), rng.randint(1, 9), rng.randrange(150, 9000) / 100)
        for n in range(1, 301)
    ]
    total = sum(count * price for _, buyer, count, price in orders if countries[buyer] == "Kenya")
    prompt = (
        "Using orders.csv and customers.csv, how much did customers in Kenya spend in all "
        "(quantity times unit price)?"
    )
    files = {
        "orders.csv": _table(("order", "buyer", "qty", "unit_price"), orders),
        "customers.csv": _table(("customer_id", "country"), countries.items()),
    }
    return Scenario((Question(prompt, (total,)),), files)


def repeated_rows():
    """Some rows were exported twice, and the status is in any case."""
    rng = random.Random(5)
    statuses = ["open", "Open", "OPEN", "closed", "Closed", "pending"]
    tickets = [(f"T-{n}", _day(n // 2), rng.choice(statuses)) for n in range(4000, 4330)]
    rows = tickets + rng.sample(tickets, 45)
    rng.shuffle(rows)
    count = sum(status.lower() == "open" for _, _, status in tickets)
    prompt = (
        "tickets.csv has some duplicated rows, and people typed the status by hand. "
        "How many distinct tickets are open?"
    )
    return Scenario(
        (Question(prompt, (count,)),), {"tickets.csv": _table(("Ref", "Opened", "State"), rows)}
    )


def tabs_and_dates():
    """Tabs part the fields, and a parcel that has not arrived has no second date."""
    rng = random.Random(6)
    parcels = [(n, rng.choice([*range(1, 19), None, None])) for n in range(200)]
    rows = [(f"P{n:04}", _day(n), _day(n + days) if days else "") for n, days in parcels]
    mean = statistics.mean(days for _, days in parcels if days)
    prompt = (
        "For the parcels in parcels.tsv that have arrived, how many days did delivery take on "
        "average? Give two decimals."
    )
    return Scenario(
        (Question(prompt, (mean,)),),
        {"parcels.tsv": _table(("parcel", "sent_on", "received_on"), rows, "\t")},
    )


SEEN = (dollar_amounts, semicolons, many_columns, two_files)
UNSEEN = (repeated_rows, tabs_and_dates)
