"""The interface for saving variables, which the sandbox uses and the journal provides."""

from typing import IO, Protocol

from attrs import frozen

Format1Files = list[bytes]  # the one or two files in which release 0.1 saved all variables


@frozen
class SavedStep:
    """The variables as one cell left them. Only a worker can read `index`."""

    after: str  # that cell's place
    python: str  # such as "3.11"; no other version can load them
    index: str
    blobs: tuple[str, ...]
    foreign: bool = False  # imported, so loading them may run a stranger's code


class VariableStore(Protocol):
    """Blobs, named by their SHA-256, and the saves that are made of them."""

    @property
    def room(self) -> int:
        """The bytes that one save may have."""

    def put(self, data: bytes) -> str | None:
        """Store a blob. Return its name, or None if it could not be kept."""

    def get(self, name: str) -> bytes | None:
        """Read a blob's bytes, or return None if it is gone."""

    def open(self, name: str) -> IO[bytes] | None:
        """Open a blob's own file, if it has one that never changes."""

    def record(self, step: SavedStep) -> bool:
        """Make `step` the newest save. Return False if a blob is gone, or the disk is full."""

    def newest(self) -> SavedStep | Format1Files | None:
        """The save from which a restore starts, if there is one."""
