"""The default store, which keeps each session in a folder. No other code knows its files' names.

All the sessions of a state folder share one folder of blobs, so the same bytes are kept once. Each
session has a list of the blobs that it uses, and the collector removes those that no list names.

Why that is safe: a writer holds the blobs' lock, shared, while it first adds the name to its list
and then renames the finished file into place. The collector holds the lock alone. So it never sees
a blob that is not yet listed, and a draft that it finds was left by a crash. It only ever removes
whole files, so it can be killed at any moment too.
"""

import contextlib
import fcntl
import math
import mmap
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from addenda._util.files import PathLike, private
from addenda._util.home import StateFolder
from addenda._util.log import ignoring, note_ignored
from addenda.errors import ConfigError, JournalError
from addenda.journal._lines import AppendOnlyFile, is_being_written, lines_of_file, lock_file
from addenda.journal._store import Attachment, Store, blob_name
from addenda.journal._variables import SavedVariables

DEFAULT_LIMIT_MB = 2048
_JOURNAL, _SAVES, _INBOX = "journal.jsonl", "variables.2.jsonl", "inbox"
_LISTED, _PINNED, _SCRATCH = "blobs.1", "pinned.1", "writes.1"
_LETTER_SUFFIX = ".1"  # the version of a letter's format
_BLOB_NAME = re.compile(r"[0-9a-f]{64}")
# As shares of the limit: the largest blob, what is written between checks, and what a trim leaves.
_LARGEST, _UNCHECKED, _TRIMMED_TO = 0.25, 0.05, 0.9


