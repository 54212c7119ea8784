"""A session needs nothing of a store but its interface. This one keeps all in a database."""

import functools
import io
import math
import os
import sqlite3
import threading
import time
from pathlib import Path

import pytest

from addenda import lab
from addenda.errors import ConfigError, JournalError, SessionBusyError
from addenda.journal._store import Store, blob_name
from addenda.loop import Decision
from tests.support import DONE, asks_for_gist, in_process, results


class DatabaseStore(Store):
    limit = 1 << 30

    def __init__(self):
        self.database = sqlite3.connect(":memory:", check_same_thread=False)
        self.database.execute("create table rows (session, kind, name, data, time)")
        self.turns, self.locked = threading.RLock(), set()

    def sql(self, statement, *values):
        with self.turns:
            return self.database.execute(statement, values).fetchall()

    def add(self, session, kind, data, name=""):
        self.sql("insert into rows values (?, ?, ?, ?, ?)", session, kind, name, data, time.time())

    def rows(self, session, kind):
        found = self.sql("select data from rows where session = ? and kind = ?", session, kind)
        return [data for (data,) in found]

    def sessions(self):
        listing = (
            "select session, max(time) from rows where kind = 'line' group by 1 order by 2 desc"
        )
        return dict(self.sql(listing))

    def exists(self, session):
        return session in self.sessions()

    def location(self, session):
        return Path("/database", session)

    def scratch(self, session):
        return Path(os.environ["ADDENDA_HOME"]).with_suffix(f".{session}")

    def remove(self, session):
        self.sql("delete from rows where session = ?", session)

    def lock(self, session):
        if session in self.locked:
            raise SessionBusyError(f"{session} is busy")
        self.locked.add(session)
        return Writer(self, session)

    def is_locked(self, session):
        return session in self.locked

    def create(self, session, lines):
        if self.exists(session):
            raise ConfigError(f"{session} exists")
        for line in list(lines):
            self.add(session, "line", line + b"\n")

    def append_saves(self, session, lines):
        for line in lines:
            self.add(session, "save", line + b"\n")
        return True

    def post(self, session, letter):
        self.add(session, "letter", letter)

    def read(self, session, offset=0):
        return iter(b"".join(self.rows(session, "line"))[offset:].splitlines(keepends=True))

    def last_line(self, session):
        return b"".join(self.rows(session, "line")[-1:])

    def saves(self, session):
        return reversed(self.rows(session, "save"))

    def letters(self, sessions):
        for letter in [letter for session in sessions for letter in self.rows(session, "letter")]:
            yield letter, functools.partial(self.sql, "delete from rows where data = ?", letter)

    def put(self, session, data):
        self.add(None, "blob", data, name := blob_name(data))
        self.keep(session, [name])
        return name

    def get(self, name, most_bytes=math.inf):
        found = self.sql("select data from rows where kind = 'blob' and name = ?", name)
        return next((data for (data,) in found if len(data) <= most_bytes), None)

    def keep(self, session, names, *, pinned=False):
        for name in names:
            self.add(session, "kept", name)

    def renew(self, names):
        return all(self.get(name) is not None for name in names)

    def blobs_of(self, session):
        return set(self.rows(session, "kept"))

    def collect(self):
        kept = "select data from rows where kind = 'kept'"
        self.sql(f"delete from rows where kind = 'blob' and name not in ({kept})")

    def attach(self, session, name, content):
        self.add(session, name, content.read())

    def attachment(self, session, name):
        return next(map(io.BytesIO, self.rows(session, name)), None)


class Writer:
    closed = False

    def __init__(self, store, session):
        self.store, self.session = store, session

    def mend_end(self):
        return True

    def append(self, line):
        if self.closed:
            raise JournalError("closed")
        self.store.add(self.session, "line", line + b"\n")

    def sync(self):
        """Each statement is committed."""

    def close(self):
        if not self.closed:
            self.closed = True
            self.store.locked.remove(self.session)


@pytest.fixture
def store(monkeypatch):
    store = DatabaseStore()
    monkeypatch.setattr("addenda.journal._sessions.open_store", lambda home=None: store)
    return store


def test_all_that_moves_a_session_works_with_no_folder(store, scripted, workspace, home, tmp_path):
    hands_off = []

    def policy(_):
        return Decision(hands_off.pop() if hands_off else "continue", "asked for")

    first = ["n = 1; write('a', 'one')", DONE, "n = 2; write('a', 'two')", DONE]
    with scripted(*first, session_id="s")[0] as agent:
        agent.run("one")
        agent.run("two")
    assert in_process("note", "s", "editor", "line 4").returncode == 0

    def gist(prompt):
        assert asks_for_gist(prompt.messages[-1].text)
        return {"text": "n is set"}

    replies = ["n", "spawn('Add one.', fork=True)", "finish(n + 1)", DONE, gist, "n + 2", DONE]
    agent, model = scripted(*replies, session_id="s", policy=policy)
    agent.undo()
    assert (workspace / "a").read_text() == "one"
    agent.run("three")
    assert (results(model)[1:], agent.session["notes"]) == (["1", "2"], {"editor": "line 4"})
    hands_off.append("hand off")
    agent.run("four")
    assert (results(model)[-1], agent.session_id != "s") == ("3", True)
    agent.close()

    history = lab.load("s")
    assert lab.verify(history).problem is None
    assert in_process("export", "s", tmp_path / "s.addenda").returncode == 0
    assert "finish(n + 1)" in lab.inspector_page(history)  # which only the child's journal has
    history.fork("t2", session_id="forked", files=tmp_path / "files")
    lab.import_session(tmp_path / "s.addenda", session_id="imported")
    assert (tmp_path / "files" / "a").read_text() == "one"
    assert [scripted(session_id=name)[0].get("n") for name in ("forked", "imported")] == [1, 1]
    assert len(store.sessions()) == 5
    assert in_process("sessions", "--remove", "s").returncode == 0
    assert set(store.sessions()) == {"forked", "imported"}
    assert not (home / "sessions").exists()
    assert not (home / "blobs.1").exists()
