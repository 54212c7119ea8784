"""The saver: a fork of the worker that pickles variables, and is then thrown away.

Pickling runs code, which may load a lazy image or move a file's offset. In a fork with files of
its own, none of that reaches a later cell. But a fork has no threads, so pickling an object of a
library that needs its own would wait for ever. For those the saver asks the worker.
"""

import contextlib
import io
import mmap
import pickle
import signal
import socket
import sys
import types
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
from attrs import frozen

from addenda.sandbox._protocol import MAX_BLOB_BYTES, pack_order, receive_order
from addenda.sandbox._worker._saving._index import (
    HAS_VIEWS,
    REACHES_MODULES,
    Blobs,
    BlobWriter,
    Group,
)
from addenda.sandbox._worker._saving._pickling import Pickler, from_parts

PATIENCE_SECONDS = 5  # without any output, after which a saver is taken to be stuck
_INLINE_BYTES = 2048
_TEXT_SLICE_CHARS = 1 << 20
_SMALLEST_BUFFER = 1 << 16
_BY_REFERENCE = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_CLASS_IDS = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS


class TooLarge(Exception):
    """The variables would take more than one save may."""


class Progress:
    """Ends a saver that is stuck, and keeps what it was pickling where the worker can read it."""

    def __init__(self) -> None:
        self._page = mmap.mmap(-1, mmap.PAGESIZE)
        self._variable = self._package = ""
        self._armed = False

    def arm(self) -> None:
        """Enable the timer, in the saver. Its signal ends the saver even inside native code."""
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        self._armed = True

    def start(self, variable: str) -> None:
        self._variable, self._package = variable, ""
        self._publish()
        self.resume()

    def resume(self) -> None:
        if self._armed:
            signal.setitimer(signal.ITIMER_REAL, PATIENCE_SECONDS)

    def pause(self) -> None:
        if self._armed:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def enter(self, package: str) -> None:
        if package != self._package:
            self._package = package
            self._publish()

    def read(self) -> tuple[str, str]:
        """The variable that was being pickled, and the package that its last object came from."""
        variable, package, *_ = self._page[:].decode(errors="replace").split("\0")
        return variable, package

    def _publish(self) -> None:
        text = f"{self._variable:.500}\0{self._package:.200}\0".encode(errors="replace")
        self._page[: len(text)] = text


@frozen
class Links:
    """The saver's connections to the store and to the worker, and what it knows of the worker."""

    store: BlobWriter
    worker: socket.socket
    progress: Progress
    needs_threads: Container[str]  # the packages whose objects the worker pickles
    worker_id: str  # unlike that of any other worker


@frozen
class _Pickled:
    group: Group
    objects: dict[int, object]  # those in it whose identity matters; held, so that no id is reused


def pickle_groups(
    variables: Mapping[str, object], guesses: Sequence[Sequence[str]], room: int, links: Links
) -> tuple[list[Group], dict[str, str]]:
    """Pickle variables in groups. Returns the groups, and why each other variable is in none.

    `guesses` are the likely groups. Those that turn out to share objects are pickled again as one.
    """
    pickled, unsaved, pending = [], {}, list(guesses)
    for names in pending:
        try:
            pickled.append(_GroupPickler(room, links).pickle(names, variables))
            room -= pickled[-1].group.size
        except BaseException as error:
            if len(names) > 1:
                pending += ([name] for name in names)
            else:
                kind = type(variables[names[0]]).__name__
                unsaved[names[0]] = "too large" if isinstance(error, TooLarge) else kind
        links.progress.pause()
    groups = []
    for sharing in _sharing_objects(pickled):
        if len(sharing) > 1:
            wanted = {name for group in sharing for name in group.names}
            pickler = _GroupPickler(room + sum(group.size for group in sharing), links)
            with contextlib.suppress(Exception):  # then they come back as separate copies
                sharing = [pickler.pickle([n for n in variables if n in wanted], variables).group]
            links.progress.pause()
        groups += sharing
    return groups, unsaved


