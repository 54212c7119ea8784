"""Asking a person: for a permission, or whether an experiment is worth its cost."""

import asyncio
import os
import re
import sys
import termios
from typing import TYPE_CHECKING

from rich.text import Text

from addenda.errors import ConfigError
from addenda.frontends._terminal.output import (
    QUESTION_IS_OPEN,
    as_diff,
    inert,
    make_console,
    styled,
)
from addenda.loop import Defer, PermissionRequest, Reject
from addenda.tools._permissions import Answer, Choice

if TYPE_CHECKING:
    from addenda.lab import Bill

_SECONDS_TO_SETTLE = 0.05
_ANSWERS: dict[tuple[str, ...], Choice] = {
    ("y", "yes", "once"): "allow_once",
    ("a", "always", "s", "session"): "allow_always",
    ("p", "project"): "allow_in_project",
    ("n", "no"): "reject_once",
    ("v", "never"): "reject_always",
}


def question_for(request: PermissionRequest) -> Text:
    """The whole question. An edit is shown as its diff."""
    if request.diff and request.call:
        asking = f"Allow this {request.call.name} of {request.call.arguments['path']}?"
        return Text("\n").join([styled(asking, "bold yellow"), as_diff(request.diff)])
    return styled(f"Allow {request.action}?", "bold yellow")


def labels_for(request: PermissionRequest) -> dict[Choice, str]:
    """What each answer means. For a tool, one that lasts holds for all its calls."""
    every = f"every {request.key} " if request.call else ""
    return {
        "allow_once": f"yes, {request.once}",
        "allow_always": f"{every or 'yes, '}until you leave",
        "allow_in_project": f"{every or 'always '}in this project",
        "reject_once": "no",
        "reject_always": f"{f'no {request.key}' if every else 'no,'} until you leave",
    }


def choices_for(request: PermissionRequest) -> str:
    """The answers with their keys: those that allow on one line, and the others on the next."""
    labels = labels_for(request)
    each = [f"[{words[0]}] {labels[answer]}" for words, answer in _ANSWERS.items()]
    return "\n".join(map("  ".join, (each[:3], each[3:])))


def read_answer(typed: str) -> Answer | None:
    """The answer that a line is, if it is one. Words after a no are for the model."""
    if re.match(r"(?i)\s*no\b[\s,.:;!-]+\w", typed):
        return Reject(typed.strip())
    return next((it for words, it in _ANSWERS.items() if typed.strip().lower() in words), None)


async def ask_at_terminal(request: PermissionRequest) -> Answer:
    """Ask on stderr, and read one line. Nothing else is printed until it has come."""
    loop, console, typed = asyncio.get_running_loop(), make_console(stderr=True), asyncio.Event()
    await asyncio.sleep(_SECONDS_TO_SETTLE)  # for the events that led to the question to be shown
    termios.tcflush(0, termios.TCIFLUSH)  # what was typed before the question is no answer to it
    console.print(Text("\n") + question_for(request))
    console.print(styled(f"{choices_for(request)}: "), end="")
    QUESTION_IS_OPEN.set()
    loop.add_reader(0, typed.set)
    try:
        await typed.wait()
    finally:
        loop.remove_reader(0)
        QUESTION_IS_OPEN.clear()
    line = os.read(0, 4096).decode(errors="replace").strip()
    return read_answer(line) or (Reject(line) if line else "reject_once")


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
