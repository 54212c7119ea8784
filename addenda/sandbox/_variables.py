"""The cells' variables, as the host keeps them."""

import contextlib
import hashlib
import keyword
import socket
import tempfile
import threading
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pickle import PickleBuffer
from typing import IO, Any, Literal

import cloudpickle
from attrs import astuple, evolve

from addenda._util.log import ignoring, note_ignored
from addenda.context._data._parcels import MAX_PARCEL_BYTES, pack
from addenda.context._data._plain import Data, bulk_kind
from addenda.context._saves import SavedStep, VariableStore
from addenda.errors import ConfigError, StateError
from addenda.renderers._values import NO_OUTPUT
from addenda.sandbox._host._bridge import for_worker
from addenda.sandbox._host._worker import LOST, WorkerProcess
from addenda.sandbox._protocol import (
    AS_A_FILE,
    MAX_BLOB_BYTES,
    Garbage,
    SaveOrder,
    receive_blob,
    send_blob,
)
from addenda.sandbox._reports import Restored, Save, read_save

# An application's objects, made ready to become variables of the cells.

# By name: "parcel" with a parcel's fields, or "pickle" with a pickle and its buffers.
Packed = dict[str, tuple[str, Any, list[PickleBuffer] | None]]


def pack_variables(variables: Mapping[str, object], *, pickles: bool) -> Packed:
    """With `pickles`, the worker has the host's libraries, and so can unpickle their objects."""
    if not isinstance(variables, Mapping):
        raise ConfigError(f"variables must be a mapping, not {type(variables).__name__}")
    packed: Packed = {}
    for name, value in variables.items():
        check_name(name)
        if bulk_kind(type(value)) and not pickles:
            packed[name] = "parcel", *for_worker(pack(value, f"the variable {name}"))
            continue
        buffers: list[PickleBuffer] = []
        try:
            data = cloudpickle.dumps(value, 5, buffer_callback=buffers.append)
        except Exception as error:
            raise StateError(f"the variable {name} cannot be pickled: {error}") from None
        if len(data) + sum(len(buffer.raw()) for buffer in buffers) > MAX_PARCEL_BYTES:
            raise StateError(f"the variable {name} has more than {MAX_PARCEL_BYTES >> 20:,} MB")
        packed[name] = "pickle", data, buffers
    return packed


def check_name(name: object) -> None:
    is_name = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
    if not is_name or name == "session" or str(name).startswith("__"):
        raise ConfigError(f"{name!r:.60} cannot be the name of a variable")


# The host's side of saving variables: it moves bytes that it never reads, to and from a store.

_SILENCE_SECONDS = 60  # after which a worker that is saving is given up for lost
_MOST_TRIES = 6
_FAILED, _UNSAVED = "the variables could not be saved after", "usable, but not saved for a restart:"


def without_news_of_saving(result: str) -> str:
    """A cell's result as it would be in a sandbox that saves nothing, as replay's is."""
    lines = result.split("\n")
    kept = [line for line in lines if not line.startswith((f"[{_FAILED}", f"[{_UNSAVED}"))]
    return "\n".join(kept) if kept else NO_OUTPUT


