"""Loading variables as release 0.1 saved them: two files, written in turn and checksummed."""

import contextlib
import io
import pickle
import struct
import sys
import types
import zlib
from collections.abc import Sequence
from typing import Any

from attrs import frozen

from addenda.sandbox._worker._saving._index import Index
from addenda.sandbox._worker._saving._pickling import FindsOurModules, Unpickler

_FORMAT = b"addenda variables 1 "
_HEADER = struct.Struct("!32sQQI")  # the format with the Python, a serial, length, checksum
_LENGTH = struct.Struct("!I")


@frozen
class OldSave:
    """One such file. `body` is a description, and then a pickle of each variable."""

    serial: int
    python: str
    body: bytes

    @property
    def is_readable(self) -> bool:
        """Code objects are for one Python."""
        return self.python == "{}.{}".format(*sys.version_info)

    def describe(self) -> tuple[str, Index]:
        """After which cell it was made, and what it holds."""
        place, names, aliases, imports = pickle.loads(self.body[_LENGTH.size : self._start])
        return place, Index(tuple(names), aliases=tuple(aliases.items()), imports=tuple(imports))

    def load(self) -> dict[str, Any]:
        pickles = self.body[self._start :]
        try:
            return _load_all(io.BytesIO(pickles), careful=False)
        except Exception:
            return _load_all(io.BytesIO(pickles), careful=True)

    @property
    def _start(self) -> int:
        return int(_LENGTH.size + _LENGTH.unpack_from(self.body)[0])


def newest_save(files: Sequence[bytes]) -> OldSave | None:
    saves = []
    for file in files:
        with contextlib.suppress(struct.error):
            magic, serial, length, checksum = _HEADER.unpack_from(file)
            body = file[_HEADER.size : _HEADER.size + length]
            if magic.startswith(_FORMAT) and zlib.crc32(body) == checksum:
                python = magic.removeprefix(_FORMAT).rstrip(b"\0").decode(errors="replace")
                saves.append(OldSave(serial, python, body))
    return max(saves, key=lambda save: save.serial, default=None)


class _CarefulUnpickler(FindsOurModules, pickle._Unpickler):
    """Only the slower, pure-Python unpickler lets its memo be edited."""


def _load_all(file: io.BytesIO, *, careful: bool) -> dict[str, Any]:
    """With `careful`, a variable that fails is skipped, as is any that shares a part of it."""
    unpickler: Any = (_CarefulUnpickler if careful else Unpickler)(file)
    found: dict[str, Any] = {}
    while prefix := file.read(_LENGTH.size):
        end, known = file.tell() + _LENGTH.unpack(prefix)[0], len(unpickler.memo) if careful else 0
        try:
            found.update([unpickler.load()])
        except Exception:
            if not careful:
                raise
            for index in list(unpickler.memo)[known:]:
                if not isinstance(unpickler.memo[index], str | bytes | type | types.FunctionType):
                    del unpickler.memo[index]  # it may be half built
        file.seek(end)
    return found
