"""The blob store: what is too large for a journal, in files named by their SHA-256.

All the sessions of a state folder share one store, so the same bytes are kept once. Each session
has a list of the blobs that it uses, and the collector removes those that no list names.

Why that is safe: a writer holds the store's lock, shared, while it first adds the name to its list
and then renames the finished file into place. The collector holds the lock alone. So it never sees
a blob that is not yet listed, and a draft that it finds was left by a crash. It only ever removes
whole files, so it can be killed at any moment too.
"""

import contextlib
import fcntl
import hashlib
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from addenda._util.files import private
from addenda._util.log import ignoring, note_ignored
from addenda.errors import ConfigError

FOLDER_NAME = LIST_NAME = "blobs.1"
DEFAULT_LIMIT_MB = 2048
_NAME = re.compile(r"[0-9a-f]{64}")
# As shares of the limit: the largest blob, what is written between checks, and what a trim leaves.
_LARGEST, _UNCHECKED, _TRIMMED_TO = 0.25, 0.05, 0.9


class BlobStore:
    """The store of one state folder. Past its limit, the blobs that were used longest ago go.

    Last of all go those that `precious` names for a session's folder.
    """

    def __init__(
        self, state: Path, precious: Callable[[Path], Iterable[str]] = lambda _: ()
    ) -> None:
        self._state = state
        self._precious = precious
        self._folder = state / FOLDER_NAME
        self.limit = _limit_in_bytes()
        self._unchecked_bytes = math.inf  # so that the first blob leads to a check

    def put(self, data: bytes, session_folder: Path) -> str | None:
        """Keep `data` for a session. Returns its name, or None if there is no room for it."""
        if len(data) > self.limit * _LARGEST:
            return None
        name = blob_name(data)
        try:
            with self._locked(fcntl.LOCK_SH):
                _add_to_list(name, session_folder)
                self._write(name, data)
            self._unchecked_bytes += len(data)
            if self._unchecked_bytes > self.limit * _UNCHECKED:
                self._unchecked_bytes = 0
                if sum(status.st_size for _, status in self._files()) > self.limit:
                    self.collect()
        except OSError as error:
            note_ignored(error)
            return None
        return name

    def get(self, name: str, most_bytes: float = math.inf) -> bytes | None:
        """None if the blob is gone, damaged, or larger than `most_bytes`."""
        path = self._folder / name
        with ignoring(OSError):
            if _NAME.fullmatch(name) and path.stat().st_size <= most_bytes:
                data = path.read_bytes()
                return data if blob_name(data) == name else None
        return None

    def open(self, name: str) -> IO[bytes] | None:
        """To read, unchecked. The file is never written again, so it may be mapped."""
        with ignoring(OSError):
            return (self._folder / name).open("rb") if _NAME.fullmatch(name) else None
        return None

    def renew(self, names: Iterable[str]) -> bool:
        """Mark these as just used. False if any is gone."""
        with ignoring(OSError):
            for name in filter(_NAME.fullmatch, names):
                os.utime(self._folder / name)
            return True
        return False

    def share(self, names: Iterable[str], source: "BlobStore", session_folder: Path) -> None:
        """Keep for one more session those of `names` that `source` has."""
        names = list(filter(_NAME.fullmatch, names))
        if source._folder != self._folder:
            for data in filter(None, map(source.get, names)):
                self.put(data, session_folder)
        elif names:
            with ignoring(OSError), self._locked(fcntl.LOCK_SH):
                _add_to_list("\n".join(names), session_folder)

    def collect(self) -> None:
        """Remove what no session lists, and then the oldest blobs if the rest is too much."""
        if not self._folder.is_dir():
            return
        with self._locked(fcntl.LOCK_EX):
            listed, kept = self._listed(), []
            for path, status in self._files():
                if path.name in listed:
                    kept.append((status.st_mtime_ns, status.st_size, path))
                else:
                    path.unlink()
            total = sum(size for _, size, _ in kept)
            aim = self.limit * _TRIMMED_TO if total > self.limit else total
            sessions = (self._state / "sessions").iterdir() if total > aim else ()
            precious = {name for session in sessions for name in self._precious(session)}
            for _, size, path in sorted(kept, key=lambda blob: (blob[2].name in precious, blob)):
                if total <= aim:
                    break
                path.unlink()
                total -= size

    def _write(self, name: str, data: bytes) -> None:
        if self.get(name) is not None:
            os.utime(self._folder / name)
            return
        descriptor, draft = tempfile.mkstemp(prefix="draft-", dir=self._folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(draft, self._folder / name)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _listed(self) -> set[str]:
        """An unreadable list raises, since to pass over it would lose its session's blobs."""
        names: set[str] = set()
        for session in (self._state / "sessions").iterdir():
            names.update(blobs_used_by(session))
        return names

    def _files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self._folder.iterdir():
            with ignoring(FileNotFoundError):
                yield path, path.lstat()

    @contextlib.contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        self._folder.mkdir(0o700, exist_ok=True)
        with open(self._state / f"{FOLDER_NAME}.lock", "r+b", opener=private) as lock:
            fcntl.flock(lock, kind)
            yield


def blob_name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def blobs_used_by(session_folder: Path) -> set[str]:
    with ignoring(FileNotFoundError, NotADirectoryError):
        return set((session_folder / LIST_NAME).read_text("latin-1").split())
    return set()


def _add_to_list(name: str, session_folder: Path) -> None:
    with open(session_folder / LIST_NAME, "ab", opener=private) as names:
        names.write(f"\n{name}\n".encode())  # the line before may be torn


def _limit_in_bytes() -> int:
    stated = os.environ.get("ADDENDA_STORE_MB") or str(DEFAULT_LIMIT_MB)
    if not re.fullmatch(r"[0-9]{1,9}", stated.strip()):
        raise ConfigError(f"ADDENDA_STORE_MB must be a whole number, not {stated!r:.40}")
    return int(stated) << 20
