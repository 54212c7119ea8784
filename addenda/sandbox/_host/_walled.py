"""The back ends whose walls are the kernel's, on Linux and on macOS, and the choice of one."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from attrs import evolve, field, frozen

from addenda._util.files import PathLike
from addenda._util.home import state_folder
from addenda._util.log import ignoring
from addenda.context._data._plain import Data
from addenda.errors import ConfigError, SandboxError
from addenda.sandbox._access import _interpreter
from addenda.sandbox._access._system import (
    Repository,
    git_settings,
    probing_programs,
    real_paths,
    repository_around,
    system_paths,
    toolchains,
)
from addenda.sandbox._host import _seatbelt
from addenda.sandbox._host._backends import Backend, Isolation, LanguageBackend, UnconfinedBackend
from addenda.sandbox._host._bytecode import cache_folder
from addenda.sandbox._host._wardens import Instance
from addenda.sandbox._host._worker import WorkerProcess
from addenda.sandbox._protocol import Launch, Namespaces, Walls, WorkerSetup
from addenda.sandbox._walls import _landlock

# The caveats whose causes `addenda doctor` explains.
NO_BROKER = "no file's mode or times can be changed"
NO_NAMESPACES = "child processes cannot read /proc/self"
_INSTALLED = "Python, system libraries and the toolchains on PATH"


@frozen(slots=False)
class WalledBackend(Backend):
    """Real Python, which the kernel keeps to the paths that this class works out."""

    isolation, worker_policy = "kernel", "open"
    confined, guarded = True, False

    def describe(self, worker: WorkerProcess) -> Data:
        access = self.access
        stated: Data = {
            "isolation": self.isolation,
            "write": [*map(str, access.write), "$TMPDIR"],
            "read": [*map(str, (*access.read, *self._repository.read)), _INSTALLED],
            "network": access.network,
        }
        for repository in self._writable(worker.instance)[len(access.write) :]:
            stated["writable_repository"] = repository
        if access.hosts:
            stated["hosts"] = [str(host) for host in access.hosts]
        if access.published:
            stated["published_ports"] = list(access.published)
        return stated

    @property
    def warnings(self) -> list[str]:
        ours = (sys.prefix, _interpreter.borrowed_packages()["addenda"])
        if any(self.access.lets_alter(Path(folder)) for folder in ours):
            return ["addenda is installed where cells can write, so they could alter its next run"]
        return []

    def walls(self, instance: Instance, also_read: Sequence[PathLike] = ()) -> Walls:
        access, write = self.access, self._writable(instance)
        also = real_paths(path for path in map(Path, also_read) if not access.is_untrusted(path))
        return Walls(
            landlock_abi=0,
            read=(*self._readable, *also, *map(str, (*access.read, *access.write))),
            write=(*write, instance.temp),
            network=access.network,
            listed=tuple(map(str, self._repository.listed)),
            guarded=write,
        )

    def _writable(self, instance: Instance) -> tuple[str, ...]:
        return tuple(map(str, self.access.write))

    def _worker_walls(self, instance: Instance, *, may_start_programs: bool) -> Walls:
        return self.walls(instance, list(filter(None, [self._bytecode_folder])))

    @functools.cached_property
    def _bytecode_folder(self) -> str | None:
        """The bytecode cache's folder, or None if it cannot be made.

        It is made here, since it must exist before the walls go up.
        """
        with ignoring(OSError):
            state_folder(self.access.home).path.mkdir(0o700, parents=True, exist_ok=True)
            (folder := cache_folder(self.access)).mkdir(0o700, parents=True, exist_ok=True)
            return str(folder)
        return None

    @functools.cached_property
    def _repository(self) -> Repository:
        access = self.access
        if not access.workspace:
            return Repository()
        found = repository_around(access.workspace, access.is_untrusted)
        return Repository() if any(map(access.exposes_state, found.listed)) else found

    @functools.cached_property
    def _readable(self) -> tuple[str, ...]:
        """The paths of installed software, which every confined process may read.

        A path is left out if it was found through one that cells could have made.
        """
        access, pythons = self.access, list[Path]()
        # The workspace's own environment can be run by its path, even where cells use another.
        for python in (access.python, access.workspace and access.workspace / ".venv/bin/python"):
            with ignoring(ConfigError, OSError, RuntimeError):
                pythons += _interpreter.folders_of(python) if python and python.exists() else ()
        others = [*pythons, *filter(None, [access.python and access.python.parent])]
        others += [*self._repository.read, git_settings().ignore_file]
        inside = tuple(f"{path}/" for path in (*access.write, access.workspace) if path)
        installed = [
            path
            for toolchain in toolchains()
            if not any(step.startswith(inside) for step in toolchain.steps)
            for path in toolchain.read
        ]
        state = f"{state_folder(access.home).path.resolve()}/"
        return _outermost(
            *system_paths(network=access.network),
            *_own_python(),
            *(path for path in installed if not state.startswith(f"{path}/")),
            *real_paths(path for path in others if not access.is_untrusted(path)),
        )


@frozen(slots=False)
class KernelBackend(WalledBackend):
    """Linux's walls: Landlock for files, and seccomp with its broker for all else."""

    landlock_version: int = field(factory=lambda: landlock_version())

    @property
    def namespaces(self) -> Namespaces:
        return "all but the network" if self.access.network else "all"

    def describe(self, worker: WorkerProcess) -> Data:
        stated = super().describe(worker)
        stated["read"] += ["/proc/self"]
        stated["write"] += ["/dev/shm"] if _has_shared_memory(worker) else []
        if _has_loopback(worker) and not self.access.network:
            stated["loopback"] = "its own"
        if caveats := self._caveats(worker):
            stated["caveats"] = caveats
        return stated

    def needs_relay(self, port: int, worker: Callable[[], WorkerProcess]) -> bool:
        if not self.access.network and not _has_loopback(worker()):
            raise SandboxError(
                "no port can be published here, where the sandbox has no loopback; "
                "`addenda doctor` says why, and with --allow-net its ports are the host's"
            )
        return not self.access.network

    def walls(self, instance: Instance, also_read: Sequence[PathLike] = ()) -> Walls:
        walls, capabilities = super().walls(instance, also_read), instance.capabilities
        return evolve(
            walls,
            landlock_abi=self.landlock_version,
            write=(*walls.write, *(["/dev/shm"] if capabilities.shared_memory else [])),
            brokered=walls.write,
            only_with_broker=walls.guarded[len(self.access.write) :],
            brokers_terminals=not capabilities.namespaces,
            shared_memory=instance.shared_memory,
        )

    def _writable(self, instance: Instance) -> tuple[str, ...]:
        """The user's paths that may be written. A worktree's repository may, if it is recorded."""
        recording = instance.writes and instance.writes.ledgers.recording
        is_its_own = self.access.workspace in self.access.write and not self._repository.listed
        git = recording.git if recording and is_its_own else None
        return (*map(str, self.access.write), *filter(None, [git]))

    def _worker_walls(self, instance: Instance, *, may_start_programs: bool) -> Walls:
        walls = super()._worker_walls(instance, may_start_programs=may_start_programs)
        return evolve(
            walls,
            free_programs=probing_programs(),
            brokers_forks=not may_start_programs,
            only_with_broker=walls.guarded if _is_recorded(instance) else (),
        )

    def _adapted(self, setup: WorkerSetup, worker: WorkerProcess) -> WorkerSetup:
        setup = evolve(setup, has_shared_memory=_has_shared_memory(worker))
        return setup if worker.brokered else evolve(setup, programs="none")

    def _caveats(self, worker: WorkerProcess) -> list[str]:
        version, brokered = self.landlock_version, worker.brokered
        namespaces, network = worker.instance.capabilities.namespaces, self.access.network
        caveats = {
            "files cannot be renamed across folders": version < _landlock.ABI_REFER
            and not brokered,
            "os.truncate needs an open file": version < _landlock.ABI_TRUNCATE,
            NO_BROKER: not brokered,
            "cells can write only in $TMPDIR; use write, edit or shell": (
                not brokered and _is_recorded(worker.instance)
            ),
            "no Unix sockets, and only shell can start programs": not brokered,
            "no signal can be sent": not (
                brokered or namespaces or version >= _landlock.ABI_SCOPES
            ),
            "process pools work only by fork": not (brokered and _has_shared_memory(worker)),
            NO_NAMESPACES: not namespaces,
            "no UDP": brokered and not namespaces and not network,
            "no terminals": not (brokered or namespaces),
            "no loopback, and no allowed host": not (brokered or namespaces or network),
        }
        return [text for text, holds in caveats.items() if holds]


