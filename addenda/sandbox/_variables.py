"""Keeping the cells' variables. This keeps promise 4: a lost worker loses no finished step.

After each cell there is a checkpoint: the worker forks a standby, and saves its variables to a
store. A worker that is lost gives way to its standby. If that is gone too, or the session is
resumed, a new worker loads the last save.
"""

import contextlib
import functools
import hashlib
import keyword
import socket
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from pickle import PickleBuffer
from typing import IO, TYPE_CHECKING, Any, Literal

import cloudpickle
from attrs import astuple, evolve, frozen

from addenda._util.aio import started_thread
from addenda._util.log import ignoring, note_ignored
from addenda.context._data._parcels import MAX_PARCEL_BYTES, pack
from addenda.context._data._plain import Data, bulk_kind
from addenda.context._saves import Format1Files, SavedStep, VariableStore
from addenda.errors import ConfigError, SandboxError, StateError
from addenda.renderers._values import NO_OUTPUT
from addenda.sandbox._cell import Cell
from addenda.sandbox._host._bridge import for_worker
from addenda.sandbox._host._worker import LOST, WorkerProcess
from addenda.sandbox._protocol import (
    AS_A_FILE,
    MAX_BLOB_BYTES,
    VALUE_CALL,
    Garbage,
    SaveOrder,
    receive_blob,
    send_blob,
    send_with,
)
from addenda.sandbox._reports import Report, Restored, Save, read_restored, read_save
from addenda.sandbox._secrets._masks import Masks
from addenda.sandbox._secrets._saves import MaskedStore

if TYPE_CHECKING:
    from addenda.sandbox._repl import Repl

# By name: "parcel" with a parcel's fields, or "pickle" with a pickle and its buffers.
Packed = dict[str, tuple[str, Any, list[PickleBuffer] | None]]

_RESTORE_SECONDS = 120
_FIRST_SAVE_SECONDS = 1
_SILENCE_SECONDS = 60  # after which a worker that is saving is given up for lost
_MOST_TRIES = 6
_LARGEST_LEFT_OUT = (0, 1, 3, 10)  # at each try, when the variables do not fit in memory
_MOST_NAMED = 40  # of the variables that are lost
_FAILED, _UNSAVED = "the variables could not be saved after", "usable, but not saved for a restart:"


@frozen(kw_only=True)
class Saving:
    """How a sandbox's variables are kept.

    With no `store`, nothing need outlast the sandbox. Then the variables are saved, to a scratch
    file, only when the worker's threads leave it without a standby.
    """

    checkpoints: bool
    store: VariableStore | None = None
    is_child: bool = False  # a child agent maps its parent's arrays, and is not saved at its end


