"""The back ends, and which of them each value of `isolation=` stands for."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from attrs import evolve, field, frozen

from addenda._util.files import PathLike
from addenda.context._api import Data
from addenda.errors import ConfigError, SandboxError
from addenda.sandbox import _interpreter
from addenda.sandbox._backend import Backend
from addenda.sandbox._launch import Launch, Walls
from addenda.sandbox._process import WorkerProcess
from addenda.sandbox._walls import _landlock

Isolation = Literal["kernel", "auto", "language", "none"]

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
class KernelBackend(Backend):
    """Real Python inside Linux's walls: Landlock for files, and seccomp for all else."""

    isolation, worker_policy = "kernel", "open"
    confined, guarded = True, False

    landlock_version: int = field(factory=lambda: landlock_version())

    def describe(self, worker: WorkerProcess) -> Data:
        version, brokered = self.landlock_version, worker.brokered
        caveats = [
            (version < _landlock.ABI_REFER, "files cannot be renamed across folders"),
            (version < _landlock.ABI_TRUNCATE, "os.truncate needs an open file"),
            (not brokered, "no file's mode or times can be changed"),
            (not brokered and version < _landlock.ABI_SCOPES, "no signal can be sent"),
        ]
        stated: Data = {
            "isolation": self.isolation,
            "write": [*map(str, self.access.write), "$TMPDIR"],
            "read": [*map(str, self.access.read), "Python and system libraries"],
            "network": self.access.network,
        }
        if true_here := [text for holds, text in caveats if holds]:
            stated["caveats"] = true_here
        return stated

    @property
    def warnings(self) -> list[str]:
        ours = (sys.prefix, _interpreter.borrowed_packages()["addenda"])
        if any(self.access.lets_alter(Path(folder)) for folder in ours):
            return ["addenda is installed where cells can write, so they could alter its next run"]
        return []

    def _walls(self, temp: str, also_read: Sequence[PathLike]) -> Walls:
        access, needed = self.access, [*also_read]
        if access.python:
            needed += _interpreter.folders_of(access.python)
            needed += _interpreter.borrowed_packages().values()
        outside = [path for path in map(Path, needed) if not access.is_untrusted(path)]
        read = (
            *_system_paths(access.network, access.python is None or bool(also_read)),
            *(os.path.realpath(path) for path in outside),
            *map(str, (*access.read, *access.write)),
        )
        return Walls(self.landlock_version, read, (*map(str, access.write), temp), access.network)


@frozen
class LanguageBackend(Backend):
    """A guarded subset of Python, for a system without Landlock. It is no security boundary."""

    isolation, worker_policy = "language", "guarded"
    confined, guarded = False, True

    def describe(self, worker: WorkerProcess) -> Data:
        return {"isolation": self.isolation, "files": "through tools only", "network": False}

    @property
    def warnings(self) -> list[str]:
        return ["no kernel isolation: only language guards confine cells"]

    def check(self, *, read_only: bool) -> None:
        if (python := self.access.python) and self.access.is_untrusted(python):
            raise ConfigError(f"{python} is in the workspace, so it needs kernel isolation")
        super().check(read_only=read_only)


@frozen
class UnconfinedBackend(Backend):
    """Real Python with no walls, for a user who already runs in a container or a virtual machine.

    Rollback and the limits on time, memory and processes work as they do inside the walls.
    """

    isolation, worker_policy = "none", "unconfined"
    confined, guarded = False, False

    def describe(self, worker: WorkerProcess) -> Data:
        reach = "nothing is confined: all that the user's account can reach"
        return {"isolation": self.isolation, "files": reach, "network": True}

    @property
    def warnings(self) -> list[str]:
        return ["nothing is confined: cells can do whatever your account can, and read your keys"]

    def check(self, *, read_only: bool) -> None:
        if read_only:
            raise ConfigError(
                "with no isolation nothing keeps a cell from writing, so read_only and "
                "approve_writes cannot be kept; leave them out, or choose another isolation"
            )
        super().check(read_only=read_only)

    def _worker(self, temp: str) -> Launch:
        launch = super()._worker(temp)
        path = [str(self.access.interpreter.parent), os.environ.get("PATH", os.defpath)]
        return evolve(launch, env=launch.env | {"PATH": os.pathsep.join(path)})


def backend_for(isolation: Isolation) -> type[Backend]:
    """`auto` is the strongest that this system has. No walls at all must be asked for by name."""
    if isolation == "none":
        return UnconfinedBackend
    if isolation != "language" and landlock_version():
        return KernelBackend
    if isolation == "kernel":
        raise SandboxError(
            "this system has no Landlock, which kernel isolation needs; "
            'isolation="auto" (--isolation auto) allows the weaker language level, and '
            '"none" runs cells unconfined'
        )
    return LanguageBackend


def landlock_version() -> int:
    """0 if the system has no Landlock."""
    return _landlock.abi()


@functools.cache
def _system_paths(network: bool, own_python: bool) -> tuple[str, ...]:
    paths = (
        *_SYSTEM,
        *(_FOR_NETWORK if network else ()),
        *(_interpreter.own_folders() if own_python else ()),
    )
    return tuple(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.exists(path)))
