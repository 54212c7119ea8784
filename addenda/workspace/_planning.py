"""Planning an undo: which of the agent's changes to the files can be taken back.

Nobody else's changes need be on record. If a path was not as the agent had left it, either when
the agent next changed it or now, then someone else has written there, and that is a conflict.
"""

import collections
import os
import re
import stat
import struct
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from attrs import evolve, frozen

from addenda._util.files import opened_folder
from addenda._util.git import located
from addenda._util.log import ignoring
from addenda._util.metadata import metadata_beneath
from addenda.context._files import (
    SAME_BYTES,
    FileChange,
    FileState,
    is_bytecode,
    is_folder,
    is_same,
)
from addenda.sandbox._writes._open_files import has_writers
from addenda.workspace._trees import Contents, hashed, live_source, opened_file, state_now

_LOST = "no longer in the blob store"
_PERHAPS_RENAMED = "perhaps all that is left of a file that cannot come back; --force deletes it"
_PARTLY = "it goes back to your own edit, which was made on top of the agent's earlier ones"
_UNREAD = "unreadable"

_GIT_FOLDER = re.compile(r"(?:.*?/)??[^/]*\.git(?=/|$)")
_GIT_OBJECT = re.compile(r"\.git/(?:.*/)?objects(?:/|$)")
_BRANCH = re.compile(r"\.git/refs/heads/")
_DATABASE_PART = re.compile(r"-(?:wal|shm|journal)$")
_INDEX_ENTRY = struct.Struct("!24xI12x20sH")  # its mode, its hash and its flags


@frozen
class Batch:
    """The changes of one record. They are `in_doubt` if someone else may have had a part."""

    changes: Sequence[FileChange]
    in_doubt: bool


@frozen
class FilePlan:
    """What an undo will do to the files, and what it will not."""

    changes: list[FileChange]
    # The paths that someone else has changed too. They are among `changes` only by force.
    conflicts: list[str]
    unkept: dict[str, str]  # those that cannot be put back, each with why


@frozen
class _Run:
    """Changes to one path, each of which began where the last ended."""

    changes: tuple[FileChange, ...]
    in_doubt: bool

    @property
    def ends(self) -> tuple[FileState | None, FileState | None]:
        return self.changes[0].before, self.changes[-1].after

    @property
    def comes_to_nothing(self) -> bool:
        """Whether it surely ends as it began. Size and time would not show that."""
        only_modes = all(c.before and c.before.left_out == SAME_BYTES for c in self.changes)
        first, last = self.ends
        return first == last or bool(only_modes and first and last and first.mode == last.mode)