class Variables:
    """Keeps the variables of one `Repl`, and says what is missing after they were brought back."""

    def __init__(self, repl: "Repl", saving: Saving) -> None:
        self._repl, self._saving = repl, saving
        memory_bytes = repl.backend.access.resources.memory_mb << 20
        self.room = 2 * memory_bytes  # for a save that goes to no lasting store
        self._transfers = _Transfers(saving.store, self.room, repl.secrets)
        self._cells = 0  # how many cells the present worker has run
        self._checkpointed = 0  # of those, how many its standby has
        self._last_place = ""  # of the cell that left the variables as they are
        self._has_threads = self._is_restoring = False
        self._untold: list[str] = []  # notices for the next cell's result

    # To and from the application

    def pack(self, variables: Mapping[str, object]) -> Packed:
        """Make objects ready for `put`, so that one which cannot cross is refused beforehand."""
        if not isinstance(variables, Mapping):
            raise ConfigError(f"variables must be a mapping, not {type(variables).__name__}")
        pickles = self._repl.has_hosts_libraries
        return {name: _packed(name, value, pickles=pickles) for name, value in variables.items()}

    def put(self, variables: Packed, place: str) -> None:
        """Set all of the variables between cells, or raise `StateError` and set none."""
        self._check(self._repl.carry_out("put", variables, place))

    def get(self, name: str) -> Any:
        """Copy a variable out between cells, as rich data."""
        _check_name(name)
        given: list[Any] = []
        self._check(self._repl.carry_out("get", name, calls={VALUE_CALL: given.append}))
        if not given:
            raise StateError(f"the sandbox gave no value for {name}")
        return given[0]

    def _check(self, outcome: Cell) -> None:
        self._untold += outcome.notices
        if outcome.error:
            raise StateError(outcome.error)

    # Saving

    def note_report(self, place: str, report: Report) -> None:
        """Record that the worker has carried out an order, which may have changed variables."""
        self._last_place, self._has_threads = place or self._last_place, bool(report.threads)
        self._cells += not report.idle
        if report.new_kind and self._transfers.is_lasting:
            self.checkpoint()  # now, so that this very result can say if it cannot be saved
            self.wait(_FIRST_SAVE_SECONDS)

    def tell(self, notices: Iterable[str]) -> None:
        """Put `notices` in the next cell's result."""
        self._untold += [notice for notice in notices if notice not in self._untold]

    def notices_around(self, notices: Iterable[str]) -> list[str]:
        """A cell's own notices, with all that the model has yet to be told of the variables."""
        untold, self._untold = self._untold, []
        return [*untold, *notices, *self._transfers.take_notices()]

    def checkpoint(self) -> None:
        """Have the worker fork a standby and save its variables, while nobody waits for it."""
        with self._repl.busy:
            process = self._repl.started_process
            if process and self._saving.checkpoints and self._checkpointed != self._cells:
                self.wait()
                self._checkpointed = self._cells
                with ignoring(*LOST):  # the next order will find out
                    process.send("checkpoint")
                    if self._transfers.is_lasting or self._has_threads:
                        self._transfers.start_saving(process, self._last_place)

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for a save that is under way. Returns whether the worker is free."""
        return self._transfers.wait(seconds)

    def save_now(self) -> None:
        """Have the store hold the variables just as they are, between cells."""
        with self._repl.busy:
            self.wait()
            if self._last_place and (process := self._repl.started_process):
                self._transfers.start_saving(process, self._last_place, is_last=True)
                self.wait()

    def save_to(self, store: VariableStore) -> dict[str, str]:
        """Save the variables whole to a store that is not our own, without the secrets in them.

        Returns those that were left out, each with the reason.
        """
        with self._repl.busy:
            self._repl.surroundings()  # which replaces a worker that has died since the last cell
            if not self._last_place:
                return {}
            self._repl.secrets.refresh()
            transfers = _Transfers(store, 0, self._repl.secrets)
            transfers.is_behind = self._transfers.is_behind = True
            transfers.start_saving(self._repl.process, self._last_place, is_last=True)
            try:
                transfers.wait()
            except BaseException:  # a Ctrl-C leaves the worker in the middle of its save
                self._repl.process.hang_up()
                raise
            if not transfers.newest():
                raise SandboxError(f"{_FAILED} {self._last_place}")
            return transfers.unsaved

    @property
    def are_untouched(self) -> bool:
        """Whether the present worker has run no cell, and has been given no variable."""
        return not self._cells

    def unsaved(self) -> tuple[str, ...]:
        """The names of the variables that cannot be saved."""
        with self._repl.busy:
            self.checkpoint()
            self.wait()
            return tuple(self._transfers.unsaved)

    def close(self) -> None:
        if self._transfers.is_lasting and not self._saving.is_child:
            self.save_now()
        self.wait()
        self._transfers.close()

    # Restoring

    def restore(self, source: VariableStore | None = None) -> Restored:
        """Bring back the newest save of our own store, or of `source`."""
        with self._repl.busy:
            self._repl.secrets.refresh()
            transfers = _Transfers(source, 0, self._repl.secrets) if source else self._transfers
            saved, version = transfers.newest(), self._repl.process.python_version
            if not saved:
                return Restored()
            if not isinstance(saved, SavedStep):
                return self._load(transfers, saved, None) or Restored()
            if not version.startswith(f"{saved.python}."):
                return Restored(python=saved.python[:20])
            if saved.foreign and not self._repl.backend.confined:
                return Restored(foreign=True)
            transfers.build_on(saved)
            self._transfers.is_behind |= source is not None
            for left_out in _LARGEST_LEFT_OUT:
                if restored := self._load(transfers, (saved.index, left_out), saved.after):
                    return evolve(restored, lacked_memory=left_out > 0)
            return Restored(lacked_memory=True)

    def forget(self) -> None:
        """Start a worker with no variables, and without the state that cells left in modules."""
        with self._repl.busy:
            self.wait()
            self._transfers.build_on(None)
            self._last_place, self._cells, self._checkpointed, self._untold = "", 0, 0, []
            self._repl.restart_worker()

    def move_to_new_worker(self, why: str) -> None:
        """Save the variables, and load them in a new worker. The next cell's result says so."""
        if self.are_untouched:
            return self._repl.restart_worker()
        self.save_now()
        if problem := self._repl.exit_worker():
            self._untold.append(problem)
        self._checkpointed = -1  # so that the standby, which is like the old worker, is not used
        return self.recover_while_idle(f"{why},")

    def recover_while_idle(self, cause: str) -> None:
        """Replace a worker that was lost between cells. The next cell's result says so."""
        if (notice := f"{cause} {self.recover('then')}") not in self._untold:
            self._untold.append(notice)

    def recover(self, moment: str) -> str:
        """Replace a lost worker by its standby, or else from the last save.

        Returns a notice that tells the model which variables the new worker has.
        """
        repl, has_standby = self._repl, self._checkpointed == self._cells > 0
        known = [name for name in repl.mirror.symbols if name != "..."]
        lost_process, self._checkpointed = repl.started_process, 0
        with ignoring(SandboxError):
            if has_standby and repl.process.revive() == self._cells:
                return _after_takeover(moment, closed_files=repl.process.closed_files)
        place, self._last_place, self._cells = self._last_place, "", 0
        repl.restart_worker()
        restored = Restored() if self._is_restoring else self.restore()
        if not restored.after:
            state = (
                f"these variables are lost: {', '.join(known)}" if known else "it has no variables"
            )
            return f"the interpreter was restarted and {state}; memory, tools and files remain"
        moment = moment if restored.after == place else f"after {restored.after}"
        back = f"the interpreter was restarted, and variables are back as they were {moment}"
        missing = self.not_restored(restored, known, temp_is_gone=repl.process is not lost_process)
        return "; ".join([back, *missing, "files are not rolled back"])

    def not_restored(
        self, restored: Restored, known: Iterable[str], *, temp_is_gone: bool = True
    ) -> list[str]:
        """List what the model must be told is missing. `known` names the variables it knew of."""
        present, python = self._repl.mirror.symbols, self._repl.process.python_version
        all_listed = "..." not in present  # else absence from the table says nothing
        missing = [name for name in known if all_listed and name not in present and name != "..."]
        lost, facts = list(dict.fromkeys([*missing, *restored.lost])), []
        if restored.python:
            facts.append(
                f"the variables were saved by Python {restored.python}, and this is "
                f"{python}, which cannot read them"
            )
        if restored.foreign:
            facts.append(
                "the variables were imported, and are restored only under kernel isolation"
            )
        if lost:
            more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
            facts.append(f"these variables are lost: {', '.join(lost[:_MOST_NAMED])}{more}")
        if restored.unshared:
            names = ", ".join(restored.unshared[:_MOST_NAMED])
            facts.append(f"views of arrays are now separate copies, so make them again, in {names}")
        if restored.lacked_memory:
            facts.append("the largest did not fit in the memory limit")
        if restored.used_modules:
            facts.append("what cells set inside modules (seeds, logging, os.environ) is gone")
        if restored.had_temp_files and temp_is_gone:
            facts.append("the files in $TMPDIR are gone")
        return facts

    def _load(
        self, transfers: "_Transfers", saved: tuple[str, int] | Format1Files, after: str | None
    ) -> Restored | None:
        """Have the worker load one save. Returns None if that passed the memory limit."""
        mapped = self._saving.is_child and not self._repl.backend.guarded
        blobs = functools.partial(transfers.serving, mapped=mapped)
        self._is_restoring, untold, self._untold = True, self._untold, []
        try:
            outcome = self._repl.carry_out("restore", saved, blobs=blobs, timeout=_RESTORE_SECONDS)
        finally:
            self._is_restoring, self._untold = False, untold
        restored = read_restored(outcome.value, after)
        self._last_place = restored.after or ""
        return None if outcome.status == "memory" else restored


