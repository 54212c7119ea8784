"""The REPL as the host knows it: it runs cells in a worker, and says what each one gave."""

import asyncio
import contextlib
import functools
import re
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from attrs import evolve

from addenda._util.log import ignoring
from addenda.context._data._plain import Data
from addenda.context._window import Bounds
from addenda.errors import ConfigError, SandboxError
from addenda.sandbox._access._access import Access, Grant, checked_port
from addenda.sandbox._access._host_code import holds_host_code
from addenda.sandbox._access._network import Host
from addenda.sandbox._access._proxy import AskForHost
from addenda.sandbox._access._refusals import DENIAL, named_paths, notice_of, refused_paths
from addenda.sandbox._cell import Capture, Cell, Gallery, OnOutput, Outputs, Refusals
from addenda.sandbox._host._backends import Backend
from addenda.sandbox._host._bridge import Bridge, Tools
from addenda.sandbox._host._ports import Ports
from addenda.sandbox._host._programs import Awaited, Jobs, OnCommandOutput, Programs
from addenda.sandbox._host._proof import require_proof
from addenda.sandbox._host._wardens import Instance, retried
from addenda.sandbox._host._worker import LOST, Watch, WorkerProcess
from addenda.sandbox._host._writes import Writes
from addenda.sandbox._protocol import JOB_CALL, PICTURE_CALL, PROGRAM_CALL
from addenda.sandbox._reports import (
    Mirror,
    Report,
    Surroundings,
    Update,
    calls_notice,
    read_digest,
    read_surroundings,
)
from addenda.sandbox._secrets._masks import Masks
from addenda.sandbox._variables import Saving, Variables

T = TypeVar("T")

MAX_CODE_CHARS = 1_000_000
_TICK_SECONDS = 0.05
_EXIT_SECONDS = 5
_FAILED_AT_EXIT = re.compile(r"(?m)^Exception ignored .*\n(?:Traceback .*\n| .*\n)*(.*?):? ?$")
_EXIT_UNFINISHED = "the sandbox's exit {}, so files that cells were writing may be incomplete"
_NOT_TO_BE_WRITTEN = (
    "the sandbox refused writing among the host's own programs and settings, which must stay as "
    "they are; install packages in the workspace instead, as `%pip install` does"
)
_PICKLED = ("numpy", "pandas", "polars", "pyarrow")
_KEEPS_DYING = "the sandbox's worker keeps dying"


