"""The files' part of an undo: gathering what the agent changed, and putting the old files back.

The plan is in the journal before any file moves, together with the bytes that it overwrites. So an
undo that fails can be finished, and a redo has what it needs.
"""

import errno
import functools
import os
from collections.abc import Sequence

from attrs import evolve

from addenda._util.git import located
from addenda._util.metadata import put_metadata
from addenda.context._files import SAME_BYTES, FileChange, Tree, is_folder, worth_showing
from addenda.errors import JournalError
from addenda.events import CellStarted, FilesChanged, FilesFound, Undone
from addenda.journal._snapshots import Snapshot
from addenda.workspace._planning import Batch, FilePlan, Planner
from addenda.workspace._record import FileRecord
from addenda.workspace._restoring import apply_here
from addenda.workspace._scanning import TOOLS_FOLDERS, touched_folders
from addenda.workspace._trees import (
    SPECIAL,
    Contents,
    Unkept,
    changes_of,
    is_in_state,
    is_record_of,
    live_source,
    private_changes,
    state_now,
)
from addenda.workspace._writes import event_of

_CLOCK_SLACK = 0.005  # a file's times come from a coarser clock than the journal's
_NOT_KEPT = "too large to keep"
_NO_RECORD = {"any files that cells changed": "no record of this workspace was kept then"}
_NO_PRIVATE = {"any ignored files, secrets or owners": "their record is not in this store"}
_UNPROVEN = "your tools may run it, and its record may not be your own; --force puts it back"
_PASSING_FAULTS = {os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EIO)}


def plan_undo(
    files: FileRecord, snapshot: Snapshot, *, force: bool
) -> tuple[FilePlan, FilesChanged]:
    """Plan how to take back what the agent has done since the snapshot's place.

    Also returns the plan's changes as the journal is to hold them.
    """
    # This comes first, so that the snapshot's records, which are read lazily, include it.
    tree, store = files.look_closely(), files.log.store
    batches, remains, touched = _agents_changes(files, snapshot, tree, force=force)
    is_kept = functools.cache(lambda blob: store.renew([blob]))
    began = snapshot.later[0].time - _CLOCK_SLACK
    planner = Planner(str(files.root), Contents(store), is_kept, began, force=force)
    lacks_removals = any(os.path.basename(path) not in TOOLS_FOLDERS for path in touched)
    plan = planner.plan(batches, lacks_removals=lacks_removals)
    plan = _kept_for_redo(files, evolve(plan, unkept=remains | touched | plan.unkept))
    place = files.log.transcript.next_cell
    return plan, event_of(place, "undo", plan.changes, files.privacy(), files.packer)


def finish_undo(
    files: FileRecord, undone: Undone, *, read_only: bool
) -> tuple[list[FileChange], dict[str, str]]:
    """Make an undo's changes, and record that it is over. After a crash, some are made already.

    Returns the changes that people are shown, and the paths that failed, each with why. If the
    disk is full it raises `JournalError`, and can be called again.
    """
    root, store = str(files.root), files.log.store
    changes = sorted(changes_of(undone, store)[0], key=lambda change: change.path)
    if files.is_kept and not read_only:
        failed = _make_due(root, changes, Contents(store))
    else:
        failed = {change.path: "this agent may not change the workspace" for change in changes}
    for path in (path for path in failed if failed[path] in _PASSING_FAULTS):
        raise JournalError(
            f"the undo is not finished: {path}: {failed[path]}; undo again to finish"
        )
    made = [_as_made(root, change) for change in changes if change.path not in failed]
    failed |= _put_back_metadata(root, made)
    return worth_showing(files.record_undo(undone.place, made).changes), failed


def _agents_changes(
    files: FileRecord, snapshot: Snapshot, tree: Tree | None, *, force: bool
) -> tuple[list[Batch], dict[str, str], dict[str, str]]:
    """The agent's changes since the snapshot's place, and what the record lacks of them.

    Also returns the folders that a record by copying left out, and in which something has changed.
    """
    assert snapshot.place
    batches, remains, was_guessed = [], dict[str, str](), False
    is_here = functools.cache(lambda found: is_record_of(found, str(files.root)))
    earlier = (record.event for record in reversed(snapshot.records))
    found = next((event for event in earlier if isinstance(event, FilesFound)), None)
    for event in (record.event for record in snapshot.later):
        found = event if isinstance(event, FilesFound) else found
        ours = found if found and files.is_kept and is_here(found) else None
        match event:
            case CellStarted() if ours and (ours.blob or ours.knows_writes):
                was_guessed |= not ours.knows_writes
            case CellStarted() if files.root:
                remains |= _NO_RECORD
            # One with an earlier place was only recorded late.
            case FilesChanged(place, by) if ours and by != "user" and place >= snapshot.place:
                changes, is_whole = changes_of(event, files.log.store)
                if not is_whole:
                    remains |= _NO_PRIVATE
                if not force and (unproven := _guarded_without_proof(files, event)):
                    remains |= dict.fromkeys(unproven, _UNPROVEN)
                    changes = [change for change in changes if change.path not in unproven]
                batches.append(Batch(changes, in_doubt=by == "unknown"))
    since = snapshot.later[0].time + _CLOCK_SLACK
    touched = touched_folders(str(files.root), tree, since) if was_guessed and tree else {}
    return batches, remains, touched


