"""`addenda doctor`: what this machine gives, found by trying it in a real sandbox."""

import platform
import socket
import tempfile
import warnings
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from addenda import __version__
from addenda._util.files import state_folder
from addenda.frontends._config.agent import choose
from addenda.frontends._config.settings import Settings
from addenda.frontends._terminal.output import write_out
from addenda.sandbox import Sandbox
from addenda.sandbox._api import Isolation, backend_for, landlock_version

_MEANINGS = {
    "kernel": "kernel",
    "language": "language: guards only, not a security boundary",
    "none": "none: nothing is confined, and cells can do whatever your account can",
}


def doctor(
    python: Annotated[str | None, Option(metavar="PATH", help="Try this Python.")] = None,
    isolation: Annotated[
        Isolation | None, Option(help="Try this isolation (the configured one).")
    ] = None,
) -> None:
    """Report what isolation this machine gives, by trying it."""
    chosen = choose(Settings().changed(isolation=isolation), Path())["isolation"]
    raise Exit(0 if _report(python, chosen) else 1)


def _report(python: str | None, isolation: Isolation) -> bool:
    """Whether all was as it should be."""
    _line("addenda", f"{__version__}, on Python {platform.python_version()}")
    _line("system", f"{platform.system()} {platform.release()}, {platform.machine()}")
    _line("state folder", str(state_folder()))
    _line("Landlock", f"version {abi}" if (abi := landlock_version()) else "missing")
    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as server:
        inside, outside = Path(scratch, "workspace"), Path(scratch, "outside")
        inside.mkdir()
        outside.touch()
        with warnings.catch_warnings(action="ignore"):
            box = Sandbox(inside, isolation=isolation, python=python)
        with box:
            access = box.session["access"]
            backend = backend_for(isolation)
            _line("isolation", _MEANINGS[backend.isolation])
            for caveat in access.get("caveats", ()):
                _line("caveat", caveat)
            refused = {
                "read outside": f"open({str(outside)!r})",
                "chmod outside": f"import os; os.chmod({str(outside)!r}, 0o600)",
                "network": f"import socket; socket.create_connection({server.getsockname()!r})",
                "programs": "import os, sys; os.execv(sys.executable, ['python', '-V'])",
            }
            works = {"cells": "assert 6 * 7 == 42"}
            works |= {"write inside": "open('file', 'w').close()"} if not backend.guarded else {}
            if not backend.confined and not backend.guarded:
                refused = {}  # nothing is, as the line above says
            held = [
                _check(name, box.run(code).status == "error", "refused")
                for name, code in refused.items()
            ]
            held += [
                _check(name, box.run(code).status == "ok", "work") for name, code in works.items()
            ]
    return all(held)


def _check(name: str, holds: bool, expected: str) -> bool:
    good, bad = ("refused", "NOT REFUSED") if expected == "refused" else ("ok", "FAILED")
    _line(name, good if holds else bad)
    return holds


def _line(name: str, finding: str) -> None:
    write_out(f"{name:15}{finding}")
