"""Stored sessions, in any store: finding one, reading it, making it and removing it."""

import contextlib
import functools
import io
import itertools
import json
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from attrs import evolve, field, frozen

from addenda import events as ev
from addenda._util.extras import require
from addenda._util.files import PathLike
from addenda._util.home import Home, state_folder
from addenda._util.log import ignoring
from addenda.context._events import Stored
from addenda.context._messages import Place
from addenda.context._transcript import images_of
from addenda.errors import ConfigError, JournalError
from addenda.journal._folders import FolderStore
from addenda.journal._format import JOURNAL, with_images_linked
from addenda.journal._lines import EventFile, EventReader, LineReader, Record
from addenda.journal._snapshots import Snapshot
from addenda.journal._store import Store
from addenda.journal._variables import SavedVariables

Letter = ev.NoteSet | ev.MessageQueued  # what another process can post to a session

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,127}")
_ID_LETTERS = "23456789abcdefghjkmnpqrstuvwxyz"


def open_store(home: Home = None, url: str | None = None, owner: str | None = None) -> Store:
    """The store at `url`, or else the one that the environment names, or else the folders.

    This is the one place that chooses it.
    """
    url = os.environ.get("ADDENDA_STORE") or None if url is None else url
    owner = os.environ.get("ADDENDA_OWNER") or None if owner is None else owner
    if url in (None, "folders"):
        return FolderStore(state_folder(home), owner=owner)
    if not isinstance(url, str) or not url.startswith(("postgresql://", "postgres://")):
        raise ConfigError('a store is a postgresql:// URL, or "folders"')
    require("postgres", "a store in PostgreSQL")
    from addenda.journal._postgres._database import database_at
    from addenda.journal._postgres._store import PostgresStore

    return PostgresStore(database_at(url), home, owner)


def _opened(where: Home | Store) -> Store:
    return where if isinstance(where, Store) else open_store(where)


def new_session_id() -> str:
    return "".join(secrets.choice(_ID_LETTERS) for _ in range(8))


def check_id(session_id: str) -> str:
    """Return the id, or raise `ConfigError` if it is not safe as a name in every store."""
    if not isinstance(session_id, str) or not _ID.fullmatch(session_id) or session_id == "last":
        raise ConfigError(
            f"{session_id!r:.40} cannot be a session id: use up to 128 letters, digits and ._@-,"
            ' starting with a letter or a digit, and not "last"'
        )
    return session_id


@frozen
class Summary:
    """One line of the list of sessions."""

    id: str
    updated: float
    workspace: str | None
    first_prompt: str
    continued_in: str | None
    owner: str | None


def summaries(where: Home | Store = None) -> Iterator[Summary]:
    """A summary of every stored session that is no child, the most recently written first."""
    store = _opened(where)
    for session_id, updated in store.sessions().items():
        if not (session := StoredSession(store, session_id)).parent_id:
            yield session.summary(updated)


