"""Back ends, which start every process and enforce an `Access` on it.

The REPL, the file tools and `shell` know only `Backend`. Its kinds all run on the host's
machine, beneath a warden that keeps the limits. Those that put up walls are in `_walled`.
"""

import abc
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from attrs import frozen

from addenda._util.files import PathLike
from addenda.context._data._plain import Data
from addenda.errors import ConfigError, SandboxError
from addenda.sandbox._access._access import Access
from addenda.sandbox._access._interpreter import boot_command, folders_of
from addenda.sandbox._access._proxy import AskForHost
from addenda.sandbox._host._bytecode import compile_later
from addenda.sandbox._host._wardens import Helper, Instance, WardenHandle, new_warden
from addenda.sandbox._host._worker import WorkerProcess
from addenda.sandbox._host._writes import Writes
from addenda.sandbox._protocol import Launch, Namespaces, Walls, WardenSetup, WorkerSetup

Isolation = Literal["kernel", "auto", "language", "none"]

_USERS_AND_GROUPS = ("/etc/passwd", "/etc/group")


@frozen
class Backend(abc.ABC):
    """One way to keep code within `access`."""

    access: Access

    isolation: ClassVar[str]  # its name, as `isolation=` takes it
    confined: ClassVar[bool]  # the kernel keeps each process within `access`
    guarded: ClassVar[bool]  # only language guards do, so most modules and all programs are out
    worker_policy: ClassVar[str]  # which of its rule sets the worker applies to cells
    forks_safely: ClassVar[bool] = sys.platform == "linux"  # macOS's libraries can crash in a fork
    is_recorded_by_clones: ClassVar[bool] = False  # cells write with no warden to see it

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

    def needs_relay(self, port: int, worker: Callable[[], WorkerProcess]) -> bool:
        """Whether a published port must be led into the sandbox, or is the host's already.

        Raises `SandboxError` if the sandbox cannot listen on it.
        """
        if self.guarded:
            raise SandboxError("no port can be published under language isolation")
        return False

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
            argv=self._boot_command(access.python, "worker"),
            cwd=str(access.workspace or instance.temp),
            env=instance.variables,
            walls=self._worker_walls(instance, may_start_programs=may_start_programs),
        )
        setup = WorkerSetup(
            policy=self.worker_policy,
            workspace=launch.cwd,
            programs="any",
            has_shared_memory=True,
            keeps_standby=self.forks_safely,
            bytecode=self._bytecode_folder,
            environments=[*map(str, access.environments)],
        )
        process.start(self._confining(launch, instance), lambda: self._adapted(setup, process))

    def cache_bytecode(self, instance: Instance, sources: Sequence[str]) -> None:
        if self._bytecode_folder:
            compile_later(self.access, instance, sources, self.program_launch)

    def program_launch(
        self, instance: Instance, argv: Sequence[str], folder: Path, also: Sequence[PathLike] = ()
    ) -> Launch:
        """Describe how to start a program. It may read `also`, besides the sandbox's own paths."""
        walls = self.walls(instance, also)
        launch = Launch("program", tuple(argv), str(folder), instance.variables, walls)
        return self._confining(launch, instance)

    def shell_launch(self, instance: Instance, command: str, folder: Path) -> Launch:
        shell = shutil.which("bash", path="/bin:/usr/bin") or "/bin/sh"
        return self.program_launch(instance, (shell, "-c", command), folder, _USERS_AND_GROUPS)

    def make_helper(
        self,
        instance: Callable[[], Instance],
        also_read: Sequence[PathLike],
        *,
        as_a_cell: bool = False,
    ) -> Helper:
        """A process for addenda's own file tools. It starts at its first call.

        Unless it runs `as_a_cell` does, it may write a guarded file for which its caller has asked.
        """

        def start(at: Instance, fds: Sequence[int]) -> WardenHandle:
            cwd, env = str(self.access.workspace or at.temp), {"HOME": at.temp, "TMPDIR": at.temp}
            # A warden of its own, so that its memory does not count against the cells'.
            opening = WardenSetup(self.access.resources, None, at.capabilities.shared_memory)
            warden = new_warden(self.namespaces, opening)
            if at.writes:
                at.writes.attach(warden)
            argv, walls = self._boot_command(None, "helper"), self.walls(at, also_read)
            launch = Launch("helper", argv, cwd, env, walls)
            warden.launch_or_close(self._confining(launch, at, is_guarded=as_a_cell), fds)
            return warden

        return Helper(start, instance)

    def walls(self, instance: Instance, also_read: Sequence[PathLike] = ()) -> Walls | None:
        """What the kernel is to allow one process, or None if it is to refuse nothing."""
        return None

    def _boot_command(self, python: Path | None, role: str) -> tuple[str, ...] | None:
        """How a worker or a helper starts. None is the quicker way, by a fork."""
        is_a_fork = self.forks_safely and not python
        return None if is_a_fork else boot_command(str(python or sys.executable), role)

    def _confining(self, launch: Launch, instance: Instance, *, is_guarded: bool = True) -> Launch:
        """The launch as a warden gets it, for a back end whose walls the warden does not put up."""
        return launch

    def _adapted(self, setup: WorkerSetup, worker: WorkerProcess) -> WorkerSetup:
        """The first order for a worker, once its start has shown what it lacks."""
        return setup

    @property
    def _bytecode_folder(self) -> str | None:
        return None

    def _worker_walls(self, instance: Instance, *, may_start_programs: bool) -> Walls | None:
        return None


# The kinds without walls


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