@frozen(slots=False)
class SeatbeltBackend(WalledBackend):
    """macOS's walls: each process starts through `sandbox-exec`, with a fixed profile.

    Nothing stops a call there to ask about it. So a cell starts no program itself, and the record
    of the workspace finds its writes by comparing with a clone.
    """

    forks_safely, is_recorded_by_clones = False, True

    def describe(self, worker: WorkerProcess) -> Data:
        caveats = [
            "only shell and start can start programs",
            "git's and editors' settings are written only by write and edit, so git init fails",
            *([] if self.access.network else ["the loopback has only the published ports"]),
        ]
        return super().describe(worker) | {"caveats": caveats}

    def needs_relay(self, port: int, worker: Callable[[], WorkerProcess]) -> bool:
        if not self.access.network and port not in self.access.published:
            raise SandboxError(f"on macOS a port is published at the start, with --publish {port}")
        return False

    def _confining(self, launch: Launch, instance: Instance, *, is_guarded: bool = True) -> Launch:
        assert launch.walls
        assert launch.argv
        walls = launch.walls if is_guarded else evolve(launch.walls, guarded=())
        hosts = (host.port for host in self.access.hosts if host.is_loopback)
        reached = [*filter(None, (*hosts, instance.proxy_port))]
        profile = _seatbelt.profile(walls, instance.temp, reached, self.access.published)
        return evolve(launch, argv=(_seatbelt.PROGRAM, "-p", profile, *launch.argv), walls=None)

    def _adapted(self, setup: WorkerSetup, worker: WorkerProcess) -> WorkerSetup:
        return evolve(setup, programs="only pools")


