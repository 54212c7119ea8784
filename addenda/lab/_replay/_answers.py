"""A stored session's tool calls, as the answers that replay gives in the tools' place."""

import collections
from typing import Any

from addenda import events as ev
from addenda.context._api import Parcel, Place
from addenda.journal._api import SessionFolder, blob_name
from addenda.lab._sessions._history import History
from addenda.renderers._api import read_literal
from addenda.sandbox._api import EndCell, rebuild_exception


class RecordedCalls:
    """Finds the record of a call by its cell, its name and its arguments, each once."""

    def __init__(self, history: History) -> None:
        self.names: set[str] = set()
        self._store = SessionFolder(history.path).blob_store()
        # By cell, name, and the hash of the arguments, or None where those were not kept whole.
        self._ends: dict[tuple[Place, str, str | None], collections.deque[ev.ToolEnded]] = {}
        hashes: dict[int, str | None] = {}
        for event in history.events:
            if isinstance(event, ev.ToolStarted):
                hashes[event.call] = (
                    None if event.redacted else event.blob or _hash(event.arguments)
                )
            elif isinstance(event, ev.ToolEnded):
                self.names.add(event.name)
                key = event.place, event.name, hashes.get(event.call)
                self._ends.setdefault(key, collections.deque()).append(event)

    def take(self, place: Place, name: str, arguments: str) -> ev.ToolEnded | None:
        for hashed in (_hash(arguments), None):
            if ends := self._ends.get((place, name, hashed)):
                return ends.popleft()
        return None

    def answer(self, ended: ev.ToolEnded) -> Any:
        """Return what the call returned, or raise the like of what it raised."""
        if ended.error:
            name, *bases = ended.error_classes or ["Exception"]
            raise rebuild_exception(name, bases, read_literal(ended.error_arguments or "[]"))
        if ended.result is None:
            raise EndCell
        data = self._store.get(ended.blob) if ended.blob else None
        if ended.outlined or (ended.blob and data is None):
            raise LookupError(f"this result of {ended.name}() is not in the blob store")
        if data and ended.is_parcel:
            return Parcel.from_bytes(data).open()
        return read_literal(data.decode() if data else ended.result)


def _hash(arguments: str) -> str:
    return blob_name(arguments.encode(errors="replace"))
