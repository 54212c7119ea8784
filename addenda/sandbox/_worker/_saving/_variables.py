"""The worker's side of saving: what to pickle, the fork that does it, and the report."""

import contextlib
import gc
import os
import pickle
import socket
import sys
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from attrs import astuple, evolve

from addenda.context._data._plain import bulk_kind
from addenda.context._state import KeyPath
from addenda.sandbox._protocol import CALLS_FD, SAVER_NAME, SaveOrder, pack_order, receive_order
from addenda.sandbox._worker import _forks
from addenda.sandbox._worker._forks import OpenFiles, disconnect, fork_as, reap
from addenda.sandbox._worker._imports import working_folder
from addenda.sandbox._worker._saving._index import (
    REACHES_MODULES,
    Blobs,
    BlobWriter,
    Group,
    Index,
    names_in,
    unchanged,
)
from addenda.sandbox._worker._saving._pickling import our_modules
from addenda.sandbox._worker._saving._saver import Links, Progress, package_of, pickle_groups

_Outcome = tuple[list[Group], dict[str, str]]  # as `pickle_groups` gives it

_SCALARS = (types.NoneType, bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, dict, set, frozenset)
_SLICE_BYTES = 16 << 20
_SMALL_BYTES = 1 << 20


class Variables:
    """Saves the variables in `namespace`. It knows the last save, and what cells named since."""

    def __init__(self, namespace: dict[str, Any], session: object, workspace: str) -> None:
        self._namespace, self._session, self._workspace = namespace, session, workspace
        self._temp = os.environ["TMPDIR"]
        self._first_search_path = {workspace, *sys.path}
        self._id = os.urandom(8).hex()
        self._last = Index()
        self._ids: dict[str, int] = {}  # of the values, at the last save
        self._unsaved: dict[str, str] = {}  # with the reason
        self._named: set[str] = set()
        self._met = {*_SCALARS, *_CONTAINERS, type, types.FunctionType, types.ModuleType}
        # Others are learned when a saver gets stuck, which takes some seconds.
        self._needs_threads = {"polars"}

    def adopt(self, index: Index) -> None:
        """Go on from a restored save. Its groups will be pickled anew, for this worker's classes.

        Groups that hold only a library's arrays and frames need not be, and may be gigabytes.
        """
        self._last, scope = index, self._namespace
        for group in index.groups:
            if group.buffers and all(bulk_kind(type(scope.get(name))) for name in group.names):
                self._ids |= {name: id(scope[name]) for name in group.names}
        self._named.update(set(index.names) - self._ids.keys())

    def note_cell(self, code: Iterable[types.CodeType], has_import: bool) -> bool:
        """Record what a cell named. Returns whether it left a type that no save has tried."""
        names = {name for part in code for name in names_in(part)}
        self._named |= names
        if has_import:
            self._named.add(REACHES_MODULES)
            imports = {*self._last.imports, *(name for name in names if "." in name)}
            self._last = evolve(self._last, imports=tuple(sorted(imports)), used_modules=True)
        kinds = {type(self._namespace.get(name)) for name in names} - self._met
        self._met |= kinds
        return bool(kinds)

    def note_names(self, names: Iterable[str]) -> None:
        """Record variables that the host has set."""
        self._named.update(names)

    def save(self, host: socket.socket, order: SaveOrder) -> dict[str, Any]:
        """Try once to save the variables, and return the report for the host.

        After `{"again": True}`, the next try avoids what this one got stuck on.
        """
        in_session = dict(_containers(self._session, ()))
        variables = {n: v for n, v in list(self._namespace.items()) if not str(n).startswith("__")}
        aliases = {name: in_session[id(v)] for name, v in variables.items() if id(v) in in_session}
        wanted = {name: value for name, value in variables.items() if name not in aliases}
        rebound = {n for n in {*self._ids, *wanted} if self._ids.get(n) != id(wanted.get(n, self))}
        named = self._named | rebound
        trusted = order.look == "cheaply" and not _forks.has_python_threads()
        kept: list[Group] = []
        if trusted:
            kept = unchanged(self._last.groups, named, self._unsaved)
            # Modules are saved by name, so they need no saver.
            modules = {name for name, value in wanted.items() if _is_imported(value)} - rebound
            kept += [g for g in self._last.groups if modules.issuperset(g.names) and g not in kept]
        unsaved = {n: why for n, why in self._unsaved.items() if n in wanted and n not in named}
        settled = {*unsaved, *(name for group in kept for name in group.names)}
        guesses = self._guesses([name for name in wanted if name not in settled], rebound)
        store = BlobWriter(host, () if order.look == "afresh" else self._last.blobs)
        room, progress = order.room - sum(group.size for group in kept), Progress()
        pickled = self._pickle(wanted, guesses, room, store, host, progress)
        if pickled is None:
            return {"again": self._learn_from_stall(wanted, *progress.read())}
        self._unsaved = unsaved | pickled[1]
        self._ids, self._named = {name: id(value) for name, value in wanted.items()}, set()
        self._last = self._index(list(variables), [*kept, *pickled[0]], aliases)
        blobs = sorted(self._last.blobs)
        return {"index": self._last.as_text(), "blobs": blobs, "unsaved": self._unsaved}

    def _guesses(self, names: Sequence[str], rebound: set[str]) -> list[list[str]]:
        """Guess how `names` will be grouped. New variables come last, when room may be short."""
        same = set(names) - rebound
        guesses = [[name for name in group.names if name in same] for group in self._last.groups]
        grouped = {name for guess in guesses for name in guess}
        return [*filter(None, guesses), *([name] for name in names if name not in grouped)]

    def _pickle(
        self,
        variables: dict[str, Any],
        guesses: list[list[str]],
        room: int,
        store: BlobWriter,
        host: socket.socket,
        progress: Progress,
    ) -> _Outcome | None:
        """Pickle the guessed groups, in a saver unless all are small scalars.

        Returns None if the saver died.
        """
        files = OpenFiles(except_for=[host.fileno()])
        ours, theirs = socket.socketpair()
        with ours, theirs:
            for end in (ours, theirs):
                end.settimeout(None)  # whatever default a cell has set
            links = Links(store, theirs, progress, self._needs_threads, self._id)
            if all(_is_small_scalar(variables[name]) for guess in guesses for name in guess):
                return pickle_groups(variables, guesses, room, links)  # it runs nobody's code
            if (pid := fork_as(SAVER_NAME)) == 0:
                try:
                    ours.close()
                    _cut_off_from_the_cells(files)
                    progress.arm()
                    with our_modules():
                        groups, unsaved = pickle_groups(variables, guesses, room, links)
                    fields = [astuple(group, recurse=False) for group in groups]
                    theirs.sendall(pack_order(("done", fields, unsaved)))
                finally:
                    os._exit(0)
            theirs.close()
            try:
                return self._serve_saver(ours, store)
            finally:
                reap(pid)

    def _serve_saver(self, saver: socket.socket, store: BlobWriter) -> _Outcome | None:
        """Pickle what the saver cannot, until it gives its result or dies."""
        objects: dict[int, object] | None = None
        with contextlib.suppress(EOFError, OSError):
            while True:
                match receive_order(saver):
                    case ("done", groups, unsaved):
                        return [Group(*fields) for fields in groups], unsaved
                    case (address, room):
                        objects = objects or self._objects_that_need_threads()
                        parts = _parts_of(objects[address]) if address in objects else ()
                        saver.sendall(pack_order(_stored(parts, room, store)))
        return None

    def _objects_that_need_threads(self) -> dict[int, object]:
        everything = gc.get_objects()
        samples = dict(zip(map(type, everything), everything, strict=True))
        kinds = {kind for kind, one in samples.items() if package_of(one) in self._needs_threads}
        return {id(value): value for value in everything if type(value) in kinds}

    def _learn_from_stall(self, variables: dict[str, Any], name: str, package: str) -> bool:
        """Record what the saver got stuck on. Returns whether another try could get further."""
        is_library = package not in ("", "__main__", *sys.stdlib_module_names)
        if is_library and package not in self._needs_threads and _forks.libraries_have_threads():
            self._needs_threads.add(package)
            return True
        if name not in variables:
            return False
        self._unsaved[name], self._ids[name] = "pickling it hangs or crashes", id(variables[name])
        self._named.discard(name)
        self._last = evolve(
            self._last, groups=tuple(g for g in self._last.groups if name not in g.names)
        )
        return True

    def _index(self, names: list[str], groups: list[Group], aliases: dict[str, KeyPath]) -> Index:
        age = {name: number for number, name in enumerate(names)}
        folder, temp_files = working_folder() or self._workspace, []
        with contextlib.suppress(OSError):
            temp_files = [name for name in os.listdir(self._temp) if not name.startswith(".")]
        return evolve(
            self._last,
            names=tuple(names),
            groups=tuple(sorted(groups, key=lambda group: age[group.names[0]])),
            aliases=tuple(aliases.items()),
            search_path=tuple(str(p) for p in sys.path if p not in self._first_search_path),
            folder=os.path.relpath(folder, self._workspace),
            had_temp_files=bool(temp_files),
        )


