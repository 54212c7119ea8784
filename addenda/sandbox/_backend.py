"""The seam under the sandbox: a back end starts every process, and enforces an `Access` on it.

The REPL, the file tools and `shell` know only this class. The three kinds in `_backends` all run
on this machine, beneath a warden that keeps the limits, and differ in the walls that they put up.
"""

import abc
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar

from attrs import frozen

from addenda._util.files import PathLike
from addenda.context._api import Data
from addenda.errors import SandboxError
from addenda.sandbox._access import Access
from addenda.sandbox._bytecode import compile_later
from addenda.sandbox._helpers import Helper
from addenda.sandbox._hosts import Host
from addenda.sandbox._interpreter import boot_command, folders_of
from addenda.sandbox._launch import Launch, Namespaces, Opening, Walls
from addenda.sandbox._process import WorkerProcess
from addenda.sandbox._site import Site
from addenda.sandbox._spawn import WardenHandle, new_warden

_USERS_AND_GROUPS = ("/etc/passwd", "/etc/group")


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

    @property
    def namespaces(self) -> Namespaces:
        return "none"

    def check(self) -> None:
        """Raise `ConfigError` if this back end cannot keep to what was asked."""
        if self.access.python:
            folders_of(self.access.python)

    def open_site(self, on_refusal: Callable[[Host], None]) -> Site:
        has_proxy = self.confined and not self.access.network
        try:
            return Site(self.access, self.namespaces, on_refusal if has_proxy else None)
        except OSError as error:  # such as a full disk
            raise SandboxError(f"the sandbox could not start: {error.strerror or error}") from None

    def start_worker(self, process: WorkerProcess, *, may_start_programs: bool) -> None:
        access, site = self.access, process.site
        launch = Launch(
            role="worker",
            argv=boot_command(str(access.python), "worker") if access.python else None,
            cwd=str(access.workspace or site.temp),
            env=site.variables,
            walls=self._worker_walls(site, may_start_programs=may_start_programs),
        )
        process.start(launch, self.worker_policy, self._bytecode_folder)

    def cache_bytecode(self, site: Site, sources: Sequence[str]) -> None:
        if self._bytecode_folder:
            compile_later(self.access, site, sources, self.program_launch)

    def program_launch(
        self, site: Site, argv: Sequence[str], folder: Path, also: Sequence[PathLike] = ()
    ) -> Launch:
        """`also` is what it may read beyond the sandbox's own paths."""
        return Launch("program", tuple(argv), str(folder), site.variables, self.walls(site, also))

    def shell_launch(self, site: Site, command: str, folder: Path) -> Launch:
        shell = shutil.which("bash", path="/bin:/usr/bin") or "/bin/sh"
        return self.program_launch(site, (shell, "-c", command), folder, _USERS_AND_GROUPS)

    def make_helper(self, site: Callable[[], Site], also_read: Sequence[PathLike]) -> Helper:
        """A process for addenda's own file tools. It starts at its first call."""

        def start(at: Site, fds: Sequence[int]) -> WardenHandle:
            cwd, env = str(self.access.workspace or at.temp), {"HOME": at.temp, "TMPDIR": at.temp}
            # A warden of its own, so that its memory does not count against the cells'.
            opening = Opening(self.access.resources, None, at.enclosure.shared_memory)
            warden = new_warden(self.namespaces, opening)
            warden.launch_or_close(Launch("helper", None, cwd, env, self.walls(at, also_read)), fds)
            return warden

        return Helper(start, site)

    def walls(self, site: Site, also_read: Sequence[PathLike] = ()) -> Walls | None:
        """What the kernel is to allow one process, or None if it is to refuse nothing."""
        return None

    @property
    def _bytecode_folder(self) -> str | None:
        return None

    def _worker_walls(self, site: Site, *, may_start_programs: bool) -> Walls | None:
        return None
