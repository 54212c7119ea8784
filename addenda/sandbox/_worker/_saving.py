"""Saving the cells' variables, and bringing them back in another process.

Only a confined worker ever reads this format: it is a pickle that the model's code could write.
There are two slots, written in turn and checksummed, so a kill in mid-write loses nothing.
"""

import contextlib
import functools
import importlib.util
import io
import os
import pickle
import re
import struct
import sys
import types
import zlib
from collections.abc import Iterator
from typing import Any

from addenda.context._changes import KeyPath, lookup
from addenda.sandbox._launch import SLOT_FDS

MAX_VARIABLE_BYTES, MAX_TOTAL_BYTES = 64 << 20, 256 << 20
_FORMAT = b"addenda variables 1 "
_MAGIC = _FORMAT + b"%d.%d" % sys.version_info[:2]  # code objects are for one Python
_HEADER = struct.Struct("!32sQQI")  # magic, serial, length, checksum
_LENGTH = struct.Struct("!I")
# One memo spans all variables, so that aliases hold. In this protocol its entries are numbered
# explicitly, so a variable that fails to load cannot shift those of the rest.
_PROTOCOL = 3
_HELPERS = "_addenda_saved"  # the name under which stored pickles find the functions below


class Saver:
    def __init__(self, namespace: dict[str, Any], session: object, cloudpickle_folder: str) -> None:
        self.dotted_imports: set[str] = set()  # `import a.b` binds only `a`
        self._namespace = namespace
        self._session = session
        self._cloudpickle_folder = cloudpickle_folder

    def save(self, place: str) -> None:
        with self._modules() as cloudpickle:
            paths = dict(_containers(self._session, ()))
            variables = {n: v for n, v in list(self._namespace.items()) if not n.startswith("__")}
            aliases = {name: paths[id(v)] for name, v in variables.items() if id(v) in paths}
            wanted = {name: v for name, v in variables.items() if name not in aliases}
            body = self._pickled(cloudpickle, wanted)
            about = pickle.dumps((place, list(variables), aliases, sorted(self.dotted_imports)))
        data = b"".join([_LENGTH.pack(len(about)), about, *body])
        (_, older), (serial, _) = sorted((_serial(fd), fd) for fd in SLOT_FDS)
        os.ftruncate(older, 0)
        with open(older, "wb", closefd=False) as slot:
            slot.seek(_HEADER.size)
            slot.write(data)
        os.pwrite(older, _HEADER.pack(_MAGIC, serial + 1, len(data), zlib.crc32(data)), 0)

    def restore(self) -> dict[str, Any]:
        """After which cell the variables were saved, and which are lost; or else who saved them."""
        data = next(filter(None, map(_contents, sorted(SLOT_FDS, key=_serial, reverse=True))), None)
        if data is None:
            return {"python": _other_python()}
        file = io.BytesIO(data)
        place, names, aliases, imports = pickle.loads(file.read(*_LENGTH.unpack(file.read(4))))
        for module in imports:
            with contextlib.suppress(Exception):
                importlib.import_module(module)
                self.dotted_imports.add(module)
        with self._modules():
            start = file.tell()
            try:
                found = _load_all(file, careful=False)
            except Exception:
                file.seek(start)
                found = _load_all(file, careful=True)
        for name, path in aliases.items():
            with contextlib.suppress(LookupError, TypeError):
                found[name] = lookup(self._session, path)
        self._namespace.update((name, found[name]) for name in names if name in found)
        return {"after": place, "lost": [name for name in names if name not in found][:100]}

    def _pickled(self, cloudpickle: Any, variables: dict[str, Any]) -> list[bytes]:
        """A failed dump spoils the shared memo, so then each is first tried by itself."""

        def dumps(names: list[str]) -> Iterator[bytes]:
            sink = _Sink()
            pickler = _pickler_class(cloudpickle, self._namespace)(sink, _PROTOCOL)
            for name in names:
                pickler.dump((name, variables[name]))
                yield sink.take()

        with contextlib.suppress(Exception):
            return list(dumps(list(variables)))
        fitting, room = [], MAX_TOTAL_BYTES
        for name in variables:
            with contextlib.suppress(Exception):
                if (size := len(next(dumps([name])))) <= room:
                    fitting.append(name)
                    room -= size
        return list(dumps(fitting))

    @contextlib.contextmanager
    def _modules(self) -> Iterator[Any]:
        """addenda's cloudpickle, for a while: the environment may have none, or another."""
        ours = ("cloudpickle", "cloudpickle.cloudpickle", _HELPERS)
        theirs = {name: sys.modules.pop(name) for name in ours if name in sys.modules}
        try:
            spec = importlib.util.spec_from_file_location(
                ours[0], f"{self._cloudpickle_folder}/__init__.py"
            )
            assert spec
            assert spec.loader
            spec.loader.exec_module(
                sys.modules.setdefault(ours[0], importlib.util.module_from_spec(spec))
            )
            helpers = sys.modules[_HELPERS] = types.ModuleType(_HELPERS)
            for function in (_new_function, _new_cell, _fill, _cached, _register):
                function.__module__ = _HELPERS
                setattr(helpers, function.__name__, function)
            yield sys.modules[ours[0]]
        finally:
            for name in ours:
                sys.modules.pop(name, None)
            sys.modules.update(theirs)


