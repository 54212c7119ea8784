"""A workspace's files as a session records them: what is at a path, and how that changed."""

from collections.abc import Iterable
from typing import Literal

from attrs import field, frozen

IGNORED = "ignored"  # a reason for being left out, and the only one that views do not list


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


def net_file_changes(changes: Iterable[FileChange]) -> list[FileChange]:
    """One change for each path that ends up different, sorted by path."""
    net: dict[str, FileChange] = {}
    for change in changes:
        net[change.path] = FileChange(
            change.path, net.get(change.path, change).before, change.after
        )
    return [net[path] for path in sorted(net) if net[path].before != net[path].after]


def is_bytecode(path: str) -> bool:
    """Whether `path` is a bytecode cache. Python remakes those, so their loss is not reported."""
    return path.endswith("__pycache__")


def without_ignored(changes: Iterable[FileChange]) -> list[FileChange]:
    return [c for c in changes if not any(s and s.left_out == IGNORED for s in (c.before, c.after))]


def worth_showing(changes: Iterable[FileChange]) -> list[FileChange]:
    """The changes to show: not what git ignores, nor the folders that the other paths imply."""
    listed = without_ignored(changes)
    parents = {change.path.rpartition("/")[0] for change in listed}
    return [c for c in listed if c.path not in parents or c.kind == "changed"]


def change_tree(tree: Tree, changes: Iterable[FileChange]) -> None:
    for change in changes:
        if change.after:
            tree[change.path] = change.after
        else:
            tree.pop(change.path, None)
