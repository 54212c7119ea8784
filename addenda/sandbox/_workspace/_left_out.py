"""What the record of a workspace's files leaves out, and noticing that it was touched anyway."""

import itertools
import os
import re
import stat
from collections.abc import Iterator

from addenda._util.log import ignoring
from addenda.context._api import IGNORED, Tree, is_bytecode
from addenda.sandbox._workspace._walking import IgnoreRules

MOST_FILE_BYTES = 32 << 20
TOO_LARGE = f"larger than {MOST_FILE_BYTES >> 20} MB"
ENV_FILE = re.compile(r"\.env(\..*)?|\.envrc|.*\.env")
# Names of files and folders in which keys tend to be.
_KEY_FILE = re.compile(
    rf"{ENV_FILE.pattern}|[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials|ssh|aws|gnupg)"
    r"|id_(rsa|dsa|ecdsa|ed25519)(?!.*\.pub$).*|.*\.(pem|key|p12|pfx|jks|keystore|tfvars)"
    r"|\.?(credentials|secrets?)(\.(json|toml|ya?ml|ini))?",
    re.IGNORECASE,
)
SECRET = "it may hold keys"
_ALWAYS_IGNORED = (".git", ".venv", "node_modules", "__pycache__")
_DEEPEST = 100
_MOST_LOOKED_AT = 200_000  # in one folder that is left out


def why_left_out(path: str, status: os.stat_result, rules: IgnoreRules) -> str:
    """For a path that has just appeared, by its name. Empty if it is to be kept."""
    name, is_folder = os.path.basename(path), stat.S_ISDIR(status.st_mode)
    if _KEY_FILE.fullmatch(name):
        return SECRET
    if name in _ALWAYS_IGNORED or (is_folder and path.count("/") >= _DEEPEST):
        return IGNORED
    return IGNORED if rules.ignore(path, is_folder=is_folder) else ""


def touched_folders(root: str, tree: Tree, since: float) -> dict[str, str]:
    """The folders that are left out, and in which something has changed since that time."""
    touched = {}
    for path, state in tree.items():
        if state.kind == "folder" and state.left_out and not is_bytecode(path):
            is_git = os.path.basename(path) == ".git"
            parts = ("HEAD", "refs", "index") if is_git else ("",)
            times = (t for part in parts for t in _change_times(os.path.join(root, path, part)))
            if any(time > since for time in itertools.islice(times, _MOST_LOOKED_AT)):
                touched[path] = (
                    "commits and the index stay as they are" if is_git else state.left_out
                )
    return touched


def _change_times(top: str) -> Iterator[float]:
    with ignoring(OSError):
        yield os.lstat(top).st_ctime
        for parent, folders, files in os.walk(top):
            folders[:] = [name for name in folders if name != "__pycache__"]
            yield from (os.lstat(os.path.join(parent, n)).st_ctime for n in (*folders, *files))
