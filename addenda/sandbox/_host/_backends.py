"""Back ends, which start every process and enforce an `Access` on it.

The REPL, the file tools and `shell` know only `Backend`. Its three kinds all run on the host's
machine, beneath a warden that keeps the limits, and differ in the walls that they put up.
`backend_for` says which of them each value of `isolation=` stands for.
"""

import abc
import functools
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from attrs import evolve, field, frozen

from addenda._util.files import PathLike
from addenda._util.home import state_folder
from addenda._util.log import ignoring
from addenda.context._data._plain import Data
from addenda.errors import ConfigError, SandboxError
from addenda.sandbox._access import _interpreter
from addenda.sandbox._access._access import Access
from addenda.sandbox._access._interpreter import boot_command, folders_of
from addenda.sandbox._access._proxy import AskForHost
from addenda.sandbox._access._system import (
    Repository,
    git_settings,
    probing_programs,
    real_paths,
    repository_around,
    system_paths,
    toolchains,
)
from addenda.sandbox._host._bytecode import cache_folder, compile_later
from addenda.sandbox._host._wardens import Helper, Instance, WardenHandle, new_warden
from addenda.sandbox._host._worker import WorkerProcess
from addenda.sandbox._host._writes import Writes
from addenda.sandbox._protocol import Launch, Namespaces, Walls, WardenSetup
from addenda.sandbox._walls import _landlock

Isolation = Literal["kernel", "auto", "language", "none"]

_USERS_AND_GROUPS = ("/etc/passwd", "/etc/group")

# The caveats whose causes `addenda doctor` explains.
NO_BROKER = "no file's mode or times can be changed"
NO_NAMESPACES = "no terminals, and child processes cannot read /proc/self"
NO_UNIX_SOCKETS = "no Unix sockets"
_INSTALLED = "Python, system libraries and the toolchains on PATH"


@frozen
class Backend(abc.ABC):
    """One way to keep code within `access`."""

    access: Access

    isolation: ClassVar[str]  # its name, as `isolation=` takes it
    confined: ClassVar[bool]  # the kernel keeps each process within `access`
    guarded: ClassVar[bool]  # only language guards do, so most modules and all programs are out
    worker_policy: ClassVar[str]  # which of its rule sets the worker applies to cells

    @abc.abstractmethod
    def describe(self, worker: WorkerProcess) -> Data:
        """Describe what is really in force, for `session["access"]`.

        Only a started worker shows that.
        """

    @property
    @abc.abstractmethod
    def warnings(self) -> list[str]:
        """What the user should know before any cell runs."""

    @property
    def namespaces(self) -> Namespaces:
        return "none"

    def check(self) -> None:
        """Raise `ConfigError` if this back end cannot keep to what was asked."""
        if self.access.python:
            folders_of(self.access.python)

    def open_instance(self, ask: AskForHost, writes: Writes) -> Instance:
        has_proxy = self.confined and not self.access.network
        try:
            return Instance(
                self.access,
                self.namespaces,
                ask if has_proxy else None,
                writes if self.confined else None,
            )
        except OSError as error:  # such as a full disk
            raise SandboxError(f"the sandbox could not start: {error.strerror or error}") from None

    def start_worker(self, process: WorkerProcess, *, may_start_programs: bool) -> None:
        access, instance = self.access, process.instance
        launch = Launch(
            role="worker",
            argv=boot_command(str(access.python), "worker") if access.python else None,
            cwd=str(access.workspace or instance.temp),
            env=instance.variables,
            walls=self._worker_walls(instance, may_start_programs=may_start_programs),
        )
        environments = [*map(str, access.environments)]
        process.start(launch, self.worker_policy, self._bytecode_folder, environments)

    def cache_bytecode(self, instance: Instance, sources: Sequence[str]) -> None:
        if self._bytecode_folder:
            compile_later(self.access, instance, sources, self.program_launch)

    def program_launch(
        self, instance: Instance, argv: Sequence[str], folder: Path, also: Sequence[PathLike] = ()
    ) -> Launch:
        """Describe how to start a program. It may read `also`, besides the sandbox's own paths."""
        return Launch(
            "program", tuple(argv), str(folder), instance.variables, self.walls(instance, also)
        )

    def shell_launch(self, instance: Instance, command: str, folder: Path) -> Launch:
        shell = shutil.which("bash", path="/bin:/usr/bin") or "/bin/sh"
        return self.program_launch(instance, (shell, "-c", command), folder, _USERS_AND_GROUPS)

    def make_helper(
        self, instance: Callable[[], Instance], also_read: Sequence[PathLike]
    ) -> Helper:
        """A process for addenda's own file tools. It starts at its first call."""

        def start(at: Instance, fds: Sequence[int]) -> WardenHandle:
            cwd, env = str(self.access.workspace or at.temp), {"HOME": at.temp, "TMPDIR": at.temp}
            # A warden of its own, so that its memory does not count against the cells'.
            opening = WardenSetup(self.access.resources, None, at.capabilities.shared_memory)
            warden = new_warden(self.namespaces, opening)
            if at.writes:
                at.writes.attach(warden)
            warden.launch_or_close(Launch("helper", None, cwd, env, self.walls(at, also_read)), fds)
            return warden

        return Helper(start, instance)

    def walls(self, instance: Instance, also_read: Sequence[PathLike] = ()) -> Walls | None:
        """What the kernel is to allow one process, or None if it is to refuse nothing."""
        return None

    @property
    def _bytecode_folder(self) -> str | None:
        return None

    def _worker_walls(self, instance: Instance, *, may_start_programs: bool) -> Walls | None:
        return None


# The three kinds


