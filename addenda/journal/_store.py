"""The interface of a store, which keeps journals, blobs, locks and the list of sessions.

A store moves lines and bytes, and knows nothing of what they mean. All that is built on them, such
as handoffs, forks and archives, is written once for every store, in `_sessions`.

To add a store, subclass `Store` as `_folders` does, and have `_sessions.open_store` return it.
"""

import abc
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Literal

from addenda.journal._lines import LineWriter

# What a session may have besides its lines. Only release 0.1 wrote the last three.
Attachment = Literal["parent.1", "handoff.json", "workspace.1.tar", "variables.0", "variables.1"]


def blob_name(data: bytes) -> str:
    """The name under which every store keeps these bytes."""
    return hashlib.sha256(data).hexdigest()


class Store(abc.ABC):
    """A place where sessions are kept. `session` is always a session's id.

    Any method may be called from any thread. A journal that cannot be read or written raises
    `JournalError`. What is only kept beside a journal fails quietly, and its reader finds it gone.
    """

    limit: int  # the bytes that all blobs together may have

    # List

    @abc.abstractmethod
    def sessions(self) -> dict[str, float]:
        """Every session's id, with the time of its last record, the newest first."""

    @abc.abstractmethod
    def exists(self, session: str) -> bool:
        """Whether there is a journal under this id."""

    @abc.abstractmethod
    def location(self, session: str) -> Path:
        """Where the journal is, for a user to find it and for errors to name it."""

    @abc.abstractmethod
    def scratch(self, session: str) -> Path:
        """A private folder on this machine for what is on its way to the session's blobs.

        It need not exist yet, but its parent does. It outlasts a crash, and goes with the session.
        """

    @abc.abstractmethod
    def remove(self, session: str) -> None:
        """Delete all that the session has, except its blobs."""

    # Lock and append

    @abc.abstractmethod
    def lock(self, session: str) -> LineWriter:
        """Become the journal's one writer, and create the journal if need be.

        Raises `SessionBusyError` if it has a writer. The lock must end with the process, however
        that ends.
        """

    @abc.abstractmethod
    def is_locked(self, session: str) -> bool:
        """Whether some process is the journal's writer now."""

    @abc.abstractmethod
    def create(self, session: str, lines: Iterable[bytes]) -> None:
        """Store a new journal with all of these lines, or else store nothing."""

    @abc.abstractmethod
    def append_saves(self, session: str, lines: Iterable[bytes]) -> bool:
        """Add lines to the session's list of saved variables. Returns whether they were kept."""

    @abc.abstractmethod
    def post(self, session: str, letter: bytes) -> None:
        """Leave a line for the session's writer. This needs no lock."""

    # Read

    @abc.abstractmethod
    def read(self, session: str, offset: int = 0) -> Iterator[bytes]:
        """The journal's lines, with their line ends, that follow its first `offset` bytes."""

    @abc.abstractmethod
    def last_line(self, session: str) -> bytes:
        """Read only the journal's last line. A line of over 4,000 bytes may lack its start."""

    @abc.abstractmethod
    def saves(self, session: str) -> Iterator[bytes]:
        """The lines of saved variables, the newest first, since a long session has many."""

    @abc.abstractmethod
    def letters(self, sessions: Iterable[str]) -> Iterator[tuple[bytes, Callable[[], None]]]:
        """The letters to these sessions, oldest first, each with a function that removes it."""

    # Put and get

    @abc.abstractmethod
    def put(self, session: str, data: bytes) -> str | None:
        """Keep a blob for a session. Returns its `blob_name`, or None if there is no room."""

    @abc.abstractmethod
    def get(self, name: str, most_bytes: float = math.inf) -> bytes | None:
        """A blob's bytes, or None if it is gone, damaged, or larger than `most_bytes`."""

    def open(self, name: str) -> IO[bytes] | None:
        """A blob as a file that never changes, so that it can be mapped. A store may have none."""
        return None

    @abc.abstractmethod
    def keep(self, session: str, names: Iterable[str], *, pinned: bool = False) -> None:
        """Keep existing blobs for one more session. Past the limit, pinned ones go last."""

    @abc.abstractmethod
    def renew(self, names: Iterable[str]) -> bool:
        """Mark these blobs as just used. Returns False if any is gone."""

    @abc.abstractmethod
    def blobs_of(self, session: str) -> set[str]:
        """The names of all blobs that were put or kept for the session."""

    @abc.abstractmethod
    def collect(self) -> None:
        """Delete the blobs that no session keeps, and then the oldest if the rest is too much."""

    @abc.abstractmethod
    def attach(self, session: str, name: Attachment, content: IO[bytes]) -> None:
        """Store one of the session's attachments."""

    @abc.abstractmethod
    def attachment(self, session: str, name: Attachment) -> IO[bytes] | None:
        """One of the session's attachments, open for the caller to read and close, or None."""

    # Copying, which is built on the above

    def shares_blobs_with(self, other: "Store") -> bool:
        """Whether both stores keep their blobs in one place, so that none need be copied."""
        return other is self

    def keep_from(self, source: "Store", session: str, names: Iterable[str]) -> None:
        """Keep blobs of `source` for a session. Copying one here also mends a damaged one."""
        self.keep(session, names := list(names))
        for name in () if self.shares_blobs_with(source) else names:
            if (data := source.get(name)) is not None:
                self.put(session, data)

    def attach_from(self, source: "Store", owner: str, name: Attachment, session: str) -> None:
        """Give a session a copy of the attachment that `owner` has in `source`, if it has one."""
        if content := source.attachment(owner, name):
            with content:
                self.attach(session, name, content)
