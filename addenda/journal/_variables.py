"""A session's saved variables: a line for each step, whose contents are in the blob store."""

import json
import mmap
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import IO

from attrs import asdict, evolve

from addenda._util.log import ignoring
from addenda.context._messages import Place
from addenda.context._saves import SavedStep
from addenda.errors import ConfigError, JournalError
from addenda.journal._blobs import BlobStore
from addenda.journal._lines import AppendOnlyFile, structured

FILE_NAME = "variables.2.jsonl"
_FORMAT_1_NAMES = ("variables.0", "variables.1")
_LONGEST_INDEX = 4096  # that a line holds; a longer one is the last of its blobs


class SavedVariables:
    """The `VariableStore` of the session in `folder`. With `before`, as it stood at that step."""

    def __init__(self, folder: Path, blobs: BlobStore, before: Place | None = None) -> None:
        self._folder, self._blobs, self._before = folder, blobs, before
        self._unrecorded: list[str] = []  # the blobs of the save that is under way
        self._moving = threading.Lock()

    @property
    def room(self) -> int:
        return self._blobs.limit // 2  # so that the next save fits beside this one

    def put(self, data: bytes) -> str | None:
        with self._moving:
            if name := self._blobs.put(data, self._folder):
                self._unrecorded.append(name)
            return name

    def get(self, name: str) -> bytes | None:
        return self._blobs.get(name)

    def record(self, step: SavedStep) -> bool:
        if len(step.index) > _LONGEST_INDEX:
            if not (name := self.put(step.index.encode(errors="replace"))):
                return False
            step = evolve(step, index="", blobs=(*step.blobs, name))
        with self._moving:
            self._unrecorded = []
            return self._blobs.renew(step.blobs) and self._append(step)

    def newest(self) -> SavedStep | list[bytes] | None:
        if not (step := self.newest_line()):
            with ignoring(OSError):
                return [path.read_bytes() for path in self._format_1_files()] or None
            return None
        if step.index or not step.blobs:
            return step if step.index else None
        index = (self.get(step.blobs[-1]) or b"").decode(errors="replace")
        return evolve(step, index=index, blobs=step.blobs[:-1])

    def newest_line(self) -> SavedStep | None:
        return newest_line(self._folder, self._before)

    def open(self, name: str) -> IO[bytes] | None:
        return self._blobs.open(name)

    def go_on_from(self, line: SavedStep | None, place: Place) -> None:
        """Make an earlier save the newest again, under the name `place`. None: no variables."""
        self._blobs.renew(line.blobs if line else ())
        self._blobs.share(line.blobs if line else (), self._blobs, self._folder)
        self._append(evolve(line or SavedStep("", "", "", ()), after=str(place)))

    def pass_to(self, other: "SavedVariables", *, every: bool = False) -> None:
        """Have another session start with our newest save, or with `every` one up to it."""
        with ignoring(OSError):
            if not (step := self.newest_line()):
                for path in [] if self._before else self._format_1_files():
                    shutil.copy(path, other._folder)
                return
            steps = [*_lines(self._folder, self._before)][::-1] if every else [step]
            other._blobs.share({n for s in steps for n in s.blobs}, self._blobs, other._folder)
            other._append(*steps)

    def move_to(self, folder: Path) -> None:
        """Go on in another session's folder, as at a handoff. A save may be under way."""
        with self._moving:
            self.pass_to(SavedVariables(folder, self._blobs))
            self._blobs.share(self._unrecorded, self._blobs, folder)
            self._folder = folder

    def take_foreign(self, lines: Iterable[bytes]) -> None:
        """Add the saves of an imported session, marked as such whatever they say."""
        for step in filter(None, map(_read_step, lines)):
            self._append(evolve(step, foreign=True))

    def _append(self, *steps: SavedStep) -> bool:
        with ignoring(JournalError, OSError):
            with closing(AppendOnlyFile(self._folder / FILE_NAME, "file", shared=True)) as file:
                if not file.mend_end():
                    file.append(b"")
                for step in steps:
                    file.append(json.dumps(asdict(step)).encode())
            return True
        return False

    def _format_1_files(self) -> list[Path]:
        return [path for name in _FORMAT_1_NAMES if (path := self._folder / name).is_file()]


def newest_line(folder: Path, before: Place | None = None) -> SavedStep | None:
    return next(_lines(folder, before), None)


def _lines(folder: Path, before: Place | None) -> Iterator[SavedStep]:
    """Those that are whole, the newest first, since a long session has many."""
    with (
        ignoring(OSError, ValueError),
        open(folder / FILE_NAME, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        end = len(content)
        while end > 0:
            start = content.rfind(b"\n", 0, end - 1) + 1
            if (step := _read_step(content[start:end])) and _is_before(step, before):
                yield step
            end = start


def _is_before(step: SavedStep, place: Place | None) -> bool:
    with ignoring(ConfigError):  # a save that came from format 1 may have any name
        return place is None or Place.parse(step.after) < place
    return True


def _read_step(line: bytes) -> SavedStep | None:
    with ignoring(ValueError, RecursionError):
        return structured(json.loads(line), SavedStep, "the line")
    return None


def newest_blobs(folder: Path) -> tuple[str, ...]:
    """What a resume of the session needs, which the store keeps longest."""
    return step.blobs if (step := newest_line(folder)) else ()