def _packed(
    name: str, value: object, *, pickles: bool
) -> tuple[str, Any, list[PickleBuffer] | None]:
    _check_name(name)
    if bulk_kind(type(value)) and not pickles:
        return "parcel", *for_worker(pack(value, f"the variable {name}"))
    buffers: list[PickleBuffer] = []
    try:
        data = cloudpickle.dumps(value, 5, buffer_callback=buffers.append)
    except Exception as error:
        raise StateError(f"the variable {name} cannot be pickled: {error}") from None
    if len(data) + sum(len(buffer.raw()) for buffer in buffers) > MAX_PARCEL_BYTES:
        raise StateError(f"the variable {name} has more than {MAX_PARCEL_BYTES >> 20:,} MB")
    return "pickle", data, buffers


def _check_name(name: object) -> None:
    is_name = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
    if not is_name or name == "session" or str(name).startswith("__"):
        raise ConfigError(f"{name!r:.60} cannot be the name of a variable")


def _after_takeover(moment: str, *, closed_files: bool) -> str:
    files = ", and those open for writing must be opened again" if closed_files else ""
    return (
        f"variables and memory are back as they were {moment}; threads, process pools "
        f"and connections are gone; files are not rolled back{files}"
    )


def without_news_of_saving(result: str) -> str:
    """A cell's result as it would be in a sandbox that saves nothing, as replay's is."""
    lines = result.split("\n")
    kept = [line for line in lines if not line.startswith((f"[{_FAILED}", f"[{_UNSAVED}"))]
    return "\n".join(kept) if kept else NO_OUTPUT