class Repl:
    """Runs cells in a worker, which it starts when it first needs one.

    It blocks, and serves one thread at a time; only `interrupt` and `close` may come from another.
    `variables` keeps what the cells have made, and brings it back if the worker is lost.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        timeout: float | None,
        max_output: int,
        saving: Saving,
        programs: Programs,
        writes: Writes,
        secrets: Masks,
    ) -> None:
        self.backend = backend
        self.timeout = timeout
        self.programs, self.writes, self.secrets = programs, writes, secrets
        writes.on_secret_file = secrets.note_file
        self.interpreter = str(backend.access.interpreter)
        self.ask_for_host: AskForHost = lambda _: False
        self.declined: set[str] = set()  # the hosts and paths to which the user has said no
        self.bounds = Bounds()
        self.mirror = Mirror()
        self.awaited = Awaited(secrets)
        self.jobs = Jobs(timeout, self.awaited)
        self.variables = Variables(self, saving)
        self.busy = threading.RLock()  # held while the worker has an order
        self._max_output = max_output
        self._refusals = Refusals()
        self._outputs = Outputs()
        self._gallery = Gallery()
        self._own_calls: Tools = {
            PICTURE_CALL: self._gallery.add,
            "recall": self._outputs.recall,
            PROGRAM_CALL: programs.for_cell,
            JOB_CALL: self.jobs.call,
        }
        self._tools = self._own_calls
        self._process: WorkerProcess | None = None
        self._described: Data | None = None
        self._starting = threading.Lock()  # a tool that outlives its cell may ask for the instance
        self._interrupted = self._closed = self._left_work = False
        self._bridge: Bridge | None = None  # that of the last cell
        self._changing_access = threading.Lock()  # a host may be granted during a cell
        self.ports = Ports(lambda: self._process.instance if self._process else None)
        self._publish_at_start(() if saving.is_child else backend.access.published)

    @property
    def has_hosts_libraries(self) -> bool:
        """Whether cells import the same packages as the host, so that pickles can be sent."""
        folders = (folder for folder in self.backend.access.environments if folder.exists())
        own = (path for f in folders for name in _PICKLED for path in f.glob(f"lib/*/*/{name}"))
        return self.interpreter == sys.executable and not any(own)

    @property
    def works_between_cells(self) -> bool:
        """Whether a job, a child agent or something that a cell started may be at work."""
        return bool(self._left_work or self.jobs.running()) or self.writes.ledgers.are_shared

    # Running cells

    def set_tools(self, tools: Tools, docs: dict[str, str]) -> None:
        self._tools = {**tools, **self._own_calls}
        self.mirror.set_tools(docs)

    def fit_window(self, context_limit: int | None, result_chars: int | None = None) -> None:
        """Size results, `memory` and `symbols` for a model with this many tokens."""
        bounds = Bounds.for_limit(context_limit)
        self.bounds = evolve(bounds, result_chars=result_chars or bounds.result_chars)

    def run(
        self,
        code: str,
        place: str,
        on_output: OnOutput | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
        stop: threading.Event | None = None,
        *,
        timeout: float | None = None,
        on_command_output: OnCommandOutput | None = None,
    ) -> Cell:
        """Run a cell, until `stop` is set. Async tools run on `loop`.

        `timeout` replaces the usual one. A Ctrl-C stops the cell, and is then raised.
        """
        if len(code) > MAX_CODE_CHARS:
            error = f"Refused, and nothing ran: a cell has at most {MAX_CODE_CHARS:,} characters."
            return Cell(place=place, status="refused", error=error)
        with self.busy:
            self._interrupted = False
            self.variables.checkpoint()
            self.secrets.refresh()
            while not (stop and stop.is_set()) and not self._interrupted:
                if self.variables.wait(_TICK_SECONDS):
                    bridge = Bridge(self._tools, loop, pickles=self.has_hosts_libraries)
                    self._bridge = bridge
                    self.writes.begin_cell(bridge)
                    self.awaited.begin_cell(on_command_output)
                    self._send("run", code, place)
                    return self._await_result(place, bridge, timeout, on_output, stop)
            return Cell(place=place, status="interrupted", error="Stopped before it began.")

    def carry_out(
        self,
        order: Literal["put", "get", "restore"],
        content: object,
        place: str = "",
        *,
        calls: Tools | None = None,
        blobs: Callable[
            [], contextlib.AbstractContextManager[socket.socket | None]
        ] = contextlib.nullcontext,
        timeout: float | None = None,
    ) -> Cell:
        """Give an order about variables. It runs libraries' code, so it is watched as a cell is.

        The worker can call `calls`, and fetch from the socket that `blobs` opens.
        """
        with self.busy:
            self._interrupted = False
            self.variables.wait()
            with blobs() as connection:
                self._send(order, content, place, connection)
                return self._await_result(place, Bridge(calls or {}, None), timeout)

    def interrupt(self) -> None:
        self._interrupted = True

    @contextlib.contextmanager
    def waiting_for_user(self) -> Iterator[None]:
        """Stop the clocks of the running cell and of its commands, during the body."""
        cells = self._bridge.clock.paused() if self._bridge else contextlib.nullcontext()
        with cells, self.awaited.clock.paused():
            yield

    # Asking the worker, between cells

    def describe(self) -> Data:
        """Describe the sandbox for `session["access"]`.

        This starts the worker, since only a started one shows what is in force.
        """
        with self.busy:
            process = self.process
            if self._described is None:
                memory_mb = self.backend.access.resources.memory_mb
                limits = {"cell_seconds": self.timeout, "memory_mb": memory_mb}
                self._described = self.backend.describe(process) | limits
            return dict(self._described)

    def digest(self) -> dict[str, str]:
        """Ask the worker for its own hashes of its dict, one for each key."""
        return self._ask(
            lambda: ("digest", self._take_updates()),
            lambda said: read_digest(said, self.mirror.state),
        )

    def surroundings(self) -> Surroundings:
        """The cells' working folder and packages, as they are now."""
        return self._ask(lambda: "surroundings", read_surroundings)

    # The walls

    def note_denials(self, output: str, folder: str | None = None) -> None:
        """Have the running cell's result name the grants for the paths that were refused there."""
        if DENIAL.search(output) and (walls := self.backend.walls(self.instance)):
            start = folder or str(self.backend.access.workspace or self.instance.temp)
            for grant in filter(self._could_be_given, refused_paths(output, start, walls)):
                self._refusals.add(grant)

    def grants_needed(self, code: str) -> list[Grant]:
        """The grants that a cell would lack, as far as the paths written in its code show."""
        if not (walls := self.backend.walls(self.instance)):
            return []
        named = named_paths(code, str(self.backend.access.workspace or self.instance.temp), walls)
        return list(_offered(tuple(filter(self._could_be_given, named)))[0])

    def can_read(self, path: Path) -> bool:
        access = self.backend.access
        return any(map(path.is_relative_to, (*access.read, *access.write)))

    def allow_host(self, host: Host) -> None:
        """Let the sandbox reach a host from now on. Any thread may call this."""
        self.instance.allow(host)
        self._change_access(lambda old: evolve(old, hosts=(*dict.fromkeys([*old.hosts, host]),)))

    def end_connections_of_one_cell(self) -> None:
        if self._process and (proxy := self._process.instance.proxy):
            proxy.end_exceptions()

    def allow_paths(self, grants: Sequence[Grant]) -> None:
        """Add grants, between cells. It takes a new worker, since walls cannot be widened."""
        with self.busy:
            self._change_access(lambda access: functools.reduce(Access.widened, grants, access))
            self.variables.move_to_new_worker("for the new access")

    def withdraw_paths(self, grants: Sequence[Grant]) -> None:
        """Take back what `allow_paths` added."""
        with self.busy:
            self._change_access(lambda access: functools.reduce(Access.narrowed, grants, access))
            self.variables.move_to_new_worker("since that access was for one cell")

    def publish(self, port: int) -> int:
        """Let the host's loopback lead to a port of the sandbox. Returns its number on the host."""
        if not self.backend.needs_relay(checked_port(port), lambda: self.process):
            return port
        outside = self.ports.publish(port, or_any_free=True)
        self._change_access(lambda access: evolve(access, published=(*self.ports.published,)))
        return outside

    def _publish_at_start(self, ports: Sequence[int]) -> None:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            for port in ports:
                if self.backend.needs_relay(port, lambda: self.process):
                    self.ports.publish(port)
            on_failure.pop_all()

    def _change_access(self, change: Callable[[Access], Access]) -> None:
        with self._changing_access:
            self.backend = evolve(self.backend, access=change(self.backend.access))
            self._described = None

    def _could_be_given(self, grant: Grant) -> bool:
        with ignoring(ConfigError):
            return bool(self.backend.access.widened(grant))
        return False

    def _may_connect(self, host: Host) -> bool:
        if not (allowed := self.ask_for_host(host)):
            self._refusals.add(Grant("host", str(host)))
        return allowed

    # The worker's process

    @property
    def process(self) -> WorkerProcess:
        with self._starting:
            if self._closed:
                raise SandboxError("the sandbox is closed")
            if self._process is None:
                self._process = retried(self._open_process)
            return self._process

    @property
    def started_process(self) -> WorkerProcess | None:
        return self._process

    @property
    def instance(self) -> Instance:
        return self.process.instance

    def exit_worker(self) -> str | None:
        """Have the worker exit as a script does, which completes the files that cells left open.

        Its variables go with it, so save them first. It is killed if it takes over a few seconds.
        Exit handlers may write in the workspace, but cannot call tools. Returns what went wrong,
        if the exit was cut short or a part of it failed.
        """
        with self.busy:
            if not (process := self._process) or self.variables.are_untouched:
                return None
            if self.backend.guarded:  # its cells cannot open a file
                return None
            self.variables.wait()
            said = Capture(2000), Capture(20_000)
            watch = Watch(process, said, Bridge({}, None), _EXIT_SECONDS, lambda: False)
            with ignoring(*LOST):
                process.send("exit")
                watch.wait(self.bounds)
            process.hang_up()
            with ignoring(SandboxError):  # the programs that its cells started, too
                process.kill()
            if watch.raised:
                raise watch.raised
            process.drain(said)
            failure = _FAILED_AT_EXIT.search(self.secrets.hide(said[1].end()))
            if watch.stopped or (failure and failure[1] == "KeyboardInterrupt"):
                return _EXIT_UNFINISHED.format("stopped a thread or a handler that was still busy")
            return _EXIT_UNFINISHED.format(f"met {failure[1]!r:.200}") if failure else None

    def restart_worker(self) -> None:
        """Replace the worker by one with no variables. Its dict is sent with the next order."""
        try:
            if self._process:
                self._start_worker(self._process)
        except SandboxError:  # the warden is gone too, so the next order opens a new sandbox
            self._drop_process()
        self.mirror.symbols = {}

    def close(self) -> None:
        """Save the variables, let the worker exit, and end every process."""
        self.interrupt()
        with self.busy:
            self.jobs.close()
            self.ports.close()
            self.variables.close()
            with self._starting:
                self._closed = True
            try:
                if problem := self.exit_worker():
                    warnings.warn(problem, RuntimeWarning, stacklevel=1)
            finally:
                self._drop_process()
                self.writes.close()

    def _open_process(self) -> WorkerProcess:
        require_proof(self.backend)
        instance = self.backend.open_instance(self._may_connect, self.writes)
        with contextlib.ExitStack() as on_failure:
            process = on_failure.enter_context(contextlib.closing(WorkerProcess(instance)))
            self._start_worker(process)
            on_failure.pop_all()
        return process

    def _start_worker(self, process: WorkerProcess) -> None:
        self._described = None
        self.backend.start_worker(process, may_start_programs=self.programs.are_expected)

    def _drop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()

    def _take_updates(self) -> list[Update]:
        """The updates that go with the next order. A new worker gets the whole dict."""
        process = self.process
        updates = self.mirror.take_updates(whole=process.lacks_the_dict)
        process.lacks_the_dict = False
        return updates

    def _ask(self, order: Callable[[], object], read: Callable[[Data], T]) -> T:
        with self.busy:
            for _ in range(3):
                self.variables.wait()
                with ignoring(*LOST):
                    self.process.send(order())
                    return read(self.process.receive())
                self._replace_idle_worker()
            raise SandboxError(_KEEPS_DYING)

    def _send(
        self, order: str, content: object, place: str, blobs: socket.socket | None = None
    ) -> None:
        limits = self.bounds.result_chars * 2 // 3, self.bounds.memory_chars, self.bounds.symbols
        for tries in range(3):
            try:
                whole = order, self._take_updates(), content, place, limits
                return self.process.send(whole, blobs)
            except LOST:
                self._replace_idle_worker()
                if not tries:  # after that, it may be the checkpoint that kills it
                    self.variables.checkpoint()
                    self.variables.wait()
        raise SandboxError(_KEEPS_DYING)

    def _replace_idle_worker(self) -> None:
        with ignoring(SandboxError):
            self.process.kill()
        self.variables.recover_while_idle("the interpreter died before this cell;")

    def _capture(self, stream: Any, on_output: OnOutput | None) -> Capture:
        on_text = on_output and self.secrets.stream(functools.partial(on_output, stream))
        return Capture(self._max_output, on_text)

    def _await_result(
        self,
        place: str,
        bridge: Bridge,
        timeout: float | None,
        on_output: OnOutput | None = None,
        stop: threading.Event | None = None,
    ) -> Cell:
        """Serve the worker's calls and output until it reports, or else replace it."""

        def told_to_stop() -> bool:
            return self._interrupted or bool(out.raised or err.raised or (stop and stop.is_set()))

        started = time.monotonic()
        out, err = (self._capture(stream, on_output) for stream in ("stdout", "stderr"))
        watch = Watch(self.process, (out, err), bridge, timeout or self.timeout, told_to_stop)
        report = watch.wait(self.bounds)
        seconds = time.monotonic() - started
        self.secrets.refresh()
        if report is None:
            status, error = watch.kill(self.backend.access.resources)
            self.process.drain((out, err))
            report = Report(error=error, notices=[self.variables.recover("before this cell")])
        else:
            report = report.with_text_changed(self.secrets.hide_in) if self.secrets else report
            if report.uncompiled:
                self.backend.cache_bytecode(self.instance, report.uncompiled)
            self.variables.note_report(place, report)
            self._left_work = bool(report.left_work) if place else self._left_work
            problems = self.mirror.accept(report, self.bounds.memory_chars)
            status, report = watch.outcome(report.noting(*problems))
        notices = self.variables.notices_around(report.notices)
        stdout, stderr = self.secrets.hide(out.end()), self.secrets.hide(err.end())
        if (cut_short := self.awaited.end_cell()) and (watch.stopped or watch.lost):
            stdout = "\n".join(filter(None, [stdout.rstrip("\n"), self.secrets.hide(cut_short)]))
        self.note_denials(f"{stdout[-2000:]}\n{report.shown}\n{stderr}\n{report.error or ''}")
        refused, about_refusals = _offered(self._refusals.take(), self.declined)
        notices += [*about_refusals, *self.programs.take_notices(), *self.writes.end_cell()]
        images, about_images = self._gallery.take()
        notices += about_images
        if watch.stopped or watch.lost:
            notices += calls_notice(bridge.completed, bridge.cut_short)
        cell = Cell(
            place=place, status=status, stdout=stdout, stderr=stderr, value=report.value,
            shown=report.shown, error=report.error, killed=watch.lost,
            notices=tuple(map(self.secrets.hide, notices)),
            dropped_bytes=out.dropped + err.dropped, seconds=seconds,
            printed_chars=(out.printed_chars, err.printed_chars), outcome_cut=bool(report.cut),
            refused=refused, images=images,
        )  # fmt: skip
        self._outputs.remember(place, cell.stdout, cell.stderr)
        if raised := watch.raised or out.raised or err.raised:
            raise raised
        return cell


def _offered(
    lacked: tuple[Grant, ...], declined: Container[str] = ()
) -> tuple[tuple[Grant, ...], list[str]]:
    """The grants that the user may be offered, and the notices about all that were lacked."""
    grants, notices = [], []
    for grant in lacked:
        is_host_code = grant.kind != "host" and holds_host_code(Path(grant.target))
        if is_host_code and grant.kind == "write":
            notices.append(_NOT_TO_BE_WRITTEN)
        elif grant.target in declined:
            notices.append(
                f"the user declined access to {grant.target}; look for no other way to it"
            )
        else:
            grants.append(grant)
            notices.append(notice_of(grant, may_be_written=not is_host_code))
    return tuple(grants), list(dict.fromkeys(notices))
