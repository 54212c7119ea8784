"""The REPL as the host knows it: its cells, and what to do when it is lost."""

import asyncio
import contextlib
import functools
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar

from attrs import evolve

from addenda._util.log import ignoring
from addenda.context._data._plain import Data
from addenda.context._saves import SavedStep, VariableStore
from addenda.context._window import Bounds
from addenda.errors import ConfigError, SandboxError, StateError
from addenda.sandbox import _variables
from addenda.sandbox._access._access import (
    Grant,
    Refusals,
    mentions_a_denial,
    notice_of,
    refused_paths,
)
from addenda.sandbox._cell import Capture, Cell, Gallery, Outputs
from addenda.sandbox._host._backends import Backend
from addenda.sandbox._host._bridge import Bridge, Tools
from addenda.sandbox._host._programs import Jobs, Programs
from addenda.sandbox._host._wardens import Site, retried
from addenda.sandbox._host._worker import LOST, Watch, WorkerProcess
from addenda.sandbox._protocol import JOB_CALL, PICTURE_CALL, PROGRAM_CALL, VALUE_CALL
from addenda.sandbox._reports import (
    Mirror,
    Report,
    Restored,
    Surroundings,
    calls_notice,
    read_digest,
    read_restored,
    read_surroundings,
)
from addenda.sandbox._variables import Keeper, Packed, check_name, pack_variables

OnOutput = Callable[[Literal["stdout", "stderr"], str], None]
T = TypeVar("T")

MAX_CODE_CHARS = 1_000_000
_RESTORE_SECONDS = 120
_LARGEST_LEFT_OUT = (0, 1, 3, 10)  # at each try, when the variables do not fit in memory
_FIRST_SAVE_SECONDS = 1
_TICK_SECONDS = 0.05


