"""A copy of a small workspace as its session found it, so that the session can be replayed."""

import os
import re
import stat
import tarfile
from pathlib import Path

from addenda._util.files import private
from addenda._util.log import ignoring
from addenda.sandbox._workspace._walking import entries

MAX_FILES, MAX_BYTES = 1000, 5 << 20
ENV_FILE = re.compile(r"\.env(\..*)?|\.envrc|.*\.env")
# Names of files and folders in which keys tend to be.
_KEY_FILE = re.compile(
    rf"{ENV_FILE.pattern}|[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials|ssh|aws|gnupg)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*|.*\.(pem|key|p12|pfx|jks|keystore|tfvars)"
    r"|\.?(credentials|secrets?)(\.(json|toml|ya?ml|ini))?",
    re.IGNORECASE,
)


def keep_copy(root: Path, target: Path) -> None:
    """Write a tar file, without what git ignores or the files that tend to hold keys."""
    paths, room = [], MAX_BYTES
    draft = target.with_name(f"{target.name}.draft")
    with ignoring(OSError, ValueError):  # then replay will say that there is none
        for entry in entries(str(root), str(root)):
            if any(map(_KEY_FILE.fullmatch, Path(entry.path).relative_to(root).parts)):
                continue
            status = entry.stat(follow_symlinks=False)
            room -= status.st_size if stat.S_ISREG(status.st_mode) else 0
            paths.append(entry.path)
            if room < 0 or len(paths) > MAX_FILES:
                return
        with open(draft, "wb", opener=private) as file, tarfile.open(fileobj=file, mode="w") as tar:
            for path in paths:
                tar.add(path, os.path.relpath(path, root), recursive=False)
        draft.rename(target)
    draft.unlink(missing_ok=True)
