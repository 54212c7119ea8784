"""Putting recorded files in place, in an order in which each step can be made."""

import itertools
import operator
import os
from collections.abc import Callable, Iterator, Sequence

from attrs import evolve

from addenda._util.git import OUTER, located
from addenda.context._files import SAME_BYTES, FileChange, FileState, Tree, is_folder
from addenda.workspace._confined._restoring import Step, carry_out

PiecesOf = Callable[[str, FileState], Iterator[bytes]]  # raises `OSError` if they cannot be had
CarryOut = Callable[[list[Step]], dict[str, str]]

_BATCH_BYTES = 16 << 20
_OWNER = 0o700


def apply_changes(
    changes: Sequence[FileChange], pieces_of: PiecesOf, carry: CarryOut
) -> dict[str, str]:
    """Have `carry` make the changes, in batches. Returns the paths that failed, each with why."""
    failed: dict[str, str] = {}
    batch: list[Step] = []
    size = 0
    for step in _steps(changes, pieces_of, failed):
        if step.path not in failed or step.action == "drop draft":
            batch.append(step)
        if (size := size + len(step.data) + 1000) > _BATCH_BYTES:
            failed |= carry(batch)
            batch, size = [], 0
    return failed | (carry(batch) if batch else {})


def apply_here(
    folder: os.PathLike[str] | str,
    changes: Sequence[FileChange],
    pieces_of: PiecesOf,
    *,
    is_undo: bool = False,
) -> dict[str, str]:
    """Make changes from the host itself, so that no guard or ledger sees them.

    Only an undo may reach a worktree's repository, outside `folder`.
    """

    def place(path: str) -> tuple[str, str]:
        return located(os.fspath(folder), path) if is_undo else (os.fspath(folder), path)

    def carry(steps: list[Step]) -> dict[str, str]:
        failed: dict[str, str] = {}
        places = ((*place(step.path), step) for step in steps)
        for root, group in itertools.groupby(places, key=operator.itemgetter(0)):
            moved = [(step.path, evolve(step, path=path)) for _, path, step in group]
            found = carry_out(root, [step for _, step in moved])
            failed |= {path: found[step.path] for path, step in moved if step.path in found}
        return failed

    return apply_changes(changes, pieces_of, carry)


def from_nothing(tree: Tree) -> list[FileChange]:
    """The changes that fill an empty folder with `tree`."""
    return [FileChange(path, None, tree[path]) for path in sorted(tree)]


def _steps(
    changes: Sequence[FileChange], pieces_of: PiecesOf, failed: dict[str, str]
) -> Iterator[Step]:
    """Turn changes into steps, in an order in which each can be made.

    `changes` must be sorted by path, so that a folder comes before what is in it.
    """
    for change in changes:
        if is_folder(change.before) and change.before and change.before.mode & _OWNER != _OWNER:
            yield Step("folder", change.path, change.before.mode | _OWNER)
    for change in reversed(changes):
        if change.before and (
            not change.after or is_folder(change.before) != is_folder(change.after)
        ):
            yield Step("remove", change.path)
    wanted = [(change, change.after) for change in changes if change.after]
    folders = [(change.path, state.mode) for change, state in wanted if state.kind == "folder"]
    yield from (Step("folder", path, mode | _OWNER) for path, mode in folders)
    first_names: dict[tuple[int, int, FileState], str] = {}  # of files that may have several
    for change, state in sorted(wanted, key=lambda pair: pair[1].blob):
        if state.kind == "link":
            yield Step("link", change.path, data=os.fsencode(state.content))
        elif state.left_out == SAME_BYTES:
            yield Step("mode", change.path, state.mode)
        elif state.inode and (first := first_names.get((state.inode, state.modified, state))):
            yield Step("hard link", change.path, data=os.fsencode(first))
        elif state.kind == "file":
            if not change.path.startswith(OUTER):  # a step has one root for both names
                first_names[state.inode, state.modified, state] = change.path
            yield from _steps_of_file(change, state, pieces_of, failed)
    yield from (Step("folder", path, mode) for path, mode in folders[::-1] if ~mode & _OWNER)


def _steps_of_file(
    change: FileChange, state: FileState, pieces_of: PiecesOf, failed: dict[str, str]
) -> Iterator[Step]:
    """Write a file in pieces. One that was gone gets its old time, and one that changed a new one.

    With an old time, a changed file would look to `make` as if it had been built already. But a
    program or an ignored file is what gets built, and with a new time would look up to date.
    """
    is_built = (state.mode & 0o100 or state.is_private) and ".git/" not in change.path
    offset, time = 0, state.modified if is_built or not change.before else 0
    try:
        for piece in pieces_of(change.path, state):
            yield Step("draft", change.path, data=piece, number=offset)
            offset += len(piece)
        if not offset:
            yield Step("draft", change.path)
        yield Step("file", change.path, state.mode, number=time)
    except OSError as error:
        failed[change.path] = error.strerror or str(error)
    if change.path in failed:
        yield Step("drop draft", change.path)
