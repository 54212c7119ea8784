"""A stored session: loading it, reading what it was at any step, and finding its children."""

import functools
import hashlib
import html
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from attrs import evolve, field, frozen

from addenda._util.files import PathLike
from addenda._util.home import Home
from addenda._util.log import ignoring
from addenda.context._data._plain import Data
from addenda.context._events import Stored
from addenda.context._files import FileChange, net_file_changes
from addenda.context._messages import Place, Prompt, Route
from addenda.context._transcript import Transcript
from addenda.errors import ConfigError, JournalError, StateError
from addenda.events import (
    FilesChanged,
    HandedOff,
    PromptFrozen,
    ReplyReceived,
    RequestSent,
    Routed,
    SessionStarted,
)
from addenda.journal._archive import read_archive, write_archive
from addenda.journal._format import with_blob_loaded
from addenda.journal._lines import Record
from addenda.journal._sessions import StoredSession, new_session_id, open_store
from addenda.journal._snapshots import Cursor, Snapshot, begins, messages_of
from addenda.journal._store import Store
from addenda.lab._sessions._account import Entry, Update, account, in_order, updates
from addenda.models._registry import encode_request
from addenda.renderers._dialects._dialects import state_of
from addenda.workspace._copies import copy_of_step
from addenda.workspace._trees import Contents, render_file_diffs


@frozen
class History:
    """A stored session. A step is `t2`, `t2/i3` or `t2/i3.2` as in the prompt, `start` or `end`."""

    path: Path
    records: tuple[Record, ...] = field(repr=lambda records: f"<{len(records):,} records>")
    # Where it was read from, which is not always a folder.
    _stored: StoredSession = field(kw_only=True, eq=False, repr=False)

    @_stored.default
    def _at_its_path(self) -> StoredSession:
        return StoredSession.at(self.path)

    @property
    def events(self) -> list[Stored]:
        """The records' events, without their lines and times."""
        return [record.event for record in self.records]

    @property
    def messages(self) -> list[dict[str, str]]:
        """The conversation as roles and contents: the user's words, and each turn's answer."""
        return messages_of(self.records)

    @property
    def pending(self) -> dict[str, str]:
        """The calls that wait for a decision: the text of each, by its id."""
        return {id: call.action for id, call in self._transcript("end").pending.items()}

    def follow(self) -> Iterator[Stored]:
        """Yield each later event as it is written, for as long as the session is open."""
        stored, known_lines = self._stored, self.records[-1].line
        reader, last = stored.reader(), None
        while True:
            # Checked before reading, so that nothing written before the session closed is missed.
            running = stored.store.is_locked(stored.id)
            for last in reader.records():
                if last.line > known_lines:
                    yield with_blob_loaded(last.event, stored.store)
            if last and isinstance(last.event, HandedOff):
                stored, known_lines = stored.sibling(last.event.to), 0
                reader, last = stored.reader(), None
            elif not running:
                return
            time.sleep(0.1)

    def prompt(self, step: str = "end") -> Prompt:
        """The prompt as it stood when `step` began."""
        return self._transcript(step).prompt

    def state(self, step: str = "end") -> Data:
        """The dict that `step`'s cell saw, read from the prompt."""
        try:
            return state_of(self.prompt(step))
        except StateError as error:
            raise JournalError(f"{self.path} is damaged: {error}; verify says where") from None

    def route(self, step: str = "end") -> Route | None:
        """The model that answered at `step`."""
        return self._transcript(step).route

    def request(self, step: str = "end") -> bytes | None:
        """The exact body sent for `step`, or None for a model with no wire, such as a script."""
        place = request_place(self, step)
        transcript = self._transcript(str(place))
        route, prompt, sent = transcript.route, transcript.prompt, None
        latest = route
        for event in self.events:  # a route may change while its request is under way
            if isinstance(event, Routed):
                latest = event.route
            elif isinstance(event, RequestSent) and event.place == place:
                prompt = evolve(prompt, constraint=event.constraint)
            elif isinstance(event, ReplyReceived) and event.place == place:
                route, sent = latest, event.reply.body_hash
                break
        body = encode_request(route, prompt) if route else None
        if body and sent and hashlib.sha256(body).hexdigest() != sent:
            raise JournalError(f"the journal no longer gives the bytes that were sent for {place}")
        return body

    def files(self, before: str = "start", after: str = "end") -> list[FileChange]:
        """What changed in the workspace between two steps, whoever changed it."""
        ordered = evolve(self, records=tuple(in_order(self.records)))
        first, last = (len(up_to(ordered, step)) for step in (before, after))
        events = ordered.events[min(first, last) : max(first, last)]
        changes = net_file_changes(
            c for e in events if isinstance(e, FilesChanged) for c in e.changes
        )
        return (
            changes if first <= last else [FileChange(c.path, c.after, c.before) for c in changes]
        )

    def file_diff(self, before: str = "start", after: str = "end") -> str:
        """The changes to the workspace between two steps, as a unified diff."""
        contents = Contents(self._stored.store)
        return "\n".join(render_file_diffs(self.files(before, after), contents.of))

    def fork(
        self,
        step: str = "end",
        *,
        session_id: str | None = None,
        home: Home = None,
        files: PathLike | None = None,
    ) -> str:
        """Store a new session that is this one as it stood before `step`. Gives its id.

        `files` is a new or empty folder, which gets a copy of that step's workspace.
        """
        self._transcript(step)  # raises if there is no such step
        place = None if step == "end" else Place(1) if step == "start" else Place.parse(step)
        snapshot = snapshot_of(self, place)
        is_elsewhere = home is not None or self._stored.is_copy
        where = home if is_elsewhere else self._stored.store  # and so with the same owner
        target = StoredSession.named(session_id or new_session_id(), where)
        if files is not None and not target.exists():
            copy_of_step(snapshot, Path(files).expanduser())
        target.restore(snapshot.for_fork(target.id, step, with_files=files is not None))
        return target.id

    def export(self, path: PathLike, *, move: bool = False) -> None:
        """Write the session, with its handoffs, images and variables, as one file.

        With `move`, the calls that wait go with it, and can no longer be approved here.
        """
        write_archive(self._stored, Path(path).expanduser(), move=move)

    def _repr_html_(self) -> str:
        """Show the inspector in a notebook, in a frame that cannot reach the notebook's page."""
        # Imported late, so that reading a journal loads no template engine.
        from addenda.lab._inspector import inspector_page

        page, style = html.escape(inspector_page(self)), "width: 100%; height: 42em; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    @functools.cached_property
    def _account(self) -> list[Entry]:
        return account(self.records)

    @functools.cached_property
    def _updates(self) -> list[Update]:
        return list(updates(self._account))

    def _child(self, child_id: str) -> "History | None":
        ids = {event.id for event in self.events if isinstance(event, SessionStarted)}
        with ignoring(ConfigError, JournalError):
            if (child := self._stored.sibling(child_id)).parent_id in ids - {child_id}:
                return history_of(child)
        return None

    def _transcript(self, step: str) -> Transcript:
        cursor = Cursor()
        for record in up_to(self, step):
            cursor.feed(record.event)
        return cursor.transcript