class Planner:
    """Plans how to take back changes under `root` that were made after the time `since`.

    `force` overwrites conflicts. `is_kept` says whether a blob is still in the store.
    """

    def __init__(
        self,
        root: str,
        contents: Contents,
        is_kept: Callable[[str], bool],
        since: float,
        *,
        force: bool,
    ) -> None:
        self._root, self._contents, self._is_kept = root, contents, is_kept
        self._since, self._force = int(since * 1e9), force
        self._changes: dict[str, FileChange] = {}
        self._conflicts: set[str] = set()
        self._unkept: dict[str, str] = {}

    def plan(self, batches: Sequence[Batch], *, lacks_removals: bool) -> FilePlan:
        """Make the plan. With `lacks_removals`, files may have gone that are in no batch."""
        histories: dict[str, list[_Run]] = collections.defaultdict(list)
        for batch in batches:
            for change in batch.changes:
                self._extend(histories[change.path], change, batch.in_doubt)
        for path, runs in histories.items():
            self._plan_path(path, runs)
            self._plan_metadata(path, [change for run in runs for change in run.changes])
        self._spare_databases(histories.keys())
        if not self._force:
            self._spare_only_copies(batches, lacks_removals=lacks_removals)
        repositories = collections.defaultdict[str, dict[str, list[_Run]]](dict)
        for path, runs in histories.items():
            if git := _GIT_FOLDER.match(path):
                repositories[git[0]][path] = runs
        for folder, runs_by_path in repositories.items():
            self._spare_commits(folder, runs_by_path)
        self._spare_folders_in_use()
        self._add_missing_folders()
        return FilePlan(
            [self._changes[path] for path in sorted(self._changes)],
            sorted(path for path in self._conflicts if not is_bytecode(path)),
            {path: why for path, why in sorted(self._unkept.items()) if not is_bytecode(path)},
        )

    def _extend(self, runs: list[_Run], change: FileChange, in_doubt: bool) -> None:
        last = runs[-1] if runs else None
        is_sure = last and not last.in_doubt and not in_doubt
        if last and is_sure and self._is_as_left(change.path, last.ends[1], change.before):
            runs[-1] = _Run((*last.changes, change), False)
        else:
            runs.append(_Run((change,), in_doubt))

    def _plan_path(self, path: str, every: list[_Run]) -> None:
        runs: list[_Run] = []
        for run in every:
            # One may end where it began, as with an undo. A crash may have recorded one twice.
            if not run.comes_to_nothing and not (runs and runs[-1].ends == run.ends):
                runs.append(run)
            elif runs and run.in_doubt:  # another writer has had it open, who knows since when
                runs[-1] = evolve(runs[-1], in_doubt=True)
        if not runs:
            return
        now = self._now(path, runs)
        wanted = _taken_back(now, [change for run in runs for change in run.changes])
        if self._brings_back_an_edit(path, runs, now) or is_same(now, wanted):
            return
        is_conflict = len(runs) > 1 or runs[0].in_doubt
        is_conflict = is_conflict or not self._is_as_left(path, runs[0].ends[1], now)
        is_conflict = is_conflict or (bool(now) and _is_being_written(self._root, path))
        has_same_bytes = now and wanted and is_same(evolve(now, mode=wanted.mode), wanted)
        if is_conflict and not self._force:
            if not (is_git_index(path) and all(self._is_as_left(path, *r.ends) for r in runs)):
                self._conflicts.add(path)
        elif now and wanted and now.kind == "file" and has_same_bytes:
            same = now.without_bytes(SAME_BYTES)
            self._changes[path] = FileChange(path, same, evolve(same, mode=wanted.mode))
        elif wanted and self._is_lost(wanted):
            self._unkept[path] = wanted.left_out or _LOST
        else:
            self._changes[path] = FileChange(path, now, wanted)
            if is_conflict:
                self._conflicts.add(path)

    def _plan_metadata(self, path: str, changes: Sequence[FileChange]) -> None:
        """Add the owner and attributes that a path should get to its planned change.

        Those are what the agent first found there, or else what it has now, which a new file in its
        place would lack. If only they are to go back, that is planned as a change of its own.
        """
        found = next((c.before.metadata for c in changes if c.before and c.before.metadata), None)
        left = changes[-1].after.metadata if changes[-1].after else None
        now = metadata_beneath(*located(self._root, path))
        if not found and (not now or now.is_default):
            return
        wanted = now.without_change(found, left) if now and found and left else found
        if planned := self._changes.get(path):
            before, after = planned.before, planned.after
            if not found and before and after and before.kind == after.kind:
                wanted = now
        elif found and wanted != now and changes[0].before and path not in self._conflicts:
            state = state_now(self._root, path, SAME_BYTES)
            before = after = state and state.without_bytes(SAME_BYTES)
        else:
            return
        if before or after:
            before = before and evolve(before, metadata=now)
            self._changes[path] = FileChange(path, before, after and evolve(after, metadata=wanted))

    def _brings_back_an_edit(self, path: str, runs: list[_Run], now: FileState | None) -> bool:
        """Plan to restore someone's edit that the agent has overwritten, if there is such a one."""
        (edit, left), is_plain = runs[-1].ends, not _GIT_FOLDER.match(path)
        if self._force or len(runs) == 1 or runs[-1].in_doubt or not is_plain:
            return False
        if not edit or edit.kind != "file" or self._is_lost(edit) or not is_same(left, now):
            return False
        if is_folder(now) or _is_being_written(self._root, path):
            return False
        self._changes[path], self._unkept[path] = FileChange(path, now, edit), _PARTLY
        return True

    def _now(self, path: str, runs: list[_Run]) -> FileState | None:
        """What is at a path, with its hash if a recorded state of that size has one."""
        now = state_now(self._root, path, _UNREAD)
        sizes = {s.size for s in (runs[0].ends[0], runs[-1].ends[1]) if s and not s.left_out}
        if now and now.left_out == _UNREAD and now.size in sizes:
            return hashed(now, live_source(self._root, path, now))
        return now

    def _is_as_left(self, path: str, left: FileState | None, found: FileState | None) -> bool:
        """Whether nobody changed a path. `git status` rewrites the index, but stages nothing."""
        if is_same(left, found):
            return True
        if left and found and is_git_index(path):
            with ignoring(OSError, struct.error, ValueError):
                return _staged(self._bytes(path, left)) == _staged(self._bytes(path, found))
        return False

    def _bytes(self, path: str, state: FileState) -> bytes:
        live = live_source(self._root, path, state)
        return b"".join(self._contents.pieces(state) if state.blob else live())

    def _is_lost(self, state: FileState) -> bool:
        blobs = (state.blob, *state.more) if state.blob else ()
        return bool(state.left_out) or not all(map(self._is_kept, blobs))

    def _spare_databases(self, ours: Container[str]) -> None:
        """Put a SQLite database back only together with its log, or the two would not fit."""
        for main in {_DATABASE_PART.sub("", path) for path in (*self._changes, *self._conflicts)}:
            parts = {main, *(main + ending for ending in ("-wal", "-shm", "-journal"))}
            logs = (p for p in (f"{main}-wal", f"{main}-journal") if p not in ours)
            is_in_use = any(os.path.lexists(f"{self._root}/{log}") for log in logs)
            if is_in_use or (not self._force and parts & self._conflicts):
                for path in parts & self._changes.keys():
                    del self._changes[path]
                    self._conflicts.add(main)

    def _spare_only_copies(self, batches: Sequence[Batch], *, lacks_removals: bool) -> None:
        """Keep a new file if it may be the moved or packed form of one that does not come back."""
        coming_back = {c.after.content for c in self._changes.values() if c.after}
        staying_away = self._conflicts | self._unkept.keys()
        for batch in batches:
            old = [
                (c.path, c.before) for c in batch.changes if c.before and not is_bytecode(c.path)
            ]
            stuck = {(s.size, s.modified) for p, s in old if p in staying_away and s.size}
            removed = (c.before for c in batch.changes if not c.after and not is_bytecode(c.path))
            has_loss = lacks_removals or any(
                state and (state.size or state.kind == "folder") and self._is_lost(state)
                for state in removed
            )
            for change in batch.changes:
                planned, new = self._changes.get(change.path), change.after
                if not (planned and new and new.kind == "file") or new.content in coming_back:
                    continue
                if (has_loss and not planned.after) or (new.size, new.modified) in stuck:
                    del self._changes[change.path]
                    self._unkept[change.path] = _PERHAPS_RENAMED

    def _spare_commits(self, git: str, histories: dict[str, list[_Run]]) -> None:
        """Keep what others may have built on in one repository, even under `force`.

        If they wrote anything there, the agent's objects stay, since their commits may use them.
        If they moved what the agent moved, its branches and index stay as they are too.
        """
        conflicts = self._conflicts & histories.keys()
        found = (runs[0].ends[0] for runs in histories.values())
        is_shared = bool(conflicts) or any(s and s.modified > self._since for s in found)
        is_shared = is_shared or any(p not in histories for p in self._newer_files(git))
        if not is_shared:
            return
        self._conflicts -= conflicts
        head = self._changes.get(f"{git}/HEAD")
        stays = any(not _GIT_OBJECT.search(p) for p in conflicts) or bool(head and not head.after)
        tips = [self._tip(path, runs) for path, runs in histories.items() if _BRANCH.search(path)]
        for path in histories.keys() & self._changes.keys():
            is_object, exists = _GIT_OBJECT.search(path), self._changes[path].before is not None
            if (is_object and exists) or (stays and not is_object):
                del self._changes[path]
        if stays:
            why = "you have used git since, so its branches and index stay as they are"
            self._unkept[git] = "; ".join([why, *filter(None, tips[:3])])

    def _tip(self, path: str, runs: list[_Run]) -> str:
        """Where a branch was before the agent moved it, so that the user can get there again."""
        with ignoring(OSError):
            if (old := runs[0].ends[0]) and old.blob:
                commit = self._bytes(path, old)[:12].decode(errors="replace")
                return f"{_BRANCH.split(path)[-1]} was at {commit}"
        return ""

    def _newer_files(self, folder: str) -> Iterator[str]:
        for parent, _, names in os.walk(real := os.path.join(*located(self._root, folder))):
            for path in (os.path.join(parent, name) for name in names):
                with ignoring(OSError):
                    if os.lstat(path).st_mtime_ns > self._since:
                        yield folder + path.removeprefix(real)

    def _spare_folders_in_use(self) -> None:
        """Keep the agent's folders that hold something which stays, and name the innermost."""
        spared = self._conflicts | self._unkept.keys()
        for path, change in sorted(self._changes.items(), reverse=True):
            goes = is_folder(change.before) and not is_folder(change.after)
            if goes and (staying := {p for p in self._inside(path) if not self._goes(p)}):
                del self._changes[path]
                if change.after or not (staying <= spared or _GIT_FOLDER.match(path)):
                    self._conflicts.add(path)
                spared.add(path)

    def _add_missing_folders(self) -> None:
        """Make the folders again that someone else has removed, where a file is to come back."""
        folders = {os.path.dirname(path) for path, change in self._changes.items() if change.after}
        for folder in folders - {".."}:
            while folder and folder not in self._changes and not state_now(self._root, folder, ""):
                self._changes[folder] = FileChange(folder, None, FileState("folder", 0o755))
                folder = os.path.dirname(folder)

    def _goes(self, path: str) -> bool:
        return path in self._changes and not self._changes[path].after

    def _inside(self, folder: str) -> Iterable[str]:
        with (
            ignoring(OSError),
            opened_folder(*located(self._root, folder)) as fd,
            os.scandir(fd) as entries,
        ):
            held = (e for e in entries if not stat.S_ISSOCK(e.stat(follow_symlinks=False).st_mode))
            return [f"{folder}/{entry.name}" for entry in held]
        return ()


