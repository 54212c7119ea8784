"""Asking a person for permission, in words."""

import os
import sys

from addenda.frontends._terminal.output import inert
from addenda.loop import Defer, PermissionRequest
from addenda.loop._api import Approval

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
