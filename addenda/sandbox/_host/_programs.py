"""Programs in a sandbox: who may start one, running it, and leaving it to run as a job.

Each `Program` runs beneath a deputy warden of its own. A job is a command that goes on in the
background, from cell to cell, until the session ends.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import math
import os
import select
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping

from attrs import Factory, evolve, frozen

from addenda._util.aio import awaited
from addenda.context._data._plain import Data
from addenda.errors import SandboxError
from addenda.sandbox._cell import Capture, Stream, drain, output_pipe
from addenda.sandbox._host._bridge import CellClock, seconds_to_wait
from addenda.sandbox._host._wardens import Instance
from addenda.sandbox._protocol import Launch
from addenda.sandbox._secrets._masks import Masks

Approve = Callable[[str], Awaitable[None] | None]  # raises `PermissionError` to refuse a command
OnCommandOutput = Callable[[str, Stream, str], None]  # gets the command first

_STREAMS: tuple[Stream, ...] = ("stdout", "stderr")
_MAX_OUTPUT_BYTES = 2 << 20
_SHORTEST_TICK, _LONGEST_TICK = 0.02, 0.2
MAX_RUNNING = 16  # jobs
_MOST_ENDED = 8  # jobs that stay in the dict, with their output
_COMMAND_CHARS = 200
_USE_A_JOB = "what a command leaves running is killed; to keep it, use start(command), with no &"


def _refuse(command: str) -> None:
    raise PermissionError(
        "the user can let cells start programs with --allow-programs (allow_programs=True)"
    )


class Programs:
    """Decides whether a cell may start a program. `are_expected` is whether it may ever agree."""

    def __init__(self, approve: Approve = _refuse, *, are_expected: bool = False) -> None:
        self.are_expected = are_expected
        self._approve = approve
        self._refusals: dict[str, None] = {}

    async def check(self, command: str) -> None:
        await awaited(self._approve(command))

    async def for_cell(self, command: str) -> None:
        """Answer the broker, which asks whether a cell may start `command`.

        The cell itself gets only an errno, so a refusal's reason is kept for the cell's result.
        """
        try:
            await self.check(str(command))
        except Exception as error:
            self._refusals[f"`{command!s:.80}` did not run: {error!s:.300}"] = None
            raise

    def take_notices(self) -> list[str]:
        refusals, self._refusals = self._refusals, {}
        return list(refusals)[:3]


# Running a program


@frozen
class Finished:
    """How a program ended, and what it printed."""

    exit_code: int | None  # None if it was stopped
    stdout: str
    stderr: str
    stopped: str | None  # "timeout", "interrupted", or the limit that it broke
    dropped_bytes: int  # from the middle of its output
    killed: tuple[str, ...] = ()  # the names of the processes that it left running

    def as_result(self) -> Data:
        """The dict that a cell gets for this program."""
        result = {"exit_code": self.exit_code, "stdout": self.stdout, "stderr": self.stderr}
        unusual = {"stopped": self.stopped, "dropped_bytes": self.dropped_bytes}
        killed = {"killed": list(self.killed), "hint": _USE_A_JOB} if self.killed else {}
        return result | {key: value for key, value in unusual.items() if value} | killed


class Program:
    """A program in a sandbox, which starts as soon as this object is made.

    Call `finish` exactly once. `output` may be called from any thread. A follower gets the text
    of each stream as it comes. The first one also gets the little that came before it.
    """

    def __init__(self, instance: Instance, launch: Launch) -> None:
        self._on_text: Mapping[Stream, Callable[[str | None], None]] = {}
        self._unseen: list[tuple[Stream, str | None]] | None = []  # None once it is too much
        self._passing = threading.RLock()
        with contextlib.ExitStack() as kept, contextlib.ExitStack() as handed_over:
            pipes = [output_pipe(), output_pipe()]
            for ours, theirs in pipes:
                kept.callback(os.close, ours)
                handed_over.callback(os.close, theirs)
            self._captures = {
                ours: Capture(_MAX_OUTPUT_BYTES, functools.partial(self._pass_on, stream))
                for (ours, _), stream in zip(pipes, _STREAMS, strict=True)
            }
            self._warden = instance.warden.new_deputy()
            kept.callback(self._warden.close)
            self._warden.launch(launch, [theirs for _, theirs in pipes])
            self._kept = kept.pop_all()

    def output(self, exit_code: int | None = None, stopped: str | None = None) -> Finished:
        stdout, stderr = (capture.text() for capture in self._captures.values())
        dropped = sum(capture.dropped for capture in self._captures.values())
        return Finished(exit_code, stdout, stderr, stopped, dropped)

    def finish(
        self, seconds: float, stop: threading.Event, clock: CellClock | None = None
    ) -> Finished:
        """Wait until the program ends or is stopped, and then end all that it started.

        Its output up to then is kept. The `seconds` are those of `clock`.
        """
        with self._kept:
            try:
                stopped = self._wait(seconds, stop, clock or CellClock(time.monotonic))
                ended = self._warden.ask("kill")
                stopped, exit_code = stopped or ended["cause"], ended["exit_code"]
                killed = tuple(ended.get("killed", ()))
            except SandboxError:
                stopped, killed = "the sandbox ended", ()
            for fd, capture in self._captures.items():
                drain(fd, capture)
        return evolve(self.output(None if stopped else exit_code, stopped), killed=killed)

    def follow(self, on_text: Mapping[Stream, Callable[[str | None], None]]) -> None:
        with self._passing:
            self._on_text, unseen, self._unseen = on_text, self._unseen, None
            for piece in unseen or ():
                self._pass_on(*piece)

    def _pass_on(self, stream: Stream, text: str | None) -> None:
        with self._passing:
            if self._on_text:
                self._on_text[stream](text)
            elif self._unseen is not None:
                self._unseen = [*self._unseen, (stream, text)] if len(self._unseen) < 8 else None

    def _wait(self, seconds: float, stop: threading.Event, clock: CellClock) -> str | None:
        poll, still_open, too_late = select.poll(), len(self._captures), clock.elapsed + seconds
        started = next_ask = time.monotonic()
        for fd in self._captures:
            poll.register(fd, select.POLLIN)
        while not stop.is_set():
            if clock.elapsed >= too_late:
                return "timeout"
            now = time.monotonic()
            tick = min(max((now - started) / 100, _SHORTEST_TICK), _LONGEST_TICK)
            # Ask the warden whether it has ended: a child in the background holds the pipes open.
            if now >= next_ask or not still_open:
                next_ask = now + tick
                if self._warden.ask("status")["exit_code"] is not None:
                    return None
            for fd, _ in poll.poll(tick * (1000 if still_open else 100)):
                if data := os.read(fd, 1 << 16):
                    self._captures[fd].add(data)
                else:
                    poll.unregister(fd)
                    still_open -= 1
        return "interrupted"


class Awaited:
    """The programs that the running cell waits for, whose output streams with the cell's own.

    Their `clock` stands still while the user is asked something.
    """

    def __init__(self, secrets: Masks) -> None:
        self.clock = CellClock(time.monotonic)
        self._secrets = secrets
        self._on_output: OnCommandOutput | None = None
        self._commands: dict[Program, str] = {}

    @property
    def commands(self) -> list[str]:
        return list(self._commands.values())

    def begin_cell(self, on_output: OnCommandOutput | None) -> None:
        self._on_output, self._commands = on_output, {}

    @contextlib.contextmanager
    def following(self, command: str, program: Program, stop: threading.Event) -> Iterator[None]:
        """Stream a program's output during the body. If `stop` is set, the cell never gets it."""
        commands, on_output = self._commands, self._on_output
        commands[program] = command = self._secrets.hide(command)
        streams = {
            stream: self._secrets.stream(functools.partial(on_output, command, stream))
            for stream in _STREAMS
            if on_output
        }
        program.follow(streams)
        try:
            yield
        finally:
            program.follow({})
            for on_text in streams.values():
                on_text(None)
        if not stop.is_set():
            commands.pop(program, None)

    def end_cell(self) -> str:
        """What the programs that were cut short had printed, as text for the cell's result."""
        commands, self._commands, self._on_output = self._commands, {}, None
        outputs = ((command, program.output()) for program, command in list(commands.items()))
        return "".join(
            f"[`{command:.80}` had printed this]\n{(output.stdout + output.stderr).rstrip()}\n"
            for command, output in outputs
            if output.stdout or output.stderr
        )