def package_of(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


class _GroupPickler(Pickler):
    """Pickles one group straight into blobs. An array is read where it lies, with no copy."""

    def __init__(self, room: int, links: Links) -> None:
        super().__init__(self, protocol=5, buffer_callback=self._take_buffer)
        self._room, self._links = room, links
        self._size = 0
        self._unsent, self._stream = io.BytesIO(), list[str]()
        self._buffers: list[memoryview | _StoredPart] = []
        self._array_owners: list[object] = []
        self._has_frames = False

    def pickle(self, names: Sequence[str], variables: Mapping[str, Any]) -> _Pickled:
        for name in names:
            self._links.progress.start(name)
            is_long = type(value := variables[name]) is str and len(value) > _TEXT_SLICE_CHARS
            self.dump(self._store_text(value) if is_long else value)
        self._links.progress.pause()
        store, rest = self._links.store, self._unsent.getvalue()
        is_short = not self._stream and len(rest) <= _INLINE_BYTES
        stream = rest if is_short else (*self._stream, *store.write(rest))
        buffers = tuple(
            (len(part), store.write(part)) if isinstance(part, memoryview) else part.stored
            for part in self._buffers
        )
        met = [*(value for _, value in self.memo.copy().values()), *self._array_owners]
        used = [REACHES_MODULES] if any(map(_is_code, met)) else []
        # Frames share their arrays only until one is written, so copies serve them as well.
        if len({*map(id, self._array_owners)}) < len(self._array_owners) and not self._has_frames:
            used.append(HAS_VIEWS)
        group = Group(tuple(names), self._size, stream, buffers, tuple(used))
        return _Pickled(group, {id(value): value for value in _with_identity(met)})

    def reducer_override(self, value: Any) -> Any:
        self._links.progress.enter(package := package_of(value))
        self._has_frames |= package == "pandas"
        if isinstance(value, type):
            if value.__module__ == "__main__":  # else each save would give it a new random id
                _CLASS_IDS.setdefault(value, f"{self._links.worker_id}-{id(value)}")
        elif package in self._links.needs_threads and (parts := self._ask_worker(value)):
            return from_parts, tuple(map(pickle.PickleBuffer, parts))
        elif (owner := _owner_of_memory(value, package)) is not None:
            self._array_owners.append(owner)  # a view changes with it
        return super().reducer_override(value)

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self._count(len(view))
        self._links.progress.pause()  # the host may be slow
        for start in range(0, len(view), MAX_BLOB_BYTES):
            self._unsent.write(view[start : start + MAX_BLOB_BYTES])
            if self._unsent.tell() >= MAX_BLOB_BYTES // 2:
                self._stream += self._links.store.write(self._unsent.getvalue())
                self._unsent = io.BytesIO()
        self._links.progress.resume()

    def _store_text(self, text: str) -> "_StoredText":
        """Store a long string in slices, since pickle would make a copy of the whole."""
        self._links.progress.pause()
        size, blobs = 0, list[str]()
        for start in range(0, len(text), _TEXT_SLICE_CHARS):
            data = text[start : start + _TEXT_SLICE_CHARS].encode(errors="surrogatepass")
            self._count(len(data))
            size += len(data)
            blobs += self._links.store.write(data)
        return _StoredText(_StoredPart((size, tuple(blobs))))

    def _take_buffer(self, buffer: Any) -> bool:
        """Set a large or already stored buffer aside. Returns True to leave one in the stream."""
        view = buffer.raw()
        if isinstance(part := memoryview(buffer).obj, _StoredPart):
            self._buffers.append(part)
        elif len(view) < _SMALLEST_BUFFER:
            return True
        else:
            self._count(len(view))
            self._buffers.append(view)
        return False

    def _ask_worker(self, value: object) -> list["_StoredPart"]:
        """Have the worker pickle and store `value`, and return the stored parts.

        There are none if the worker has no such object, since it was made while pickling.
        """
        self._links.progress.pause()
        self._links.worker.sendall(pack_order((id(value), self._room - self._size)))
        answer = receive_order(self._links.worker)
        self._links.progress.resume()
        if isinstance(answer, str):
            raise TooLarge if answer == "too large" else pickle.PicklingError
        self._count(sum(size for size, _ in answer))
        return [_StoredPart(stored) for stored in answer]

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._room:
            raise TooLarge


class _StoredPart(bytearray):
    """Stands in the pickle for a buffer that is already in the store."""

    def __init__(self, stored: tuple[int, Blobs]) -> None:
        self.stored = stored


@frozen
class _StoredText:
    """Stands in the pickle for a string that is in the store, and is unpickled as that string."""

    part: _StoredPart

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (pickle.PickleBuffer(self.part), "utf-8", "surrogatepass")


def _is_code(value: object) -> bool:
    """Whether `value` is a module, a function, or a class that is not built in."""
    if issubclass(type(value), type):
        return value.__module__ != "builtins"
    return issubclass(type(value), _BY_REFERENCE)


def _owner_of_memory(value: Any, package: str) -> object:
    """What an array or a tensor has in common with its views."""
    if package == "torch" and getattr(value, "layout", None) is sys.modules["torch"].strided:
        return value.untyped_storage()
    if package == "numpy" and isinstance(value, sys.modules["numpy"].ndarray):
        return value if value.base is None else value.base
    return None


def _with_identity(values: Sequence[object]) -> Iterator[object]:
    """The values that can change, so that it matters whether two variables hold the same one."""
    kinds: dict[type, bool] = {}
    for value in values:
        kind = type(value)
        if issubclass(kind, _BY_REFERENCE):
            if getattr(value, "__module__", None) == "__main__":
                yield value
            continue
        if kind not in kinds:
            kinds[kind] = kind not in (tuple, frozenset) and not _is_hashed_by_value(value)
        if kinds[kind]:
            yield value


def _is_hashed_by_value(value: object) -> bool:
    try:
        by_value = hash(value) not in (object.__hash__(value), id(value))
    except Exception:
        return False
    return value is None or (by_value and package_of(value) != "__main__")


def _sharing_objects(pickled: Sequence[_Pickled]) -> list[list[Group]]:
    """Gather the groups into lists, so that any two with an object in common are in the same."""
    leaders = list(range(len(pickled)))

    def leader_of(number: int) -> int:
        while leaders[number] != number:
            number = leaders[number]
        return number

    holders: dict[int, int] = {}
    for number, each in enumerate(pickled):
        for other in {holders[shared] for shared in each.objects.keys() & holders.keys()}:
            leaders[leader_of(other)] = number
        holders.update(dict.fromkeys(each.objects, number))
    together: dict[int, list[Group]] = {}
    for number, each in enumerate(pickled):
        together.setdefault(leader_of(number), []).append(each.group)
    return list(together.values())
