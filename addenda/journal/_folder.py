"""A stored session's folder, and the links between the folders of a session that was handed off."""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from attrs import evolve, frozen

from addenda import __version__
from addenda import events as ev
from addenda._util.files import PathLike, private
from addenda._util.home import Home, state_folder
from addenda._util.log import ignoring
from addenda.context._messages import Place
from addenda.errors import ConfigError, JournalError
from addenda.journal._blobs import BlobStore, blobs_used_by
from addenda.journal._inbox import Letter, post_letter
from addenda.journal._lines import JOURNAL, EventFile, Record
from addenda.journal._payloads import needed_blobs, with_preview_only
from addenda.journal._variables import FILE_NAME as VARIABLES_NAME
from addenda.journal._variables import SavedVariables, newest_blobs

_JOURNAL_NAME = "journal.jsonl"
PINNED_NAME = "pinned.1"
_PARENT_NAME = "parent.1"
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,127}")
_ID_LETTERS = "23456789abcdefghjkmnpqrstuvwxyz"


@frozen
class Summary:
    """One line of the list of sessions."""

    id: str
    updated: float
    workspace: str | None
    first_prompt: str
    continued_in: str | None


def new_session_id() -> str:
    return "".join(secrets.choice(_ID_LETTERS) for _ in range(8))


def check_id(session_id: str) -> str:
    if not isinstance(session_id, str) or not _ID.fullmatch(session_id) or session_id == "last":
        raise ConfigError(
            f"{session_id!r:.40} cannot be a session id: use up to 128 letters, digits and ._@-,"
            ' starting with a letter or a digit, and not "last"'
        )
    return session_id


