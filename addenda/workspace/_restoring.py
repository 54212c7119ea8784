"""Putting recorded files back: which changes an undo makes, and in what order.

An undo puts back the files that the agent changed, and that the user has not changed since.
"""

import collections
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from attrs import frozen

from addenda.context._events import FilesChanged
from addenda.context._files import FileChange, FileState, Tree, is_bytecode
from addenda.workspace._confined._restoring import Step, carry_out

_Run = tuple[str, FileChange]  # who made some changes in a row to a path, and their net effect

_LOST = "no longer in the blob store"
_PERHAPS_RENAMED = "perhaps all that is left of a file that cannot come back; --force deletes it"

ContentsOf = Callable[[FileState], bytes | None]
CarryOut = Callable[[list[Step]], dict[str, str]]

_BATCH_BYTES = 16 << 20
_OWNER = 0o700


# Planning an undo


@frozen
class FilePlan:
    """What an undo will do to the files, and what it will not."""

    changes: list[FileChange]
    conflicts: list[str]  # the paths that the user has changed since the agent did
    unkept: dict[str, str]  # those that cannot be put back, each with why it was left out


def plan_taking_back(
    events: Sequence[FilesChanged], is_lost: Callable[[FileState], bool], *, force: bool
) -> FilePlan:
    """Plan how to take back the agent's changes in `events`. `force` overwrites conflicts."""
    histories: dict[str, list[_Run]] = collections.defaultdict(list)
    for event in events:
        for change in event.changes:
            histories[change.path].append(("agent" if event.by == "undo" else event.by, change))
    plan = FilePlan([], [], {})
    perhaps_renamed = set() if force else _added_beside_a_loss(events, is_lost)
    for path in sorted(histories):
        runs = _runs(histories[path])
        ours = [index for index, (by, _) in enumerate(runs) if by != "user"]
        if not ours:
            continue
        now, wanted = histories[path][-1][1].after, runs[ours[0]][1].before
        is_conflict = any(by != "agent" for by, _ in runs[ours[0] :])
        if now == wanted:
            continue
        if wanted and (wanted.left_out or is_lost(wanted)):
            plan.unkept[path] = wanted.left_out or _LOST
        elif now and now.left_out and (is_conflict or not wanted):  # no redo could bring it back
            plan.unkept[path] = now.left_out
        elif is_conflict and not force:
            plan.conflicts.append(path)
        elif not wanted and path in perhaps_renamed:
            plan.unkept[path] = _PERHAPS_RENAMED
        else:
            plan.changes.append(FileChange(path, now, wanted))
    return plan


def _added_beside_a_loss(
    events: Sequence[FilesChanged], is_lost: Callable[[FileState], bool]
) -> set[str]:
    """The paths that appeared in a step which also removed something that cannot come back."""
    added: set[str] = set()
    for event in events:
        removed = (c.before for c in event.changes if not c.after and not is_bytecode(c.path))
        if any(state and (state.left_out or is_lost(state)) for state in removed):
            added.update(change.path for change in event.changes if not change.before)
    return added


def _runs(history: list[_Run]) -> list[_Run]:
    """Merge a path's consecutive changes by one author.

    A run that ends where it began, such as a change and its undo, is left out.
    """
    runs = []
    for by, group in itertools.groupby(history, lambda run: run[0]):
        first, *later = (change for _, change in group)
        if first.before != (after := [first, *later][-1].after):
            runs.append((by, FileChange(first.path, first.before, after)))
    return runs


# Making the changes


def apply_changes(
    changes: Sequence[FileChange], contents_of: ContentsOf, carry: CarryOut
) -> dict[str, str]:
    """Have `carry` make the changes, in batches. Returns the paths that failed, each with why."""
    failed: dict[str, str] = {}
    batch: list[Step] = []
    size = 0
    for step in _steps(changes, contents_of, failed):
        batch.append(step)
        if (size := size + len(step[3]) + 1000) > _BATCH_BYTES:
            failed |= carry(batch)
            batch, size = [], 0
    return failed | (carry(batch) if batch else {})


def apply_in_own_folder(
    folder: Path, changes: Sequence[FileChange], contents_of: ContentsOf
) -> dict[str, str]:
    """Make changes with no walls, which is safe only in a scratch folder or a new copy."""
    return apply_changes(changes, contents_of, functools.partial(carry_out, str(folder)))


def from_nothing(tree: Tree) -> list[FileChange]:
    """The changes that fill an empty folder with all that was kept of `tree`."""
    return [FileChange(path, None, tree[path]) for path in sorted(tree) if not tree[path].left_out]


def _steps(
    changes: Sequence[FileChange], contents_of: ContentsOf, failed: dict[str, str]
) -> Iterator[Step]:
    """Turn changes into steps, in an order in which each can be made.

    `changes` must be sorted by path, so that a folder comes before what is in it.
    """
    for change in changes:
        if _is_folder(change.before) and change.before and change.before.mode & _OWNER != _OWNER:
            yield "folder", change.path, change.before.mode | _OWNER, b""
    for change in reversed(changes):
        if change.before and (
            not change.after or _is_folder(change.before) != _is_folder(change.after)
        ):
            yield "remove", change.path, 0, b""
    wanted = [(change.path, change.after) for change in changes if change.after]
    folders = [(path, state.mode) for path, state in wanted if state.kind == "folder"]
    yield from (("folder", path, mode | _OWNER, b"") for path, mode in folders)
    for path, state in sorted(wanted, key=lambda pair: pair[1].blob):
        if state.kind == "link":
            yield "link", path, 0, os.fsencode(state.content)
        elif state.kind == "file" and (data := contents_of(state)) is not None:
            yield "file", path, state.mode, data
        elif state.kind == "file":
            failed[path] = "its contents are no longer in the blob store"
    yield from (("folder", path, mode, b"") for path, mode in folders[::-1] if ~mode & _OWNER)


def _is_folder(state: FileState | None) -> bool:
    return state is not None and state.kind == "folder"