def load(session: str | os.PathLike[str], *, home: Home = None, whole: bool = True) -> History:
    """Read a session, named by its id, by `last` for the newest, or by its journal's path.

    The sessions that handoffs link to it are included, unless `whole` is False.
    """
    if not isinstance(session, str) or os.sep in session or session.endswith(".jsonl"):
        return history_of(StoredSession.at(session), whole=whole)
    return history_of(StoredSession.of_anyone(session, home), whole=whole)


def history_of(stored: StoredSession, *, whole: bool = True) -> History:
    """Read a session from whichever store has it."""
    if not (records := list(stored.records())):  # read once, since it may be a pipe
        raise JournalError(f"{stored.journal_path} holds no session")
    if whole and not stored.is_copy and len((latest := stored.latest()).chain()) > 1:
        stored, records = latest, latest.lineage()
    loaded = tuple(_with_blob(record, stored.store) for record in records)
    return History(stored.journal_path, loaded, stored=stored)


def import_session(
    path: PathLike,
    *,
    session_id: str | None = None,
    home: Home = None,
    store: str | None = None,
    owner: str | None = None,
) -> str:
    """Store the session of a file that `History.export` wrote. Gives its id."""
    return read_archive(Path(path).expanduser(), home, open_store(home, store, owner), session_id)


def snapshot_of(history: History, place: Place | None = None) -> Snapshot:
    """The session as it stood just before `place`, or at its end."""
    return history._stored.snapshot(place, history.records)


def store_of(history: History) -> Store:
    """The store that has the session's blobs."""
    return history._stored.store


def request_place(history: History, step: str) -> Place:
    """The step whose request `step` belongs to."""
    places = [event.place for event in history.events if isinstance(event, RequestSent)]
    if not places:
        raise ConfigError("the session has sent no request")
    if step in ("start", "end"):
        return places[0 if step == "start" else -1]
    place = Place.parse(step)
    return Place(place.turn, place.step or 1)


def up_to(history: History, step: str) -> Sequence[Record]:
    """The records up to the one with which `step` begins, that one included."""
    place = None if step in ("start", "end") else Place.parse(step)
    for count, event in enumerate(history.events, start=1):
        if (step == "start" and isinstance(event, PromptFrozen)) or begins(event, place):
            return history.records[:count]
    if place:
        last = request_place(history, "end")
        raise ConfigError(f"the session has no step {place}; its last is {last}")
    return history.records


def child_of(parent: History, child_id: str) -> History | None:
    """Load one of a session's child agents.

    Gives None if the child is gone, or belongs to another session, as after a fork or an import.
    """
    return parent._child(child_id)


def _with_blob(record: Record, store: Store) -> Record:
    event = with_blob_loaded(record.event, store)
    return record if event is record.event else evolve(record, event=event)
