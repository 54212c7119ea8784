"""A journal's one writer in PostgreSQL. It holds a lease, and no connection.

The session's row names its writer, and each append succeeds only if it still names this one. So the
lease decides only when another host may take over, and safety depends on no clock.

Lines are gathered and sent at `flush`, so that recording an event never waits for the network.
"""

import functools
import os
import re
import threading
import time
import uuid
import weakref

from addenda._util.log import ignoring
from addenda.errors import ConfigError, JournalError, SessionBusyError
from addenda.journal._lines import MAX_LINE_BYTES
from addenda.journal._postgres._database import Database

_LEASE_SECONDS = "15"
_BEAT_SECONDS = 0.5

# While the server was down no lease could be renewed, so after its start each gets its time again.
IS_HELD = """(
    addenda_sessions.writer is not null and now() < greatest(
        addenda_sessions.lease_ends, pg_postmaster_start_time() + make_interval(secs => %(lease)s)
    )
)"""
_LOCK = f"""
    insert into addenda_sessions (key, owner, id, writer, lease_ends)
    values (%(writer)s, %(owner)s, %(id)s, %(writer)s, now() + make_interval(secs => %(lease)s))
    on conflict (owner, id) do update set writer = excluded.writer, lease_ends = excluded.lease_ends
    where addenda_sessions.writer = excluded.writer or not {IS_HELD}
    returning key, size
"""
_APPEND = """
    with held as (
        update addenda_sessions set size = greatest(size, %(end)s), updated = now()
        where key = %(key)s and writer = %(writer)s returning key
    ), added as (
        insert into addenda_lines select key, %(position)s, %(lines)b from held
        on conflict do nothing
    )
    select key from held
"""
_RELEASE = "update addenda_sessions set writer = null where key = %(key)s and writer = %(writer)s"


def lease_seconds() -> int:
    stated = os.environ.get("ADDENDA_LEASE_SECONDS") or _LEASE_SECONDS
    if not re.fullmatch("[1-9][0-9]{0,5}", stated):
        raise ConfigError(f"ADDENDA_LEASE_SECONDS must be a whole number, not {stated!r:.40}")
    return int(stated)


class Writer:
    """The `LineWriter` of one session. Making it takes the lease, or raises `SessionBusyError`."""

    def __init__(self, database: Database, owner: str, session: str) -> None:
        self.token, self.closed = uuid.uuid4(), False
        self._database, self._session = database, session
        taken = database.rows(
            _LOCK, writer=self.token, owner=owner, id=session, lease=lease_seconds()
        )
        if not taken:
            raise SessionBusyError(f"the session {session} is busy: another agent has it open")
        self.key, self._size = taken[0]
        self._unsent: list[bytes] = []
        self._sending = b""  # kept as it is until it is known to be stored, since it may be already
        self._flushing = threading.Lock()
        self._is_lost = False
        _heartbeat(database).add(self)

    def mend_end(self) -> bool:
        return True

    def append(self, line: bytes) -> None:
        if len(line) >= MAX_LINE_BYTES:  # it could never be read again
            raise JournalError(f"a journal takes no record above {MAX_LINE_BYTES >> 20} MB")
        if self.closed:
            raise JournalError("the journal was closed")
        self._check_held()
        self._unsent.append(line + b"\n")

    def flush(self, patience: float | None = None) -> None:
        with self._flushing:
            for _ in range(2):  # for what an earlier try left, and then for the rest
                if not self._sending:
                    count = len(self._unsent)  # another thread may be adding to them
                    self._sending = b"".join(self._unsent[:count])
                    del self._unsent[:count]
                if self._sending and not self._is_lost:
                    self._send(patience)
            self._check_held()

    sync = flush

    def flush_if_idle(self) -> None:
        if not self._flushing.locked():
            with ignoring(JournalError):
                self.flush(patience=0)

    def discard(self) -> None:
        """Stop without a word, since the session has been removed."""
        self.closed, self._unsent, self._sending = True, [], b""

    def close(self) -> None:
        """Send the rest, and give up the lease. If the server is away, it runs out by itself."""
        if self.closed:
            return
        self.closed = True
        if not self._is_lost:
            self.flush()
        with ignoring(JournalError):
            self._database.rows(_RELEASE, lease_seconds(), key=self.key, writer=self.token)

    def _send(self, patience: float | None) -> None:
        end = self._size + len(self._sending)
        where = {"key": self.key, "writer": self.token, "position": self._size, "end": end}
        self._is_lost = not self._database.rows(_APPEND, patience, lines=self._sending, **where)
        self._size, self._sending = end, b""

    def _check_held(self) -> None:
        if self._is_lost:
            raise JournalError(f"the session {self._session} has been taken over by another host")


class _Heartbeat:
    """Renews the leases of a process's writers together, and sends what they have left."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._writers = weakref.WeakSet[Writer]()
        self._changing = threading.Lock()
        self._is_running = False

    def add(self, writer: Writer) -> None:
        with self._changing:
            self._writers.add(writer)
            if not self._is_running:
                threading.Thread(target=self._run, name="addenda-leases", daemon=True).start()
            self._is_running = True

    def _run(self) -> None:
        while self._beat():
            pass

    def _beat(self) -> bool:
        time.sleep(_BEAT_SECONDS)
        with self._changing:
            if not (writers := [writer for writer in self._writers if not writer.closed]):
                self._is_running = False
                return False
        with ignoring(JournalError):
            self._database.rows(
                "update addenda_sessions set lease_ends = now() + make_interval(secs => %(lease)s) "
                "where key = any(%(keys)s) and writer = any(%(tokens)s) "
                "and lease_ends < now() + make_interval(secs => %(lease)s * 0.8)",
                0,
                keys=[writer.key for writer in writers],
                tokens=[writer.token for writer in writers],
                lease=lease_seconds(),
            )
            for writer in writers:
                writer.flush_if_idle()
        return True


_heartbeat = functools.cache(_Heartbeat)