def _guarded_without_proof(files: FileRecord, event: FilesChanged) -> set[str]:
    """The guarded files that only the journal says to put back. That may be a stranger's."""
    privacy = files.privacy()
    old = (c for c in event.changes if c.before and not is_folder(c.before))
    if guarded := {change.path for change in old if privacy.is_guarded(change.path)}:
        guarded -= {change.path for change in private_changes(event, files.log.store) or ()}
    return guarded


def _kept_for_redo(files: FileRecord, plan: FilePlan) -> FilePlan:
    """Keep the files that a plan overwrites. If one of the user's cannot be kept, it stays."""
    privacy, room, forced = files.privacy(), files.log.store.limit // 2, set(plan.conflicts)
    overwritten = {
        change.path: state
        for change in plan.changes
        if (state := change.before) and state.kind == "file"
        if state.left_out not in (SAME_BYTES, SPECIAL)
    }
    states, wanted = {}, {}
    for path in sorted(overwritten, key=lambda path: (path not in forced, overwritten[path].size)):
        state = states[path] = overwritten[path].without_bytes(_NOT_KEPT)
        if (room := room - state.size) >= 0:
            is_private = bool(privacy.why(path, is_folder=False))
            wanted[path] = Unkept(
                path, state, live_source(str(files.root), path, state), is_private
            )
    states |= files.packer.keep(dict(sorted(wanted.items())))
    stay = {p: f"your version is {_NOT_KEPT}" for p in forced & states.keys() if states[p].left_out}
    changes = [evolve(c, before=states.get(c.path, c.before)) for c in plan.changes]
    conflicts = sorted(forced - {change.path for change in changes})
    return FilePlan([c for c in changes if c.path not in stay], conflicts, plan.unkept | stay)


def _make_due(root: str, changes: Sequence[FileChange], contents: Contents) -> dict[str, str]:
    due, failed = [], {}
    for change in changes:
        if is_in_state(root, change.path, change.before):
            due.append(change)
        elif change.after and is_in_state(root, change.path, None):
            # A crash may fall between removing a folder and writing the file that replaces it.
            due.append(evolve(change, before=None))
        elif not is_in_state(root, change.path, change.after):
            failed[change.path] = "it has changed meanwhile"
    # A folder that is read-only is opened for the while, as a change from its state to itself.
    for folder in {os.path.dirname(c.path) for c in due} - {"", "..", *(c.path for c in due)}:
        if is_folder(state := state_now(root, folder, "")):
            due.append(FileChange(folder, state, state))
    due.sort(key=lambda change: change.path)
    failed |= apply_here(root, due, lambda _, state: contents.pieces(state), is_undo=True)
    # A moved file whose original could not be made must not be gone from both places.
    missing = {
        c.after.content
        for c in changes
        if c.after and failed.get(c.path, "") not in ("", *_PASSING_FAULTS)
    }
    moved = [
        c for c in due if c.before and c.before.blob and c.before.content in missing and not c.after
    ]
    apply_here(
        root,
        [FileChange(c.path, None, c.before) for c in moved],
        lambda _, s: contents.pieces(s),
        is_undo=True,
    )
    return failed | {change.path: "its original could not be put back" for change in moved}


def _put_back_metadata(root: str, changes: Sequence[FileChange]) -> dict[str, str]:
    failed = {}
    for change in changes:
        try:
            if change.after and change.after.metadata:
                put_metadata(*located(root, change.path), change.after.metadata)
        except (OSError, ValueError, NotImplementedError) as error:
            why = getattr(error, "strerror", None) or error
            failed[change.path] = f"its contents are back, but not its owner or attributes: {why}"
    return failed


def _as_made(root: str, change: FileChange) -> FileChange:
    """A change that was made, with the time that its file now has."""
    after, now = change.after, state_now(root, change.path, _NOT_KEPT)
    return evolve(change, after=evolve(after, modified=now.modified)) if after and now else change