def backend_for(isolation: Isolation) -> type[Backend]:
    """Choose the kind of back end for a value of `isolation=`.

    One without walls must be asked for by name, so `auto` is the same as `kernel`.
    """
    if isolation in ("none", "language"):
        return UnconfinedBackend if isolation == "none" else LanguageBackend
    if landlock_version():
        return KernelBackend
    if os.path.exists(_seatbelt.PROGRAM):
        return SeatbeltBackend
    raise SandboxError(
        "cells cannot be confined here: that needs macOS, or Linux 5.13 or later with Landlock "
        'switched on. Inside a container or a virtual machine that you trust, isolation="none" '
        '(--isolation none) runs them unconfined; "language" allows only a guarded part of '
        "Python, and is no boundary"
    )


def _has_loopback(worker: WorkerProcess) -> bool:
    return worker.brokered or worker.instance.capabilities.namespaces


def _has_shared_memory(worker: WorkerProcess) -> bool:
    instance = worker.instance
    return instance.capabilities.shared_memory or bool(worker.brokered and instance.shared_memory)


def _is_recorded(instance: Instance) -> bool:
    return bool(instance.writes and instance.writes.ledgers.recording)


def landlock_version() -> int:
    """The version of Landlock that works on this system, or 0 if it has none."""
    return _landlock.abi()


@functools.cache
def _own_python() -> tuple[str, ...]:
    """The paths of the Python that runs addenda, and of the packages that a worker borrows."""
    programs = (Path(sys.executable).parent, sys.executable, Path(sys.prefix, "pyvenv.cfg"))
    borrowed = _interpreter.borrowed_packages().values()
    return real_paths((*_interpreter.own_folders(), *programs, *borrowed))


@functools.lru_cache(16)
def _outermost(*paths: str) -> tuple[str, ...]:
    """Drop each path that lies inside another, since every Landlock rule slows a start."""
    every = set(paths)
    return tuple(p for p in sorted(every) if every.isdisjoint(map(str, Path(p).parents)))
