"""The default store, which keeps each session in a folder. No other code knows its files' names.

All the sessions of one owner share one folder of blobs, so the same bytes are kept once. Each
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
from addenda._util.log import ignoring
from addenda.errors import ConfigError, JournalError
from addenda.journal._lines import AppendOnlyFile, is_being_written, lines_of_file, lock_file
from addenda.journal._store import Attachment, BlobFacts, Need, Store, blob_name
from addenda.journal._variables import blobs_of_newest_saves

_JOURNAL, _SAVES, _INBOX = "journal.jsonl", "variables.2.jsonl", "inbox"
_SCRATCH, _OWNER = "writes.1", "owner"
_LISTS = {Need.RECORD: "blobs.1", Need.UNDO: "for-undo.1", Need.GOING_ON: "pinned.1"}
_LISTED = _LISTS[Need.RECORD]  # which names them all
_LETTER_SUFFIX = ".1"  # the version of a letter's format
_BLOB_NAME = re.compile(r"[0-9a-f]{64}")


class FolderStore(Store):
    """The sessions and blobs of one state folder.

    `journal` is the path of one more session's journal, which may be a copy or a pipe, anywhere.
    """

    def __init__(
        self, state: StateFolder, journal: Path | None = None, owner: str | None = None
    ) -> None:
        super().__init__(owner)
        self._state = state
        own = StateFolder(state.owners / blob_name(owner.encode())[:32]) if owner else state
        self._root, self._sessions, self._blobs = own.path, own.sessions, own.blobs
        self._elsewhere = {journal.absolute().parent.name: journal} if journal else {}

    @classmethod
    def around(cls, path: PathLike) -> tuple["FolderStore", str, bool]:
        """Open the store around a journal or its folder.

        Returns the store, the session's id, and whether it lies among a state folder's sessions.
        """
        journal = Path(path, _JOURNAL) if os.path.isdir(path) else Path(path)
        folder = journal.absolute().parent
        state = StateFolder(folder.parent.parent)
        return cls(state, journal), folder.name, folder.parent == state.sessions

    # Owners

    def of_owner(self, owner: str | None) -> "FolderStore":
        return FolderStore(self._state, owner=owner)

    def owners(self, session: str | None = None) -> list[str]:
        names = []
        for file in self._state.owners.glob(f"*/{_OWNER}"):
            with ignoring(OSError, ValueError):
                if any(StateFolder(file.parent).sessions.glob(f"{session or '*'}/{_JOURNAL}")):
                    names.append(file.read_text("utf-8"))
        return sorted(filter(None, names))

    def forget_owner(self) -> None:
        if self.owner:
            _remove(self._root)

    def _name_owner(self) -> None:
        """Write down whose folder this is, since its name is a hash."""
        file, name = self._root / _OWNER, (self.owner or "").encode()
        with ignoring(OSError):
            if name and not (file.exists() and file.stat().st_size):
                with open(file, "wb", opener=private) as opened:
                    opened.write(name)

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
        _remove(self._folder(session))

    # Lock and append

    def lock(self, session: str) -> AppendOnlyFile:
        writer = lock_file(self.location(session), "journal")
        self._name_owner()
        return writer

    def is_locked(self, session: str) -> bool:
        return is_being_written(self.location(session))

    def create(self, session: str, lines: Iterable[bytes]) -> None:
        journal = self.location(session)
        with contextlib.closing(lock_file(journal.with_suffix(".draft"), "journal")) as draft:
            try:
                if journal.exists():
                    raise ConfigError(f"the session {session} already exists")
                self._name_owner()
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

    def _write(self, session: str, name: str, data: bytes) -> bool:
        with ignoring(OSError), self._blobs_locked(fcntl.LOCK_SH):
            self._add_names(session, _LISTED, [name])
            self._write_blob(name, data)
            return True
        return False

    def _size(self) -> int:
        with ignoring(OSError):
            return sum(status.st_size for _, status in self._blob_files())
        return 0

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

    def keep(self, session: str, names: Iterable[str], need: Need = Need.RECORD) -> None:
        if names := list(filter(_BLOB_NAME.fullmatch, names)):
            with ignoring(OSError), self._blobs_locked(fcntl.LOCK_SH):
                for list_name in dict.fromkeys([_LISTS[need], _LISTED]):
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
            needs = {
                name: need
                for need, list_name in _LISTS.items()
                for session in sessions
                for name in self._names_in(session, list_name)
            }
            for path, status in self._blob_files():
                if path.name in needs:
                    kept.append(
                        BlobFacts(needs[path.name], status.st_mtime, status.st_size, path.name)
                    )
                else:
                    path.unlink()
            if sum(blob.size for blob in kept) > self.limit:
                for blob in self._too_many(kept, blobs_of_newest_saves(self, sessions)):
                    (self._blobs / blob.name).unlink()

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


def _remove(folder: Path) -> None:
    try:
        with ignoring(FileNotFoundError):
            shutil.rmtree(folder)
    except OSError as error:
        raise JournalError(f"cannot remove {error.filename}: {error.strerror}") from None