@frozen
class SessionFolder:
    """All that one session stores. No other code knows the names of its files."""

    journal_path: Path

    # Finding one

    @classmethod
    def named(cls, session_id: str, home: Home = None) -> "SessionFolder":
        """The folder for this id, whether or not there is such a session yet."""
        return cls(_sessions(home) / check_id(session_id) / _JOURNAL_NAME)

    @classmethod
    def existing(cls, session: str, home: Home = None) -> "SessionFolder":
        """The session with this id, or the newest for `last`."""
        if session == "last":
            if not (folders := cls.all(home)):
                raise JournalError("there are no sessions yet")
            return folders[0]
        if not (folder := cls.named(session, home)).exists():
            raise JournalError(f"unknown session: {session}")
        return folder

    @classmethod
    def at(cls, path: PathLike) -> "SessionFolder":
        """From the path of a journal or of its folder, which may be a copy anywhere."""
        return cls(Path(path, _JOURNAL_NAME) if os.path.isdir(path) else Path(path))

    @classmethod
    def all(cls, home: Home = None, *, children: bool = False) -> list["SessionFolder"]:
        """Every stored session, the most recently written first."""
        times = {}
        for path in _sessions(home).glob(f"*/{_JOURNAL_NAME}"):
            if not children and path.with_name(_PARENT_NAME).exists():
                continue
            with ignoring(OSError):
                times[path] = path.stat().st_mtime_ns
        return [cls(path) for path in sorted(times, key=times.__getitem__, reverse=True)]

    # What it holds

    @property
    def path(self) -> Path:
        return self.journal_path.absolute().parent

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def is_among_sessions(self) -> bool:
        """False for a copy that lies away from its state folder."""
        return self.path.parent.name == "sessions"

    @property
    def workspace_copy(self) -> Path:
        return self.path / "workspace.1.tar"

    @property
    def variables_path(self) -> Path:
        return self.path / VARIABLES_NAME

    def exists(self) -> bool:
        return self.journal_path.exists()

    def blob_store(self) -> BlobStore:
        return BlobStore(self._home, _precious_blobs)

    def pin(self, blobs: Iterable[str]) -> None:
        """Have the store keep these as long as it keeps the newest variables."""
        if lines := "".join(f"\n{name}\n" for name in blobs):
            with ignoring(OSError), open(self.path / PINNED_NAME, "a", opener=private) as file:
                file.write(lines)

    def open_journal(self) -> EventFile:
        """Become the session's one writer."""
        return EventFile(self.journal_path, JOURNAL)

    def saved_variables(self, before: Place | None = None) -> SavedVariables:
        """With `before`, as they stood at that step, which may lie before a handoff."""
        for folder in reversed(self.chain()) if before else ():
            if (saves := SavedVariables(folder.path, self.blob_store(), before)).newest_line():
                return saves
        return SavedVariables(self.path, self.blob_store(), before)

    def records(self) -> Iterator[Record]:
        return JOURNAL.read(self.journal_path)

    def summary(self) -> Summary:
        workspace: str | None = None
        prompt = ""
        try:
            for record in itertools.islice(self.records(), 200):
                match record.event:
                    case ev.SessionStarted(workspace=workspace):
                        continue
                    case ev.Inherited(request=request):
                        prompt = "".join(request[:1])
                    case ev.TurnStarted(text=prompt):
                        break
        except JournalError:
            prompt = "(it cannot be read; addenda verify says why)"
        updated = self.journal_path.stat().st_mtime
        return Summary(self.id, updated, workspace, prompt, self._successor_id())

    # Handoffs

    def sibling(self, session_id: str) -> "SessionFolder":
        return self.named(session_id, self._home)

    def latest(self) -> "SessionFolder":
        """The folder in which the session goes on, after any handoffs."""
        folder, seen = self, {self}
        while successor := folder._successor_id():
            later = folder.sibling(successor)
            if later in seen or not later.exists():
                raise JournalError(f"{folder.id} was handed off to {successor}, which is gone")
            seen.add(folder := later)
        return folder

    def chain(self) -> list["SessionFolder"]:
        """The folders whose sessions led to this one, oldest first, and then this one."""
        folders = [self]
        while earlier := folders[0]._predecessor():
            if earlier in folders or not earlier.exists():
                break
            folders.insert(0, earlier)
        return folders

    def lineage(self) -> list[Record]:
        """The records of the whole chain."""
        return [record for folder in self.chain() for record in folder.records()]

    def write_manifest(self, manifest: object) -> None:
        """Describe a handoff, for people and other programs. No journal depends on it."""
        with ignoring(OSError), open(self.path / "handoff.json", "w", opener=private) as file:
            json.dump(manifest, file, indent=1)

    # Children

    @property
    def parent_id(self) -> str | None:
        """Of the session that spawned this one."""
        with ignoring(OSError):
            return (self.path / _PARENT_NAME).read_text("latin-1")
        return None

    def mark_as_child_of(self, parent_id: str) -> None:
        with ignoring(OSError), open(self.path / _PARENT_NAME, "w", opener=private) as file:
            file.write(parent_id)

    def _with_descendants(self, folders: set["SessionFolder"]) -> set["SessionFolder"]:
        parents = {child: child.parent_id for child in self.all(self._home, children=True)}
        newest = folders
        while newest:
            ids = {folder.id for folder in newest}
            newest = {child for child, parent in parents.items() if parent in ids} - folders
            folders = folders | newest
        return folders

    # The inbox

    def post(self, letter: Letter) -> None:
        """Leave something for the session's writer, which takes it before its next step."""
        post_letter(self.latest().path / "inbox", letter)

    def inboxes(self) -> list[Path]:
        """Its own, and those from before its handoffs, where a letter may have come too late."""
        folders = [self]
        for earlier in reversed(self.chain()[:-1]):
            if earlier._successor_id() != folders[-1].id:  # then that one is only a fork
                break
            folders.append(earlier)
        return [folder.path / "inbox" for folder in folders]

    # Forking and removing

    def fork(
        self, records: Sequence[Record], at: str, target: "SessionFolder", *, files: bool = False
    ) -> None:
        """Make `target` a session with these records of ours, and the variables of that step."""
        if target.exists():
            raise ConfigError(f"the session {target.id} already exists")
        first = records[0].event
        assert isinstance(first, ev.SessionStarted)
        started = evolve(
            first, format=JOURNAL.version, id=target.id, version=__version__, spawned_by=None
        )
        with contextlib.closing(target.open_journal()) as journal:
            try:
                journal.append(started, time.time())
                for record in records[1:]:
                    if not isinstance(record.event, ev.HandedOff):
                        journal.append(with_preview_only(record.event), record.time)
                journal.append(ev.Forked(first.id, at, variables=True, files=files), time.time())
            except JournalError:
                target.discard()
                raise
            needed = {name for record in records for name in needed_blobs(record.event)}
            target.pin(needed)
            blobs = needed.union(*(blobs_used_by(folder.path) for folder in self.chain()))
            target.blob_store().share(blobs, self.blob_store(), target.path)
            before = None if at == "end" else Place(1) if at == "start" else Place.parse(at)
            self.saved_variables(before).pass_to(target.saved_variables(), every=True)
            # The step may lie before a handoff, in a session that has the copy of the workspace.
            for file in (self.workspace_copy, self.sibling(first.id).workspace_copy):
                with ignoring(OSError):
                    shutil.copy(file, target.path)

    def remove(self) -> None:
        """Delete it, its handoffs and its children, and the blobs that only they use."""
        try:
            last = self.latest()
            # Found from each one's own last record, since a fork also names where it came from.
            every = self.all(self._home, children=True)
            linked = {other for other in every if other._leads_to(last)}
        except (JournalError, ConfigError):
            linked = {self}
        linked = self._with_descendants(linked)
        with contextlib.ExitStack() as locks:
            for folder in linked:
                locks.callback(folder.open_journal().close)  # refuses a session that is running
            for folder in linked:
                shutil.rmtree(folder.path)
        with ignoring(OSError):
            self.blob_store().collect()

    def discard(self) -> None:
        """Delete a folder that its writer has only just made."""
        shutil.rmtree(self.path, ignore_errors=True)

    @property
    def _home(self) -> Path:
        return self.path.parent.parent

    def _leads_to(self, last: "SessionFolder") -> bool:
        with ignoring(JournalError, ConfigError):
            return self.latest() == last
        return False

    def _predecessor(self) -> "SessionFolder | None":
        match next(self.records(), None):
            case Record(event=ev.SessionStarted(handed_off_by=str(earlier))):
                return self.sibling(earlier)
        return None

    def _successor_id(self) -> str | None:
        """Read from the journal's end alone, so that listing many sessions is quick."""
        with (
            ignoring(OSError, ValueError, IndexError, RecursionError),
            self.journal_path.open("rb") as file,
        ):
            file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
            match JOURNAL.decode(json.loads(file.read().rstrip().splitlines()[-1])):
                case _, ev.HandedOff(successor):
                    return successor
        return None


def summaries(home: Home = None) -> Iterator[Summary]:
    """Of every stored session, the most recently written first."""
    for folder in SessionFolder.all(home):
        with ignoring(OSError):  # it has just been removed
            yield folder.summary()


def _precious_blobs(folder: Path) -> list[str]:
    """What a resume of the session needs."""
    names = list(newest_blobs(folder))
    with ignoring(OSError):
        names += (folder / PINNED_NAME).read_text("latin-1").split()
    return names


def _sessions(home: Home) -> Path:
    return state_folder(home).sessions