class Repl:
    """Runs cells in a worker, and replaces a worker that is lost.

    It blocks, and serves one thread at a time; only `interrupt` and `close` may come from another.
    With a `store`, the variables are saved there after each cell.
    """

    def __init__(
        self,
        backend: Backend,
        *,
        timeout: float | None,
        checkpoint: bool,
        max_output: int,
        store: VariableStore | None = None,
    ) -> None:
        self.backend = backend
        self.timeout = timeout
        self.bounds = Bounds()
        self.mirror = Mirror()
        self.python_version = ""
        # A child agent's maps its parent's saved arrays, and is not saved when it closes.
        self.is_child = False
        self.refusals = Refusals()
        self.programs = Programs()
        self.jobs = Jobs(timeout)
        self._keeper = Keeper(store, backend.access.resources.memory_mb << 20)
        self._checkpoint = checkpoint
        self._max_output = max_output
        self._outputs = Outputs()
        self._gallery = Gallery()
        self._own_calls: Tools = {
            PICTURE_CALL: self._gallery.add,
            "recall": self._outputs.recall,
            PROGRAM_CALL: self.programs.for_cell,
            JOB_CALL: self.jobs.call,
        }
        self._tools = self._own_calls
        self._process: WorkerProcess | None = None
        self._cells = 0  # that the present worker has run, and that may have changed something
        self._checkpointed = 0
        self._last_place = ""  # of the cell that left the variables as they are
        self._has_threads = self._restoring = False
        self._untold: list[str] = []
        self._interrupted = False
        self._busy = threading.RLock()
        self._starting = threading.Lock()  # a tool that outlives its cell may ask for `temp`
        self._closed = False

    @property
    def process(self) -> WorkerProcess:
        with self._starting:
            if self._closed:
                raise SandboxError("the sandbox is closed")
            if self._process is None:
                self._process = retried(self._open_process)
            return self._process

    @property
    def site(self) -> Site:
        return self.process.site

    @property
    def temp(self) -> str:
        return self.site.temp

    def _open_process(self) -> WorkerProcess:
        site = self.backend.open_site(lambda host: self.refusals.add(Grant("host", str(host))))
        with contextlib.ExitStack() as on_failure:
            process = on_failure.enter_context(contextlib.closing(WorkerProcess(site)))
            self._start_worker(process)
            on_failure.pop_all()
        return process

    def _start_worker(self, process: WorkerProcess) -> None:
        self.backend.start_worker(process, may_start_programs=self.programs.are_expected)
        self.python_version = process.python_version

    def describe(self) -> Data:
        """`session["access"]`. It starts the worker, since only that shows what is in force."""
        with self._busy:
            stated = self.backend.describe(self.process)
        memory_mb = self.backend.access.resources.memory_mb
        return stated | {"cell_seconds": self.timeout, "memory_mb": memory_mb}

    def fit_window(self, context_limit: int | None, result_chars: int | None = None) -> None:
        """Size results, `memory` and `symbols` for a model with this many tokens."""
        bounds = Bounds.for_limit(context_limit)
        self.bounds = evolve(bounds, result_chars=result_chars or bounds.result_chars)

    def set_tools(self, tools: Tools, docs: dict[str, str]) -> None:
        self._tools = {**tools, **self._own_calls}
        self.mirror.set_tools(docs)

    def digest(self) -> dict[str, str]:
        """The worker's own hashes of its dict."""
        return self._ask(
            lambda: ("digest", self.mirror.take_updates()),
            lambda said: read_digest(said, self.mirror.state),
        )

    def surroundings(self) -> Surroundings:
        """The cells' working folder and packages, as they are now."""
        return self._ask(lambda: "surroundings", read_surroundings)

    def _ask(self, order: Callable[[], object], read: Callable[[Data], T]) -> T:
        """Between cells. A worker that was lost while idle is replaced first."""
        with self._busy:
            for _ in range(3):
                self._keeper.wait()
                with ignoring(*LOST):
                    self.process.send(order())
                    return read(self.process.receive())
                self._replace_idle_worker()
            raise SandboxError("the sandbox's worker keeps dying")

    def checkpoint(self) -> None:
        """Have the worker fork a standby and save its variables, while nobody waits for it."""
        with self._busy:
            if self._checkpoint and self._checkpointed != self._cells and not self._closed:
                self._keeper.wait()
                self._checkpointed = self._cells
                with ignoring(*LOST):  # the next order will find out
                    self.process.send("checkpoint")
                    if self._keeper.is_lasting or self._has_threads:
                        self._keeper.start_saving(self.process, self._last_place)

    def run(
        self,
        code: str,
        place: str,
        on_output: OnOutput | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
        stop: threading.Event | None = None,
    ) -> Cell:
        """Run a cell, until `stop` is set. Async tools run on `loop`.

        A Ctrl-C stops the cell, and is then raised.
        """
        if len(code) > MAX_CODE_CHARS:
            error = f"Refused, and nothing ran: a cell has at most {MAX_CODE_CHARS:,} characters."
            return Cell(place=place, status="refused", error=error)
        with self._busy:
            self._interrupted = False
            self.checkpoint()
            while not (stop and stop.is_set()) and not self._interrupted:
                if self._keeper.wait(_TICK_SECONDS):
                    self._send("run", code, place)
                    bridge = Bridge(self._tools, loop, pickles=self._has_hosts_libraries)
                    return self._attend(place, on_output, bridge, stop)
            return Cell(place=place, status="interrupted", error="Stopped before it began.")

    def pack(self, variables: Mapping[str, object]) -> Packed:
        """Apart from `put`, so that what cannot cross is refused before anything moves."""
        return pack_variables(variables, pickles=self._has_hosts_libraries)

    def put(self, variables: Packed, place: str) -> None:
        """Between cells: set all of the variables, or raise `StateError` and set none."""
        self._errand("put", variables, place, {})

    def get(self, name: str) -> Any:
        """Between cells: a copy of a variable, as rich data."""
        check_name(name)
        given: list[Any] = []
        self._errand("get", name, "", {VALUE_CALL: given.append})
        if not given:
            raise StateError(f"the sandbox gave no value for {name}")
        return given[0]

    def _errand(self, order: str, content: object, place: str, calls: Tools) -> None:
        """Work of the host's that runs a library's code in the worker, and so is watched."""
        with self._busy:
            self._interrupted = False
            self._keeper.wait()
            self._send(order, content, place)
            outcome = self._attend(place, None, Bridge(calls, None), None)
            self._untold += outcome.notices
        if outcome.error:
            raise StateError(outcome.error)

    @property
    def _has_hosts_libraries(self) -> bool:
        return str(self.backend.access.interpreter) == sys.executable

    def restore_variables(self, source: VariableStore | None = None) -> Restored:
        """Bring back the newest save of our own store, or of `source`."""
        with self._busy:
            keeper = Keeper(source, 0) if source else self._keeper
            saved, version = keeper.newest(), self.process.python_version
            if not saved:
                return Restored()
            if not isinstance(saved, SavedStep):
                return self._restore(keeper, saved, None) or Restored()
            if not version.startswith(f"{saved.python}."):
                return Restored(python=saved.python[:20])
            if saved.foreign and not self.backend.confined:
                return Restored(foreign=True)
            keeper.build_on(saved)
            for left_out in _LARGEST_LEFT_OUT:
                if restored := self._restore(keeper, (saved.index, left_out), saved.after):
                    return evolve(restored, lacked_memory=left_out > 0)
            return Restored(lacked_memory=True)

    def _restore(
        self, keeper: Keeper, saved: tuple[str, int] | list[bytes], after: str | None
    ) -> Restored | None:
        """None if it passed the memory limit."""
        timeout, self.timeout = self.timeout, _RESTORE_SECONDS
        self._restoring, self._interrupted = True, False
        untold, self._untold = self._untold, []
        try:
            with keeper.serving(mapped=self.is_child and not self.backend.guarded) as store:
                self._send("restore", saved, "", store)
            outcome = self._attend("", None, Bridge({}, None), None)
        finally:
            self.timeout, self._restoring, self._untold = timeout, False, untold
        restored = read_restored(outcome.value, after)
        self._last_place = restored.after or ""
        return None if outcome.status == "memory" else restored

    def note_denials(self, output: str, folder: str | None = None) -> None:
        """Have the running cell's result name the grants for the paths that were refused there."""
        if mentions_a_denial(output) and (walls := self.backend.walls(self.site)):
            start = folder or str(self.backend.access.workspace or self.temp)
            for grant in refused_paths(output, start, walls):
                with ignoring(ConfigError):  # no flag could give it
                    self.backend.access.widened(grant)
                    self.refusals.add(grant)

    def lost_by_widening(self, grant: Grant) -> tuple[str, ...]:
        """The variables that `widen` would lose, since they cannot be saved."""
        if grant.kind == "host":
            return ()
        with self._busy:
            self.checkpoint()
            self._keeper.wait()
            return self._keeper.unsaved

    def widen(self, grant: Grant) -> None:
        """Between cells. Walls can never be moved out, so for a path a new worker takes over."""
        with self._busy:
            backend = evolve(self.backend, access=self.backend.access.widened(grant))
            if grant.kind == "host":
                self.site.allow(backend.access.hosts[-1])
                self.backend = backend
                return
            self._save_everything()
            self.backend, self._checkpointed = backend, -1  # its standby has the old walls
            self._untold.append(f"for the new access, {self._recover('then')}")

    def save_now(self) -> None:
        """Between cells: have the store hold the variables just as they are."""
        with self._busy:
            self._save_everything()

    def forget_variables(self) -> None:
        """Start a worker with none, and without the state that cells left in modules."""
        with self._busy:
            self._keeper.wait()
            self._keeper.build_on(None)
            self._last_place, self._cells, self._checkpointed, self._untold = "", 0, 0, []
            self.mirror.symbols = {}
            try:
                if self._process:
                    self._start_worker(self._process)
            except SandboxError:  # the warden is gone
                self._drop_process()
            self.mirror.resend()

    def _save_everything(self) -> None:
        self._keeper.wait()
        if self._last_place and self._process:
            self._keeper.start_saving(self._process, self._last_place, is_last=True)
            self._keeper.wait()

    def interrupt(self) -> None:
        self._interrupted = True

    def close(self) -> None:
        self.interrupt()
        with self._busy:
            self.jobs.close()
            if self._keeper.is_lasting and not self.is_child:
                self._save_everything()
            self._keeper.wait()
            self._keeper.close()
            with self._starting:
                self._closed = True
            self._drop_process()

    def _drop_process(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()

    def _send(
        self, order: str, content: object, place: str, store: socket.socket | None = None
    ) -> None:
        limits = self.bounds.result_chars * 2 // 3, self.bounds.memory_chars, self.bounds.symbols
        for tries in range(3):
            try:
                whole = order, self.mirror.take_updates(), content, place, limits
                return self.process.send(whole, store)
            except LOST:
                self._replace_idle_worker()
                if not tries:  # after that, it may be the checkpoint that kills it
                    self.checkpoint()
                    self._keeper.wait()
        raise SandboxError("the sandbox's worker keeps dying")

    def _attend(
        self, place: str, on_output: OnOutput | None, bridge: Bridge, stop: threading.Event | None
    ) -> Cell:
        def told_to_stop() -> bool:
            return self._interrupted or bool(out.raised or err.raised or (stop and stop.is_set()))

        started = time.monotonic()
        out = Capture(self._max_output, on_output and functools.partial(on_output, "stdout"))
        err = Capture(self._max_output, on_output and functools.partial(on_output, "stderr"))
        watch = Watch(self.process, (out, err), bridge, self.timeout, told_to_stop)
        report = watch.wait(self.bounds)
        seconds = time.monotonic() - started
        if report is None:
            status, error = watch.kill(self.backend.access.resources)
            self.process.drain((out, err))
            report = Report(error=error, notices=[self._recover()])
        else:
            self._count_cell(place, report)
            problems = self.mirror.accept(report, self.bounds.memory_chars)
            status, report = watch.outcome(report.noting(*problems))
        untold, self._untold = self._untold, []
        notices = [*untold, *report.notices, *self._keeper.take_notices()]
        stdout, stderr = out.text(), err.text()
        self.note_denials(f"{stdout[-2000:]}\n{report.shown}\n{stderr}\n{report.error or ''}")
        refused = self.refusals.take()
        notices += [*map(notice_of, refused), *self.programs.take_notices()]
        images, about_images = self._gallery.take()
        notices += about_images
        if watch.stopped or watch.lost:
            notices += calls_notice(bridge.completed, bridge.cut_short)
        cell = Cell(
            place=place, status=status, stdout=stdout, stderr=stderr, value=report.value,
            shown=report.shown, error=report.error, notices=tuple(notices), killed=watch.lost,
            dropped_bytes=out.dropped + err.dropped, seconds=seconds,
            printed_chars=(out.printed_chars, err.printed_chars), outcome_cut=bool(report.cut),
            refused=refused, images=images,
        )  # fmt: skip
        self._outputs.remember(place, cell.stdout, cell.stderr)
        if raised := watch.raised or out.raised or err.raised:
            raise raised
        return cell

    def _count_cell(self, place: str, report: Report) -> None:
        before, self._last_place = self._last_place, place or self._last_place
        self._has_threads = bool(report.threads)
        if report.uncompiled:
            self.backend.cache_bytecode(self.site, report.uncompiled)
        if report.idle:
            self._keeper.note_unchanged(before, self._last_place)
            return
        self._cells += 1
        if report.new_kind and self._keeper.is_lasting:
            self.checkpoint()  # now, so that this very result can say if it cannot be saved
            self._keeper.wait(_FIRST_SAVE_SECONDS)

    def _replace_idle_worker(self) -> None:
        with ignoring(SandboxError):
            self.process.kill()
        self._untold.append(f"the interpreter died before this cell; {self._recover('then')}")

    def _recover(self, moment: str = "before this cell") -> str:
        """Get a working worker again, and say what it has."""
        had, names = self._cells, [name for name in self.mirror.symbols if name != "..."]
        temp = self._process and self._process.site.temp
        try:
            revived = self._checkpointed == had > 0 and self.process.revive() == had
            if not revived:
                self._start_worker(self.process)
        except SandboxError:  # the warden is gone too
            self._drop_process()
            revived = False
        self._checkpointed = 0  # the standby is the worker now, and needs one of its own
        self.mirror.resend()
        if revived:
            return _variables.after_takeover(moment, closed_files=self.process.closed_files)
        place, self._last_place, self._cells, self.mirror.symbols = self._last_place, "", 0, {}
        restored = Restored() if self._restoring else self.restore_variables()
        if not restored.after:
            return _variables.after_empty_restart(names)
        return _variables.after_restore(
            moment if restored.after == place else f"after {restored.after}",
            self.not_restored(restored, names, temp_is_gone=self.temp != temp),
        )

    def not_restored(
        self, restored: Restored, known: Iterable[str], *, temp_is_gone: bool = True
    ) -> list[str]:
        """What the model must be told is missing. It knew of the variables in `known`."""
        return _variables.not_restored(
            restored, known, self.mirror.symbols, self.python_version, temp_is_gone=temp_is_gone
        )
