"""Asking a person: for a permission, or whether an experiment is worth its cost."""

import os
import sys
from typing import TYPE_CHECKING

from addenda.errors import ConfigError
from addenda.frontends._terminal.output import inert
from addenda.loop import Defer, PermissionRequest
from addenda.tools._permissions import Approval

if TYPE_CHECKING:
    from addenda.lab import Bill

CHOICES = "[y] once  [a] always  [n] no  [v] never, this session"
_ANSWERS: dict[tuple[str, str], Approval] = {
    ("y", "yes"): "allow_once",
    ("a", "always"): "allow_always",
    ("n", "no"): "reject_once",
    ("v", "never"): "reject_always",
}


def read_answer(typed: str) -> Approval | None:
    return next((it for words, it in _ANSWERS.items() if typed.strip().lower() in words), None)


def ask_at_terminal(request: PermissionRequest) -> Approval:
    print(inert(f"\nAllow {request.action}?\n{CHOICES}: "), end="", file=sys.stderr, flush=True)
    # Not input(): a thread left inside it would hold stdin's lock when Python exits.
    return read_answer(os.read(0, 1024).decode(errors="replace")) or "reject_once"


def defer_all(_: PermissionRequest) -> Defer:
    return Defer()


def confirm(bill: "Bill", yes: bool) -> bool:
    """Show what an experiment will cost, and ask whether to go on unless `yes` is given."""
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
