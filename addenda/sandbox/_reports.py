"""What a worker reports, checked, and the host's copy of the worker's dict.

A worker is untrusted, so the `read_` functions check the shape and the size of a report before the
host believes it. `settle` decides what `session["memory"]` may hold. The worker applies it, and the
host applies it again to the worker's report.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
from attrs import evolve, frozen

from addenda.context._data._plain import Data, to_plain
from addenda.context._state import Change, paths_of
from addenda.errors import StateError
from addenda.renderers._literals import literal, shorter_than
from addenda.sandbox._protocol import MAX_VALUE_ITEMS, Garbage

if TYPE_CHECKING:  # a worker imports this module, and has no use for the window
    from addenda.context._window import Bounds


Update = tuple[str, Any]

_MOST_NAMED = 5  # of the entries of `memory` that were put back
MAX_SYMBOL_CHARS = 500
_MOST_CALLS_NAMED = 8
_MOST_PACKAGES = _MOST_LOST = 100
_LONGEST_PATH = 4096


@frozen
class Report:
    """What a worker says when a cell has ended."""

    value: Any = None
    shown: str = ""
    error: str | None = None
    refused: bool = False
    cut: bool = False  # `shown` or `error` leaves something out
    kept: Sequence[str] = ()
    memory: Data | None = None
    symbols: dict[str, str] | None = None
    notices: Sequence[str] = ()
    uncompiled: Sequence[str] = ()  # installed modules that had no bytecode
    idle: bool = False  # the order changed no variable
    threads: bool = False  # the worker has several, or for another reason may have no standby
    left_work: bool = False  # a thread or a process that a cell started is still running
    new_kind: bool = False  # a variable is of a type that no save has met

    def with_text_changed(self, change: Callable[[Any], Any]) -> "Report":
        """This report with `change` applied to all the data in it that a cell has made."""
        names = ("value", "shown", "error", "memory", "symbols")
        return evolve(self, **{name: change(getattr(self, name)) for name in names})

    def noting(self, *notices: str) -> "Report":
        return evolve(self, notices=[*self.notices, *notices]) if notices else self


@frozen
class Surroundings:
    """The cells' working folder, and the packages that they can import."""

    folder: str  # empty if it has been removed
    packages: tuple[str, ...]  # only the well-known ones


@frozen
class Save:
    """One save of the variables. The host cannot read `index`, which says what is in `blobs`."""

    index: str
    blobs: tuple[str, ...]
    unsaved: dict[str, str]  # the variables that are not in it, each with the reason


@frozen
class Restored:
    """What a restore brought back, and what it could not."""

    after: str | None = None  # the cell after which they were saved, if any came back
    lost: Sequence[str] = ()
    unshared: Sequence[str] = ()  # variables whose arrays were views of each other, and are copies
    python: str | None = None  # the version that saved them, if this one cannot read them
    used_modules: bool = False
    had_temp_files: bool = False
    foreign: bool = False  # they were imported, and nothing confines the worker
    lacked_memory: bool = False


_NOTHING = Report()


def read_report(fields: Data, bounds: "Bounds") -> Report:
    if not fields:
        return _NOTHING
    try:
        report = Report(**fields)
        if type(report.value) in (list, dict):
            to_plain(report.value, max_items=MAX_VALUE_ITEMS)
    except (TypeError, StateError):
        raise Garbage from None
    chars = bounds.result_chars + 200
    if not (
        _is_text(report.shown, chars)
        and (report.error is None or _is_text(report.error, chars))
        and (report.memory is None or _is_dict(report.memory, max(bounds.memory_chars, 100_000)))
        and (report.symbols is None or _is_table(report.symbols, bounds.symbols + 1))
        and _are_lines(report.kept)
        and _are_lines(report.uncompiled, most=5000)
        and _are_lines(report.notices)
    ):
        raise Garbage
    return report


def read_digest(fields: Data, state: Data) -> dict[str, str]:
    """Check the worker's digest of its dict.

    It is journaled at every step, so it may be only a little larger than the digest of `state`.
    """
    digest: dict[str, str] = fields.get("digest", ())
    if not _is_dict(digest, len(state) + 100) or not all(
        (key in state or len(key) <= 100) and _is_text(hashed, 100)
        for key, hashed in digest.items()
    ):
        raise Garbage
    return digest


def read_surroundings(fields: Data) -> Surroundings:
    match fields:
        case {"folder": str(folder), "packages": list(names)} if len(names) <= _MOST_PACKAGES:
            if all(_is_text(name, 40) for name in names):
                return Surroundings(folder[:_LONGEST_PATH], tuple(names))
    raise Garbage


def read_save(fields: Data) -> Save:
    match fields:
        case {"index": str(index), "blobs": list(blobs), "unsaved": dict(unsaved)}:
            if all(_is_text(name, 64) for name in blobs):
                named = itertools.islice(unsaved.items(), _MOST_LOST)
                return Save(index, tuple(blobs), {n[:80]: _cut(why, 80) for n, why in named})
    raise Garbage


def read_restored(value: Any, after: str | None) -> Restored:
    """Check the worker's report of a restore.

    Format 1 keeps `after` among the pickles, so for such a save the worker reports that too.
    """
    match value:
        case {"lost": list(names), "unshared": list(unshared)}:
            return Restored(
                after=after or _cut(value.get("after"), 40),
                lost=[name[:80] for name in names[:_MOST_LOST] if type(name) is str],
                unshared=[_cut(name, 80) for name in unshared[:_MOST_LOST]],
                used_modules=bool(value.get("used_modules")),
                had_temp_files=bool(value.get("had_temp_files")),
            )
        case {"python": str(version)}:
            return Restored(python=version[:20])
    return Restored()