class FolderStore(Store):
    """The sessions and blobs of one state folder.

    `journal` is the path of one more session's journal, which may be a copy or a pipe, anywhere.
    """

    def __init__(self, state: StateFolder, journal: Path | None = None) -> None:
        self.limit = _limit_in_bytes()
        self._sessions, self._blobs = state.sessions, state.blobs
        self._elsewhere = {journal.absolute().parent.name: journal} if journal else {}
        self._unchecked_bytes = math.inf  # so that the first blob leads to a check

    @classmethod
    def around(cls, path: PathLike) -> tuple["FolderStore", str, bool]:
        """Open the store around a journal or its folder.

        Returns the store, the session's id, and whether it lies among a state folder's sessions.
        """
        journal = Path(path, _JOURNAL) if os.path.isdir(path) else Path(path)
        folder = journal.absolute().parent
        state = StateFolder(folder.parent.parent)
        return cls(state, journal), folder.name, folder.parent == state.sessions

    # List

    def sessions(self) -> dict[str, float]:
        times = {}
        for path in self._sessions.glob(f"*/{_JOURNAL}"):
            with ignoring(OSError):  # it has just been removed
                times[path.parent.name] = path.stat().st_mtime
        return {name: times[name] for name in sorted(times, key=times.__getitem__, reverse=True)}

    def exists(self, session: str) -> bool:
        return self.location(session).exists()

    def location(self, session: str) -> Path:
        return self._elsewhere.get(session) or self._sessions / session / _JOURNAL

    def scratch(self, session: str) -> Path:
        return self._folder(session) / _SCRATCH

    def remove(self, session: str) -> None:
        try:
            with ignoring(FileNotFoundError):
                shutil.rmtree(self._folder(session))
        except OSError as error:
            raise JournalError(f"cannot remove {error.filename}: {error.strerror}") from None

    # Lock and append

    def lock(self, session: str) -> AppendOnlyFile:
        return lock_file(self.location(session), "journal")

    def is_locked(self, session: str) -> bool:
        return is_being_written(self.location(session))

    def create(self, session: str, lines: Iterable[bytes]) -> None:
        journal = self.location(session)
        with contextlib.closing(lock_file(journal.with_suffix(".draft"), "journal")) as draft:
            try:
                if journal.exists():
                    raise ConfigError(f"the session {session} already exists")
                os.truncate(draft.path, 0)  # a crash may have left one
                for line in lines:
                    draft.append(line)
                draft.sync()
                draft.path.rename(journal)
            except BaseException:
                with ignoring(OSError):
                    draft.path.unlink()
                    journal.parent.rmdir()
                raise

    def append_saves(self, session: str, lines: Iterable[bytes]) -> bool:
        path = self._folder(session) / _SAVES
        with (
            ignoring(JournalError, OSError),
            contextlib.closing(AppendOnlyFile(path, "file", shared=True)) as file,
        ):
            if not file.mend_end():
                file.append(b"")
            for line in lines:
                file.append(line)
            return True
        return False

    def post(self, session: str, letter: bytes) -> None:
        inbox = self._folder(session) / _INBOX
        draft = inbox / f"{time.time_ns():020}-{os.getpid()}.draft"
        try:
            inbox.mkdir(0o700, exist_ok=True)
            with open(draft, "xb", opener=private) as file:
                file.write(letter + b"\n")
            draft.rename(draft.with_suffix(_LETTER_SUFFIX))
        except OSError as error:
            raise JournalError(f"cannot write to {inbox}: {error.strerror}") from None

    # Read

    def read(self, session: str, offset: int = 0) -> Iterator[bytes]:
        return lines_of_file(self.location(session), "journal", offset)

    def last_line(self, session: str) -> bytes:
        with ignoring(OSError), self.location(session).open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
            return file.read().rstrip().rpartition(b"\n")[2]
        return b""

    def saves(self, session: str) -> Iterator[bytes]:
        with (
            ignoring(OSError, ValueError),
            open(self._folder(session) / _SAVES, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            end = len(content)
            while end > 0:
                start = content.rfind(b"\n", 0, end - 1) + 1
                yield content[start:end]
                end = start

    def letters(self, sessions: Iterable[str]) -> Iterator[tuple[bytes, Callable[[], None]]]:
        inboxes = filter(Path.is_dir, (self._folder(session) / _INBOX for session in sessions))
        paths = [path for inbox in inboxes for path in inbox.glob(f"*{_LETTER_SUFFIX}")]
        for path in sorted(paths, key=lambda path: path.name):
            with ignoring(OSError):
                yield path.read_bytes(), partial(path.unlink, missing_ok=True)

    # Put and get

    def put(self, session: str, data: bytes) -> str | None:
        if len(data) > self.limit * _LARGEST:
            return None
        name = blob_name(data)
        try:
            with self._blobs_locked(fcntl.LOCK_SH):
                self._add_names(session, _LISTED, [name])
                self._write_blob(name, data)
            self._unchecked_bytes += len(data)
            if self._unchecked_bytes > self.limit * _UNCHECKED:
                self._unchecked_bytes = 0
                if sum(status.st_size for _, status in self._blob_files()) > self.limit:
                    self.collect()
        except OSError as error:
            note_ignored(error)
            return None
        return name

    def get(self, name: str, most_bytes: float = math.inf) -> bytes | None:
        path = self._blobs / name
        with ignoring(OSError):
            if _BLOB_NAME.fullmatch(name) and path.stat().st_size <= most_bytes:
                data = path.read_bytes()
                return data if blob_name(data) == name else None
        return None

    def open(self, name: str) -> IO[bytes] | None:
        with ignoring(OSError):
            return (self._blobs / name).open("rb") if _BLOB_NAME.fullmatch(name) else None
        return None

    def keep(self, session: str, names: Iterable[str], *, pinned: bool = False) -> None:
        if names := list(filter(_BLOB_NAME.fullmatch, names)):
            with ignoring(OSError), self._blobs_locked(fcntl.LOCK_SH):
                for list_name in (_PINNED, _LISTED) if pinned else (_LISTED,):
                    self._add_names(session, list_name, names)

    def renew(self, names: Iterable[str]) -> bool:
        with ignoring(OSError):
            for name in filter(_BLOB_NAME.fullmatch, names):
                os.utime(self._blobs / name)
            return True
        return False

    def blobs_of(self, session: str) -> set[str]:
        return self._names_in(session, _LISTED)

    def collect(self) -> None:
        # An unreadable list stops the collection, since skipping it would lose its session's blobs.
        with ignoring(OSError), self._blobs_locked(fcntl.LOCK_EX):
            sessions, kept = os.listdir(self._sessions), []
            listed = set[str]().union(*map(self.blobs_of, sessions))
            for path, status in self._blob_files():
                if path.name in listed:
                    kept.append((status.st_mtime_ns, status.st_size, path))
                else:
                    path.unlink()
            if (total := sum(size for _, size, _ in kept)) <= self.limit:
                return
            needed = set[str]().union(*map(self._needed_to_resume, sessions))
            for _, size, path in sorted(kept, key=lambda blob: (blob[2].name in needed, blob)):
                if total <= self.limit * _TRIMMED_TO:
                    break
                path.unlink()
                total -= size

    def attach(self, session: str, name: Attachment, content: IO[bytes]) -> None:
        with ignoring(OSError), open(self._folder(session) / name, "wb", opener=private) as file:
            shutil.copyfileobj(content, file)

    def attachment(self, session: str, name: Attachment) -> IO[bytes] | None:
        with ignoring(OSError):
            return (self._folder(session) / name).open("rb")
        return None

    def shares_blobs_with(self, other: Store) -> bool:
        return isinstance(other, FolderStore) and other._blobs == self._blobs

    def _folder(self, session: str) -> Path:
        return self.location(session).absolute().parent

    def _needed_to_resume(self, session: str) -> set[str]:
        newest = SavedVariables(self, session).newest_line()
        return self._names_in(session, _PINNED).union(newest.blobs if newest else ())

    def _names_in(self, session: str, list_name: str) -> set[str]:
        with ignoring(FileNotFoundError, NotADirectoryError):
            return set((self._folder(session) / list_name).read_text("latin-1").split())
        return set()

    def _add_names(self, session: str, list_name: str, names: list[str]) -> None:
        with open(self._folder(session) / list_name, "ab", opener=private) as file:
            file.write("\n".join(["", *names, ""]).encode())  # the line before may be torn

    def _write_blob(self, name: str, data: bytes) -> None:
        if self.get(name) is not None:
            os.utime(self._blobs / name)
            return
        descriptor, draft = tempfile.mkstemp(prefix="draft-", dir=self._blobs)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(draft, self._blobs / name)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _blob_files(self) -> Iterator[tuple[Path, os.stat_result]]:
        for path in self._blobs.iterdir():
            with ignoring(FileNotFoundError):
                yield path, path.lstat()

    @contextlib.contextmanager
    def _blobs_locked(self, kind: int) -> Iterator[None]:
        self._blobs.mkdir(0o700, exist_ok=True)
        with open(f"{self._blobs}.lock", "r+b", opener=private) as lock:
            fcntl.flock(lock, kind)
            yield


def _limit_in_bytes() -> int:
    stated = os.environ.get("ADDENDA_STORE_MB") or str(DEFAULT_LIMIT_MB)
    if not re.fullmatch(r"[0-9]{1,9}", stated.strip()):
        raise ConfigError(f"ADDENDA_STORE_MB must be a whole number, not {stated!r:.40}")
    return int(stated) << 20
