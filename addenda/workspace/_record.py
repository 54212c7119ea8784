"""The record of a workspace's files: what each step changed, and what the user changed between.

The workspace is looked at twice in a step. What has changed before its cells run is the user's, and
what has changed after them is the agent's. The first copy, and each look after the cells, are made
in a thread while the model thinks.
"""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Literal

from addenda._util.aio import in_thread
from addenda._util.log import ignoring
from addenda.context._files import FileChange, Tree, net_file_changes, worth_showing
from addenda.context._messages import Place
from addenda.errors import JournalError
from addenda.events import FilesChanged, FilesFound
from addenda.journal._log import Log
from addenda.sandbox._repl import Repl
from addenda.workspace._scanning import ScanGivenUp, Scanner
from addenda.workspace._trees import Contents, listing_of, packed, since_found, tree_of
from addenda.workspace._workspace import Workspace

Who = Literal["agent", "user", "unknown"]

_READ_ONLY_ROOM = 5 << 20  # nothing can need an undo, so this is only for replay
_MOST_USER_EDITS = 8
_CLOSING_SECONDS = 1
_TIME_FOR_AN_EDIT = 0.5  # seconds; a shorter wait had no person in it


class FileHistory:
    """Its methods block, and do nothing if no record is kept."""

    def __init__(
        self, log: Log, repl: Repl, workspace: Workspace | None, *, read_only: bool
    ) -> None:
        self.user_edits: dict[str, str] = {}  # the newest, as the dict states them
        self._log, self._repl, self._workspace = log, repl, workspace
        self._store = log.folder.blob_store()
        self._room = _READ_ONLY_ROOM if read_only else self._store.limit // 4
        self._scanner: Scanner | None = None
        self._unrecorded: FilesFound | None = None
        self._background: threading.Thread | None = None
        self._lock = threading.RLock()
        self._is_open = self._has_older_jobs = False
        self._waits: list[float] = []  # when each began
        # If the host died in a turn, the last cell's changes may not have been recorded.
        self._in_doubt = log.transcript.in_turn and log.transcript.last_cell is not None

    @property
    def tree(self) -> Tree | None:
        """As it was last seen."""
        return dict(self._scanner.tree) if self._scanner else None

    def open(self) -> None:
        """Take up the stored record, or start a new one."""
        if self._is_open or not self._workspace:
            return
        self._is_open, root, log = True, str(self._workspace.root), self._log
        recorded = log.transcript.files
        if log.transcript.frozen and not (recorded and isinstance(recorded[0], FilesFound)):
            recorded = since_found(record.event for record in log.folder.lineage())  # a handoff
        is_ours = recorded and isinstance(recorded[0], FilesFound) and recorded[0].root == root
        tree = tree_of(recorded, self._store) if is_ours else None
        keep = functools.partial(packed, put=log.put_blob)
        self._scanner = Scanner(root, tree or {}, keep, self._room)
        if tree is None:
            self._in_background(self._copy_all)

    def before_turn(self, place: Place, *, thorough: bool = False) -> None:
        """Record what has changed between turns. A job that ran meanwhile makes that doubtful."""
        was_open = self._is_open
        self.open()
        if not was_open and self._background:  # there is nothing to compare with yet
            return
        with self._lock:
            self._join()
            if not self._scanner:
                return
            blobs = {state.blob for state in self._scanner.tree.values() if state.blob}
            lost = {blob for blob in blobs if not self._store.renew([blob])}
            self._scanner.forget_contents(lost)
            in_doubt = self._repl.jobs.take_activity() or self._in_doubt
            self._has_older_jobs = bool(self._repl.jobs.running())
            self._look(place, "unknown" if in_doubt else "user", thorough=thorough or bool(lost))

    def before_cells(self, place: Place) -> None:
        """Record what changed while the model thought. A job of this turn makes it the agent's."""
        self.open()
        with self._lock:
            self._join()
            of_jobs: Who = "unknown" if self._has_older_jobs else "agent"
            self._look(place, of_jobs if self._repl.jobs.take_activity() else "user")

    def after_cells(self, place: Place) -> None:
        """Returns at once. `wait` waits for it."""
        is_long = any(time.monotonic() - began > _TIME_FOR_AN_EDIT for began in self._waits)
        if self._scanner:
            self._in_background(lambda: self._look(place, "unknown" if is_long else "agent"))

    @contextlib.asynccontextmanager
    async def while_waiting(self, place: Place) -> AsyncIterator[None]:
        """For a cell that waits on the user, or on a child in a copy. An edit may be anyone's."""

        def look() -> None:
            self.after_cells(place)
            self.wait()

        if self._scanner:
            await in_thread(look)
        self._waits.append(began := time.monotonic())
        try:
            yield
        finally:
            if time.monotonic() - began > _TIME_FOR_AN_EDIT:
                self.after_cells(place)
            self._waits.remove(began)
        if self._background:
            await in_thread(self.wait)

    def wait(self) -> None:
        with self._lock:
            self._join()

    def of_turn(self, turn: int) -> list[FileChange]:
        """All that the agent has changed in this turn, which is the newest."""
        changed = (e for e in reversed(self._log.transcript.files) if isinstance(e, FilesChanged))
        events = [*itertools.takewhile(lambda event: event.place.turn >= turn, changed)][::-1]
        return net_file_changes(c for event in events if event.by == "agent" for c in event.changes)

    def make(self, changes: Sequence[FileChange]) -> dict[str, str]:
        """Make changes that the store has the contents for. Gives those that failed, and why."""
        if not changes or not self._workspace:
            return {}
        return self._workspace.apply(changes, Contents(self._store).of)

    def finish_undo(self, place: Place, changes: Sequence[FileChange]) -> dict[str, str]:
        """Make an undo's changes, and record that it is over. After a crash, some are made already.

        Gives the paths that failed, each with why.
        """
        self.open()
        with self._lock:
            is_new = self._unrecorded is not None or self._background is not None
            self._join()
            found, tree = self._scan(), self.tree or {}
            # A crash may fall between removing a folder and writing the file that replaces it.
            due = {
                c.path: c for c in changes if not is_new and tree.get(c.path) in (c.before, None)
            }
            made = {c.path for c in changes if not is_new and tree.get(c.path) == c.after}
            failed = self.make(
                [FileChange(p, tree.get(p), due[p].after) for p in due if p not in made]
            )
            found, ours = net_file_changes([*found, *self._scan()]), made | due.keys()
            self._record(place, "user", [change for change in found if change.path not in ours])
            self._log.record(FilesChanged(place, "undo", (*(c for c in found if c.path in ours),)))
        return {c.path: "it has changed meanwhile" for c in changes if c.path not in ours} | failed

    def close(self) -> None:
        """The first copy of a large workspace is given up, since no cell has needed it."""
        if scanner := self._scanner:
            if self._background:
                self._background.join(_CLOSING_SECONDS)
            scanner.stop.set()
            with ignoring(JournalError):
                self.wait()
            scanner.close()

    def _in_background(self, work: Callable[[], None]) -> None:
        def quietly() -> None:
            with ignoring(JournalError):  # the turn's next record will meet the same fault
                work()

        with self._lock:
            self._join()
            self._background = threading.Thread(target=quietly, name="addenda-files", daemon=True)
            self._background.start()

    def _join(self) -> None:
        """The first copy is recorded only here, so that its event has a fixed place in a turn."""
        if self._background:
            self._background.join()
        found, self._background, self._unrecorded = self._unrecorded, None, None
        if found:
            self._log.record(found)

    def _copy_all(self) -> None:
        assert self._workspace
        self._scan()
        self._scan()  # which asks for the kernel's hints, if the first found the workspace large
        if self._scanner:
            listing = self._log.put_blob(listing_of(self._scanner.tree))
            self._unrecorded = FilesFound(str(self._workspace.root), listing)
        self._in_doubt = False

    def _look(self, place: Place, by: Who, *, thorough: bool = False) -> None:
        self._record(place, by, self._scan(thorough=thorough))
        self._in_doubt = False

    def _scan(self, *, thorough: bool = False) -> list[FileChange]:
        if not (scanner := self._scanner) or not self._workspace:
            return []
        try:
            return scanner.scan(thorough=thorough)
        except ScanGivenUp as why:
            self._scanner = None
            scanner.close()
            if not scanner.stop.is_set():
                self._unrecorded = FilesFound(str(self._workspace.root))
                self._log.warn(f"changes to the workspace cannot be undone, since {why}")
            return []

    def _record(self, place: Place, by: Who, changes: list[FileChange]) -> None:
        if changes:
            self._log.record(FilesChanged(place, by, tuple(changes)))
        for change in worth_showing(changes)[:_MOST_USER_EDITS] if by == "user" else ():
            self.user_edits.pop(change.path, None)
            self.user_edits[change.path] = f"{change.kind} before {place}"
        self.user_edits = dict(list(self.user_edits.items())[-_MOST_USER_EDITS:])
