"""The host's side of a sandbox's writes: its wardens' ledgers, and their questions."""

import asyncio
import contextlib
import contextvars
import itertools
import os
import socket
import tempfile
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, NoReturn

from attrs import astuple, evolve, frozen

from addenda._util.aio import awaited, background_loop, started_thread
from addenda._util.log import ignoring
from addenda._util.metadata import copy_metadata, metadata_beneath
from addenda.errors import SandboxError
from addenda.sandbox._host._bridge import Bridge, Tools
from addenda.sandbox._protocol import (
    COPY_METADATA_CALL,
    METADATA_CALL,
    WRITE_CALL,
    Garbage,
    Recording,
)
from addenda.sandbox._writes._guards import Guards
from addenda.sandbox._writes._ledger import CannotKeep, Ledger, Trace, status_at

if TYPE_CHECKING:
    from addenda.sandbox._host._wardens import WardenHandle

_Kind = Literal["guarded", "unkept", "secret"]

_MOST_NOTICES = 3


@frozen
class WriteQuestion:
    """A write that needs the user's yes: to a guarded file, or over bytes that cannot be kept."""

    kind: Literal["guarded", "unkept"]
    path: str
    why: str

    @property
    def key(self) -> str:
        """What one answer applies to."""
        return f"write {self.path}" if self.kind == "guarded" else "change files for good"

    @property
    def action(self) -> str:
        if self.kind == "guarded":
            return f"writing {self.path}, though {self.why} outside the sandbox"
        return f"changing {self.path} and other files in this cell with no undo, since {self.why}"

    @property
    def refusal(self) -> str:
        """What the model is told."""
        if self.kind == "guarded":
            return (
                f"writing {self.path} was refused: {self.why} outside the sandbox, so it needs the "
                "user's yes, or --allow-write with that very path"
            )
        return (
            f"changing {self.path} was refused: it could not be undone, since {self.why}. The user "
            "can agree when asked, raise ADDENDA_STORE_MB, or use --no-keep-workspace"
        )


Agree = Callable[[WriteQuestion], Awaitable[bool] | bool]


class Ledgers:
    """The wardens that write in one workspace: those of a session, its helper and its children.

    With a `recording`, they keep ledgers.
    """

    def __init__(self, recording: Recording | None = None) -> None:
        self.recording = recording
        self._wardens: weakref.WeakSet[WardenHandle] = weakref.WeakSet()
        self._joining = threading.Lock()
        self._lock_file: IO[bytes] | None = None
        self._askers: set[socket.socket] = set()  # the sandboxes' sockets for questions

    @property
    def are_shared(self) -> bool:
        return len(self._askers) > 1

    def add(self, warden: "WardenHandle", questions: socket.socket) -> None:
        with self._joining:
            self._askers.add(questions)
            file = self._lock_file = self._lock_file or tempfile.TemporaryFile(prefix="addenda-")  # noqa: SIM115
            warden.ask(("make writes", self.recording), [questions.fileno(), file.fileno()])
            self._wardens.add(warden)

    def remove(self, questions: socket.socket) -> None:
        """Note that a sandbox has closed."""
        with self._joining:
            self._askers.discard(questions)
            if self._lock_file and not self._askers:
                self._lock_file.close()
                self._lock_file = None

    def end(self, room: int) -> None:
        """Have each warden end its ledger. The next ones may keep `room` bytes."""
        with self._joining:
            self.recording = self.recording and evolve(self.recording, room=room)
            for warden in list(self._wardens):
                with ignoring(SandboxError):  # one that has gone ended its ledger then
                    warden.ask(("end ledger", room))


