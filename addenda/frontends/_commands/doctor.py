"""`addenda doctor`: what this machine or a model gives, found by trying it."""

import os
import platform
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from addenda import __version__
from addenda._util.home import state_folder
from addenda.errors import AddendaError
from addenda.frontends._config.agent import choose
from addenda.frontends._config.settings import Settings, with_some
from addenda.frontends._terminal.approval import confirm
from addenda.frontends._terminal.output import inert, write_out
from addenda.loop._options import model_settings
from addenda.sandbox import Cell, Sandbox
from addenda.sandbox._host._backends import Isolation
from addenda.sandbox._host._proof import try_walls
from addenda.sandbox._host._walled import NO_BROKER, NO_NAMESPACES, landlock_version
from addenda.sandbox._options import SandboxKeywords, new_repl
from addenda.workspace._tools import run_command

_MEANINGS = {
    "kernel": "kernel",
    "language": "language: guards only, not a security boundary",
    "none": "none: nothing is confined, and cells can do whatever your account can",
}


_PLOT = """
import importlib.util
if importlib.util.find_spec("matplotlib"):
    import matplotlib.pyplot as plt
    plt.plot([1, 2]); plt.savefig("plot.png")
else:
    print("not tried: this Python has no matplotlib")
"""
_LOOPBACK = """
import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()
"""
_POOL = """
import multiprocessing
with multiprocessing.get_context("spawn").Pool(1) as pool:
    pool.apply(abs, [-1])
"""
_CHORES = {"write inside": "open('file', 'w').close()", "plot": _PLOT}
# Some machines lack these, which their caveats then say.
_COMFORTS = {"loopback": _LOOPBACK, "terminal": "import os; _ = os.openpty()", "pool": _POOL}
# For each of these caveats of the sandbox, its likely cause and a remedy.
_ADVICE = {
    NO_BROKER: "the kernel gives no seccomp listener, or another program holds the only one, as "
    "WSL does with mirrored networking. Set networkingMode=nat in .wslconfig; or leave the outer "
    "sandbox; or, inside one that you trust, use --isolation none",
    NO_NAMESPACES: "namespaces are not allowed here, as is usual on Ubuntu and in a container. "
    "The walls stand without them",
}


@with_some(
    [
        *("model", "base_url", "headers", "extra_body", "key_command", "cache_markers"),
        *("cache_ttl", "vision", "prices", "max_output_tokens"),
    ]
)
def doctor(
    settings: Settings,
    python: Annotated[str | None, Option(metavar="PATH", help="Try this Python.")] = None,
    isolation: Annotated[
        Isolation | None, Option(help="Try this isolation (the configured one).")
    ] = None,
    yes: Annotated[bool, Option("--yes", help="With --model: send without asking.")] = False,
) -> None:
    """Report what isolation this machine gives, or what works with --model, by trying it."""
    chosen = choose(settings.changed(isolation=isolation), Path())
    _line("addenda", f"{__version__}, on Python {platform.python_version()}")
    _line("system", f"{platform.system()} {platform.release()}, {platform.machine()}")
    is_well = _try_model(chosen, yes) if settings.model else _report(python, chosen["isolation"])
    raise Exit(0 if is_well else 1)


def _try_model(chosen: dict[str, Any], yes: bool) -> bool:
    from addenda.lab._cache import Bill, check_model

    def agreed(bill: Bill) -> bool:
        return confirm(bill, yes or bill.uncached_dollars == 0 or not os.isatty(0))

    _line("model", inert(chosen["model"]))
    verdicts = []
    for check in check_model(
        chosen["model"], model_settings(chosen), agreed, vision=chosen.get("vision")
    ):
        verdicts.append(check.works)
        mark = {True: "ok: ", False: "FAILED: ", None: ""}[check.works]
        _line(check.name, inert(mark + check.finding))
    if not verdicts:
        raise AddendaError("nothing was sent")
    return False not in verdicts


def _report(python: str | None, isolation: Isolation) -> bool:
    """Try the sandbox and print each finding. Return whether every check passed."""
    _line("state folder", str(state_folder().path))
    if sys.platform == "linux":
        _line("Landlock", f"version {abi}" if (abi := landlock_version()) else "missing")
    with tempfile.TemporaryDirectory() as inside:
        options: SandboxKeywords = {"isolation": isolation, "python": python}
        backend = new_repl(inside, **options).backend
        _line("isolation", _MEANINGS[backend.isolation])
        for name, is_refused in try_walls(backend).items() if backend.confined else ():
            _line(name, "refused" if is_refused else "NOT REFUSED")
        with warnings.catch_warnings(action="ignore"), Sandbox(inside, **options) as box:
            caveats = box.session["access"].get("caveats", [])
            chores = {"cells": "assert 6 * 7 == 42"} | ({} if backend.guarded else _CHORES)
            held = [_works(name, box.run(code)) for name, code in chores.items()]
            for name, code in {} if backend.guarded else _COMFORTS.items():
                _line(name, "missing" if box.run(code).error else "ok")
        if not backend.guarded:
            ran = run_command(backend, "python -c 'print(1)' | cat", 60)
            held.append(is_ok := ran.stdout == "1\n")
            _line("shell", "ok" if is_ok else f"FAILED: {_last_line(ran.stopped or ran.stderr)}")
    for caveat in caveats:
        _line("caveat", caveat)
    for caveat, advice in _ADVICE.items():
        if caveat in caveats:
            _line("why", advice)
    return all(held)


def _works(name: str, cell: Cell) -> bool:
    _line(name, f"FAILED: {_last_line(cell.error)}" if cell.error else cell.stdout.strip() or "ok")
    return cell.error is None


def _last_line(text: str) -> str:
    errors = [line for line in text.splitlines() if "Error" in line]
    return (errors or text.splitlines() or ["it printed nothing"])[-1]


def _line(name: str, finding: str) -> None:
    write_out(f"{name:15}{finding}")