class Keeper:
    """Saves in a thread of its own, while the model thinks. Until `wait`, the worker is its.

    With no `store`, nothing need outlast the sandbox. Then the variables are saved, to a scratch
    file, only when the worker's threads leave it without a standby.
    """

    def __init__(self, store: VariableStore | None, memory_bytes: int) -> None:
        self.is_lasting = store is not None
        self._scratch = _ScratchStore(2 * memory_bytes)
        self._store = store or self._scratch
        self._last: SavedStep | None = None
        self.unsaved: tuple[str, ...] = ()  # the variables that the last save left out
        self._failed = False
        self._told: set[str] = set()
        self._notices: list[str] = []
        self._saving: threading.Thread | None = None

    def start_saving(self, worker: WorkerProcess, after: str, *, is_last: bool = False) -> None:
        look: Literal["cheaply", "everywhere", "afresh"] = "everywhere" if is_last else "cheaply"
        order = SaveOrder(self._store.room, look, only_if_needed=not (self.is_lasting or is_last))
        self._saving = threading.Thread(
            target=self._save, args=(worker, after, order), name="addenda-saving", daemon=True
        )
        try:
            self._saving.start()
        except RuntimeError:  # the program is ending, and may start no thread
            self._saving = None
            self._save(worker, after, order)

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the worker is free."""
        if self._saving:
            self._saving.join(seconds)
            self._saving = self._saving if self._saving.is_alive() else None
        return self._saving is None

    def note_unchanged(self, before: str, after: str) -> None:
        """The cell at `after` left the variables as the one at `before` did."""
        if self._last and self._last.after == before != after:
            self._record(evolve(self._last, after=after))

    def take_notices(self) -> list[str]:
        notices, self._notices = self._notices, []
        return notices

    def newest(self) -> SavedStep | list[bytes] | None:
        return self._last or self._store.newest()

    def build_on(self, step: SavedStep | None) -> None:
        """`step` is being restored, so the next save may share its blobs."""
        self._last = step

    @contextlib.contextmanager
    def serving(self, *, mapped: bool) -> Iterator[socket.socket]:
        """A socket on which a worker can fetch the blobs of the newest save, and no others.

        With `mapped`, it can also have their files, to read. Their hashes are then not checked.
        """
        ours, theirs = socket.socketpair()
        allowed = set(self._last.blobs if self._last else ())

        def lend(name: str) -> None:
            file = self._store.open(name) if mapped and name in allowed else None
            with file or contextlib.nullcontext():
                socket.send_fds(ours, [b"f"], [file.fileno()] if file else [])

        def serve() -> None:
            with ours, ignoring(*LOST):
                while name := receive_blob(ours).decode(errors="replace"):
                    if name.startswith(AS_A_FILE):
                        lend(name.removeprefix(AS_A_FILE))
                        continue
                    blob = self._store.get(name) if name in allowed else None
                    self._failed |= blob is None
                    send_blob(ours, blob or b"")

        threading.Thread(target=serve, name="addenda-restoring", daemon=True).start()
        with theirs:
            yield theirs

    def close(self) -> None:
        self._scratch.close()

    def _save(self, worker: WorkerProcess, after: str, order: SaveOrder) -> None:
        own = set(self._last.blobs if self._last else ())  # a save may name no other session's
        order = evolve(order, look="afresh") if self._failed else order
        try:
            for _ in range(_MOST_TRIES):
                report = self._try_once(worker, order, own)
                if not report.get("again"):
                    break
            save = read_save(report) if "index" in report else None
        except LOST as error:
            note_ignored(error)
            worker.hang_up()  # it may be hung or out of step, so the next order replaces it
            return
        if not report:  # it was not needed
            return
        python = worker.python_version.rpartition(".")[0]
        foreign = bool(self._last and self._last.foreign)
        step = save and SavedStep(after, python, save.index, save.blobs, foreign)
        was_failing = self._failed
        self._failed = not (step and own.issuperset(step.blobs) and self._record(step))
        if self._failed and not was_failing:
            self._notices.append(f"{_FAILED} {after}")
        if save and self.is_lasting:
            self._tell_of_unsaved(save)

    def _try_once(self, worker: WorkerProcess, order: SaveOrder, own: set[str]) -> Data:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                worker.send(("save", *astuple(order)), theirs)
            ours.settimeout(_SILENCE_SECONDS)
            allowance = 3 * order.room  # a group may be pickled apart, and then with others
            with ignoring(EOFError):
                while (allowance := allowance - max(len(blob := receive_blob(ours)), 1024)) >= 0:
                    own.update(filter(None, [self._store.put(blob)]))
                raise Garbage
        report: Data = worker.receive()
        return report

    def _record(self, step: SavedStep) -> bool:
        if recorded := self._store.record(step):
            self._last = step
        return recorded

    def _tell_of_unsaved(self, save: Save) -> None:
        self.unsaved = tuple(save.unsaved)
        new = [f"{name} ({why})" for name, why in save.unsaved.items() if name not in self._told]
        if new:
            self._notices.append(f"{_UNSAVED} {', '.join(new[:10])}")
        self._told.update(save.unsaved)


class _ScratchStore:
    """The newest save alone, in a file with no name. Each blob has a slot of the largest size."""

    def __init__(self, room: int) -> None:
        self.room = room
        self._file: IO[bytes] | None = None
        self._slots: dict[str, tuple[int, int]] = {}  # each blob's slot and size
        self._free: list[int] = []

    def put(self, data: bytes) -> str | None:
        if (name := hashlib.sha256(data).hexdigest()) not in self._slots:
            slot = self._free.pop() if self._free else len(self._slots)
            try:
                self._file = self._file or tempfile.TemporaryFile(prefix="addenda-")  # noqa: SIM115
                self._file.seek(slot * MAX_BLOB_BYTES)
                self._file.write(data)
            except OSError:
                self._free.append(slot)
                return None
            self._slots[name] = slot, len(data)
        return name

    def get(self, name: str) -> bytes | None:
        if not self._file or name not in self._slots:
            return None
        slot, size = self._slots[name]
        self._file.seek(slot * MAX_BLOB_BYTES)
        return self._file.read(size)

    def open(self, name: str) -> None:
        """Its slots are used again."""

    def record(self, step: SavedStep) -> bool:
        self._free += [self._slots.pop(name)[0] for name in self._slots.keys() - set(step.blobs)]
        return True

    def newest(self) -> None:
        """The keeper remembers it."""

    def close(self) -> None:
        if self._file:
            with ignoring(OSError):
                self._file.close()


# What the model is told when a worker is replaced: what came back, and what did not.

_MOST_NAMED = 40  # of the variables that are lost


def after_takeover(moment: str, *, closed_files: bool) -> str:
    """The standby is the worker now."""
    files = ", and those open for writing must be opened again" if closed_files else ""
    return (
        f"variables and memory are back as they were {moment}; threads, process pools "
        f"and connections are gone; files are not rolled back{files}"
    )


def after_empty_restart(lost: Sequence[str]) -> str:
    state = f"these variables are lost: {', '.join(lost)}" if lost else "it has no variables"
    return f"the interpreter was restarted and {state}; memory, tools and files remain"


def after_restore(moment: str, missing: Iterable[str]) -> str:
    back = f"the interpreter was restarted, and variables are back as they were {moment}"
    return "; ".join([back, *missing, "files are not rolled back"])


def not_restored(
    restored: Restored,
    known: Iterable[str],
    present: Container[str],
    python: str,
    *,
    temp_is_gone: bool,
) -> list[str]:
    """`known` and `present` are the names in `symbols`, before the restore and after it."""
    all_listed = "..." not in present  # else absence from the table says nothing
    missing = [name for name in known if all_listed and name not in present and name != "..."]
    lost, facts = list(dict.fromkeys([*missing, *restored.lost])), []
    if restored.python:
        facts.append(
            f"the variables were saved by Python {restored.python}, and this is "
            f"{python}, which cannot read them"
        )
    if restored.foreign:
        facts.append("the variables were imported, and are restored only under kernel isolation")
    if lost:
        more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
        facts.append(f"these variables are lost: {', '.join(lost[:_MOST_NAMED])}{more}")
    if restored.lacked_memory:
        facts.append("the largest did not fit in the memory limit")
    if restored.used_modules:
        facts.append("what cells set inside modules (seeds, logging, os.environ) is gone")
    if restored.had_temp_files and temp_is_gone:
        facts.append("the files in $TMPDIR are gone")
    return facts
