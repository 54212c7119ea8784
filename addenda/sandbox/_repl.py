"""The REPL as the host knows it: the worker's dict, its cells, and what to do when it is lost."""

import asyncio
import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

from attrs import evolve

from addenda._util.log import ignoring
from addenda.context._api import Assign, Bounds, CellStatus, Change, Data, SavedStep, VariableStore
from addenda.errors import ConfigError, SandboxError
from addenda.sandbox._backend import Backend
from addenda.sandbox._bridge import Bridge, Tools
from addenda.sandbox._cell import Cell
from addenda.sandbox._consent import Programs
from addenda.sandbox._jobs import Jobs
from addenda.sandbox._keeper import Keeper
from addenda.sandbox._launch import JOB_CALL, PROGRAM_CALL
from addenda.sandbox._memory import settle
from addenda.sandbox._output import Capture
from addenda.sandbox._process import LOST, WorkerProcess
from addenda.sandbox._recall import Outputs
from addenda.sandbox._refusals import Grant, Refusals, mentions_a_denial, notice_of, refused_paths
from addenda.sandbox._reports import (
    Report,
    Restored,
    Surroundings,
    calls_notice,
    read_digest,
    read_restored,
    read_surroundings,
)
from addenda.sandbox._site import Site
from addenda.sandbox._spawn import retried
from addenda.sandbox._watch import Watch

OnOutput = Callable[[Literal["stdout", "stderr"], str], None]
T = TypeVar("T")

MAX_CODE_CHARS = 1_000_000
_RESTORE_SECONDS = 120
_MOST_NAMED = 40  # of the variables that are lost
_FIRST_SAVE_SECONDS = 1
_TICK_SECONDS = 0.05


