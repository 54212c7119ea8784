"""Keeping the workspace's secrets out of saved variables, which are stored and exported."""

import base64
import binascii
import hashlib
from collections.abc import Callable
from typing import IO

from attrs import evolve

from addenda._util.log import ignoring
from addenda.context._saves import Format1Files, SavedStep, VariableStore
from addenda.sandbox._protocol import STAND_IN
from addenda.sandbox._secrets._masks import Masks


class MaskedStore:
    """A store of variables that holds stand-ins for secrets, and gives back the secrets.

    It swaps bytes for others of the same length, and so need not unpickle anything. A blob that
    changes gets another name, which is swapped in the save's index in the same way.
    """

    def __init__(self, store: VariableStore, masks: Masks) -> None:
        self._store, self._masks = store, masks
        self._stored_as: dict[str, str] = {}  # by the name that the worker knows

    @property
    def room(self) -> int:
        return self._store.room

    def put(self, data: bytes) -> str | None:
        stored = self._store.put(hidden := self._masks.hide_in_pickle(data))
        if not stored or hidden == data:
            return stored
        self._stored_as[name := hashlib.sha256(data).hexdigest()] = stored
        return name

    def get(self, name: str) -> bytes | None:
        """A blob. None if it has a stand-in whose secret is gone, so that its variable is lost."""
        data = self._store.get(self._stored_as.get(name, name))
        data = data and self._masks.restore_in_pickle(data)
        return None if data and STAND_IN.search(data) else data

    def open(self, name: str) -> IO[bytes] | None:
        if self._masks and self.get(name) != self._store.get(name):
            return None
        return self._store.open(name)

    def record(self, step: SavedStep) -> bool:
        def hide(index: bytes) -> bytes:
            for name in self._stored_as.keys() & step.blobs:
                index = index.replace(name.encode(), self._stored_as[name].encode())
            return self._masks.hide_in_pickle(index)

        blobs = tuple(self._stored_as.get(name, name) for name in step.blobs)
        step = _with_index_changed(step, hide) if self._masks else step
        return self._store.record(evolve(step, blobs=blobs))

    def newest(self) -> SavedStep | Format1Files | None:
        step = self._store.newest()
        if not isinstance(step, SavedStep):
            return step
        return _with_index_changed(step, self._masks.restore_in_pickle)


def _with_index_changed(step: SavedStep, change: Callable[[bytes], bytes]) -> SavedStep:
    with ignoring(binascii.Error, ValueError):  # the worker will find that it cannot be read
        return evolve(step, index=base64.b64encode(change(base64.b64decode(step.index))).decode())
    return step
