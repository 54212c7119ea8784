"""The record of a workspace's files: what each step changed, and what the user changed between.

Work that may write runs inside `FileRecord.recording`. The sandbox's ledgers say what the agent
changed, and hold the old bytes. Whatever else a look at the workspace finds is the user's.

Where programs can write with no warden to see it, the workspace is cloned or copied instead.
What then changes during the agent's work may be anyone's, and is a conflict for an undo.

The first look, and each one after a model's cell, are made in a thread while the model thinks.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from pathlib import Path

from addenda._util.aio import Stop, in_thread, started_thread, to_the_end
from addenda._util.git import folders_from_repository, linked_repository
from addenda._util.log import ignoring
from addenda._util.text import decode_text
from addenda.context._files import (
    FileChange,
    FileState,
    Tree,
    net_file_changes,
    worth_showing,
)
from addenda.context._messages import Place
from addenda.errors import AddendaError, JournalError
from addenda.events import FilesChanged, FilesFound
from addenda.journal._log import Log
from addenda.sandbox._access._access import Access
from addenda.sandbox._host._writes import Ledgers
from addenda.sandbox._protocol import Recording
from addenda.sandbox._repl import Repl
from addenda.sandbox._secrets._finding import is_named_as_secret
from addenda.sandbox._writes._ledger import Write, ended_ledgers, read_ledger, remove_ledger
from addenda.workspace._clones import Clones
from addenda.workspace._restoring import PiecesOf
from addenda.workspace._scanning import Privacy, ScanGivenUp, Scanner
from addenda.workspace._trees import (
    Contents,
    Packer,
    blobs_of,
    changes_of,
    inode_of,
    is_record_of,
    listing_of,
    since_found,
    tree_of,
)
from addenda.workspace._workspace import Workspace
from addenda.workspace._writes import Who, event_of, store_writes

_ROOM_FOR_REPLAY = 32 << 20  # for the files that cells only read
_MOST_USER_EDITS = 8
_MOST_MENDED_BYTES = 1 << 20
_CLOSING_SECONDS = 1


def new_ledgers(log: Log, access: Access, *, is_kept: bool) -> Ledgers:
    """The ledgers for a session's sandbox. They keep nothing unless the record `is_kept`."""
    if not (root := access.workspace) or not is_kept or not log.store.limit:
        return Ledgers()
    top, folder = folders_from_repository(root)[0], log.store.scratch(log.id)
    git = linked_repository(top, access.is_untrusted) or (top / ".git" if top != root else None)
    return Ledgers(
        Recording(str(root), str(folder), log.store.limit // 2, str(git) if git else None)
    )


class FileRecord:
    """Keeps the record in the session's journal and blobs.

    It does nothing without a workspace, or unless it `is_kept`. Its sync methods may block.
    """

    def __init__(self, log: Log, repl: Repl, workspace: Workspace | None, *, is_kept: bool) -> None:
        self.user_edits: dict[str, str] = {}  # the newest edits, as the dict states them
        self.root = workspace.root if workspace else None
        self._root, self.log, self._store = str(self.root), log, log.store
        self._repl, self._ledgers = repl, repl.writes.ledgers
        self._workspace = workspace if is_kept and self._ledgers.recording else None
        self.is_kept = self._workspace is not None
        if workspace and not self._workspace and log.transcript.files:  # an undo must know of it
            log.record(FilesFound(self._root))
        self._scanner: Scanner | None = None
        self._unrecorded: FilesFound | None = None
        self._background: threading.Thread | None = None
        self._lock = threading.RLock()
        self._is_open = self._knows_writes = False
        self._room = self._store.limit // 2  # for the old bytes of this turn
        self._blobs: set[str] = set()
        # If the host died in a turn, a look cannot tell who changed what since.
        self._in_doubt = log.transcript.in_turn and log.transcript.last_cell is not None
        self._clones: Clones | None = None
        # Whether the agent is at work, and whether it has been since the clones were last compared.
        self._is_working, self._has_worked = False, self._in_doubt

    # Recording

    async def look(self) -> None:
        """Between turns, record what has changed. The first call starts the first look."""
        if self._workspace:
            self._room = self._store.limit // 2
            await in_thread(lambda: self._look_before(Place(self.log.transcript.turn + 1)))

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
        if self._workspace:
            await in_thread(lambda: self._be_ready(place, looks=in_a_reply and place.cell == 1))
        self._is_working = self._has_worked = True
        try:
            yield
        finally:
            self._is_working = False
            self._look_after(place)
            if self._workspace and not in_a_reply:
                await to_the_end(self._wait, stop or own_stop)
                own_stop.raise_if_set()

    # Reading the record

    def tree_now(self, cell: Place | None) -> Tree | None:
        """Record the workspace, in the running `cell` or between turns, and return its files."""
        if cell:
            self._look_after(cell)
        else:
            self._look_before(self.log.transcript.next_cell)
        self._wait()
        return dict(self._scanner.tree) if self._scanner else None

    def of_turn(self, turn: int) -> list[FileChange]:
        """All that the agent has changed in this turn, which is the newest, or may have."""
        if (last_cell := self.log.transcript.last_cell) and last_cell.place.turn == turn:
            with self._lock, ignoring(JournalError):
                self._join()
                self._take_writes(last_cell.place)  # of threads and jobs, since that cell
        changed = (e for e in reversed(self.log.transcript.files) if isinstance(e, FilesChanged))
        events = [*itertools.takewhile(lambda event: event.place.turn >= turn, changed)][::-1]
        ours = (e for e in events if e.by in ("agent", "unknown") and e.place.step)
        return net_file_changes(change for event in ours for change in event.changes)

    def look_closely(self) -> Tree | None:
        """Before an undo: record the workspace without the kernel's hints, and return its files."""
        self._look_before(self.log.transcript.next_cell, thorough=True)
        self._wait()
        return self._scanner.tree if self._scanner else None

    # Adding to the record

    def make(self, changes: Sequence[FileChange], pieces_of: PiecesOf) -> dict[str, str]:
        """Make changes as a tool of the agent's would. Returns the failures, and why."""
        return self._workspace.apply(changes, pieces_of) if changes and self._workspace else {}

    def record_undo(self, place: Place, made: Sequence[FileChange]) -> FilesChanged:
        """Record the changes that an undo has made, which also says that it is over."""
        with self._lock:
            self._open()
            self._join()
            if self._clones:
                self._clones.catch_up([change.path for change in made])
            return self._record_known(place, "undo", made)

    def close(self) -> None:
        """End the sandbox, and record its last writes. An unfinished first look is given up."""
        if scanner := self._scanner:
            if background := self._background:
                background.join(_CLOSING_SECONDS)
            scanner.stop.set()
        with self._lock, ignoring(JournalError):
            self._join()
            self._repl.close()
            self._take_writes(self.log.transcript.next_cell)
            if self._clones:
                self._clones.close()
        if scanner:
            scanner.close()

    # Looking

    def _open(self) -> None:
        """Open the record, once. If the sandbox or the store fails, the next call starts afresh."""
        if self._is_open or not self._workspace:
            return
        self._knows_writes = self._workspace.knows_writes
        self._is_open = True
        try:
            self._take_up_stored_record()
        except BaseException:
            self._is_open, self._scanner, self._clones = False, None, None
            raise

    def _take_up_stored_record(self) -> None:
        """Go on from the journal's record of this workspace. If it has none, start a first look."""
        log = self.log
        recorded = log.transcript.files
        if log.transcript.frozen and not (recorded and isinstance(recorded[0], FilesFound)):
            recorded = since_found(record.event for record in log.stored_records())  # a handoff
        found = recorded[0] if recorded and isinstance(recorded[0], FilesFound) else None
        is_ours = found and (found.root, found.knows_writes) == (self._root, self._knows_writes)
        tree = tree_of(recorded, self._store) if is_ours else None
        room = _ROOM_FOR_REPLAY if self._knows_writes else self._store.limit // 4
        copies_all = not self._knows_writes
        self._scanner = Scanner(self._root, tree or {}, self.packer, room, copies_all=copies_all)
        if self._repl.backend.is_recorded_by_clones and (recording := self._ledgers.recording):
            self._clones = Clones(self._root, Path(recording.folder, "clones"), recording.room)
        if found and is_record_of(found, self._root):  # what the last host had no time to record
            folders = map(self._store.scratch, [log.id, *log.stored.former_ids()])
            left = [ledger for folder in folders for ledger in ended_ledgers(folder, wait=True)]
            self._record_ledgers(log.transcript.next_cell, left)
        self._remember_secrets(recorded)
        if tree is None:
            self._in_background(self._look_at_all)

    def _remember_secrets(self, events: Iterable[FilesFound | FilesChanged]) -> None:
        """Know the secrets that the agent has moved or removed, since copies may be left."""
        contents = Contents(self._store)
        for event in events:
            if isinstance(event, FilesChanged) and any(map(_is_of_secret_file, event.changes)):
                for change in filter(_is_of_secret_file, changes_of(event, self._store)[0]):
                    if (old := change.before) and old.blob and old.size <= _MOST_MENDED_BYTES:
                        with ignoring(OSError):
                            text = decode_text(b"".join(contents.pieces(old)))
                            self._repl.secrets.remember(change.path, text)

    def _be_ready(self, place: Place, *, looks: bool) -> None:
        if looks:
            self._look_before(place)
        self._wait()
        if self._clones:
            self._clones.require_all()

    def _look_before(self, place: Place, *, thorough: bool = False) -> None:
        """Record what has changed since the agent last worked."""
        with self._lock:  # a cancelled turn leaves this running, beside the next turn or `close`
            was_open = self._is_open
            self._open()
            if not was_open and self._background:  # there is nothing to compare with yet
                return
            self._join()
            in_doubt = self._repl.jobs.take_activity() or self._in_doubt
            if self._scanner and not self._knows_writes and not place.step:
                blobs = blobs_of(self._scanner.tree.values())
                lost = {blob for blob in blobs if not self._store.renew([blob])}
                self._scanner.forget_contents(lost)
                thorough |= bool(lost)
            last_place = self.log.transcript.next_cell
            self._look(place, last_place, in_doubt=in_doubt, thorough=thorough)

    def _look_after(self, place: Place) -> None:
        """Start recording what the agent's work has changed, and return at once."""
        if self._is_open:
            self._in_background(lambda: self._look(place, place, in_doubt=True, after_work=True))

    def _look(
        self,
        place: Place,
        agents_place: Place,
        *,
        in_doubt: bool,
        thorough: bool = False,
        after_work: bool = False,
    ) -> None:
        """Record the agent's changes at `agents_place`, and then all others at `place`.

        `in_doubt` says that the agent may have made the others too, if no warden saw its writes.
        """
        self._take_writes(agents_place, after_work=after_work)
        found = self._scan(thorough=thorough)
        ours = self._take_writes(agents_place, seen=True) if found else set()  # of a running job
        others = tuple(change for change in found if change.path not in ours)
        if others and in_doubt and not self._knows_writes:
            self._record_found(agents_place, "unknown", others)
        elif others and after_work and place.step:  # they may be newer than this step's cell
            self._record_users(place, others, told_before=Place(place.turn, place.step + 1))
        elif others:
            self._record_users(place, others)
        if self._scanner and (read := self._scanner.keep_read(by_cells=after_work)):
            self.log.record(FilesChanged(place, "agent", read=self.log.put_blob(listing_of(read))))
        self._in_doubt = False

    def _look_at_all(self) -> None:
        self._scan()
        if self._scanner:
            tree = self._scanner.tree
            private = blobs_of(state for state in tree.values() if state.is_private)
            listing = self.log.put_blob(listing_of(tree))
            self._found(listing, (*private,))
        self._in_doubt = False

    def _found(self, listing: str | None, private: tuple[str, ...] = ()) -> None:
        inode = inode_of(self._root)
        self._unrecorded = FilesFound(self._root, listing, self._knows_writes, private, inode)

    def _scan(self, *, thorough: bool = False) -> list[FileChange]:
        if not (scanner := self._scanner):
            return []
        self._repl.secrets.refresh()
        try:
            return scanner.scan(thorough=thorough)
        except ScanGivenUp as why:
            self._scanner = None
            scanner.close()
            if not scanner.stop.is_set():
                self._found(None)
                if not self._knows_writes:
                    self.log.warn(f"changes to the workspace cannot be undone, since {why}")
            return []

    def _take_writes(
        self, place: Place, *, seen: bool = False, after_work: bool = False
    ) -> set[str]:
        """End the sandbox's ledgers, and record them. Returns the paths that they name.

        If the user has used a published port, a server may have written their data. So all that
        was written between cells is then in doubt, and what a job wrote during a cell.
        """
        if not self._is_open or not (recording := self._ledgers.recording):
            return set()
        self._ledgers.end(self._room)
        was_visited = self._repl.ports.was_visited(forget=not after_work)

        def is_for_a_visitor(write: Write) -> bool:
            return was_visited and (write.is_by_a_job or not after_work)

        ledgers = ended_ledgers(Path(recording.folder))
        return self._record_ledgers(place, ledgers, is_for_a_visitor, seen=seen)

    def _record_ledgers(
        self,
        place: Place,
        ledgers: list[Path],
        is_for_a_visitor: Callable[[Write], bool] = lambda _: False,
        *,
        seen: bool = False,
    ) -> set[str]:
        found = [write for ledger in ledgers for write in read_ledger(ledger)]
        if clones := self._clones:
            has_worked = self._has_worked
            self._has_worked = self._is_working or self._repl.works_between_cells
            if has_worked or found:
                found = clones.complete(found, self._room)
            else:  # whatever has changed is the user's, which a scan will say
                clones.catch_up()
        if not (found or ledgers) or not self._workspace:
            return set()
        self._repl.secrets.refresh()
        writes = store_writes(self._root, found, self.packer, self.privacy())
        in_doubt = {change.path for who, change in writes if who == "unknown"}
        in_doubt |= {write.path for write in found if is_for_a_visitor(write)}
        for who in ("agent", "unknown"):
            if changes := [c for _, c in writes if (c.path in in_doubt) == (who == "unknown")]:
                self._record_known(place, who, changes, seen=seen)
        for old in filter(None, (change.before for _, change in writes)):
            self._charge(old)
        self.log.flush()  # until a database has the record, the ledgers are the only one
        for ledger in ledgers:
            remove_ledger(ledger)
        if clones:
            if aside := clones.set_aside(found):
                self.log.warn(f"some old files are too large for an undo, and were put in {aside}")
            clones.catch_up([write.path for write in found])
        if self._put_secrets_back(change for _, change in writes):
            self._has_worked = True
            self._take_writes(place, seen=seen, after_work=True)
        return {change.path for _, change in writes}

    def _put_secrets_back(self, changes: Iterable[FileChange]) -> bool:
        """Mend the files in which a placeholder was written over its secret. Returns if any was."""
        assert self._workspace
        contents, mended = Contents(self._store), False
        for change in changes if self._repl.secrets else ():
            before, after = change.before, change.after
            if not after or after.kind != "file" or after.size > _MOST_MENDED_BYTES:
                continue
            held = before and before.is_private and before.size <= _MOST_MENDED_BYTES
            if held or _is_of_secret_file(change):
                with ignoring(OSError, RuntimeError, AddendaError):
                    old = b"".join(contents.pieces(before)) if before and held else b""
                    mended |= self._workspace.put_secrets_back(change.path, old)
        return mended

    def _record_known(
        self, place: Place, by: Who, changes: Sequence[FileChange], *, seen: bool = False
    ) -> FilesChanged:
        """Record changes that no scan had to find, unless one has `seen` them already."""
        event = event_of(place, by, changes, self.privacy(), self.packer)
        if scanner := self._scanner:
            missed = [change for change in map(scanner.follow, event.changes) if change]
            if missed and by != "undo" and not seen:
                self._record_users(place, tuple(missed))
        self.log.record(event)
        return event

    def _record_found(self, place: Place, by: Who, changes: Sequence[FileChange]) -> None:
        self.log.record(event_of(place, by, changes, None, self.packer))

    def _record_users(
        self, place: Place, changes: Sequence[FileChange], told_before: Place | None = None
    ) -> None:
        assert self._workspace
        self._record_found(place, "user", changes)
        for change in filter(_is_of_secret_file, changes):
            self._repl.secrets.note_file(f"{self._root}/{change.path}")
        self._workspace.note_stale(c.path for c in changes if c.before and not c.before.left_out)
        for change in worth_showing(changes)[:_MOST_USER_EDITS]:
            self.user_edits.pop(change.path, None)
            self.user_edits[change.path] = f"{change.kind} before {told_before or place}"
        self.user_edits = dict(list(self.user_edits.items())[-_MOST_USER_EDITS:])

    # Storing

    @functools.cached_property
    def packer(self) -> Packer:
        return Packer(self.log.put_blob, self._store.limit, self._repl.secrets.are_in)

    def privacy(self) -> Privacy:
        return Privacy(self._root, self._scanner.tree if self._scanner else {})

    def _charge(self, old: FileState) -> None:
        """Take a file's old bytes from the turn's room, less the pieces that are stored already."""
        pieces = {old.blob, *old.more}
        share = len(pieces - self._blobs) / len(pieces) if old.more else bool(old.blob)
        self._room = max(self._room - int(old.size * share), 0)
        self._blobs |= pieces

    # The thread

    def _wait(self) -> None:
        with self._lock:
            self._join()

    def _in_background(self, work: Callable[[], None]) -> None:
        def quietly() -> None:
            with ignoring(JournalError, OSError):  # the turn's next record will meet the same fault
                work()

        with self._lock:
            self._join()
            self._background = started_thread("addenda-files", quietly)

    def _join(self) -> None:
        """Wait for the thread. A first look is recorded here, so its event has a fixed place."""
        if self._background:
            self._background.join()
        self._background = None
        if self._unrecorded:
            self.log.record(self._unrecorded)
            self._unrecorded = None  # only now, since no undo works without that event


def _is_of_secret_file(change: FileChange) -> bool:
    return is_named_as_secret(os.path.basename(change.path))
