"""Which files an undo puts back: those that the agent changed, and the user has not since."""

import collections
import itertools
from collections.abc import Callable, Sequence

from attrs import frozen

from addenda.context._events import FilesChanged
from addenda.context._files import FileChange, FileState, is_bytecode

_Run = tuple[str, FileChange]  # who changed a path some times in a row, and to what effect

_LOST = "no longer in the blob store"
_PERHAPS_RENAMED = "perhaps all that is left of a file that cannot come back; --force deletes it"


@frozen
class FilePlan:
    """What an undo will do to the files, and what it will not."""

    changes: list[FileChange]
    conflicts: list[str]  # the paths that the user has changed since the agent did
    unkept: dict[str, str]  # those that cannot be put back, each with why it was left out


def plan_taking_back(
    events: Sequence[FilesChanged], is_lost: Callable[[FileState], bool], *, force: bool
) -> FilePlan:
    """For all that was recorded since the step. With `force`, conflicts are overwritten."""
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
    """A run that ends where it began, such as a change and its undo, is as if it had not been."""
    runs = []
    for by, group in itertools.groupby(history, lambda run: run[0]):
        first, *later = (change for _, change in group)
        if first.before != (after := [first, *later][-1].after):
            runs.append((by, FileChange(first.path, first.before, after)))
    return runs
