"""Replay: running a stored session's cells again, with no model, to see if they give the same.

The cells run in a scratch copy of the workspace, each with the dict that it saw. The built-in tools
that work on files run again. Every other tool call is answered from the journal.
"""

import collections
import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from attrs import frozen

from addenda import events as ev
from addenda._util.log import ignoring
from addenda.context._data._parcels import Parcel
from addenda.context._data._plain import Data, to_plain
from addenda.context._messages import Message, Place
from addenda.errors import ConfigError, JournalError, StateError
from addenda.journal._snapshots import walk
from addenda.journal._store import blob_name
from addenda.lab._sessions._history import History, snapshot_of, store_of, up_to
from addenda.renderers._dialects._assignments import diff
from addenda.renderers._dialects._dialects import dialect_of
from addenda.renderers._dialects._statements import read_literal, render_changes
from addenda.renderers._literals import literal, render_arguments
from addenda.sandbox._host._backends import Isolation
from addenda.sandbox._host._programs import Programs
from addenda.sandbox._host._writes import Writes
from addenda.sandbox._options import new_repl
from addenda.sandbox._protocol import EndCell, rebuild_exception
from addenda.sandbox._variables import without_news_of_saving
from addenda.tools._table import OpTable, signatures
from addenda.workspace import _copies
from addenda.workspace._workspace import Workspace


@frozen
class Replayed:
    """One cell, with its result then and now."""

    place: str
    code: str
    recorded: str
    replayed: str
    memory_delta: str = ""  # turns the recorded memory into the replayed one

    @property
    def same(self) -> bool:
        """Whether it gave the same result, and left the same memory."""
        return self.recorded == self.replayed and not self.memory_delta


def replay(
    history: History,
    *,
    workspace: str | os.PathLike[str] | None = None,
    isolation: Isolation = "auto",
) -> Iterator[Replayed]:
    """Run a session's cells again in a scratch folder, each with the dict that it saw.

    `workspace` is a copy of the one that the session found. The walls are today's defaults,
    whatever the journal says: no network and no other folder. Only `isolation` can remove them.
    """
    with staged(history, workspace, isolation=isolation) as stage:
        yield from stage.cells()


@contextlib.contextmanager
def staged(
    history: History,
    workspace: str | os.PathLike[str] | None,
    make_do: Callable[[str], None] | None = None,
    *,
    isolation: Isolation = "auto",
) -> Iterator["Stage"]:
    """Set up a `Stage` for `history` in a temporary folder.

    If the workspace cannot be rebuilt as the session found it, that is an error. With `make_do`,
    its present files are copied instead, and `make_do` is called with a warning.
    """
    frozen_at = next((r for r in history.records if isinstance(r.event, ev.PromptFrozen)), None)
    if frozen_at is None or not isinstance(frozen_at.event, ev.PromptFrozen):
        raise JournalError("the session has no step to replay")
    root = (history.state("start").get("workspace") or {}).get("root")
    with tempfile.TemporaryDirectory(prefix="addenda-replay-") as folder:
        scratch = Path(folder).resolve()
        if workspace is not None and not os.path.isdir(workspace):
            raise ConfigError(f"the workspace {workspace} is not a folder")
        if workspace is not None:
            _copies.copy(Path(workspace), scratch, set())
        elif root:
            try:
                _copies.rebuild(snapshot_of(history), Path(root), frozen_at.time, scratch)
            except JournalError:
                if not make_do:
                    raise
                make_do("no copy of the workspace was kept, so its files are taken as they are now")
                _copies.copy(Path(root), scratch, set())
        with contextlib.closing(Stage(history, frozen_at.event, root, scratch, isolation)) as stage:
            try:
                yield stage
            except StateError as error:
                raise JournalError(f"{history.path} is damaged: {error}") from None


