"""Showing what an experiment will cost, and asking whether to go on."""

import sys
from typing import TYPE_CHECKING

from addenda.errors import ConfigError
from addenda.frontends._terminal.output import inert

if TYPE_CHECKING:
    from addenda.lab import Bill


def confirm(bill: "Bill", yes: bool) -> bool:
    likely, most = bill.predicted_dollars, bill.uncached_dollars
    cost = "its prices are unknown" if most is None else f"up to about ${most:,.2f}"
    cost += "" if likely == most else f", or ${likely:,.2f} with the predicted hits"
    size = f"{bill.requests:,} requests with {bill.tokens:,} prompt tokens"
    print(inert(f"To send to {bill.model}: {size}; {cost}."), file=sys.stderr)
    if yes:
        return True
    if not (sys.stdin and sys.stdin.isatty()):
        raise ConfigError("there is no terminal to ask at; add --yes to send them")
    print("Send them? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
