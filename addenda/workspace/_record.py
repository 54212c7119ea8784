"""The record of a workspace's files: what each step changed, and what the user changed between.

Work that may write runs inside `FileRecord.recording`, which looks at the workspace twice. What has
changed before the work is the user's, and what has changed after it is the agent's. The first copy,
and each look after a model's cell, are made in a thread while the model thinks.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Literal

from attrs import evolve

from addenda._util import clock
from addenda._util.aio import Stop, in_thread, to_the_end
from addenda._util.log import ignoring
from addenda.context._files import FileChange, Tree, is_bytecode, net_file_changes, worth_showing
from addenda.context._messages import Place
from addenda.errors import JournalError
from addenda.events import CellStarted, FilesChanged, FilesFound
from addenda.journal._log import Log
from addenda.journal._snapshots import Snapshot
from addenda.sandbox._host._programs import Jobs
from addenda.workspace._restoring import FilePlan, plan_taking_back
from addenda.workspace._scanning import ScanGivenUp, Scanner, touched_folders
from addenda.workspace._trees import Contents, listing_of, packed, since_found, tree_of
from addenda.workspace._workspace import Workspace

Who = Literal["agent", "user", "unknown"]

_READ_ONLY_ROOM = 5 << 20  # nothing can need an undo, so this is only for replay
_MOST_USER_EDITS = 8
_CLOSING_SECONDS = 1
_CLOCK_SLACK = 0.005  # a file's times come from a coarser clock than the journal's
_TIME_FOR_AN_EDIT = 0.5  # seconds; a shorter wait had no person in it


class FileRecord:
    """Keeps the record in the session's journal and blobs.

    It does nothing without a workspace, or unless it `is_kept`. Its sync methods may block.
    """

    def __init__(
        self, log: Log, jobs: Jobs, workspace: Workspace | None, *, is_kept: bool, read_only: bool
    ) -> None:
        self.user_edits: dict[str, str] = {}  # the newest edits, as the dict states them
        self.root = workspace.root if workspace else None
        self._log, self._jobs, self._store = log, jobs, log.store
        self._workspace = workspace if is_kept else None
        if workspace and not is_kept and log.transcript.files:  # so that an undo knows of the gap
            log.record(FilesFound(str(workspace.root)))
        self._room = _READ_ONLY_ROOM if read_only else self._store.limit // 4
        self._scanner: Scanner | None = None
        self._unrecorded: FilesFound | None = None
        self._background: threading.Thread | None = None
        self._lock = threading.RLock()
        self._is_open = self._has_older_jobs = False
        self._waits: list[float] = []  # when each open pause began
        # If the host died in a turn, the last cell's changes may not have been recorded.
        self._in_doubt = log.transcript.in_turn and log.transcript.last_cell is not None

    def go_on_with_edits(self, stated: dict[str, str]) -> None:
        """Take over the user's edits that a resumed session's dict states."""
        self.user_edits = stated

    # Recording

    async def look(self) -> None:
        """Between turns, record what the user has changed. The first call starts the first copy."""
        if self._workspace:
            await in_thread(lambda: self._look_between_turns(Place(self._log.transcript.turn + 1)))

    @contextlib.asynccontextmanager
    async def recording(
        self, place: Place, stop: Stop | None = None, *, in_a_reply: bool = False
    ) -> AsyncIterator[None]:
        """Record what the body changes in the workspace as the agent's work at `place`.

        A cell `in_a_reply` does not wait for that, since the model is about to think. Other work
        does, and a cancellation meanwhile sets `stop`, or else is raised afterwards.
        """
        own_stop = Stop()
        if self._workspace and not in_a_reply:
            await self.look()
            await in_thread(self._wait)
        elif self._workspace and place.cell == 1:  # no edit fits between the cells of one reply
            await in_thread(lambda: self._look_in_a_turn(place))
        try:
            yield
        finally:
            self._look_after(place)
            if self._workspace and not in_a_reply:
                await to_the_end(self._wait, stop or own_stop)
                own_stop.raise_if_set()

    @contextlib.asynccontextmanager
    async def while_waiting(self, place: Place) -> AsyncIterator[None]:
        """Mark a pause in a recording, in which an edit may be anyone's.

        A cell pauses when it waits for the user, or for a child that works in a copy.
        """
        if self._scanner:
            await in_thread(lambda: self.tree_now(place))
        self._waits.append(began := clock.monotonic())
        try:
            yield
        finally:
            if clock.monotonic() - began > _TIME_FOR_AN_EDIT:
                self._look_after(place)
            self._waits.remove(began)
        if self._background:
            await in_thread(self._wait)

    # Reading the record

    def tree_now(self, cell: Place | None, *, thorough: bool = False) -> Tree | None:
        """Record the workspace, in the running `cell` or between turns, and return its files."""
        if cell:
            self._look_after(cell)
        else:
            self._look_between_turns(self._log.transcript.next_cell, thorough=thorough)
        self._wait()
        return self._tree

    def of_turn(self, turn: int) -> list[FileChange]:
        """All that the agent has changed in this turn, which is the newest."""
        if (last_cell := self._log.transcript.last_cell) and last_cell.place.turn == turn:
            self._wait()
        changed = (e for e in reversed(self._log.transcript.files) if isinstance(e, FilesChanged))
        events = [*itertools.takewhile(lambda event: event.place.turn >= turn, changed)][::-1]
        return net_file_changes(c for event in events if event.by == "agent" for c in event.changes)

    # Putting files back

    def plan_undo(self, snapshot: Snapshot, *, force: bool) -> FilePlan:
        """Plan the changes that take back what the agent has done since the snapshot's place.

        Only the newest record of the workspace counts, since an older one may be of another folder.
        """
        # This comes first, so that the snapshot's records, which are read lazily, include it.
        tree = self.tree_now(None, thorough=True)
        since = [record.event for record in snapshot.later]
        found = max((n for n, e in enumerate(since) if isinstance(e, FilesFound)), default=0)
        changed = [e for e in since[found:] if isinstance(e, FilesChanged) and tree is not None]
        is_there = functools.cache(lambda blob: self._store.renew([blob]))
        plan = plan_taking_back(changed, lambda state: not is_there(state.blob), force=force)
        unkept = {path: why for path, why in plan.unkept.items() if not is_bytecode(path)}
        unrecorded = since if tree is None else since[:found]
        if self.root and any(isinstance(event, CellStarted) for event in unrecorded):
            unkept["any files that cells changed"] = "no record of this workspace was kept then"
        if self.root and tree and any(isinstance(event, CellStarted) for event in since):
            began = snapshot.later[0].time + _CLOCK_SLACK
            unkept = touched_folders(str(self.root), tree, began) | unkept
        return evolve(plan, unkept=unkept)

    def make(self, changes: Sequence[FileChange]) -> dict[str, str]:
        """Make changes that the store has the contents for. Returns the failures, and why."""
        if not changes or not self._workspace:
            return {}
        return self._workspace.apply(changes, Contents(self._store).of)

    def finish_undo(self, place: Place, changes: Sequence[FileChange]) -> dict[str, str]:
        """Make an undo's changes, and record that it is over. After a crash, some are made already.

        Returns the paths that failed, each with why.
        """
        self._open()
        with self._lock:
            is_new = self._unrecorded is not None or self._background is not None
            self._join()
            found, tree = self._scan(), self._tree or {}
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
        """End the record. An unfinished first copy is given up, since no cell has needed it."""
        if scanner := self._scanner:
            if self._background:
                self._background.join(_CLOSING_SECONDS)
            scanner.stop.set()
            with ignoring(JournalError):
                self._wait()
            scanner.close()

    @property
    def _tree(self) -> Tree | None:
        return dict(self._scanner.tree) if self._scanner else None

    def _open(self) -> None:
        """Take up the stored record, or start a new one."""
        if self._is_open or not self._workspace:
            return
        self._is_open, root, log = True, str(self._workspace.root), self._log
        recorded = log.transcript.files
        if log.transcript.frozen and not (recorded and isinstance(recorded[0], FilesFound)):
            recorded = since_found(record.event for record in log.stored_records())  # a handoff
        is_ours = recorded and isinstance(recorded[0], FilesFound) and recorded[0].root == root
        tree = tree_of(recorded, self._store) if is_ours else None
        keep = functools.partial(packed, put=log.put_blob)
        self._scanner = Scanner(root, tree or {}, keep, self._room)
        if tree is None:
            self._in_background(self._copy_all)

    def _look_between_turns(self, place: Place, *, thorough: bool = False) -> None:
        """Record what has changed between turns. A job that ran meanwhile makes that doubtful."""
        was_open = self._is_open
        self._open()
        if not was_open and self._background:  # there is nothing to compare with yet
            return
        with self._lock:
            self._join()
            if not self._scanner:
                return
            blobs = {state.blob for state in self._scanner.tree.values() if state.blob}
            lost = {blob for blob in blobs if not self._store.renew([blob])}
            self._scanner.forget_contents(lost)
            in_doubt = self._jobs.take_activity() or self._in_doubt
            self._has_older_jobs = bool(self._jobs.running())
            self._look(place, "unknown" if in_doubt else "user", thorough=thorough or bool(lost))

    def _look_in_a_turn(self, place: Place) -> None:
        """Record what changed while the model thought. A job of this turn makes it the agent's."""
        self._open()
        with self._lock:
            self._join()
            of_jobs: Who = "unknown" if self._has_older_jobs else "agent"
            self._look(place, of_jobs if self._jobs.take_activity() else "user")

    def _look_after(self, place: Place) -> None:
        """Start recording what the agent's work has changed, and return at once."""
        is_long = any(clock.monotonic() - began > _TIME_FOR_AN_EDIT for began in self._waits)
        if self._scanner:
            self._in_background(lambda: self._look(place, "unknown" if is_long else "agent"))

    def _wait(self) -> None:
        with self._lock:
            self._join()

    def _in_background(self, work: Callable[[], None]) -> None:
        def quietly() -> None:
            with ignoring(JournalError):  # the turn's next record will meet the same fault
                work()

        with self._lock:
            self._join()
            self._background = threading.Thread(target=quietly, name="addenda-files", daemon=True)
            self._background.start()

    def _join(self) -> None:
        """Wait for the thread. A first copy is recorded here, so its event has a fixed place."""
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
        if not changes:
            return
        self._log.record(FilesChanged(place, by, tuple(changes)))
        for change in worth_showing(changes)[:_MOST_USER_EDITS] if by == "user" else ():
            self.user_edits.pop(change.path, None)
            self.user_edits[change.path] = f"{change.kind} before {place}"
        self.user_edits = dict(list(self.user_edits.items())[-_MOST_USER_EDITS:])