class Writes:
    """Answers the questions of one sandbox's wardens, by `agree`.

    Between cells the answer is no, since the user may be typing or away.
    """

    def __init__(self, ledgers: Ledgers | None = None, agree: Agree = lambda _: False) -> None:
        self.ledgers, self._agree = ledgers or Ledgers(), agree
        self._cell: tuple[Bridge, contextvars.Context] | None = None
        self._answers: dict[str, asyncio.Future[bool]] = {}  # in this cell
        self._refusals: dict[str, str] = {}
        self._serving: tuple[socket.socket, threading.Thread] | None = None
        self._is_closed = False
        self.on_secret_file: Callable[[str], None] = lambda _: None  # gets a new one's real path

    def attach(self, warden: "WardenHandle") -> None:
        """Have a sandbox's first warden make its writes."""
        if self._is_closed:  # a tool has outlived its sandbox
            raise SandboxError("the sandbox is closed")
        if not self._serving:
            ours, theirs = socket.socketpair()
            self._serving = theirs, started_thread("addenda-writes", self._serve, ours)
        self.ledgers.add(warden, self._serving[0])

    def begin_cell(self, bridge: Bridge) -> None:
        """Put questions to the user as calls of the cell that `bridge` serves."""
        self._cell = bridge, contextvars.copy_context()

    def end_cell(self) -> list[str]:
        """Forget the cell's answers. Returns notices of what was refused since the last cell."""
        refusals, self._refusals, self._answers, self._cell = self._refusals, {}, {}, None
        return list(refusals.values())[:_MOST_NOTICES]

    def _metadata(self, path: str) -> list[object] | None:
        """The fields of a workspace path's metadata, which a user namespace hides in part."""
        recording = self.ledgers.recording
        found = metadata_beneath(recording.root, str(path)) if recording else None
        return list(astuple(found, recurse=False)) if found else None

    def answer(self, kind: _Kind, path: str, why: str) -> Awaitable[None] | None:
        """Raise `PermissionError` unless the user agrees to a write. A secret file is noted.

        Only a question that reaches the user has to be awaited.
        """
        if kind == "secret":
            return self.on_secret_file(str(path))
        question = WriteQuestion(kind, str(path), str(why))
        return self._ask(question, self._answers) if self._cell else self._refuse(question)

    async def _ask(self, question: WriteQuestion, answers: dict[str, asyncio.Future[bool]]) -> None:
        async def agree() -> bool:
            return bool(await awaited(self._agree(question)))

        if question.key not in answers:
            answers[question.key] = asyncio.ensure_future(agree())
        if not await answers[question.key]:
            self._refuse(question)

    def _refuse(self, question: WriteQuestion) -> NoReturn:
        self._refusals.setdefault(question.key, question.refusal)
        raise PermissionError(question.refusal)

    @contextlib.contextmanager
    def by_a_tool(self, paths: Iterable[str], writable: Sequence[str]) -> Iterator[None]:
        """Do for a file tool what a warden would, where there is none. `paths` are real paths."""
        recording, guards = self.ledgers.recording, Guards(writable)
        ledger, changing = recording and Ledger(recording), dict[str, None]()
        try:
            for path in paths:
                if not os.path.isdir(path) and (why := guards.objection(path)):
                    self._answer_from_a_thread("guarded", path, why)
                new = itertools.takewhile(lambda p: not p.exists(), Path(path).parents)
                changing |= dict.fromkeys([*map(str, new), path])
            if ledger:
                for path in changing:
                    self._keep(ledger, path)
            yield
        finally:
            if ledger:
                for path in changing:
                    ledger.after(path, Trace.at(path))
                ledger.end(0)

    def _keep(self, ledger: Ledger, path: str) -> None:
        try:
            ledger.before(path, status_at(path))
        except CannotKeep as error:
            self._answer_from_a_thread("unkept", path, str(error))
            ledger.before(path, status_at(path), may_lose=True)

    def _answer_from_a_thread(self, kind: _Kind, path: str, why: str) -> None:
        cell = self._cell
        if asking := self.answer(kind, path, why):
            loop = (cell and cell[0].loop) or background_loop()
            asyncio.run_coroutine_threadsafe(awaited(asking), loop).result()

    def close(self) -> None:
        self._is_closed = True
        if self._serving:
            (questions, thread), self._serving = self._serving, None
            self.ledgers.remove(questions)
            with questions, ignoring(OSError):
                questions.shutdown(socket.SHUT_RDWR)
            with ignoring(RuntimeError):  # a collection in that very thread has closed the sandbox
                thread.join()

    def _serve(self, questions: socket.socket) -> None:
        calls: Tools = {
            WRITE_CALL: self.answer,
            METADATA_CALL: self._metadata,
            COPY_METADATA_CALL: copy_metadata,
        }
        with questions, ignoring(EOFError, OSError, Garbage):
            while questions.recv(1, socket.MSG_PEEK):
                bridge, context = self._cell or (Bridge({}, None), contextvars.Context())
                context.run(bridge.accept, questions, calls)
