"""Making recorded changes in a folder, in an order in which each of them can be made."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from addenda.context._api import FileChange, FileState, Tree
from addenda.sandbox._workspace._confined._restoring import Step, carry_out

ContentsOf = Callable[[FileState], bytes | None]
CarryOut = Callable[[list[Step]], dict[str, str]]

_BATCH_BYTES = 16 << 20
_OWNER = 0o700


def apply_changes(
    changes: Sequence[FileChange], contents_of: ContentsOf, carry: CarryOut
) -> dict[str, str]:
    """Gives the paths that could not be changed, each with why."""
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
    """With no walls, and so only for a scratch folder or a new copy."""
    return apply_changes(changes, contents_of, functools.partial(carry_out, str(folder)))


def from_nothing(tree: Tree) -> list[FileChange]:
    """The changes that fill an empty folder with all that was kept of `tree`."""
    return [FileChange(path, None, tree[path]) for path in sorted(tree) if not tree[path].left_out]


def _steps(
    changes: Sequence[FileChange], contents_of: ContentsOf, failed: dict[str, str]
) -> Iterator[Step]:
    """`changes` are sorted by path, so a folder comes before what is in it."""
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
