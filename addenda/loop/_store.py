"""Stored sessions, as seen from outside: finding, forking and removing them, and their inboxes."""

import contextlib
import itertools
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from attrs import evolve, frozen

from addenda import __version__
from addenda._util.files import Home, private, state_folder
from addenda._util.log import ignoring
from addenda.errors import ConfigError, JournalError
from addenda.events import (
    Forked,
    HandedOff,
    Inherited,
    MessageQueued,
    NoteSet,
    SessionStarted,
    TurnStarted,
)
from addenda.loop import _snapshot
from addenda.loop._journal import Journal
from addenda.loop._records import JOURNAL, Record

SLOTS = ("variables.0", "variables.1")
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,127}")
_ID_LETTERS = "23456789abcdefghjkmnpqrstuvwxyz"


@frozen
class Summary:
    id: str
    updated: float
    workspace: str | None
    first_prompt: str
    continued_in: str | None


def new_session_id() -> str:
    return "".join(secrets.choice(_ID_LETTERS) for _ in range(8))


def journal_path(session_id: str, home: Home = None) -> Path:
    if not isinstance(session_id, str) or not _ID.fullmatch(session_id) or session_id == "last":
        raise ConfigError(
            f"{session_id!r:.40} cannot be a session id: use up to 128 letters, digits and ._@-,"
            ' starting with a letter or a digit, and not "last"'
        )
    return state_folder(home).absolute() / "sessions" / session_id / "journal.jsonl"


def sibling(path: Path, session_id: str) -> Path:
    return journal_path(session_id, path.absolute().parent.parent.parent)


def all_journals(home: Home = None) -> list[Path]:
    """The most recently written first."""
    times = {}
    for path in (state_folder(home).absolute() / "sessions").glob("*/journal.jsonl"):
        with ignoring(OSError):
            times[path] = path.stat().st_mtime_ns
    return sorted(times, key=times.__getitem__, reverse=True)


def existing(session: str, home: Home = None) -> Path:
    """The journal of the session with this id, or of the newest for `last`."""
    if session == "last":
        if not (journals := all_journals(home)):
            raise JournalError("there are no sessions yet")
        return journals[0]
    if not (path := journal_path(session, home)).exists():
        raise JournalError(f"unknown session: {session}")
    return path


def follow(path: Path) -> Path:
    """The journal in which a session goes on, after any handoffs."""
    seen = {path}
    while successor := _successor(path):
        if (later := sibling(path, successor)) in seen or not later.exists():
            raise JournalError(f"{path.parent.name} was handed off to {successor}, which is gone")
        seen.add(path := later)
    return path


def lineage(path: Path) -> list[Record]:
    """A session's records, after those of the sessions that were handed off to it."""
    records, seen = list(JOURNAL.read(path)), {path}
    while isinstance(first := records[0].event, SessionStarted) and first.handed_off_by:
        if (path := sibling(path, first.handed_off_by)) in seen or not path.exists():
            break
        seen.add(path)
        records[:0] = JOURNAL.read(path)
    return records


def summaries(home: Home = None) -> Iterator[Summary]:
    for path in all_journals(home):
        workspace, prompt = None, ""
        try:
            for event in (record.event for record in itertools.islice(JOURNAL.read(path), 200)):
                workspace = event.workspace if isinstance(event, SessionStarted) else workspace
                prompt = "".join(event.request[:1]) if isinstance(event, Inherited) else prompt
                if isinstance(event, TurnStarted):
                    prompt = event.text
                    break
        except JournalError:
            prompt = "(it cannot be read; addenda verify says why)"
        with ignoring(OSError):
            yield Summary(
                path.parent.name, path.stat().st_mtime, workspace, prompt, _successor(path)
            )


def remove(path: Path) -> None:
    """With the sessions that handoffs link to it, since none is whole without the others."""
    try:
        last = follow(path)
        # Found from each one's own last record, since a fork also names where it came from.
        chain = {other for other in all_journals(path.parents[2]) if _leads_to(other, last)}
    except (JournalError, ConfigError):
        chain = {path}
    with contextlib.ExitStack() as locks:
        for journal in chain:
            locks.callback(Journal(journal).close)  # refuses a session that is running
        for journal in chain:
            shutil.rmtree(journal.parent)


def fork(path: Path, records: list[Record], at: str, session_id: str | None, home: Home) -> str:
    """A new session with these records of the one at `path`. Variables come only from its end."""
    session_id = session_id or new_session_id()
    if (target := journal_path(session_id, home)).exists():
        raise ConfigError(f"the session {session_id} already exists")
    first = records[0].event
    assert isinstance(first, SessionStarted)
    started = evolve(first, format=JOURNAL.version, id=session_id, version=__version__)
    with contextlib.closing(Journal(target)) as journal:
        try:
            journal.append(started, time.time())
            for record in records[1:]:
                if not isinstance(record.event, HandedOff):
                    journal.append(record.event, record.time)
            journal.append(Forked(first.id, at), time.time())
        except JournalError:
            shutil.rmtree(target.parent)
            raise
        slots = SLOTS if at == "end" and not _successor(path) else ()
        # The step may lie before a handoff, in a session that has the copy of the workspace.
        copies = (journal.with_name(_snapshot.NAME) for journal in (path, sibling(path, first.id)))
        for file in (*copies, *map(path.with_name, slots)):
            with ignoring(OSError):
                shutil.copy(file, target.parent)
    return session_id


def post(path: Path, event: NoteSet | MessageQueued) -> None:
    """Leave something for a session's writer, which takes it before its next step."""
    inbox = follow(path).with_name("inbox")
    draft = inbox / f"{time.time_ns():020}-{os.getpid()}.draft"
    try:
        inbox.mkdir(0o700, exist_ok=True)
        with open(draft, "xb", opener=private) as file:
            file.write(JOURNAL.encode(event, time.time()))
        draft.rename(draft.with_suffix(f".{JOURNAL.version}"))
    except OSError as error:
        raise JournalError(f"cannot write to {inbox}: {error.strerror}") from None


def collect(path: Path) -> Iterator[NoteSet | MessageQueued]:
    """What was posted, oldest first. Each is removed once the caller has taken it."""
    inbox = path.with_name("inbox")
    for letter in sorted(inbox.glob(f"*.{JOURNAL.version}")) if inbox.is_dir() else ():
        try:
            record = JOURNAL.decode(letter.read_bytes(), 1, letter)
        except (OSError, JournalError):
            continue
        if record and isinstance(record.event, NoteSet | MessageQueued):
            yield record.event
        letter.unlink(missing_ok=True)


def _leads_to(path: Path, last: Path) -> bool:
    with ignoring(JournalError, ConfigError):
        return follow(path) == last
    return False


def _successor(path: Path) -> str | None:
    with (
        ignoring(OSError, ValueError, IndexError, RecursionError),
        path.open("rb") as file,
    ):
        file.seek(max(file.seek(0, os.SEEK_END) - 4096, 0))
        match json.loads(file.read().rstrip().splitlines()[-1]):
            case {"type": "handed_off", "to": str(successor)}:
                return successor
    return None