@frozen(slots=False)
class KernelBackend(Backend):
    """Real Python inside Linux's walls: Landlock for files, and seccomp for all else."""

    isolation, worker_policy = "kernel", "open"
    confined, guarded = True, False

    landlock_version: int = field(factory=lambda: landlock_version())

    @property
    def namespaces(self) -> Namespaces:
        return "all but the network" if self.access.network else "all"

    def describe(self, worker: WorkerProcess) -> Data:
        access, capabilities = self.access, worker.instance.capabilities
        own = ["/proc/self", *(["/dev/shm"] if capabilities.shared_memory else [])]
        stated: Data = {
            "isolation": self.isolation,
            "write": [*map(str, access.write), "$TMPDIR", *own[1:]],
            "read": [*map(str, (*access.read, *self._repository.read)), _INSTALLED, own[0]],
            "network": access.network,
        }
        for repository in self._writable(worker.instance)[len(access.write) :]:
            stated["writable_repository"] = repository
        if access.hosts:
            stated["hosts"] = [str(host) for host in access.hosts]
        if access.published:
            stated["published_ports"] = list(access.published)
        if capabilities.namespaces and not access.network:
            stated["loopback"] = "its own"
        if caveats := self._caveats(worker):
            stated["caveats"] = caveats
        return stated

    @property
    def warnings(self) -> list[str]:
        ours = (sys.prefix, _interpreter.borrowed_packages()["addenda"])
        if any(self.access.lets_alter(Path(folder)) for folder in ours):
            return ["addenda is installed where cells can write, so they could alter its next run"]
        return []

    def walls(self, instance: Instance, also_read: Sequence[PathLike] = ()) -> Walls:
        access = self.access
        also = real_paths(path for path in map(Path, also_read) if not access.is_untrusted(path))
        memory = ["/dev/shm"] if instance.capabilities.shared_memory else []
        write = self._writable(instance)
        return Walls(
            self.landlock_version,
            read=(*self._readable, *also, *map(str, (*access.read, *access.write))),
            write=(*write, instance.temp, *memory),
            network=access.network,
            listed=tuple(map(str, self._repository.listed)),
            brokered=(*write, instance.temp),
            guarded=write,
            only_with_broker=write[len(access.write) :],
        )

    def _writable(self, instance: Instance) -> tuple[str, ...]:
        """The user's paths that may be written. A worktree's repository may, if it is recorded."""
        recording = instance.writes and instance.writes.ledgers.recording
        is_its_own = self.access.workspace in self.access.write and not self._repository.listed
        git = recording.git if recording and is_its_own else None
        return (*map(str, self.access.write), *filter(None, [git]))

    def _worker_walls(self, instance: Instance, *, may_start_programs: bool) -> Walls:
        walls = self.walls(instance, list(filter(None, [self._bytecode_folder])))
        return evolve(
            walls,
            free_programs=probing_programs(),
            brokers_forks=not may_start_programs,
            only_with_broker=walls.guarded if _is_recorded(instance) else (),
        )

    def _caveats(self, worker: WorkerProcess) -> list[str]:
        version, brokered, capabilities = (
            self.landlock_version,
            worker.brokered,
            worker.instance.capabilities,
        )
        has_signals = brokered or capabilities.namespaces or version >= _landlock.ABI_SCOPES
        caveats = [
            (
                version < _landlock.ABI_REFER and not brokered,
                "files cannot be renamed across folders",
            ),
            (version < _landlock.ABI_TRUNCATE, "os.truncate needs an open file"),
            (not brokered, NO_BROKER),
            (
                not brokered and _is_recorded(worker.instance),
                "cells can write only in $TMPDIR; use write, edit or shell",
            ),
            (not brokered, "no Unix sockets, and only shell can start programs"),
            (not has_signals, "no signal can be sent"),
            (brokered and not capabilities.sees_sockets, NO_UNIX_SOCKETS),
            (not (brokered and capabilities.shared_memory), "process pools work only by fork"),
            (not capabilities.namespaces, NO_NAMESPACES),
            (not capabilities.namespaces and not self.access.network, "no loopback"),
        ]
        return [text for holds, text in caveats if holds]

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

    def check(self) -> None:
        if (python := self.access.python) and self.access.is_untrusted(python):
            raise ConfigError(f"{python} is in the workspace, so it needs kernel isolation")
        super().check()


@frozen
class UnconfinedBackend(Backend):
    """Real Python with no walls, for a user who already runs in a container or a virtual machine.

    Rollback and the limits on time, memory and processes work as they do inside the walls.
    """

    isolation, worker_policy = "none", "open"
    confined, guarded = False, False

    def describe(self, worker: WorkerProcess) -> Data:
        reach = "nothing is confined: all that the user's account can reach"
        return {"isolation": self.isolation, "files": reach, "network": True}

    @property
    def warnings(self) -> list[str]:
        return ["nothing is confined: cells can do whatever your account can, and read your keys"]

    def check(self) -> None:
        if self.access.hosts:
            raise ConfigError(
                "with no isolation every host can be reached, so allow_hosts cannot be kept; "
                "leave it out, or choose another isolation"
            )
        if self.access.read_only:
            raise ConfigError(
                "with no isolation nothing keeps a cell from writing, so read_only and "
                "approve_writes cannot be kept; leave them out, or choose another isolation"
            )
        super().check()


def _is_recorded(instance: Instance) -> bool:
    return bool(instance.writes and instance.writes.ledgers.recording)


def backend_for(isolation: Isolation) -> type[Backend]:
    """Choose the kind of back end for a value of `isolation=`.

    `auto` is the strongest that this system has. To have no walls at all, a caller must ask for
    `none` by name.
    """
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
