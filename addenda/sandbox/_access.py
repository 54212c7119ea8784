"""What a sandbox may reach: the user's choices, checked, and turned into walls."""

import functools
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from attrs import frozen

from addenda._util.files import PathLike, config_folder, state_folder
from addenda.context._api import Data
from addenda.errors import ConfigError, SandboxError
from addenda.sandbox import _interpreter
from addenda.sandbox._launch import Limits, Walls
from addenda.sandbox._walls import _landlock

Isolation = Literal["kernel", "auto", "language"]

_SYSTEM = (
    *("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/share", "/usr/local/lib"),
    *("/usr/local/share", "/etc/ld.so.cache", "/etc/localtime", "/etc/mime.types", "/etc/fonts"),
    *("/etc/os-release", "/proc/cpuinfo", "/proc/meminfo", "/sys/devices/system/cpu", "/nix/store"),
)
_FOR_NETWORK = (
    *("/etc/resolv.conf", "/etc/hosts", "/etc/nsswitch.conf", "/etc/host.conf", "/etc/gai.conf"),
    *("/etc/services", "/etc/protocols", "/etc/ssl/certs", "/etc/ssl/cert.pem"),
    *("/etc/ssl/openssl.cnf", "/etc/pki/tls/certs", "/etc/pki/ca-trust"),
)


@frozen
class Access:
    level: Literal["kernel", "language"]
    landlock_abi: int
    workspace: Path | None
    read: tuple[Path, ...]
    write: tuple[Path, ...]
    network: bool
    python: Path | None
    limits: Limits

    def walls(self, temp: str, also_read: Sequence[PathLike] = ()) -> Walls | None:
        if self.level == "language":
            return None
        needed = [*also_read]
        if self.python:
            needed += _interpreter.folders_of(self.python)
            needed += _interpreter.borrowed_packages().values()
        granted = (*self.read, *self.write)
        outside = [path for path in map(Path, needed) if not self.is_untrusted(path)]
        read = [
            *_system_paths(self.network, self.python is None or bool(also_read)),
            *(os.path.realpath(path) for path in outside),
            *map(str, granted),
        ]
        return Walls(self.landlock_abi, tuple(read), (*map(str, self.write), temp), self.network)

    @property
    def interpreter(self) -> Path:
        """The one Python of cells and of `shell`."""
        return self.python or Path(sys.executable)

    def is_untrusted(self, path: Path) -> bool:
        """What the model or a repository's author could write may be a link to anywhere."""
        return _passes_through(path, [*self.write, *filter(None, [self.workspace])])

    @property
    def warnings(self) -> list[str]:
        if self.level == "language":
            return ["no kernel isolation: only language guards confine cells"]
        ours = (sys.prefix, _interpreter.borrowed_packages()["addenda"])
        if any(_passes_through(Path(folder), self.write) for folder in ours):
            return ["addenda is installed where cells can write, so they could alter its next run"]
        return []

    def describe(self, brokered: bool) -> Data:
        """`session["access"]`: what is really in force."""
        if self.level == "language":
            return {"isolation": "language", "files": "through tools only", "network": False}
        caveats = [
            (self.landlock_abi < _landlock.ABI_REFER, "files cannot be renamed across folders"),
            (self.landlock_abi < _landlock.ABI_TRUNCATE, "os.truncate needs an open file"),
            (not brokered, "no file's mode or times can be changed"),
            (not brokered and self.landlock_abi < _landlock.ABI_SCOPES, "no signal can be sent"),
        ]
        stated: Data = {
            "isolation": "kernel",
            "write": [*map(str, self.write), "$TMPDIR"],
            "read": [*map(str, self.read), "Python and system libraries"],
            "network": self.network,
        }
        if true_here := [text for holds, text in caveats if holds]:
            stated["caveats"] = true_here
        return stated


def plan_access(
    workspace: PathLike | None,
    *,
    isolation: Isolation,
    allow_read: Iterable[PathLike],
    allow_write: Iterable[PathLike],
    allow_net: bool,
    read_only: bool,
    python: PathLike | None,
    limits: Limits,
    home: PathLike | None = None,
) -> Access:
    level, abi = _choose_level(isolation)
    root = None if workspace is None else _existing(workspace, "workspace")
    if root and not root.is_dir():
        raise ConfigError(f"the workspace {root} is not a folder")
    read = [_existing(path, "readable path") for path in _several(allow_read)]
    write = [_existing(path, "writable path") for path in _several(allow_write)]
    if root:
        if read_only and any(root.is_relative_to(path) for path in write):
            raise ConfigError(f"the workspace {root} cannot be both read-only and writable")
        (read if read_only else write).insert(0, root)
    state = state_folder(home).resolve()
    for path in (*read, *write):
        if state.is_relative_to(path) or path.is_relative_to(state / "sessions"):
            raise ConfigError(
                f"{path} would expose addenda's state folder, {state}, to the model; "
                "choose a narrower folder, or set ADDENDA_HOME to one outside it"
            )
    for settings in (config_folder(), config_folder(home)):  # whose init.py runs unconfined
        if any(settings.resolve().is_relative_to(path) for path in write):
            raise ConfigError(f"cells may not write addenda's own settings, in {settings}")
    interpreter = None if python is None else _interpreter.find_python(python)
    access = Access(level, abi, root, tuple(read), tuple(write), allow_net, interpreter, limits)
    if interpreter and level == "language" and access.is_untrusted(interpreter):
        raise ConfigError(f"{interpreter} is in the workspace, so it needs kernel isolation")
    if interpreter:
        _interpreter.folders_of(interpreter)
    return access


def _choose_level(isolation: Isolation) -> tuple[Literal["kernel", "language"], int]:
    if isolation not in ("kernel", "auto", "language"):
        raise ConfigError(f"isolation must be kernel, auto or language, not {isolation!r}")
    abi = 0 if isolation == "language" else _landlock.abi()
    if not abi and isolation == "kernel":
        raise SandboxError(
            "this system has no Landlock, which kernel isolation needs; "
            'isolation="auto" (--isolation auto) allows the weaker language level'
        )
    return "kernel" if abi else "language", abi


def _several(paths: Iterable[PathLike] | PathLike) -> Iterable[PathLike]:
    """A lone string would be taken letter by letter, and its "/" would grant everything."""
    return [paths] if isinstance(paths, str | os.PathLike) else paths or ()


def _existing(path: PathLike, what: str) -> Path:
    try:
        return Path(path).expanduser().resolve(strict=True)
    except (OSError, RuntimeError, ValueError):
        raise ConfigError(f"the {what} {os.fspath(path)} does not exist") from None


def _passes_through(path: Path, folders: Iterable[Path]) -> bool:
    steps = [step.resolve() for step in (path, *path.parents)]
    return any(step.is_relative_to(folder) for folder in folders for step in steps)


@functools.cache
def _system_paths(network: bool, own_python: bool) -> tuple[str, ...]:
    paths = (
        *_SYSTEM,
        *(_FOR_NETWORK if network else ()),
        *(_interpreter.own_folders() if own_python else ()),
    )
    return tuple(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.exists(path)))