# Jobs


@frozen
class _Job:
    command: str
    program: Program
    started: float = Factory(lambda: time.time())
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
        ended = self.ended.result()
        if (stopped := ended.stopped) is None:
            killed = {"killed": list(ended.killed)} if ended.killed else {}
            return command | {"status": "exited", "exit_code": ended.exit_code, **killed}
        return command | {"status": "stopped" if stopped == "interrupted" else f"killed: {stopped}"}


class Jobs:
    """The jobs of one sandbox, by number."""

    def __init__(self, cell_seconds: float | None, awaited: Awaited) -> None:
        self._cell_seconds, self._awaited = cell_seconds, awaited
        self._jobs: dict[int, _Job] = {}
        self._earlier: dict[int, Data] = {}  # from before a resume
        self._lock = threading.Lock()
        self._was_active = False

    def resume(self, stated: Mapping[str, Data]) -> list[str]:
        """Take over what `facts` last gave in another process.

        Returns the commands of the jobs that were running, which are lost.
        """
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
        """The commands of the jobs that are still running."""
        return [job.command for job in list(self._jobs.values()) if not job.ended.done()]

    def stop_since(self, when: float) -> None:
        """End the jobs that were started after that time, and wait until they have."""
        late = [job for job in list(self._jobs.values()) if job.started > when]
        for job in late:
            job.stop.set()
        concurrent.futures.wait([job.ended for job in late])

    def take_activity(self) -> bool:
        """Whether a job has run since this was last asked."""
        was_active, self._was_active = self._was_active, bool(self.running())
        return was_active

    def facts(self) -> Data:
        """The status of each job, for `session["workspace"]["jobs"]`."""
        with self._lock:
            every = self._earlier | {number: job.facts for number, job in self._jobs.items()}
        return {str(number): facts for number, facts in every.items()}

    async def call(self, number: int, method: str, timeout: float | None) -> Data | str:
        """Carry out `output`, `wait` or `stop` for the `Job` object that a cell holds."""
        if not (job := self._jobs.get(number)):
            raise LookupError(
                f"job {number} is gone: the session was resumed, or it ended long ago"
            )
        if method == "output":
            so_far = job.program.output()
            return so_far.stdout + so_far.stderr
        if method == "stop":
            job.stop.set()
        with (
            seconds_to_wait(timeout, self._cell_seconds) as seconds,
            self._awaited.following(job.command, job.program, threading.Event()),
        ):
            clock = self._awaited.clock
            too_late = clock.elapsed + seconds
            while not job.ended.done() and (left := too_late - clock.elapsed) > 0:
                await asyncio.wait([asyncio.wrap_future(job.ended)], timeout=left)
        if job.ended.done():
            return job.ended.result().as_result()
        return job.program.output().as_result() | {"running": True}

    def close(self) -> None:
        """Tell every job to stop, without waiting: their processes end with the instance."""
        for job in list(self._jobs.values()):
            job.stop.set()