@frozen
class StoredSession:
    """One session's id in a store, whether or not there is such a session yet."""

    store: Store = field(eq=False)
    id: str
    is_copy: bool = field(default=False, eq=False)  # it lies away from the sessions that it names

    # Finding one

    @classmethod
    def named(cls, session_id: str, where: Home | Store = None) -> "StoredSession":
        """The session with this id, which need not exist."""
        return cls(_opened(where), check_id(session_id))

    @classmethod
    def existing(cls, name: str, where: Home | Store = None) -> "StoredSession":
        """The session with this id, or the newest for `last`."""
        store = _opened(where)
        if name == "last":
            sessions = (cls(store, session_id) for session_id in store.sessions())
            if not (newest := next((s for s in sessions if not s.parent_id), None)):
                raise JournalError("there are no sessions yet")
            return newest
        if not (session := cls.named(name, store)).exists():
            hint = "; one of that id has an owner" if not store.owner and store.owners(name) else ""
            raise JournalError(f"unknown session: {name}{hint}")
        return session

    @classmethod
    def of_anyone(cls, name: str, where: Home | Store = None) -> "StoredSession":
        """As `existing`. If no owner was chosen, the session may be that of any one owner."""
        store = _opened(where)
        if store.owner or name == "last" or cls.named(name, store).exists():
            return cls.existing(name, store)
        if len(owners := store.owners(name)) > 1:
            raise ConfigError(f"{len(owners)} owners have a session {name}; say whose you mean")
        return cls.existing(name, store.of_owner(owners[0]) if owners else store)

    @classmethod
    def at(cls, path: PathLike) -> "StoredSession":
        """The session whose journal or folder is at this path, which may be a copy anywhere."""
        store, session_id, is_among_sessions = FolderStore.around(path)
        return cls(store, session_id, is_copy=not is_among_sessions)

    def sibling(self, session_id: str) -> "StoredSession":
        """Another session of the same store."""
        return StoredSession(self.store, check_id(session_id))

    # Reading it

    @property
    def journal_path(self) -> Path:
        return self.store.location(self.id)

    @property
    def parent_id(self) -> str | None:
        """The id of the session that spawned this one, if one did."""
        with self.store.attachment(self.id, "parent.1") or io.BytesIO() as file:
            return file.read().decode("latin-1") or None

    def exists(self) -> bool:
        return self.store.exists(self.id)

    def reader(self) -> EventReader:
        """A reader of the journal, which can be asked again for what has been added since."""
        lines = functools.partial(self.store.read, self.id)
        return EventReader(LineReader(self.journal_path, JOURNAL.noun, lines), JOURNAL)

    def records(self) -> Iterator[Record]:
        return self.reader().records()

    def lineage(self) -> list[Record]:
        """The records of this session, after those of the sessions that handed off to it."""
        records = (record for session in self.chain() for record in session.records())
        return [_with_images_linked(record, self.store) for record in records]

    def saved_variables(self, before: Place | None = None) -> SavedVariables:
        """The saved variables, or with `before` those of that step, even across a handoff."""
        for session in reversed(self.chain()) if before else ():
            if (saves := SavedVariables(self.store, session.id, before)).newest_line():
                return saves
        return SavedVariables(self.store, self.id, before)

    def first_workspace(self) -> IO[bytes] | None:
        """The tar file that release 0.1 kept of the workspace, open, or None if there is none."""
        return self.store.attachment(self.id, "workspace.1.tar")

    def summary(self, updated: float) -> Summary:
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
        return Summary(self.id, updated, workspace, prompt, self._successor_id(), self.store.owner)

    # Snapshots

    def snapshot(self, place: Place | None = None, records: Sequence[Record] = ()) -> Snapshot:
        """The session as it stood before `place`, or at its end. Pass `records` if already read."""
        read = functools.cache(lambda: records or self.lineage())
        return Snapshot(session=self, place=place, read_records=read)

    def restore(self, snapshot: Snapshot) -> None:
        """Make this a new session that stands where `snapshot` does."""
        source, events = snapshot.session, [event for event, _ in snapshot.to_write]
        self.store.create(self.id, itertools.starmap(JOURNAL.encode, snapshot.to_write))
        if isinstance(events[0], ev.SessionStarted) and events[0].spawned_by:
            self.mark_as_child_of(events[0].spawned_by)
        self.store.keep_from(source.store, self.id, self.store.keep_for(self.id, events))
        for image in itertools.chain.from_iterable(map(images_of, events)):
            if not self.store.renew([image.blob]):  # a running session may still have its bytes
                with ignoring(JournalError):
                    self.store.put(self.id, image.data)
        if snapshot.has_variables:
            snapshot.variables.pass_to(self.store, self.id, every=snapshot.has_past)
        for earlier in source.chain() if snapshot.has_past else ():
            self.store.keep_from(source.store, self.id, source.store.blobs_of(earlier.id))
            self.store.attach_from(source.store, earlier.id, "workspace.1.tar", self.id)

    # Handoffs

    def latest(self) -> "StoredSession":
        """The session in which this one goes on, after any handoffs."""
        session, seen = self, {self}
        while successor := session._successor_id():
            later = session.sibling(successor)
            if later in seen or not later.exists():
                raise JournalError(f"{session.id} was handed off to {successor}, which is gone")
            seen.add(session := later)
        return session

    def chain(self) -> list["StoredSession"]:
        """The sessions that led to this one, oldest first, and then this one."""
        sessions = [self]
        while earlier := sessions[0]._predecessor():
            if earlier in sessions or not earlier.exists():
                break
            sessions.insert(0, earlier)
        return sessions

    def former_ids(self) -> list[str]:
        """The ids that this session had before its handoffs. A fork lacks those of its origin."""
        ids = [self.id]
        for earlier in reversed(self.chain()[:-1]):
            if earlier._successor_id() != ids[-1]:
                break
            ids.append(earlier.id)
        return ids[1:]

    # Writing

    def lock(self) -> EventFile:
        """Become the session's one writer."""
        return EventFile(self.store.lock(self.id), self.reader())

    def post(self, letter: Letter) -> None:
        """Leave something for the session's writer, which takes it before its next step."""
        self.store.post(self.latest().id, JOURNAL.encode(letter, time.time()))

    def mark_as_child_of(self, parent_id: str) -> None:
        self.store.attach(self.id, "parent.1", io.BytesIO(parent_id.encode()))

    def write_manifest(self, manifest: object) -> None:
        """Describe a handoff, for people and other programs. No journal depends on it."""
        content = io.BytesIO(json.dumps(manifest, indent=1).encode())
        self.store.attach(self.id, "handoff.json", content)

    def remove(self) -> None:
        """Delete the session, its handoffs and its children, and the blobs that only they use."""
        every = [StoredSession(self.store, session_id) for session_id in self.store.sessions()]
        try:
            # Found from each one's own last record, since a fork also names where it came from.
            last = self.latest()
            doomed = newest = {other for other in every if other._leads_to(last)}
        except (JournalError, ConfigError):
            doomed = newest = {self}
        parents = {session: session.parent_id for session in every}
        while ids := {session.id for session in newest}:
            newest = {child for child, parent in parents.items() if parent in ids} - doomed
            doomed = doomed | newest
        _remove_all(self.store, [session.id for session in doomed])

    def _leads_to(self, last: "StoredSession") -> bool:
        with ignoring(JournalError, ConfigError):
            return self.latest() == last
        return False

    def _predecessor(self) -> "StoredSession | None":
        match next(self.records(), None):
            case Record(event=ev.SessionStarted(handed_off_by=str(earlier))):
                return self.sibling(earlier)
        return None

    def _successor_id(self) -> str | None:
        """The id that the last record hands off to. Reading no more keeps a long list quick."""
        with ignoring(ValueError, RecursionError):
            match JOURNAL.decode(json.loads(self.store.last_line(self.id))):
                case _, ev.HandedOff(successor):
                    return successor
        return None


def remove_owner(store: Store) -> None:
    """Delete all that the store's owner has."""
    assert store.owner
    _remove_all(store, list(store.sessions()))
    store.forget_owner()


def _remove_all(store: Store, sessions: Sequence[str]) -> None:
    """Remove these sessions, or none if one is running."""
    for session in sessions:
        store.lock(session).close()
    for session in sessions:
        with contextlib.closing(store.lock(session)):
            store.remove(session)
    store.collect()


def _with_images_linked(record: Record[Stored], store: Store) -> Record:
    event = with_images_linked(record.event, store)
    return record if event is record.event else evolve(record, event=event)
