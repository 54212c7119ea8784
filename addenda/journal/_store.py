"""The interface of a store, which keeps journals, blobs, locks and the list of sessions.

A store moves lines and bytes, and knows nothing of what they mean. All that is built on them, such
as handoffs, forks and archives, is written once for every store, in `_sessions`.

Each owner has a store of their own, within the same folder or database. So an id, a blob and the
limit on blobs all belong to one owner, and nothing of one can be reached through another.
"""

import abc
import enum
import hashlib
import math
import os
import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, ClassVar, Literal

from attrs import frozen

from addenda.context._events import Stored
from addenda.context._transcript import needed_blobs, undo_blobs
from addenda.errors import ConfigError
from addenda.journal._lines import LineWriter

# What a session may have besides its lines. Only release 0.1 wrote the last three.
Attachment = Literal[
    "parent.1",
    "handoff.json",
    "bookmark.1",
    "workspace-id.1",
    "last-message.1",
    "workspace.1.tar",
    "variables.0",
    "variables.1",
]

DEFAULT_LIMIT_MB = 2048
STORE_IS_FULL = (
    "the store has no room for {}; remove sessions with `addenda sessions --remove`, "
    "raise ADDENDA_STORE_MB, or free some of its disk"
)
# As shares of the limit: the largest blob, what is written between checks, and what a trim leaves.
_LARGEST, _UNCHECKED, _TRIMMED_TO = 0.25, 0.05, 0.9


class Need(enum.IntEnum):
    """What a session needs a blob for. Past the limit, those of a lower need go first."""

    RECORD = 0
    UNDO = 1
    GOING_ON = 2  # such a blob never goes


@frozen(order=True)
class BlobFacts:
    """What decides when a blob goes, in the order in which it counts."""

    need: Need
    used: float
    size: int
    name: str


def blob_name(data: bytes) -> str:
    """The name under which every store keeps these bytes."""
    return hashlib.sha256(data).hexdigest()


class Store(abc.ABC):
    """A place where sessions are kept. `session` is always a session's id.

    Any method may be called from any thread. A journal that cannot be read or written raises
    `JournalError`. What is only kept beside a journal fails quietly, and its reader finds it gone.
    """

    is_remote: ClassVar[bool] = False  # other machines use it too, and it may be away for a while

    def __init__(self, owner: str | None) -> None:
        stated = os.environ.get("ADDENDA_STORE_MB") or str(DEFAULT_LIMIT_MB)
        if not re.fullmatch(r"[0-9]{1,9}", stated.strip()):
            raise ConfigError(f"ADDENDA_STORE_MB must be a whole number, not {stated!r:.40}")
        if owner is not None and not (
            isinstance(owner, str) and owner.isprintable() and 0 < len(owner) <= 256
        ):
            raise ConfigError(f"an owner is one line of 1 to 256 characters, not {owner!r:.40}")
        self.owner = owner
        self.limit = int(stated) << 20  # the bytes that all its blobs together may have
        self._bytes_until_check = 0.0  # so that the first blob leads to a check of the size

    # Owners

    @abc.abstractmethod
    def of_owner(self, owner: str | None) -> "Store":
        """The store of that owner, in the same place as this one."""

    @abc.abstractmethod
    def owners(self, session: str | None = None) -> list[str]:
        """The owners that have a session in this place; with `session`, one of that id."""

    @abc.abstractmethod
    def forget_owner(self) -> None:
        """Delete what is left of this store's owner, once all their sessions are removed."""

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
        that ends, or soon after. A writer that has lost it must be refused.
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

    def put(self, session: str, data: bytes) -> str | None:
        """Keep a blob for a session. Returns its `blob_name`, or None if there is no room."""
        if len(data) > self.limit * _LARGEST or not self._write(
            session, name := blob_name(data), data
        ):
            return None
        self._bytes_until_check -= len(data)
        if self._bytes_until_check <= 0:
            if (size := self._size()) > self.limit:
                self.collect()
                if not self.renew([name]):  # all else is needed, so the next blob is checked too
                    return None
                size = self._size()
            self._bytes_until_check = min(self.limit * _UNCHECKED, self.limit - size)
        return name

    @abc.abstractmethod
    def _write(self, session: str, name: str, data: bytes) -> bool:
        """Store a blob, and list it for the session. Returns whether that worked."""

    @abc.abstractmethod
    def _size(self) -> int:
        """The bytes that all the blobs have."""

    @abc.abstractmethod
    def get(self, name: str, most_bytes: float = math.inf) -> bytes | None:
        """A blob's bytes, or None if it is gone, damaged, or larger than `most_bytes`."""

    def open(self, name: str) -> IO[bytes] | None:
        """A blob as a file that never changes, so that it can be mapped. A store may have none."""
        return None

    @abc.abstractmethod
    def keep(self, session: str, names: Iterable[str], need: Need = Need.RECORD) -> None:
        """Keep existing blobs for one more session."""

    def keep_for(self, session: str, events: Collection[Stored]) -> set[str]:
        """Keep the blobs that these events need for an undo, or to go on. Returns their names."""
        for_undo = {name for event in events for name in undo_blobs(event)}
        to_go_on = {name for event in events for name in needed_blobs(event)}
        self.keep(session, for_undo, Need.UNDO)
        self.keep(session, to_go_on, Need.GOING_ON)
        return for_undo | to_go_on

    @abc.abstractmethod
    def renew(self, names: Iterable[str]) -> bool:
        """Mark these blobs as just used. Returns False if any is gone."""

    @abc.abstractmethod
    def blobs_of(self, session: str) -> set[str]:
        """The names of all blobs that were put or kept for the session."""

    @abc.abstractmethod
    def collect(self) -> None:
        """Delete the blobs that no session keeps, and then those of `_too_many`."""

    def _too_many(
        self, blobs: Sequence[BlobFacts], newest_saves: Container[str]
    ) -> Iterator[BlobFacts]:
        """The blobs that must go, for the rest to be well within the limit."""
        total = sum(blob.size for blob in blobs)
        for blob in sorted(blobs):
            if (
                total > self.limit * _TRIMMED_TO
                and blob.need < Need.GOING_ON
                and blob.name not in newest_saves
            ):
                total -= blob.size
                yield blob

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

    def attach_from(self, source: "Store", other: str, name: Attachment, session: str) -> None:
        """Give a session a copy of the attachment that the session `other` has in `source`."""
        if content := source.attachment(other, name):
            with content:
                self.attach(session, name, content)
