"""The project's own Python environments: making one for an install, and importing from it.

The interpreter that runs cells is often outside the workspace, and so cannot take packages. They go
to an environment in the workspace, which joins the interpreter's own. No new worker is needed for
that, so the variables stay. Before an install this file is run as a script, inside the sandbox.
"""

import contextlib
import os
import re
import site
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
_INSTALL = re.compile(r"sys\.executable\b.{0,30}\bpip\b.{0,30}\binstall\b", re.DOTALL)
_SWITCHED = "commands now use .venv, which lacks the packages that were installed before it"
_SCRIPT = """#!/bin/sh
exec "$(dirname "$0")/python" -P -c 'import sys; from importlib.metadata import EntryPoint
sys.argv[0] = "{name}"; sys.exit(EntryPoint("", "{target}", "").load()())' "$@"
"""


class Environments:
    """Puts the packages of these folders on the path, as soon as they are there.

    It is also the last of the import system's finders, for what the running cell has installed.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        self._roots = folders
        self._folders = [os.path.join(folder, _PACKAGES) for folder in folders]
        self._notices: list[str] = []
        self._has_begun = False
        self._changed_at: dict[str, int] = {}
        self._read: set[str] = set()  # the .pth files, by which editable packages are found

    def join(self) -> bool:
        """Take in what is new. Returns whether anything was."""
        is_new = False
        for folder in reversed(self._folders):
            with contextlib.suppress(OSError):
                if (changed_at := os.stat(folder).st_mtime_ns) != self._changed_at.get(folder):
                    self._changed_at[folder], is_new = changed_at, True
                    self._add(folder)
        self._has_begun = True
        return is_new

    def before_cell(self, source: str) -> None:
        """Make an environment, if the cell is about to install with `sys.executable`."""
        if self._roots and "executable" in source and _INSTALL.search(source):
            with contextlib.suppress(OSError, SystemExit):  # the install then says what is wrong
                _prepare(self._roots, "pip")
            self.join()

    def take_notices(self) -> list[str]:
        self.join()
        notices, self._notices = self._notices, []
        return notices

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name) if path is None and self.join() else None

    def _add(self, folder: str) -> None:
        before, others = list(sys.path), self._changed_at.keys() - {folder}
        if folder not in before and (folder == self._folders[0] or not others):
            sys.executable = f"{folder.removesuffix(_PACKAGES)}bin/python"
            self._notices += [_SWITCHED] if others and self._has_begun else []
        sys.path += [] if folder in before else [folder]
        for name in sorted(os.listdir(folder)):
            if name.endswith(".pth") and f"{folder}/{name}" not in self._read:
                self._read.add(f"{folder}/{name}")
                site.addpackage(folder, name, None)
        new = [entry for entry in sys.path if entry not in before]
        first = next((n for n, e in enumerate(before) if e.endswith("-packages")), len(before))
        sys.path[:] = [*before[:first], *new, *before[first:]]
        sys.path_importer_cache.pop(folder, None)


def _prepare(folders: Sequence[str], installer: str) -> None:
    """Make sure that there is an environment in which `installer` can install."""
    import subprocess

    *others, own = folders
    activated = filter(None, [os.environ.get("VIRTUAL_ENV")])
    folder = next((f for f in (*activated, *others) if os.path.exists(f"{f}/bin/python")), own)
    is_whole = os.path.isdir(f"{own}/{_PACKAGES}") and os.path.exists(f"{own}/bin/python")
    if folder == own and not is_whole:
        _create(own)
    if installer == "pip" and not os.path.exists(f"{folder}/bin/pip"):
        command = [f"{folder}/bin/python", "-m", "ensurepip", "--default-pip"]
        if subprocess.run(command, capture_output=True, check=False).returncode:
            sys.exit(f"{folder} has no pip, and its Python cannot make one; use `uv pip install`")


def _create(folder: str) -> None:
    """Make an environment that also has all the packages and programs of this interpreter."""
    import venv
    from importlib.metadata import entry_points
    from pathlib import Path

    venv.create(folder, symlinks=True)
    Path(folder, ".gitignore").write_text("*\n")
    ours = [entry for entry in sys.path if entry.endswith("-packages")]
    lines = (f"import site; site.addsitedir({entry!r})\n" for entry in ours)
    Path(folder, _PACKAGES, "~cells.pth").write_text("".join(lines))  # which is read last
    for point in entry_points(group="console_scripts"):
        with (
            contextlib.suppress(OSError),
            open(script := Path(folder, "bin", point.name), "x") as file,
        ):
            file.write(_SCRIPT.format(name=point.name, target=point.value))
            script.chmod(0o755)


if __name__ == "__main__":
    _prepare(sys.argv[1:-1], sys.argv[-1])
