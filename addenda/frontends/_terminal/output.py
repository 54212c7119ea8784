"""Writing to a terminal or a pipe, in such a way that untrusted text cannot drive a terminal."""

import os
import re
import sys
import threading
from typing import BinaryIO

from rich.console import Console
from rich.syntax import Syntax
from rich.text import Text

QUESTION_IS_OPEN = threading.Event()  # on the terminal, so output that streams must wait

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def has_screen() -> bool:
    """Whether a person is at a terminal that can be drawn on."""
    at_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
    return at_terminal and os.environ.get("TERM") not in ("dumb", "unknown")


def make_console(*, stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def styled(text: str, style: str = "") -> Text:
    return Text(inert(text), style)


def python(code: str) -> Text:
    code = inert(code).rstrip()
    if len(code) > 20_000:  # the lexer would hold up the session
        return Text(code)
    text = Syntax("", "python", theme="ansi_dark", background_color="default").highlight(code)
    text.rstrip()
    text.no_wrap = text.justify = None  # or a narrow screen would hide the end of a line
    return text


def as_diff(text: str) -> Text:
    styles = {"-": "red", "+": "green", "@": "cyan"}
    return Text("\n").join(styled(line, styles.get(line[:1], "")) for line in text.split("\n"))


def write_out(text: str) -> None:
    """Write a line to stdout: made inert for a terminal, and exact for a pipe."""
    sys.stdout.write((inert(text) if sys.stdout.isatty() else text) + "\n")
    sys.stdout.flush()


def tell_user(text: str) -> None:
    """Write a line for the user to stderr, so that stdout holds only the command's result."""
    make_console(stderr=True).print(styled(text, "cyan"))


def print_warnings(warnings: list[str], console: Console) -> None:
    for warning in warnings:
        console.print(styled(f"warning: {warning}", "yellow"))


def own_stdout() -> BinaryIO:
    """Take the real stdout for a protocol. Whatever else is written to it then goes to stderr."""
    sys.stdout.flush()
    real = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return real