def _is_imported(value: object) -> bool:
    is_module = type(value) is types.ModuleType
    return is_module and sys.modules.get(str(vars(value).get("__name__"))) is value


def _is_small_scalar(value: object) -> bool:
    return type(value) in _SCALARS and sys.getsizeof(value) < _SMALL_BYTES


def _cut_off_from_the_cells(files: OpenFiles) -> None:
    """Isolate the saver, so that nothing that it reads, writes or prints shows in the worker."""
    files.make_private(for_reading=True)
    disconnect(CALLS_FD)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    gc.disable()  # a finalizer could remove a file, and a collection would copy every page


def _parts_of(value: Any) -> Iterator[object]:
    """Split a large polars frame into slices, since a frame copies itself to be pickled.

    Any other value is one part.
    """
    is_frame = type(value) is getattr(sys.modules.get("polars"), "DataFrame", None)
    if is_frame and (slices := int(value.estimated_size()) // _SLICE_BYTES) > 1:
        yield from value.iter_slices(value.height // slices + 1)
    else:
        yield value


def _stored(parts: Iterable[object], room: int, store: BlobWriter) -> list[tuple[int, Blobs]] | str:
    """Pickle and store each part. Returns the size and blobs of each, or else why that failed."""
    stored = []
    try:
        for part in parts:
            if (room := room - len(data := pickle.dumps(part, 5))) < 0:
                return "too large"
            stored.append((len(data), store.write(data)))
    except BaseException:  # a panic in Rust is no `Exception`
        return "it failed"
    return stored


def _containers(value: Any, path: KeyPath) -> Iterator[tuple[int, KeyPath]]:
    if isinstance(value, dict | list) and len(path) < 8:
        yield id(value), path
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            yield from _containers(item, (*path, key))
