"""Where a folder's git repository is. Git is not asked, since it would run the model's hooks."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote, unquote_to_bytes

from addenda._util.files import bytes_beneath
from addenda._util.log import ignoring

OUTER = "../"  # starts the recorded paths in a repository that lies outside the workspace


def recorded_name(git: str) -> str:
    """The name under which a record knows a repository that lies outside the workspace.

    It holds the real path, since the agent may remove the files that lead there.
    """
    return f"{OUTER}{quote(os.fsencode(git), safe='')}.git"


def located(root: str, path: str) -> tuple[str, str]:
    """The real folder that a recorded path lies under, and the path from there."""
    if not path.startswith(OUTER):
        return root, path
    name, slash, rest = path.removeprefix(OUTER).partition("/")
    return "/", os.fsdecode(unquote_to_bytes(name.removesuffix(".git")))[1:] + slash + rest


def folders_from_repository(folder: Path) -> list[Path]:
    """The folders from the root of the repository that `folder` is in, down to itself.

    A repository that holds the home folder is no project, and does not count.
    """
    upward = [folder, *folder.parents]
    top = next((n for n, each in enumerate(upward) if os.path.lexists(each / ".git")), 0)
    home = Path(os.path.realpath(os.path.join("/", os.path.expanduser("~"))))  # there may be none
    return upward[0 if home.is_relative_to(upward[top]) else top :: -1]


def linked_repository(root: Path, is_untrusted: Callable[[Path], bool]) -> Path | None:
    """The git folder of a linked worktree or a submodule, which lies outside its `root`.

    A cell could have written the link, so it is believed only if the repository points back.
    """
    with ignoring(OSError, ValueError, RuntimeError):
        if link := re.fullmatch(r"gitdir: (.+)\s*", _git_file(root, ".git")):
            own = (root / link[1].strip()).resolve()
            if not own.is_relative_to(root) and not is_untrusted(own) and _belongs_to(own, root):
                return own.parent.parent if own.parent.name == "worktrees" else own
    return None


def _git_file(folder: Path, name: str) -> str:
    """The text of one of git's own files, which hold paths as the file system has them."""
    return os.fsdecode(bytes_beneath(folder, name, 1 << 16) or b"").replace("\r\n", "\n")


def _belongs_to(git_folder: Path, root: Path) -> bool:
    """Whether `git_folder` names `root` as its working tree.

    A worktree's folder says so in `gitdir`, and a submodule's in its settings.
    """
    if back := _git_file(git_folder, "gitdir"):
        return (git_folder / back.strip()).resolve() == root / ".git"
    tree = re.search(r"(?m)^\s*worktree = (.+)$", _git_file(git_folder, "config"))
    return bool(tree and (git_folder / tree[1]).resolve() == root)
