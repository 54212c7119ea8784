"""A copy of a small workspace as its session found it, so that the session can be replayed."""

import contextlib
import os
import stat
import tarfile
from pathlib import Path

import rignore

from addenda.loop._journal import private

NAME = "workspace.1.tar"
MAX_FILES, MAX_BYTES = 1000, 5 << 20


def keep_workspace(root: Path, folder: Path) -> None:
    """Without what git ignores, or `.env` files: that is where keys tend to be."""
    paths, room = [], MAX_BYTES
    draft = folder / f"{NAME}.draft"
    with contextlib.suppress(OSError, ValueError):  # then replay will say that there is none
        skipped = ["!.git", "!.env", "!.env.*"]
        for path in rignore.walk(root, ignore_hidden=False, require_git=False, overrides=skipped):
            status = os.lstat(path)
            room -= status.st_size if stat.S_ISREG(status.st_mode) else 0
            paths.append(path)
            if room < 0 or len(paths) > MAX_FILES:
                return
        with open(draft, "wb", opener=private) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for path in paths:
                tar.add(path, os.path.relpath(path, root), recursive=False)
        draft.rename(folder / NAME)
    draft.unlink(missing_ok=True)