def _taken_back(now: FileState | None, changes: Sequence[FileChange]) -> FileState | None:
    """What a path held before these changes. A change of mode has the bytes of what follows it."""
    state = now
    for change in reversed(changes):
        before = change.before
        if before and before.left_out == SAME_BYTES and state and state.kind == "file":
            before = evolve(state, mode=before.mode)
        state = before
    return state


def _is_being_written(root: str, path: str) -> bool:
    """Whether a program has the file open for writing, and would go on in the replaced one."""
    with ignoring(OSError), opened_file(root, path) as file:
        return bool(has_writers(file.fileno()))
    return False


def is_git_index(path: str) -> bool:
    return path.endswith("/index") and ".git/" in path


def _staged(index: bytes) -> list[tuple[bytes, int, bytes, int]]:
    """What git's index has staged, without the times that it caches. For its usual versions."""
    signature, version, count = struct.unpack_from("!4sII", index)
    if signature != b"DIRC" or version not in (2, 3):
        raise ValueError("another kind of index")
    entries, start = [], 12
    for _ in range(count):
        mode, digest, flags = _INDEX_ENTRY.unpack_from(index, start)
        name = start + _INDEX_ENTRY.size + (2 if flags & 0x4000 else 0)
        end = index.index(b"\0", name)
        entries.append((index[start + _INDEX_ENTRY.size : end], mode, digest, flags))
        start += (end - start + 8) // 8 * 8
    return entries