def calls_notice(completed: Sequence[str], unfinished: Sequence[str]) -> list[str]:
    """The notices that list the tool calls of a cell that was stopped.

    No call is repeated for such a cell, so the model must know which were made.
    """
    kinds = (
        ("tool calls that had completed, and stay done", completed),
        ("tool calls cut short, with unknown effects", unfinished),
    )
    return [f"{what}: {_listed(calls)}" for what, calls in kinds if calls]


def _listed(calls: Sequence[str]) -> str:
    earlier = len(calls) - _MOST_CALLS_NAMED
    return (f"{earlier:,} earlier ones; " if earlier > 0 else "") + "; ".join(
        calls[-_MOST_CALLS_NAMED:]
    )


def _cut(value: object, chars: int) -> str:
    return value[:chars] if type(value) is str else ""


def _is_text(value: object, chars: int) -> bool:
    return type(value) is str and len(value) <= chars


def _are_lines(value: object, most: int = 30) -> bool:
    if not isinstance(value, list | tuple):
        return False
    return not value or (len(value) <= most and all(_is_text(line, 1000) for line in value))


def _is_dict(value: object, size: int) -> bool:
    return type(value) is dict and len(value) <= size


def _is_table(value: Any, size: int) -> bool:
    return _is_dict(value, size) and all(
        len(key) <= 100 and _is_text(item, MAX_SYMBOL_CHARS) for key, item in value.items()
    )


# The dict and its `memory`


class Mirror:
    """The host's copy of the worker's dict, and the updates that will bring the two into step.

    Updates wait here for the worker's next order, so that they cost no round trip.
    """

    def __init__(self) -> None:
        self.state: Data = {"memory": {}}
        self.memory: Data = {}  # as the last cell left it, which `state` may not yet show
        self.symbols: dict[str, str] = {}
        self._tool_docs: dict[str, str] = {}
        self._updates: list[Update] = []
        self._memory_moved = False

    def set_tools(self, docs: dict[str, str]) -> None:
        self._tool_docs = docs
        self._updates.append(("tools", docs))

    def reset(self, state: Data) -> None:
        """Make the worker's dict `state`, which the caller must not change afterwards."""
        self.state, self.memory = state, state["memory"]
        self._updates = [("tools", self._tool_docs), ("reset", state)]

    def restore_memory(self, memory: Data) -> None:
        """Give the worker a `memory` that a cell had left, and that the dict does not yet state."""
        self.reset(self.state | {"memory": memory})
        self._memory_moved = True

    def update(self, changes: Sequence[Change], state: Data) -> None:
        """Queue `changes`, which lead to `state`."""
        self.state, self.memory = state, state["memory"]
        hosts = [c for c in changes if any(path[0] != "memory" for path in paths_of(c))]
        if any(path[0] == "memory" for c in hosts for path in paths_of(c)):
            self.reset(state)  # a move into or out of `memory`, of which a cell has made one half
        elif hosts:
            wire = [(type(c).__name__, attrs.asdict(c, recurse=False)) for c in hosts]
            self._updates.append(("changes", wire))
        # The cell made these changes itself. What is left to settle is the order of the keys.
        if self._memory_moved or len(hosts) < len(changes):
            self._updates.append(("memory", self.memory))
            self._memory_moved = False

    def take_updates(self, *, whole: bool) -> list[Update]:
        """Empty the queue. With `whole`, the updates state all of the dict, for a new worker."""
        if whole:
            self.reset(self.state | {"memory": self.memory})
        updates, self._updates = self._updates, []
        return updates

    def accept(self, report: Report, memory_chars: int) -> list[str]:
        """Take in what a cell changed. Returns why any entry of `memory` was put back."""
        if report.symbols is not None:
            self.symbols = report.symbols
        if report.memory is None:
            return []
        self.memory, problems = settle(self.memory, report.memory, memory_chars)
        self._memory_moved = True
        return problems


def settle(previous: Data, proposed: object, limit: int) -> tuple[Data, list[str]]:
    """Turn the `proposed` memory into plain data of at most `limit` characters.

    An entry that cannot be kept is put back as it was in `previous`, or removed. Also returns the
    reasons for those.
    """
    if not isinstance(proposed, dict):
        return previous, ['session["memory"] must stay a dict, so it was put back']
    memory: Data = {}
    problems: list[str] = []

    def put_back(key: str, why: str) -> None:
        if key in previous:
            memory[key] = previous[key]
        else:
            memory.pop(key, None)
        problems.append(f"{why}, so it was {'put back' if key in previous else 'removed'}")

    too_big = f"would take memory past its {limit:,} characters (keep big data in variables)"
    for key, value in list(proposed.items()):
        try:
            # In its place, so that its depth is counted as the whole dict's will be.
            entry = to_plain({"memory": {key: value}}, "session", max_items=limit)["memory"]
        except StateError as error:
            put_back(key, str(error))
            continue
        memory.update(entry)

    growth = {key: _size(key, memory, limit) - _size(key, previous, limit) for key in memory}
    excess = sum(_size(key, memory, limit) for key in memory) - limit
    for key in sorted(memory, key=growth.__getitem__)[::-1]:
        if excess <= 0 or growth[key] <= 0:
            break
        put_back(key, f'session["memory"][{literal(key[:80])}] {too_big}')
        excess -= growth[key]
    if len(problems) > _MOST_NAMED:
        problems[_MOST_NAMED:] = [f"and so were {len(problems) - _MOST_NAMED:,} more entries"]
    return memory, problems


def _size(key: str, memory: Data, limit: int) -> int:
    if key not in memory:
        return 0
    entry = {key: memory[key]}
    return len(literal(entry)) if shorter_than(entry, limit + 1) else limit + 1
