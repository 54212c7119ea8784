"""A session's saved variables in a store: a line for each step, whose contents are blobs."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import IO

from attrs import asdict, evolve

from addenda._util.aio import do_nothing
from addenda._util.log import ignoring
from addenda.context._messages import Place
from addenda.context._saves import Format1Files, SavedStep
from addenda.errors import ConfigError
from addenda.journal._lines import structured
from addenda.journal._store import Attachment, Store

FORMAT_1_FILES: tuple[Attachment, ...] = ("variables.0", "variables.1")
_LONGEST_INDEX = 4096  # characters in a line; a longer index becomes the save's last blob


class SavedVariables:
    """The `VariableStore` of one session. With `before`, it has only the saves before that step."""

    def __init__(self, store: Store, session: str, before: Place | None = None) -> None:
        self._store, self._session, self._before = store, session, before
        self._unrecorded: list[str] = []  # the blobs of the save that is under way
        self._moving = threading.Lock()
        self.when_full: Callable[[], None] = do_nothing  # called for a blob that finds no room

    @property
    def room(self) -> int:
        return self._store.limit // 2  # so that the next save fits beside this one

    def put(self, data: bytes) -> str | None:
        with self._moving:
            if name := self._store.put(self._session, data):
                self._unrecorded.append(name)
        if not name:
            self.when_full()
        return name

    def get(self, name: str) -> bytes | None:
        return self._store.get(name)

    def open(self, name: str) -> IO[bytes] | None:
        return self._store.open(name)

    def record(self, step: SavedStep) -> bool:
        if len(step.index) > _LONGEST_INDEX:
            if not (name := self.put(step.index.encode(errors="replace"))):
                return False
            step = evolve(step, index="", blobs=(*step.blobs, name))
        with self._moving:
            self._unrecorded = []
            return self._store.renew(step.blobs) and self._append([step])

    def newest(self) -> SavedStep | Format1Files | None:
        if not (step := self.newest_line()):
            return list(self._format_1_files()) or None
        if step.index or not step.blobs:
            return step if step.index else None
        index = (self.get(step.blobs[-1]) or b"").decode(errors="replace")
        return evolve(step, index=index, blobs=step.blobs[:-1])

    def newest_line(self) -> SavedStep | None:
        """The newest save as its line has it, without reading an index that is in a blob."""
        return next(self._newest_first(), None)

    def go_on_from(self, earlier: "SavedVariables", place: Place) -> None:
        """Make the newest save of `earlier` our newest, as if the cell at `place` had left it."""
        step = earlier.newest_line() or SavedStep("", "", "", ())
        self._store.renew(step.blobs)
        self._store.keep(self._session, step.blobs)
        self._append([evolve(step, after=str(place))])

    def pass_to(self, store: Store, session: str, *, every: bool = False) -> None:
        """Have another session start with our newest save, or with `every` one up to it."""
        if newest := self.newest_line():
            steps = list(self._newest_first())[::-1] if every else [newest]
            store.keep_from(self._store, session, {name for s in steps for name in s.blobs})
            SavedVariables(store, session)._append(steps)
        elif not self._before:
            for name in FORMAT_1_FILES:
                store.attach_from(self._store, self._session, name, session)

    def move_to(self, session: str) -> None:
        """Go on under another session's id, as at a handoff. A save may be under way."""
        with self._moving:
            self.pass_to(self._store, session)
            self._store.keep(session, self._unrecorded)
            self._session = session

    def take_foreign(self, lines: Iterable[bytes]) -> None:
        """Add the saves of an imported session, marked as such whatever they say."""
        self._append(evolve(step, foreign=True) for step in map(_read_step, lines) if step)

    def _append(self, steps: Iterable[SavedStep]) -> bool:
        lines = (json.dumps(asdict(step)).encode() for step in steps)
        return self._store.append_saves(self._session, lines)

    def _newest_first(self) -> Iterator[SavedStep]:
        steps = map(_read_step, self._store.saves(self._session))
        return (step for step in steps if step and _is_before(step, self._before))

    def _format_1_files(self) -> Iterator[bytes]:
        for name in FORMAT_1_FILES:
            if file := self._store.attachment(self._session, name):
                with file:
                    yield file.read()


def _is_before(step: SavedStep, place: Place | None) -> bool:
    with ignoring(ConfigError):  # a save that came from format 1 may have any name
        return place is None or Place.parse(step.after) < place
    return True


def _read_step(line: bytes) -> SavedStep | None:
    with ignoring(ValueError, RecursionError):
        return structured(json.loads(line), SavedStep, "the line")
    return None


def blobs_of_newest_saves(store: Store, sessions: Iterable[str]) -> set[str]:
    """The blobs that hold the variables with which these sessions would go on."""
    saves = (SavedVariables(store, session).newest_line() for session in sessions)
    return {name for save in saves if save for name in save.blobs}