class _Transfers:
    """Moves saves between a worker and a store, as bytes that the host never reads.

    A save runs in a thread of its own, while the model thinks. The worker can take no other order
    until `wait` says that it is free.
    """

    def __init__(self, store: VariableStore | None, scratch_room: int, secrets: Masks) -> None:
        self.is_lasting = store is not None
        self._scratch = _ScratchStore(scratch_room)
        self._store = MaskedStore(store, secrets) if store else self._scratch
        self._last: SavedStep | None = None
        self.unsaved: dict[str, str] = {}  # the variables that the last save left out, and why
        self.is_behind = False  # the worker's last save is in another store, so ours lacks blobs
        self._failed = False
        self._told: set[str] = set()
        self._notices: list[str] = []
        self._saving: threading.Thread | None = None

    def start_saving(self, worker: WorkerProcess, after: str, *, is_last: bool = False) -> None:
        look: Literal["cheaply", "everywhere", "afresh"] = "everywhere" if is_last else "cheaply"
        order = SaveOrder(self._store.room, look, only_if_needed=not (self.is_lasting or is_last))
        try:
            self._saving = started_thread("addenda-saving", self._save, worker, after, order)
        except RuntimeError:  # the program is ending, and may start no thread
            self._save(worker, after, order)

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for a save that is under way. Returns whether the worker is free."""
        if saving := self._saving:
            saving.join(seconds)
        return not (saving and saving.is_alive())

    def take_notices(self) -> list[str]:
        notices, self._notices = self._notices, []
        return notices

    def newest(self) -> SavedStep | Format1Files | None:
        return self._last or self._store.newest()

    def build_on(self, step: SavedStep | None) -> None:
        """Record that `step` is being restored, so that the next save may share its blobs."""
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
                send_with(ours, b"f", [file.fileno()] if file else [])

        def serve() -> None:
            with ours, ignoring(*LOST):
                while name := receive_blob(ours).decode(errors="replace"):
                    if name.startswith(AS_A_FILE):
                        lend(name.removeprefix(AS_A_FILE))
                        continue
                    blob = self._store.get(name) if name in allowed else None
                    self._failed |= blob is None
                    send_blob(ours, blob or b"")

        started_thread("addenda-restoring", serve)
        with theirs:
            yield theirs

    def close(self) -> None:
        self._scratch.close()

    def _save(self, worker: WorkerProcess, after: str, order: SaveOrder) -> None:
        own = set(self._last.blobs if self._last else ())  # a save may name no other session's
        order = evolve(order, look="afresh") if self._failed or self.is_behind else order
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
                worker.wait_until_taken(ours)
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
            self._last, self.is_behind = step, False
        return recorded

    def _tell_of_unsaved(self, save: Save) -> None:
        self.unsaved = save.unsaved
        new = [f"{name} ({why})" for name, why in save.unsaved.items() if name not in self._told]
        if new:
            self._notices.append(f"{_UNSAVED} {', '.join(new[:10])}")
        self._told.update(save.unsaved)


class _ScratchStore:
    """A store for only the newest save, in a file with no name.

    Each blob has a slot of the largest size that a blob can have.
    """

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
        """Give no file, since the slots are used again."""

    def record(self, step: SavedStep) -> bool:
        self._free += [self._slots.pop(name)[0] for name in self._slots.keys() - set(step.blobs)]
        return True

    def newest(self) -> None:
        """Give no save, since `_Transfers` itself remembers the newest."""

    def close(self) -> None:
        if self._file:
            with ignoring(OSError):
                self._file.close()
