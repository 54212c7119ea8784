"""Searching a workspace for its secret files, and reading those that are new or have changed."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from attrs import frozen

from addenda._util.files import read_beneath
from addenda._util.log import ignoring
from addenda.sandbox._access._system import repository_around
from addenda.sandbox._secrets._finding import Secret, is_named_as_secret, secrets_in

_CODE = re.compile(r"\.(py|pyi|js|jsx|ts|tsx|go|rs|java|rb|php|cs|c|h|cpp|md|html|sh|tf)$")
_NOT_SEARCHED = frozenset(
    {".git", ".venv", ".addenda-venv", "node_modules", "__pycache__", "site-packages"}
)
_MOST_FOLDERS, _MOST_FILES, _MOST_CHARS = 300_000, 1000, 200_000


@frozen
class _Folder:
    modified: int
    folders: tuple[str, ...]
    secret_files: tuple[str, ...]


class SecretFiles:
    """Reads the secret files under `root`, each again only when it has changed."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folders: dict[str, _Folder] = {}
        self._stamps: dict[str, object] = {}  # of the secret files
        around = repository_around(root, lambda path: path.is_relative_to(root)).read
        # The settings of a repository that the workspace is a part of, with their folders.
        self._outside = {f"{os.path.relpath(git, root)}/config": git for git in around}

    def note(self, real: str) -> None:
        """Read this file from now on, without waiting for a search to find it."""
        path = os.path.relpath(real, self._root)
        if _NOT_SEARCHED.isdisjoint(path.split("/")) and not path.startswith("../"):
            self._stamps.setdefault(path, None)

    def new_secrets(self, *, everywhere: bool) -> Iterator[Secret]:
        """The secrets of changed files. New files are sought at the top, or else `everywhere`."""
        paths = dict.fromkeys([*self._outside, *self._stamps, *self._search(everywhere)])
        for path in itertools.islice(paths, _MOST_FILES):
            with ignoring(OSError):
                status = os.stat(f"{self._root}/{path}")
                stamp = status.st_ino, status.st_size, status.st_ctime_ns
                if self._stamps.get(path) != stamp:
                    self._stamps[path] = stamp
                    git = self._outside.get(path)
                    text = read_beneath(git or self._root, "config" if git else path, _MOST_CHARS)
                    yield from secrets_in(path, text or "")

    def _search(self, everywhere: bool) -> Iterator[str]:
        pending = [""]
        for folder in pending:
            with ignoring(OSError):
                modified = os.lstat(f"{self._root}/{folder}").st_mtime_ns
                if folder not in self._folders or self._folders[folder].modified != modified:
                    self._folders[folder] = self._list(folder, modified)
                yield from self._folders[folder].secret_files
                if everywhere and len(pending) < _MOST_FOLDERS:
                    pending += self._folders[folder].folders

    def _list(self, folder: str, modified: int) -> _Folder:
        folders, files = [], []
        is_secret = any(map(is_named_as_secret, folder.split("/")))
        with os.scandir(f"{self._root}/{folder}") as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders += [] if entry.name in _NOT_SEARCHED else [f"{folder}{entry.name}/"]
                    files += [f"{folder}.git/config"] if entry.name == ".git" else []
                elif is_named_as_secret(entry.name) or (is_secret and not _CODE.search(entry.name)):
                    files.append(folder + entry.name)
        return _Folder(modified, tuple(sorted(folders)), tuple(sorted(files)))