class Repl:
    """Runs cells in a worker, keeps the worker's dict in step, and replaces a worker that is lost.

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
        self.memory: Data = {}  # as the last cell left it, which the dict may not yet state
        self.symbols: dict[str, str] = {}
        self.python_version = ""
        self.refusals = Refusals()
        self.programs = Programs()
        self.jobs = Jobs(timeout)
        self._keeper = Keeper(store, backend.access.resources.memory_mb << 20)
        self._checkpoint = checkpoint
        self._max_output = max_output
        self._state: Data = {"memory": {}}
        self._outputs = Outputs()
        self._own_calls: Tools = {
            "recall": self._outputs.recall,
            PROGRAM_CALL: self.programs.for_cell,
            JOB_CALL: self.jobs.call,
        }
        self._tools = self._own_calls
        self._tool_docs: dict[str, str] = {}
        self._updates: list[tuple[str, Any]] = []
        self._memory_moved = False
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

    def fit_window(self, context_limit: int | None) -> None:
        """Size results, `memory` and `symbols` for a model with this many tokens."""
        self.bounds = Bounds.for_limit(context_limit)

    def set_tools(self, tools: Tools, docs: dict[str, str]) -> None:
        self._tools, self._tool_docs = {**tools, **self._own_calls}, docs
        self._updates.append(("tools", docs))

    def reset(self, state: Data) -> None:
        """Make the worker's dict `state`, which the caller must not change afterwards."""
        self._state, self.memory = state, state["memory"]
        self._updates = [("tools", self._tool_docs), ("reset", state)]

    def restore_memory(self, memory: Data) -> None:
        """Give the worker a `memory` that a cell had left, and that the dict does not yet state."""
        self.reset(self._state | {"memory": memory})
        self._memory_moved = True

    def update(self, changes: Sequence[Change], state: Data) -> None:
        """Queue `changes`, which lead to `state`. The worker gets them with its next order."""
        self._state, self.memory = state, state["memory"]
        hosts = [c for c in changes if c.path[0] != "memory"]
        if hosts:
            wire = [(c.path, c.value) if isinstance(c, Assign) else (c.path,) for c in hosts]
            self._updates.append(("changes", wire))
        # The cell made these changes itself. What is left to settle is the order of the keys.
        if self._memory_moved or len(hosts) < len(changes):
            self._updates.append(("memory", self.memory))
            self._memory_moved = False

    def digest(self) -> dict[str, str]:
        """The worker's own hashes of its dict."""
        return self._ask(
            lambda: ("digest", self._take_updates()), lambda said: read_digest(said, self._state)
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
                    return self._attend(place, on_output, Bridge(self._tools, loop), stop)
            return Cell(place=place, status="interrupted", error="Stopped before it began.")

    def restore_variables(self) -> Restored:
        """Bring back the newest save, in a worker that has no variables yet."""
        with self._busy:
            saved, version = self._keeper.newest(), self.process.python_version
            if not saved:
                return Restored()
            if not isinstance(saved, SavedStep):
                return self._restore(saved, None)
            if not version.startswith(f"{saved.python}."):
                return Restored(python=saved.python[:20])
            return self._restore(saved.index, saved.after)

    def _restore(self, saved: str | list[bytes], after: str | None) -> Restored:
        timeout, self.timeout = self.timeout, _RESTORE_SECONDS
        self._restoring, self._interrupted = True, False
        untold, self._untold = self._untold, []
        try:
            with self._keeper.serving() as store:
                self._send("restore", saved, "", store)
            restored = read_restored(self._attend("", None, Bridge({}, None), None).value, after)
        finally:
            self.timeout, self._restoring, self._untold = timeout, False, untold
        self._last_place = restored.after or ""
        return restored

    def note_denials(self, output: str, folder: str | None = None) -> None:
        """Have the running cell's result name the grants for the paths that were refused there."""
        if mentions_a_denial(output) and (walls := self.backend.walls(self.site)):
            start = folder or str(self.backend.access.workspace or self.temp)
            for grant in refused_paths(output, start, walls):
                with ignoring(ConfigError):  # no flag could give it
                    self.backend.access.widened(grant)
                    self.refusals.add(grant)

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
            if self._keeper.is_lasting:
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

    def _take_updates(self) -> list[tuple[str, Any]]:
        updates, self._updates = self._updates, []
        return updates

    def _send(
        self, order: str, content: object, place: str, store: socket.socket | None = None
    ) -> None:
        limits = self.bounds.result_chars * 2 // 3, self.bounds.memory_chars, self.bounds.symbols
        for tries in range(3):
            try:
                whole = order, self._take_updates(), content, place, limits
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
            status, report = self._accept(report, watch)
        untold, self._untold = self._untold, []
        notices = [*untold, *report.notices, *self._keeper.take_notices()]
        stdout, stderr = out.text(), err.text()
        self.note_denials(f"{stdout[-2000:]}\n{stderr}\n{report.error or ''}")
        refused = self.refusals.take()
        notices += [*map(notice_of, refused), *self.programs.take_notices()]
        if watch.stopped or watch.lost:
            notices += calls_notice(bridge.completed, bridge.cut_short)
        cell = Cell(
            place=place, status=status, stdout=stdout, stderr=stderr, value=report.value,
            shown=report.shown, error=report.error, notices=tuple(notices), killed=watch.lost,
            dropped_bytes=out.dropped + err.dropped, seconds=seconds,
            printed_chars=(out.printed_chars, err.printed_chars), outcome_cut=bool(report.cut),
            refused=refused,
        )  # fmt: skip
        self._outputs.remember(place, cell.stdout, cell.stderr)
        if raised := watch.raised or out.raised or err.raised:
            raise raised
        return cell

    def _count_cell(self, place: str, report: Report) -> None:
        before, self._last_place = self._last_place, place
        self._has_threads = bool(report.threads)
        if report.uncompiled:
            self.backend.cache_bytecode(self.site, report.uncompiled)
        if report.idle:
            self._keeper.note_unchanged(before, place)
            return
        self._cells += 1
        if report.new_kind and self._keeper.is_lasting:
            self.checkpoint()  # now, so that this very result can say if it cannot be saved
            self._keeper.wait(_FIRST_SAVE_SECONDS)

    def _accept(self, report: Report, watch: Watch) -> tuple[CellStatus, Report]:
        if report.symbols is not None:
            self.symbols = report.symbols
        if report.memory is not None:
            self.memory, problems = settle(self.memory, report.memory, self.bounds.memory_chars)
            self._memory_moved = True
            report = _noting(report, *problems)
        if watch.stopped:
            where = (report.error or "").removesuffix("KeyboardInterrupt").rstrip("\n")
            report = _noting(report, "all variables are kept, as the cell left them")
            return watch.stopped, evolve(
                report, error=f"{where}\n{watch.why_stopped}.".lstrip("\n")
            )
        if report.error is None:
            return "ok", report
        if report.kept:
            report = _noting(
                report, f"assigned before the error, and kept: {', '.join(report.kept)}"
            )
        return "refused" if report.refused else "error", report

    def _replace_idle_worker(self) -> None:
        with ignoring(SandboxError):
            self.process.kill()
        self._untold.append(f"the interpreter died before this cell; {self._recover('then')}")

    def _recover(self, moment: str = "before this cell") -> str:
        """Get a working worker again, and say what it has."""
        had, names = self._cells, [name for name in self.symbols if name != "..."]
        temp = self._process and self._process.site.temp
        try:
            revived = self._checkpointed == had > 0 and self.process.revive() == had
            if not revived:
                self._start_worker(self.process)
        except SandboxError:  # the warden is gone too
            self._drop_process()
            revived = False
        self._checkpointed = 0  # the standby is the worker now, and needs one of its own
        self.reset({**self._state, "memory": self.memory})
        if revived:
            reopen = ", and those open for writing must be opened again"
            files = reopen if self.process.closed_files else ""
            return (
                f"variables and memory are back as they were {moment}; threads, process pools "
                f"and connections are gone; files are not rolled back{files}"
            )
        place, self._last_place, self._cells, self.symbols = self._last_place, "", 0, {}
        restored = Restored() if self._restoring else self.restore_variables()
        if not restored.after:
            lost = f"these variables are lost: {', '.join(names)}"
            state = lost if names else "it has no variables"
            return f"the interpreter was restarted and {state}; memory, tools and files remain"
        when = moment if restored.after == place else f"after {restored.after}"
        facts = [f"the interpreter was restarted, and variables are back as they were {when}"]
        facts += self.not_restored(restored, names, temp_is_gone=self.temp != temp)
        return "; ".join([*facts, "files are not rolled back"])

    def not_restored(
        self, restored: Restored, known: Iterable[str], *, temp_is_gone: bool = True
    ) -> list[str]:
        """What the model must be told is missing. It knew of the variables in `known`."""
        all_listed = "..." not in self.symbols  # else absence from the table says nothing
        missing = [name for name in known if all_listed and name not in (*self.symbols, "...")]
        lost, facts = list(dict.fromkeys([*missing, *restored.lost])), []
        if restored.python:
            facts.append(
                f"the variables were saved by Python {restored.python}, and this is "
                f"{self.python_version}, which cannot read them"
            )
        if lost:
            more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
            facts.append(f"these variables are lost: {', '.join(lost[:_MOST_NAMED])}{more}")
        if restored.used_modules:
            facts.append("what cells set inside modules (seeds, logging, os.environ) is gone")
        if restored.had_temp_files and temp_is_gone:
            facts.append("the files in $TMPDIR are gone")
        return facts


def _noting(report: Report, *notices: str) -> Report:
    return evolve(report, notices=[*report.notices, *notices])