def _load_all(file: io.BytesIO, *, careful: bool) -> dict[str, Any]:
    """With `careful`, a variable that fails is skipped, as is any that shares a part of it."""
    # Only the slower, pure-Python unpickler lets its memo be edited.
    unpickler: Any = (pickle._Unpickler if careful else pickle.Unpickler)(file)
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


class _Sink:
    def __init__(self) -> None:
        self._parts: list[bytes] = []
        self._size = self._total = 0

    def write(self, data: bytes) -> None:
        self._size, self._total = self._size + len(data), self._total + len(data)
        if self._size > MAX_VARIABLE_BYTES or self._total > MAX_TOTAL_BYTES:
            raise OverflowError
        self._parts.append(bytes(data))

    def take(self) -> bytes:
        data = b"".join([_LENGTH.pack(self._size), *self._parts])
        self._parts, self._size = [], 0
        return data


def _pickler_class(cloudpickle: Any, namespace: dict[str, Any]) -> Any:
    def reducer_override(self: Any, value: Any) -> Any:
        # These hold locks or weak references, so they are made anew.
        if type(value) is functools.cached_property:
            return type(value), (value.func,), {"attrname": value.attrname}
        if type(value) is functools.singledispatchmethod:
            return type(value), (value.func,), {**value.dispatcher.registry}, None, None, _register
        if type(value) is types.FunctionType and value.__code__ is _DISPATCHING:
            default, registry = vars(value)["__wrapped__"], {**vars(value)["registry"]}
            if value.__module__ == "__main__":
                return functools.singledispatch, (default,), registry, None, None, _register
        # cloudpickle would give a function a copy of its globals; it must share the cells' own.
        if type(value) is types.FunctionType and value.__globals__ is namespace:
            state = {name: getattr(value, name) for name in _FUNCTION_STATE}
            return _new_function, (value.__code__, value.__closure__), state, None, None, _fill
        if type(value) is types.CellType:  # by identity, so that closures go on sharing it
            state = {}
            with contextlib.suppress(ValueError):  # it is empty
                state = {"cell_contents": value.cell_contents}
            return _new_cell, (), state, None, None, _fill
        if type(value) is _CACHED and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        # It would also pass off an open file's contents as the file, and copy a huge array first.
        if type(value) is io.TextIOWrapper or _bytes_in(value) > MAX_VARIABLE_BYTES:
            raise pickle.PicklingError
        return cloudpickle.Pickler.reducer_override(self, value)

    return type("Pickler", (cloudpickle.Pickler,), {"reducer_override": reducer_override})


_CACHED = type(functools.cache(len))
_DISPATCHING = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_FUNCTION_STATE = (
    *("__name__", "__qualname__", "__module__", "__doc__", "__dict__"),
    *("__defaults__", "__kwdefaults__", "__annotations__"),
)


def _bytes_in(value: Any) -> int:
    if type(value) is bytearray:
        return len(value)
    return int(value.nbytes) if type(value).__name__ == "ndarray" else 0


def _new_function(code: types.CodeType, cells: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(sys.modules["__main__"]), None, None, cells)


def _new_cell() -> types.CellType:
    return types.CellType()


def _fill(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _containers(value: Any, path: KeyPath) -> Iterator[tuple[int, KeyPath]]:
    if isinstance(value, dict | list) and len(path) < 8:
        yield id(value), path
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            yield from _containers(item, (*path, key))


def _serial(fd: int) -> int:
    """One too large to be followed is damaged, and counts as the oldest."""
    header = os.pread(fd, _HEADER.size, 0)
    serial = int(_HEADER.unpack(header)[1]) if len(header) == _HEADER.size else 0
    return serial if serial < 1 << 62 else 0


def _other_python() -> str | None:
    magic = os.pread(max(SLOT_FDS, key=_serial), 32, 0).rstrip(b"\0")
    other = magic != _MAGIC and re.fullmatch(_FORMAT + rb"(3\.\d+)", magic)
    return other[1].decode() if other else None


def _contents(fd: int) -> bytes | None:
    with contextlib.suppress(struct.error):
        magic, _, length, checksum = _HEADER.unpack(os.pread(fd, _HEADER.size, 0))
        data = os.pread(fd, min(length, 2 * MAX_TOTAL_BYTES), _HEADER.size)
        if magic.rstrip(b"\0") == _MAGIC and zlib.crc32(data) == checksum:
            return data
    return None