class Stage:
    """A sandbox in a scratch folder, whose cells see the session's own dict and paths."""

    def __init__(
        self,
        history: History,
        start: ev.PromptFrozen,
        root: str | None,
        scratch: Path,
        isolation: Isolation,
    ) -> None:
        self._history = history
        self._dialect = dialect_of(start.system)
        self._state = self._dialect.read_block(start.system.block)
        self._root, self._scratch = root or str(scratch), str(scratch)
        access = self._state.get("access", {})
        decisions = (event for event in history.events if isinstance(event, ev.PermissionDecided))
        allowed = {(event.place, event.key) for event in decisions if event.allowed}
        self._allowed_programs = {place for place, key in allowed if key == "shell"}
        writes = Writes(
            agree=lambda question: (
                (self._place, question.key.replace(self._scratch, self._root)) in allowed
            )
        )
        programs = Programs(self._approve_command, are_expected=bool(self._allowed_programs))
        timeout = access.get("cell_seconds") or 120
        self._repl = new_repl(scratch, programs, writes, timeout=timeout, isolation=isolation)
        self._workspace = Workspace(self._repl)
        built_in = self._workspace.tools()
        # The built-ins that work on files run again. All other tools answer from the record.
        self._real = OpTable(
            built_in[name]
            for name, now in signatures(built_in).items()
            if name in start.tools and _extends(now, start.tools[name])
        )
        self._recorded = RecordedCalls(history)
        self._place = Place(0)
        names = {*start.tools, *self._recorded.names}
        self._repl.set_tools(
            {n: functools.partial(self._call, n) for n in names}, dict.fromkeys(names, "")
        )

    def cells(self, before: str = "end") -> Iterator[Replayed]:
        code, files = "", _copies.RecordedFiles(snapshot_of(self._history), with_private=True)
        # Children do not run again, so what they wrote comes from the record.
        spawning = {
            event.place
            for event in self._history.events
            if isinstance(event, ev.ToolStarted) and event.name in ("spawn", "adopt")
        }
        for record, cursor in walk(up_to(self._history, before)):
            self._state = cursor.state
            if route := cursor.transcript.route:
                result_chars = self._state.get("access", {}).get("result_chars")
                self._repl.fit_window(route.context_limit, result_chars)
            match event := record.event:
                case ev.TurnStarted(turn) if event.variables or event.by == "host":
                    # What the application gave is in no cell, but it was saved before the first.
                    self._restore(Place(turn, 1))
                case ev.Inherited() if not cursor.transcript.request:  # a forked child
                    self._restore(Place(event.turn + 1))
                case ev.Undone(step=step):
                    self._repl.variables.forget()
                    self._restore(step)
                case ev.FilesChanged(place, by) if by != "agent" or place in spawning:
                    with ignoring(JournalError):  # the cells will show whether it mattered
                        files.make_for_replay(Path(self._scratch), files.changes(event))
                case ev.MessageAdded(message) if message.kind != "gist":
                    if "..." not in (known := self._state.get("symbols", {})):  # as after a resume
                        self._forget(self._repl.mirror.symbols.keys() - known.keys())
                case ev.Forked(at=at, variables=False) if at != "end":
                    self._forget(self._repl.mirror.symbols.keys() - {"..."})
                case ev.CellStarted():
                    code = event.code
                case ev.CellEnded(status="interrupted") if code:
                    self._run_briefly(code, event)
                    code = ""
                case ev.CellEnded() if code:
                    yield self._run(code, event)
                    code = ""

    def move_to(self, step: str) -> None:
        """Make `attempt` continue from the dict that `step` saw."""
        self._state = self._history.state(step)
        events = [record.event for record in up_to(self._history, step)]
        last = next((e.place for e in reversed(events) if isinstance(e, ev.RequestSent)), None)
        turn = self._state.get("turn", 1)
        done = last.step - (step != "end") if last and last.turn == turn else 0
        self._place = Place(turn, done)

    def attempt(self, code: str) -> Message:
        """Run a cell that the session never had, and give what the model would be told."""
        place = Place(self._place.turn, self._place.step + 1)
        result, memory = self._execute(code, place)
        after = self._state | {"symbols": self._repl.mirror.symbols, "memory": memory}
        told = self._dialect.tell(place, self._state, after, result)
        self._state = told.state
        route = self._history.route()
        native = route is None or route.actions == "native"
        return Message("tool" if native else "user", place, told.text)

    def close(self) -> None:
        self._workspace.close()
        self._repl.close()

    def _run(self, code: str, recorded: ev.CellEnded) -> Replayed:
        result, memory = self._execute(code, recorded.place)
        then = read_literal(recorded.memory) if recorded.memory else self._state["memory"]
        moved = diff({"memory": then}, {"memory": memory})
        told = without_news_of_saving(recorded.result)
        return Replayed(str(recorded.place), code, told, result, render_changes(moved))

    def _run_briefly(self, code: str, stopped: ev.CellEnded) -> None:
        """Run an interrupted cell for about as long as it ran, to get the variables it assigned.

        The point at which the user stopped it cannot be repeated, so its result is not compared.
        """
        self._execute(code, stopped.place, timeout=stopped.seconds + 0.05)

    def _restore(self, place: Place) -> None:
        """Give the cells the variables that the session had just before `place`."""
        self._repl.variables.restore(snapshot_of(self._history, place).variables)

    def _forget(self, names: Collection[str]) -> None:
        if names:
            self._repl.run(f"[globals().pop(name, 0) for name in {sorted(names)!r}] and None", "")

    def _execute(self, code: str, place: Place, timeout: float | None = None) -> tuple[str, Data]:
        """Run a cell, and return its result and the memory that it leaves."""
        repl, self._place = self._repl, place
        repl.mirror.reset(self._moved(self._state, self._root, self._scratch))
        cell = repl.run(code.replace(self._root, self._scratch), str(place), timeout=timeout)
        result = cell.render(repl.bounds.result_chars).replace(self._scratch, self._root)
        return result, self._moved(repl.mirror.memory, self._scratch, self._root)

    def _approve_command(self, command: str) -> None:
        if self._place not in self._allowed_programs:
            raise PermissionError("the record has no permission for a program in this cell")

    def _call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        arguments = render_arguments(args, kwargs).replace(self._scratch, self._root)
        ended = self._recorded.take(self._place, name, arguments)
        if name in self._real and (ended is None or ended.ran):
            return self._real[name].bind(args, kwargs)()
        if ended is None:
            raise LookupError(f"the record has no call {name}({arguments:.200})")
        return self._recorded.answer(ended)

    @staticmethod
    def _moved(data: Data, old: str, new: str) -> Any:
        return read_literal(literal(to_plain(data)).replace(literal(old)[1:-1], literal(new)[1:-1]))


