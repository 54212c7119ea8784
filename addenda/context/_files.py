"""A workspace's files as a session records them: what is at a path, and how that changed."""

from collections.abc import Iterable
from typing import Literal

from attrs import evolve, field, frozen

from addenda._util.metadata import Metadata

# Reasons why a state lacks a file's contents.
IGNORED = "ignored"
SECRET = "it may hold keys"
NOT_READ = "no cell read it"
SAME_BYTES = "only its mode or times changed"


@frozen
class FileState:
    """What is at one path. Two states are equal if a user could not tell them apart."""

    kind: Literal["file", "link", "folder"]
    mode: int = 0
    content: str = ""  # a file's hash, a link's target, or the size and time of a file left out
    left_out: str = ""  # why its contents are not kept
    size: int = field(default=0, eq=False)
    blob: str = field(default="", eq=False)  # which holds a file's bytes, from `offset` on
    offset: int = field(default=0, eq=False)
    stamp: str = field(default="", eq=False)  # inode and times, to recognise it without reading
    more: tuple[str, ...] = field(default=(), eq=False)  # a large file's further blobs
    modified: int = field(default=0, eq=False)  # in nanoseconds
    inode: int = field(default=0, eq=False)  # by which an undo knows the names of one file
    is_private: bool = field(default=False, eq=False)  # it is kept for undo, and never shown
    # Only in a private list, and only if it has changed or a new file would not have it.
    metadata: Metadata | None = field(default=None, eq=False)

    def without_bytes(self, why: str) -> "FileState":
        """This state with a file known only by its size and time."""
        content = f"{self.size}-{self.modified}" if self.kind == "file" else self.content
        return evolve(self, content=content, left_out=why, blob="", offset=0, more=())


def is_folder(state: FileState | None) -> bool:
    return state is not None and state.kind == "folder"


def is_same(a: FileState | None, b: FileState | None) -> bool:
    """Whether two states are of the same thing. Without both hashes, size and time decide."""
    if not a or not b or not (a.left_out or b.left_out):
        return a == b
    if (a.kind, a.mode) != (b.kind, b.mode):
        return False
    return a.content == b.content or (
        a.kind == "file" and (a.size, a.modified) == (b.size, b.modified)
    )


Tree = dict[str, FileState]  # by the path from the workspace's root


@frozen
class FileChange:
    """The state of one path before and after a change. None means that nothing was there."""

    path: str
    before: FileState | None = field(default=None, repr=False)
    after: FileState | None = field(default=None, repr=False)

    @property
    def kind(self) -> Literal["added", "changed", "removed"]:
        """Whether the path was added, changed or removed."""
        return "added" if not self.before else "changed" if self.after else "removed"


def has_metadata(change: FileChange) -> bool:
    return any(state and state.metadata for state in (change.before, change.after))


def without_metadata(change: FileChange) -> FileChange:
    """The change as a journal may state it. Attributes may hold secrets, and owners give rights."""
    if not has_metadata(change):
        return change
    before, after = (s and evolve(s, metadata=None) for s in (change.before, change.after))
    return FileChange(change.path, before, after)


def net_file_changes(changes: Iterable[FileChange]) -> list[FileChange]:
    """One change for each path that ends up different, sorted by path."""
    net: dict[str, FileChange] = {}
    for change in changes:
        net[change.path] = FileChange(
            change.path, net.get(change.path, change).before, change.after
        )
    return [net[path] for path in sorted(net) if not is_same(net[path].before, net[path].after)]


def is_bytecode(path: str) -> bool:
    """Whether `path` is a bytecode cache. Python remakes those, so their loss is not reported."""
    return "__pycache__" in path.split("/")


def without_ignored(changes: Iterable[FileChange]) -> list[FileChange]:
    """The changes without those to ignored files that no undo covers, such as the user's builds."""

    def is_left_out(state: FileState | None) -> bool:
        return state is not None and state.left_out == IGNORED and not state.is_private

    return [c for c in changes if not is_left_out(c.before) and not is_left_out(c.after)]


def worth_showing(changes: Iterable[FileChange]) -> list[FileChange]:
    """The changes to show: those of `without_ignored`, less the folders that others imply."""
    listed = without_ignored(changes)
    parents = {change.path.rpartition("/")[0] for change in listed}
    return [c for c in listed if c.path not in parents or c.kind == "changed"]


def change_tree(tree: Tree, changes: Iterable[FileChange]) -> None:
    for change in changes:
        if change.after:
            tree[change.path] = change.after
        else:
            tree.pop(change.path, None)
