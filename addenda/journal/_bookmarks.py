"""A bookmark: all that a long journal adds up to at one line, so that only the rest need be read.

It is only ever a short cut. One that another version of this code made, or that does not fit the
journal, is passed over, and no archive holds one.
"""

import copyreg
import functools
import gc
import hashlib
import io
import pickle
import sys
from pathlib import Path
from typing import Any

from attrs import frozen

from addenda._util.log import ignoring
from addenda.context._data._images import Image
from addenda.context._data._plain import Data
from addenda.context._messages import Message
from addenda.context._transcript import Transcript
from addenda.context._window import CacheWatch, Meter, Vocabulary
from addenda.journal._format import linked_image
from addenda.journal._sessions import StoredSession
from addenda.journal._store import blob_name
from addenda.renderers._dialects._patches import Patches


@frozen
class KnownState:
    """The dict that a prompt gives up to `last`, which is its message number `count`."""

    count: int
    last: Message
    state: Data
    patches: Patches


@frozen
class Position:
    """A journal's line, by its number, its offsets and its hash."""

    number: int = 0
    start: int = 0
    end: int = 0
    hash: str = ""

    def moved_to_end(self, stored: StoredSession) -> "Position":
        number, end, line = self.number, self.end, b""
        for line in stored.store.read(stored.id, self.end):
            number, end = number + 1, end + len(line)
        return Position(number, end - len(line), end, blob_name(line))


@frozen
class Bookmark:
    """The views of a journal as they stood after the line at `position`."""

    position: Position
    transcript: Transcript
    meter: Meter
    cache: CacheWatch
    known: KnownState

    def store_for(self, stored: StoredSession) -> None:
        pickler = pickle.Pickler(data := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | {
            Image: lambda i: (Image, (i.blob, i.media_type, i.width, i.height, i.size)),
            Vocabulary: lambda _: (Vocabulary, ()),
        }
        pickler.dump(self)
        content = io.BytesIO(_seal(data.getvalue()) + data.getvalue())
        stored.store.attach(stored.id, "bookmark.1", content)


def bookmark_of(stored: StoredSession, vocabulary: Vocabulary) -> Bookmark | None:
    with stored.store.attachment(stored.id, "bookmark.1") or io.BytesIO() as file:
        seal, data = file.read(hashlib.sha256().digest_size), file.read()
    if not data or seal != _seal(data):
        return None
    with ignoring(pickle.UnpicklingError):
        found: Bookmark = _Reader(data, stored, vocabulary).load()
        line = next(stored.store.read(stored.id, found.position.start), b"")
        return found if blob_name(line) == found.position.hash else None
    return None


class _Reader(pickle.Unpickler):
    """Makes only the classes that hold a journal's facts, so that a bookmark can run nothing."""

    def __init__(self, data: bytes, stored: StoredSession, vocabulary: Vocabulary) -> None:
        super().__init__(io.BytesIO(data))
        self._made_anew: dict[object, Any] = {
            Image: lambda *fields: linked_image(Image(*fields), stored.store),
            Vocabulary: lambda: vocabulary,
        }

    def load(self) -> Any:
        """Read it with the garbage collector paused, which would take half of the time."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().load()
        finally:
            if was_enabled:
                gc.enable()

    def find_class(self, module: str, name: str) -> Any:
        found = vars(sys.modules[module]).get(name) if module in sys.modules else None
        is_ours = module.startswith("addenda.context.") or module in (__name__, Patches.__module__)
        if is_ours and isinstance(found, type) and found.__module__ == module:
            return self._made_anew.get(found, found)
        raise pickle.UnpicklingError(f"{module}.{name} has no place in a bookmark")


def _seal(data: bytes) -> bytes:
    """A hash of a bookmark together with the code that gave its meaning."""
    digest = hashlib.sha256(_hash_of_code())
    digest.update(data)
    return digest.digest()


@functools.cache
def _hash_of_code() -> bytes:
    package = Path(__file__).parents[1]
    folders = ("context", "journal", "renderers/_dialects")
    files = sorted(file for folder in folders for file in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest()
