"""Which folders a Python needs to read, found without running it.

An environment inside the workspace is the model's to write, so it may never run unconfined, and
nothing that it says can grant more than the library folder of a real Python installation.
"""

import functools
import importlib.util
import os
import re
import shutil
import site
import sys
from pathlib import Path

from addenda.errors import ConfigError

_BORROWED = ("addenda", "attr", "attrs", "cloudpickle", "RestrictedPython")
_LIBRARY_FOLDERS = ("lib", "lib64", "share", *("Python", "Resources") * (sys.platform == "darwin"))


def find_python(python: str | os.PathLike[str]) -> Path:
    """The interpreter that `python` names: a path to it, to its environment, or a command."""
    path = Path(python).expanduser()
    if path.is_dir():
        path = path / "bin" / "python"
    elif os.sep not in os.fspath(python):
        path = Path(shutil.which(path) or path)
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise ConfigError(f"there is no Python interpreter at {path}")
    # Its folder is resolved but not its name, since a venv is found from the link.
    return path.parent.resolve() / path.name


def project_python(workspace: Path) -> Path | None:
    """The interpreter of the workspace's `.venv`, if it has one.

    Raises `ConfigError` if cells cannot run in it.
    """
    if not (workspace / ".venv" / "pyvenv.cfg").is_file():
        return None
    folders_of(python := find_python(workspace / ".venv"))
    return python


def folders_of(python: Path) -> list[Path]:
    real, environment = python.resolve(), python.parent.parent
    candidates = [real.parent.parent]
    config = environment / "pyvenv.cfg"
    if config.is_file():
        with config.open(errors="replace") as file:
            settings = (line.partition("=") for line in file.read(8192).splitlines())
            candidates += (Path(v.strip()).parent for k, _, v in settings if k.strip() == "home")
    bases = [base for base in candidates if any(base.glob("lib*/python[23]*/os.py"))]
    if not bases:
        raise ConfigError(
            f"{python} is not the interpreter of a Python installation (a shim?); "
            "give the path that its sys.executable prints"
        )
    version = re.search(r"(\d)\.(\d+)", real.name)
    if version and (int(version[1]), int(version[2])) < (3, 11):
        raise ConfigError(f"{python} is Python {version[0]}, and cells need 3.11 or later")
    roots = [*bases, environment] if config.is_file() else bases
    binary = [real] if real.name.startswith("python") and real.parent.name == "bin" else []
    return [*binary, config, *(root / name for root in roots for name in _LIBRARY_FOLDERS)]


@functools.cache
def own_folders() -> tuple[Path, ...]:
    prefixes = {sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix}
    folders = [Path(prefix, name) for prefix in sorted(prefixes) for name in _LIBRARY_FOLDERS]
    return (*folders, Path(site.getusersitepackages())) if site.ENABLE_USER_SITE else tuple(folders)


@functools.cache
def borrowed_packages() -> dict[str, str]:
    """The folders of the pure-Python packages that a worker loads from addenda's installation."""
    folders = {}
    for name in _BORROWED:
        spec = importlib.util.find_spec(name)
        assert spec
        assert spec.origin
        folders[name] = os.path.dirname(os.path.realpath(spec.origin))
    return folders


def boot_command(python: str, role: str) -> tuple[str, ...]:
    packages = borrowed_packages()
    script = os.path.join(packages["addenda"], "sandbox", "_boot.py")
    return (python, "-P", "-X", "utf8", script, role, *map("=".join, packages.items()))
