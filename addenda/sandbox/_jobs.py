"""Jobs: commands that go on in the background, from cell to cell, until the session ends."""

import asyncio
import concurrent.futures
import math
import threading
from collections.abc import Callable, Mapping

from attrs import Factory, frozen

from addenda.context._api import Data
from addenda.sandbox._bridge import seconds_to_wait
from addenda.sandbox._programs import Finished, Program

MAX_RUNNING = 16
_MOST_ENDED = 8  # that stay in the dict, with their output
_COMMAND_CHARS = 200


@frozen
class _Job:
    command: str
    program: Program
    stop: threading.Event = Factory(threading.Event)
    ended: concurrent.futures.Future[Finished] = Factory(concurrent.futures.Future)

    def run(self) -> None:
        self.ended.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self.ended.set_result(self.program.finish(math.inf, self.stop))

    @property
    def facts(self) -> Data:
        command = {"command": self.command[:_COMMAND_CHARS]}
        if not self.ended.done():
            return command | {"status": "running"}
        if (stopped := self.ended.result().stopped) is None:
            return command | {"status": "exited", "exit_code": self.ended.result().exit_code}
        return command | {"status": "stopped" if stopped == "interrupted" else f"killed: {stopped}"}


class Jobs:
    """The jobs of one sandbox, by number."""

    def __init__(self, cell_seconds: float | None) -> None:
        self._cell_seconds = cell_seconds
        self._jobs: dict[int, _Job] = {}
        self._earlier: dict[int, Data] = {}  # from before a resume
        self._lock = threading.Lock()
        self._was_active = False

    def resume(self, stated: Mapping[str, Data]) -> list[str]:
        """Take over what `facts` last gave in another process. Gives the commands that are lost."""
        lost = [job["command"] for job in stated.values() if job["status"] == "running"]
        self._earlier = {
            int(number): job | {"status": "lost"} if job["status"] == "running" else job
            for number, job in stated.items()
        }
        return lost

    def add(self, command: str, start: Callable[[], Program]) -> int:
        with self._lock:
            ended = [number for number, job in self._jobs.items() if job.ended.done()]
            if len(self._jobs) - len(ended) >= MAX_RUNNING:
                raise RuntimeError(f"{MAX_RUNNING} jobs are running; stop one first")
            number = max([0, *self._earlier, *self._jobs]) + 1
            job = self._jobs[number] = _Job(command, start())
            self._was_active = True
            for old in [*self._earlier, *ended][:-_MOST_ENDED]:
                self._earlier.pop(old, None)
                self._jobs.pop(old, None)
        threading.Thread(target=job.run, name="addenda-job", daemon=True).start()
        return number

    def running(self) -> list[str]:
        """Their commands."""
        return [job.command for job in list(self._jobs.values()) if not job.ended.done()]

    def take_activity(self) -> bool:
        """Whether a job has run since this was last asked."""
        was_active, self._was_active = self._was_active, bool(self.running())
        return was_active

    def facts(self) -> Data:
        """`session["workspace"]["jobs"]`."""
        with self._lock:
            every = self._earlier | {number: job.facts for number, job in self._jobs.items()}
        return {str(number): facts for number, facts in every.items()}

    async def call(self, number: int, method: str, timeout: float | None) -> Data | str:
        """One method of the object that a cell holds."""
        if not (job := self._jobs.get(number)):
            raise LookupError(
                f"job {number} is gone: the session was resumed, or it ended long ago"
            )
        if method == "output":
            so_far = job.program.output()
            return so_far.stdout + so_far.stderr
        if method == "stop":
            job.stop.set()
        with seconds_to_wait(timeout, self._cell_seconds) as seconds:
            await asyncio.wait([asyncio.wrap_future(job.ended)], timeout=seconds)
        if job.ended.done():
            return job.ended.result().as_result()
        return job.program.output().as_result() | {"running": True}

    def close(self) -> None:
        """Their processes end with the site."""
        for job in list(self._jobs.values()):
            job.stop.set()
