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
from addenda.frontends._terminal.output import write_out
from addenda.sandbox import Sandbox
from addenda.sandbox._walls import _landlock


def doctor(
    python: Annotated[str | None, Option(metavar="PATH", help="Try this Python.")] = None,
) -> None:
    """Report what isolation this machine gives, by trying it."""
    raise Exit(0 if _report(python) else 1)


def _report(python: str | None) -> bool:
    """Whether all was as it should be."""
    _line("addenda", f"{__version__}, on Python {platform.python_version()}")
    _line("system", f"{platform.system()} {platform.release()}, {platform.machine()}")
    _line("state folder", str(state_folder()))
    _line("Landlock", f"version {abi}" if (abi := _landlock.abi()) else "missing")
    with tempfile.TemporaryDirectory() as scratch, socket.create_server(("127.0.0.1", 0)) as server:
        inside, outside = Path(scratch, "workspace"), Path(scratch, "outside")
        inside.mkdir()
        outside.touch()
        with warnings.catch_warnings(action="ignore"):
            box = Sandbox(inside, isolation="auto", python=python)
        with box:
            access = box.session["access"]
            kernel = access["isolation"] == "kernel"
            _line(
                "isolation",
                "kernel" if kernel else "language: guards only, not a security boundary",
            )
            for caveat in access.get("caveats", ()):
                _line("caveat", caveat)
            refused = {
                "read outside": f"open({str(outside)!r})",
                "chmod outside": f"import os; os.chmod({str(outside)!r}, 0o600)",
                "network": f"import socket; socket.create_connection({server.getsockname()!r})",
                "programs": "import os, sys; os.execv(sys.executable, ['python', '-V'])",
            }
            works = {"cells": "assert 6 * 7 == 42"}
            works |= {"write inside": "open('file', 'w').close()"} if kernel else {}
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
