"""Records the session that the guides look into: 300 steps at a shop's order desk.

The model is scripted, and the clock is moved on instead of waited for. The sandbox, the tools, the
folds and the restart are real. So are a failed step (t9), a child that draws a picture (t12) and
a last turn that is undone.
"""

import argparse
import contextlib
import sys
import time
from collections.abc import Iterator
from unittest import mock

from addenda import AddendaError, Agent, lab
from addenda.models import Prompt, ScriptedModel

TURNS = 30
MINUTES_BETWEEN_TURNS = [1, 12, 2, 25, 8, 3]
SECONDS_FOR_A_TOOL = 4

# The cells of a child, which fails once before it draws its picture.
CHILD = [
    'for day in range(150):\n    print("day", day, "is counted")\nstock["sku-12"]',
    "from PIL import Image\n"
    'chart = Image.new("RGB", (240, 80), "white")\n'
    "for n, left in enumerate(stock.values()):\n"
    '    chart.paste("steelblue", (20 * n + 2, 80 - left // 3, 20 * n + 18, 80))\n'
    "display(chart)",
    'finish("No article is low.")',
]
# Where a turn's sixth step does more than look at the shipping.
SIXTH_STEPS = {
    9: ['session["shipping"]["free_over"]'],
    12: ['spawn("Chart the stock.", variables={"stock": dict(session["stock"])})', *CHILD],
    17: ['set_shipping("courier")'],
}
MISTAKE = [{"code": 'del session["memory"]["last_order"]'}, {"text": "It is forgotten."}]

shop = {
    "queue": {"open": TURNS, "shipped": 0},
    "stock": {f"sku-{n}": 200 for n in range(12)},
    "shipping": {"carrier": "post", "free_above": 50},
}
real_time, skipped = time.time, 0.0


def now() -> float:
    return real_time() + skipped


def wait(seconds: float) -> None:
    global skipped
    skipped += seconds


def order_lines(order: int) -> list:
    """The lines of an order."""
    wait(SECONDS_FOR_A_TOOL)
    return [
        {"sku": f"sku-{(order + n) % 12}", "count": 1 + n % 3, "cents": 250 + 35 * n}
        for n in range(10)
    ]


def reserve(sku: str, count: int) -> dict:
    """Take articles out of stock."""
    wait(SECONDS_FOR_A_TOOL)
    shop["stock"][sku] -= count
    return {"sku": sku, "left": shop["stock"][sku]}


def set_shipping(carrier: str, free_above: int = 0) -> dict:
    """Choose how parcels are sent."""
    shop["shipping"] = {"carrier": carrier, "free_above": free_above}
    return shop["shipping"]


def ship(order: int) -> str:
    """Hand an order to the carrier."""
    wait(SECONDS_FOR_A_TOOL)
    shop["queue"]["open"] -= 1
    shop["queue"]["shipped"] += 1
    return f"order {order} went by {shop['shipping']['carrier']}"


def replies(turn: int) -> list[dict]:
    """The ten steps of one turn, with those of its child."""
    order = 1000 + turn
    cells = [
        f"lines = order_lines({order})\nlines",
        'total = sum(line["count"] * line["cents"] for line in lines) / 100\ntotal',
        '[reserve(line["sku"], line["count"]) for line in lines[:3]]',
        '[reserve(line["sku"], line["count"]) for line in lines[3:6]]',
        '[reserve(line["sku"], line["count"]) for line in lines[6:]]',
        *SIXTH_STEPS.get(turn, ['session["shipping"]']),
        'total > session["shipping"]["free_above"]',
        f"ship({order})",
        f'session["memory"]["last_order"] = {order}',
    ]
    return [*({"code": code} for code in cells), {"text": f"Order {order} is on its way."}]


def clerk(planned: Iterator[dict]) -> ScriptedModel:
    """Gives the planned replies, and folds the earlier turns whenever it is asked to."""

    def reply(prompt: Prompt) -> dict:
        last = prompt.messages[-1]
        if "fold settled steps now" in last.text and (done := last.place.turn - 1):
            return {"code": f'fold("t1-t{done}", "Orders 1001 to {1000 + done} are shipped.")'}
        return next(planned)

    return ScriptedModel([reply] * TURNS * 20)


def work(turns: range, session_id: str, fold_above: int) -> None:
    planned = [reply for turn in turns for reply in replies(turn)]
    with Agent(
        clerk(iter([*planned, *MISTAKE])),
        session_id=session_id,
        workspace=None,
        tools=[order_lines, reserve, set_shipping, ship],
        context=shop,
        fold_above=fold_above,
    ) as agent:
        for turn in turns:
            wait(60 * MINUTES_BETWEEN_TURNS[turn % len(MINUTES_BETWEEN_TURNS)])
            agent.set_note("desk", f"order {1000 + turn} is open")
            if turn == 6:
                shop["shipping"]["free_above"] = 40
            hurry = " It is urgent, so send it by courier." if turn == 17 else ""
            agent.run(f"Ship order {1000 + turn}.{hurry}")
        if TURNS in turns:
            agent.run("Forget the last order.")
            agent.undo()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--session-id", default="shop")
    parser.add_argument("--fold-above", type=int, default=12_000, metavar="TOKENS")
    options = parser.parse_args()
    name = options.session_id
    with contextlib.suppress(AddendaError):
        lab.load(name)
        sys.exit(f"{name} is already recorded; `addenda sessions --remove {name}` deletes it")
    with mock.patch("time.time", now):
        work(range(1, 16), name, options.fold_above)
        # A restart: the same id resumes the session.
        work(range(16, TURNS + 1), name, options.fold_above)
    print(f"recorded {TURNS} orders as the session {name}")
