"""The seam under the sandbox: a back end starts every process, and enforces an `Access` on it.

The REPL, the file tools and `shell` know only this class. The three kinds in `_backends` all run
on this machine, beneath a warden that keeps the limits, and differ in the walls that they put up.
"""

import abc
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

from attrs import frozen

from addenda._util.files import PathLike
from addenda.context._api import Data
from addenda.sandbox._access import Access
from addenda.sandbox._helpers import Finished, Helper, run_program
from addenda.sandbox._interpreter import boot_command, folders_of
from addenda.sandbox._launch import Launch, Walls
from addenda.sandbox._process import WorkerProcess
from addenda.sandbox._spawn import retried


@frozen
class Program:
    """A program to run. `also_read` is what it needs to start, beyond the sandbox's own paths."""

    argv: tuple[str, ...]
    folder: Path
    env: dict[str, str]
    also_read: Sequence[Path]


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
        """`session["access"]`: what is really in force, which only a started worker shows."""

    @property
    @abc.abstractmethod
    def warnings(self) -> list[str]:
        """What the user should know before any cell runs."""

    def check(self, *, read_only: bool) -> None:
        """Raise `ConfigError` if this back end cannot keep to what was asked."""
        if self.access.python:
            folders_of(self.access.python)

    def start_worker(self) -> WorkerProcess:
        """A process that runs cells."""
        return retried(lambda: WorkerProcess(self._worker, self.worker_policy))

    def make_helper(self, temp: Callable[[], str], also_read: Sequence[PathLike]) -> Helper:
        """A process for addenda's own file tools. It starts at its first call."""

        def launch(folder: str) -> Launch:
            cwd, env = str(self.access.workspace or folder), {"HOME": folder, "TMPDIR": folder}
            walls = self._walls(folder, also_read)
            return Launch("helper", None, cwd, env, walls, self.access.resources)

        return Helper(launch, temp)

    def run_program(
        self, program: Program, temp: str, seconds: float, max_output: int, stop: threading.Event
    ) -> Finished:
        walls, resources = self._walls(temp, program.also_read), self.access.resources
        launch = Launch("program", program.argv, str(program.folder), program.env, walls, resources)
        return run_program(launch, seconds, max_output, stop)

    def _walls(self, temp: str, also_read: Sequence[PathLike]) -> Walls | None:
        """What the kernel is to allow one process, or None if it is to refuse nothing."""
        return None

    def _worker(self, temp: str) -> Launch:
        access, role = self.access, "confined-worker" if self.confined else "worker"
        env = {"HOME": temp, "TMPDIR": temp, "USER": "sandbox", "LANG": "C.UTF-8"}
        return Launch(
            role="worker",
            argv=boot_command(str(access.python), role) if access.python else None,
            cwd=str(access.workspace or temp),
            env=env | {"MPLBACKEND": "agg"},
            walls=self._walls(temp, ()),
            resources=access.resources,
        )
