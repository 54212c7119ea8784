"""What git needs in a sandbox: a few of the user's settings, and the workspace's repository."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from attrs import frozen

from addenda._util.files import read_beneath
from addenda._util.log import ignoring

_WHERE_SETTINGS_ARE = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL")


@frozen
class GitSettings:
    """The user's name and ignore file, without their other settings, which may hold tokens."""

    name: str
    email: str
    ignore_file: Path

    def as_config(self) -> str:
        name, email, ignore_file = (
            re.sub(r'["\\]', r"\\\g<0>", str(value))
            for value in (self.name, self.email, self.ignore_file)
        )
        return (
            f'[safe]\ndirectory = *\n[user]\nname = "{name}"\nemail = "{email}"\n'
            f'[core]\nexcludesFile = "{ignore_file}"\n'
        )


@frozen
class Repository:
    """The parts of the workspace's repository that lie outside it."""

    read: tuple[Path, ...] = ()
    listed: tuple[Path, ...] = ()


def git_settings() -> GitSettings:
    return _users_settings(tuple(map(os.environ.get, _WHERE_SETTINGS_ARE)))


def repository_around(workspace: Path, is_untrusted: Callable[[Path], bool]) -> Repository:
    """For a subfolder of a repository, or a linked worktree. Never one of the home folder."""
    folders = (workspace, *workspace.parents)
    root = next((folder for folder in folders if os.path.lexists(folder / ".git")), None)
    if root is None or Path.home().resolve().is_relative_to(root):
        return Repository()
    above = [folder for folder in workspace.parents if folder.is_relative_to(root)]
    read = [folder / name for folder in above for name in (".gitignore", ".gitattributes")]
    read = [path for path in (*read, root / ".git") if not path.is_symlink()]
    # A cell could have written the link, so it is believed only if the repository points back.
    with ignoring(OSError, ValueError, RuntimeError):
        if link := re.fullmatch(r"gitdir: (.+)\s*", read_beneath(root, ".git", 4096) or ""):
            own = (root / link[1].strip()).resolve()
            if not is_untrusted(own) and _belongs_to(own, root):
                read.append(own.parent.parent if own.parent.name == "worktrees" else own)
    outside = [path for path in read if path.exists() and not path.is_relative_to(workspace)]
    return Repository(tuple(outside), (root,) if above else ())


def _belongs_to(git_folder: Path, root: Path) -> bool:
    """As a worktree's folder says in `gitdir`, or a submodule's in its settings."""
    if back := read_beneath(git_folder, "gitdir", 4096):
        return (git_folder / back.strip()).resolve() == root / ".git"
    tree = re.search(r"(?m)^\s*worktree = (.+)$", read_beneath(git_folder, "config", 1 << 16) or "")
    return bool(tree and (git_folder / tree[1]).resolve() == root)


@functools.lru_cache(8)
def _users_settings(variables: tuple[str | None, ...]) -> GitSettings:
    """`variables` are only the key of the cache."""
    settings = {}
    if git := shutil.which("git", path=f"{os.defpath}{os.pathsep}/usr/local/bin"):
        command = [git, "config", "--global", "--includes", "--null", "--list"]
        said = subprocess.run(command, capture_output=True, cwd="/", check=False).stdout
        for entry in said.decode(errors="replace").split("\0"):
            key, _, value = entry.partition("\n")
            settings[key] = " ".join(value.splitlines())
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", "ignore")
    return GitSettings(
        settings.get("user.name") or "addenda",
        settings.get("user.email") or "addenda@localhost",
        Path(os.path.realpath(os.path.expanduser(settings.get("core.excludesfile") or usual))),
    )
