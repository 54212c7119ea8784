"""The built-in `shell` and `start`: programs, inside the same walls as cells."""

import contextlib
import re
import threading
from collections.abc import Callable
from pathlib import Path

from addenda._util.aio import in_thread, stoppable
from addenda.context._api import Data
from addenda.sandbox._backend import Backend
from addenda.sandbox._bridge import cell_folder, seconds_to_wait
from addenda.sandbox._launch import JOB_CALL
from addenda.sandbox._programs import Finished, Program
from addenda.sandbox._repl import Repl
from addenda.sandbox._spawn import retried
from addenda.tools._api import tool

_MOST_AT_ONCE = 12  # each takes several descriptors, of which some systems allow only 256
_TICK_SECONDS = 0.05
_UNREACHED = re.compile(
    r"Connection refused|ECONNREFUSED|(?:Couldn't|Could not) (?:connect to server|resolve host)"
    r"|EAI_AGAIN|failure in name resolution|Network is unreachable"
)


class Shell:
    """Runs commands with the cells' reach, interpreter and temp folder, and none of the keys."""

    def __init__(self, repl: Repl, backend: Callable[[], Backend]) -> None:
        self._repl, self._backend = repl, backend
        self._turns = threading.Semaphore(_MOST_AT_ONCE)

    @tool(tag="execute")
    async def shell(self, command: str, timeout: float | None = None, cwd: str = ".") -> Data:
        """Run a command in a new shell. Returns {"exit_code", "stdout", "stderr"}.
        All that it starts ends with it. `timeout`, in seconds, may be longer than a cell's."""
        with seconds_to_wait(timeout, self._repl.timeout) as seconds:
            ran = await self.run(command, seconds, cwd, start=cell_folder())
        complaints = ran.stderr if ran.exit_code == 0 else ran.stdout + ran.stderr
        self._repl.note_denials(complaints, str(self._folder(cwd, cell_folder())))
        hint = self._hint(ran)
        return ran.as_result() | ({"hint": hint} if hint else {})

    @tool(tag="execute")
    async def start(self, command: str) -> object:
        """Run a command in the background. Returns a job, with output(), wait() and stop()."""
        await self._repl.programs.check(command)
        folder, jobs = self._folder(".", cell_folder()), self._repl.jobs
        number = await in_thread(lambda: jobs.add(command, lambda: self._start(command, folder)))
        return {JOB_CALL: number}

    async def run(
        self, command: str, seconds: float, cwd: str = ".", *, start: str | None = None
    ) -> Finished:
        """`cwd` is relative to `start`, which is the workspace unless it is given."""
        folder = self._folder(cwd, start)

        def work(stop: threading.Event) -> Finished:
            while not self._turns.acquire(timeout=_TICK_SECONDS):
                if stop.is_set():
                    return Finished(None, "", "", "interrupted", 0)
            try:
                return self._start(command, folder).finish(seconds, stop)
            finally:
                self._turns.release()

        return await stoppable(work)

    def _hint(self, ran: Finished) -> str | None:
        """For a failure that the sandbox may have caused, which the program cannot know."""
        if ran.stopped == "timeout":
            return "give shell a longer timeout=, or use start"
        is_walled_in = self._backend().confined and not self._backend().access.network
        if is_walled_in and ran.exit_code and _UNREACHED.search(ran.stdout + ran.stderr):
            return (
                "if that server is outside the sandbox, the user can allow it with "
                "--allow-host NAME[:PORT]"
            )
        return None

    def _folder(self, cwd: str, start: str | None) -> Path:
        folder = Path(start or self._backend().access.workspace or ".", cwd)
        if not folder.is_dir():
            raise NotADirectoryError(f"there is no folder {cwd}")
        return folder

    def _start(self, command: str, folder: Path) -> Program:
        site = self._repl.site
        return Program(site, self._backend().shell_launch(site, command, folder))


def run_command(backend: Backend, command: str, seconds: float) -> Finished:
    """Run one command outside any session, such as a check of what a model left behind."""
    with contextlib.closing(retried(lambda: backend.open_site(lambda _: None))) as site:
        launch = backend.shell_launch(site, command, backend.access.workspace or Path(site.temp))
        return Program(site, launch).finish(seconds, threading.Event())
