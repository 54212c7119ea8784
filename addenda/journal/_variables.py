"""A session's saved variables: a line for each step, whose contents are in the blob store."""

import json
import mmap
import shutil
import threading
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from attrs import asdict, evolve

from addenda._util.log import ignoring
from addenda.context._api import SavedStep
from addenda.errors import JournalError
from addenda.journal._blobs import BlobStore
from addenda.journal._fields import structured
from addenda.journal._file import AppendOnlyFile

FILE_NAME = "variables.2.jsonl"
_FORMAT_1_NAMES = ("variables.0", "variables.1")
_LONGEST_INDEX = 4096  # that a line holds; a longer one is the last of its blobs


class SavedVariables:
    """The `VariableStore` of the session in `folder`. With `after`, as it stood at that place."""

    def __init__(self, folder: Path, blobs: BlobStore, after: str | None = None) -> None:
        self._folder, self._blobs, self._after = folder, blobs, after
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
        if not (step := newest_line(self._folder, self._after)):
            with ignoring(OSError):
                return [path.read_bytes() for path in self._format_1_files()] or None
            return None
        if step.index or not step.blobs:
            return step
        index = (self.get(step.blobs[-1]) or b"").decode(errors="replace")
        return evolve(step, index=index, blobs=step.blobs[:-1])

    def pass_to(self, other: "SavedVariables") -> None:
        """Have another session start with our newest save."""
        with ignoring(OSError):
            if not (step := newest_line(self._folder)):
                for path in self._format_1_files():
                    shutil.copy(path, other._folder)
                return
            other._blobs.share(step.blobs, self._blobs, other._folder)
            other._append(step)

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

    def _append(self, step: SavedStep) -> bool:
        with ignoring(JournalError, OSError):
            with closing(AppendOnlyFile(self._folder / FILE_NAME, "file", shared=True)) as file:
                if not file.mend_end():
                    file.append(b"")
                file.append(json.dumps(asdict(step)).encode())
            return True
        return False

    def _format_1_files(self) -> list[Path]:
        return [path for name in _FORMAT_1_NAMES if (path := self._folder / name).is_file()]


def newest_line(folder: Path, after: str | None = None) -> SavedStep | None:
    """The last that is whole. It is read from the end, since a long session has many."""
    with (
        ignoring(OSError, ValueError),
        open(folder / FILE_NAME, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        end = len(content)
        while end > 0:
            start = content.rfind(b"\n", 0, end - 1) + 1
            if (step := _read_step(content[start:end])) and after in (None, step.after):
                return step
            end = start
    return None


def _read_step(line: bytes) -> SavedStep | None:
    with ignoring(ValueError, RecursionError):
        return structured(json.loads(line), SavedStep, "the line")
    return None


def newest_blobs(folder: Path) -> tuple[str, ...]:
    """What a resume of the session needs, which the store keeps longest."""
    return step.blobs if (step := newest_line(folder)) else ()
