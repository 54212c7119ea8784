"""The bytes that `Sandbox.dump` gives: a sandbox's variables, `memory` and count of cells.

The first line has the format's version and the SHA-256 of all that follows. The second is JSON, and
the blobs of one save come after it, end to end. Nothing is compressed, so a dump takes no more
memory than its own size. It may be a stranger's, so every field is checked, and only a worker reads
the pickles.
"""

import hashlib
import itertools
import json
import re
from typing import Any

from attrs import frozen

from addenda.context._data._plain import Data
from addenda.context._saves import SavedStep
from addenda.errors import StateError
from addenda.renderers._dialects._statements import read_literal
from addenda.renderers._literals import literal
from addenda.sandbox._protocol import MAX_BLOB_BYTES
from addenda.sandbox._reports import MAX_SYMBOL_CHARS

_FORMAT = 1
_FIRST_LINE = re.compile(rb"addenda sandbox (?P<format>\d{1,9}) (?P<hash>\S*)\n")
_MOST_JSON_BYTES = 64 << 20
_MOST_MEMORY_CHARS = 1_000_000
_MOST_SYMBOLS = 1000
_MOST_CELLS = 10**12
_BAD_FIELDS = "its fields are not those that `dump` writes"


class OneSave:
    """A store of variables that holds a single save, in memory."""

    def __init__(self, room: int = 0) -> None:
        self.room = room
        self.step: SavedStep | None = None
        self.blobs: dict[str, bytes | memoryview] = {}

    def put(self, data: bytes | memoryview) -> str:
        self.blobs[name := hashlib.sha256(data).hexdigest()] = data
        return name

    def get(self, name: str) -> bytes | None:
        return bytes(self.blobs[name]) if name in self.blobs else None

    def open(self, name: str) -> None:
        """Give no file, since there is none."""

    def record(self, step: SavedStep) -> bool:
        self.step = step
        return True

    def newest(self) -> SavedStep | None:
        return self.step


@frozen
class Dump:
    """What outlasts a sandbox. `symbols` is its table of variables, in the dict's order."""

    cells: int
    memory: Data
    symbols: dict[str, str]
    variables: OneSave


def write_dump(dump: Dump) -> bytes:
    step = dump.variables.step
    blobs = [dump.variables.blobs[name] for name in step.blobs] if step else []
    fields = {
        "cells": dump.cells,
        "memory": literal(dump.memory),
        "symbols": dump.symbols,
        "save": step and {"python": step.python, "index": step.index},
        "blobs": [len(blob) for blob in blobs],
    }
    parts = [json.dumps(fields).encode() + b"\n", *blobs]
    if len(parts[0]) > _MOST_JSON_BYTES:
        raise StateError("the sandbox has too many variables to dump")
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return b"".join([f"addenda sandbox {_FORMAT} {digest.hexdigest()}\n".encode(), *parts])


def read_dump(data: object) -> Dump:
    try:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise StateError(f"it must be bytes, not {type(data).__name__}")
        return _read(bytes(data))
    except (StateError, ValueError, RecursionError) as error:
        raise StateError(f"this is not a sandbox that can be loaded: {error}") from None


def _read(data: bytes) -> Dump:
    if not (first := _FIRST_LINE.match(data)):
        raise StateError("it does not start as the bytes of `dump` do")
    if int(first["format"]) > _FORMAT:
        raise StateError(f"it has format {int(first['format'])}, which needs a newer addenda")
    view, start = memoryview(data), first.end()
    if hashlib.sha256(view[start:]).hexdigest().encode() != first["hash"]:
        raise StateError("it was cut short or changed, since its checksum is wrong")
    end = data.find(b"\n", start, start + _MOST_JSON_BYTES) + 1
    match json.loads(data[start:end]) if end else None:
        case {
            "cells": int(cells),
            "memory": str(text),
            "symbols": dict(symbols),
            "save": save,
            "blobs": list(sizes),
        } if 0 <= cells < _MOST_CELLS and len(text) <= _MOST_MEMORY_CHARS and _is_table(symbols):
            if isinstance(memory := read_literal(text), dict):
                return Dump(cells, memory, symbols, _read_save(save, sizes, view[end:], cells))
    raise StateError(_BAD_FIELDS)


def _read_save(save: object, sizes: list[Any], blobs: memoryview, cells: int) -> OneSave:
    fits = all(type(size) is int and 0 < size <= MAX_BLOB_BYTES for size in sizes)
    if not fits or sum(sizes) != len(blobs):
        raise StateError("its blobs do not have the sizes that it lists")
    store, edges = OneSave(), itertools.accumulate(sizes, initial=0)
    for start, end in itertools.pairwise(edges):
        store.put(blobs[start:end])
    match save:
        case None:
            return store
        case {"python": str(python), "index": str(index)} if re.fullmatch(r"\d\.\d\d?", python):
            store.record(SavedStep(f"t1/i{cells}", python, index, tuple(store.blobs), foreign=True))
            return store
    raise StateError(_BAD_FIELDS)


def _is_table(symbols: Data) -> bool:
    texts = [*symbols, *symbols.values()]
    return len(symbols) <= _MOST_SYMBOLS and all(
        type(text) is str and len(text) <= MAX_SYMBOL_CHARS for text in texts
    )