class RecordedCalls:
    """A session's recorded tool calls, which answer in place of the tools.

    A call is found by its cell, its name and its arguments, and each record is used once.
    """

    def __init__(self, history: History) -> None:
        self.names: set[str] = set()
        self._store = store_of(history)
        # By cell, name, and the hash of the arguments, or None where those were not kept whole.
        self._ends: dict[tuple[Place, str, str | None], collections.deque[ev.ToolEnded]] = {}
        hashes: dict[int, str | None] = {}
        for event in history.events:
            if isinstance(event, ev.ToolStarted):
                hashes[event.call] = (
                    None if event.redacted else event.blob or _hash(event.arguments)
                )
            elif isinstance(event, ev.ToolEnded):
                self.names.add(event.name)
                key = event.place, event.name, hashes.get(event.call)
                self._ends.setdefault(key, collections.deque()).append(event)

    def take(self, place: Place, name: str, arguments: str) -> ev.ToolEnded | None:
        for hashed in (_hash(arguments), None):
            if ends := self._ends.get((place, name, hashed)):
                return ends.popleft()
        return None

    def answer(self, ended: ev.ToolEnded) -> Any:
        """Return what the call returned, or raise a copy of the exception that it raised."""
        if ended.error:
            name, *bases = ended.error_classes or ["Exception"]
            raise rebuild_exception(name, bases, read_literal(ended.error_arguments or "[]"))
        if ended.result is None:
            raise EndCell
        data = self._store.get(ended.blob) if ended.blob else None
        if ended.outlined or (ended.blob and data is None):
            raise LookupError(f"this result of {ended.name}() is not in the blob store")
        if data and ended.is_parcel:
            return Parcel.from_bytes(data).open()
        return read_literal(data.decode() if data else ended.result)


def _hash(arguments: str) -> str:
    return blob_name(arguments.encode(errors="replace"))


def _extends(now: str, then: str) -> bool:
    """Whether the signature `now` is the recorded one, `then`, with at most parameters added."""
    parameters, _, result = then.rpartition(") -> ")
    return now.endswith(result) and now.startswith((f"{parameters})", f"{parameters}, "))
