"""One PostgreSQL database: a few shared connections, the tables, and a wait while it is away.

All work is done in single statements, each of which can be run twice. So a host that is paused or
killed holds no lock, a statement whose fate is unknown is simply sent again, and a pooler that
works by transaction can stand between.
"""

import atexit
import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator
from typing import Any, LiteralString
from urllib.parse import urlsplit

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from addenda._util.secrets import Secrets
from addenda.errors import ConfigError, JournalError

PATIENCE_SECONDS = 60.0
_FIRST_PATIENCE_SECONDS = 3.0  # until it has answered once, a wrong address is the likelier cause
_MOST_CONNECTIONS = 8
# Without these, a server that has vanished would keep a statement waiting for a quarter of an hour.
_DEFAULTS = {
    "application_name": "addenda",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "tcp_user_timeout": 20_000,
}
_AWAY = (psycopg.OperationalError, psycopg.errors.ReadOnlySqlTransaction)  # as after a failover

# Each entry takes the tables one version further. A released one never changes.
_MIGRATIONS: list[LiteralString] = [
    """
    create table addenda_sessions (
        key uuid primary key, owner text not null, id text not null, unique (owner, id),
        size bigint not null default 0, updated timestamptz not null default now(),
        writer uuid, lease_ends timestamptz
    );
    create index on addenda_sessions (id);
    create table addenda_lines (
        session uuid references addenda_sessions on delete cascade, position bigint,
        primary key (session, position), lines bytea not null
    );
    create table addenda_saves (
        session uuid references addenda_sessions on delete cascade,
        number bigint generated always as identity, primary key (session, number),
        line bytea not null
    );
    create table addenda_letters (
        session uuid references addenda_sessions on delete cascade, key uuid,
        primary key (session, key), posted timestamptz not null default now(), line bytea not null
    );
    create table addenda_attachments (
        session uuid references addenda_sessions on delete cascade, name text,
        primary key (session, name), content bytea not null
    );
    create table addenda_blobs (
        owner text, name text, primary key (owner, name),
        used timestamptz not null, data bytea not null
    );
    create table addenda_uses (
        session uuid references addenda_sessions on delete cascade, name text,
        primary key (session, name), need smallint not null
    );
    create index on addenda_uses (name);
    """
]


class Database:
    """A process's way to one database. Any thread may use it."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            if (
                url.partition("?")[0].count("@") != parts.netloc.count("@")
                or parts.netloc.count("@") > 1
            ):
                raise ValueError("the password would be taken for a host or a name")
            self._settings: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url)
        except (psycopg.Error, ValueError):  # whose message may quote the password
            raise ConfigError(
                "the store's URL is not valid; write postgresql://USER:PASSWORD@HOST/DATABASE, "
                "with %40 for @, %2F for / and %25 for % in the password"
            ) from None
        self.name = f"postgresql://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._secrets = Secrets([str(self._settings.get("password") or "")])
        self._idle: list[psycopg.Connection[Any]] = []
        self._room = threading.Semaphore(_MOST_CONNECTIONS)
        self._is_ready = False
        atexit.register(self._close_idle, os.getpid())

    def rows(
        self, statement: LiteralString, patience: float | None = None, /, **values: Any
    ) -> list[Any]:
        """Run a statement, and return its rows. It is tried again for `patience` seconds."""
        started, pause = time.monotonic(), 0.01
        while True:
            try:
                with self._connection() as connection:
                    cursor = connection.execute(statement, values, binary=True)
                    return cursor.fetchall() if cursor.description else []
            except psycopg.Error as error:
                is_away = isinstance(error, _AWAY)
                if is_away and patience is None and self._has_answered(error):
                    patience = PATIENCE_SECONDS
                too_late = started + (_FIRST_PATIENCE_SECONDS if patience is None else patience)
                if not is_away or time.monotonic() + pause > too_late:
                    why = self._secrets.hide(str(error).strip().partition("\n")[0])
                    raise JournalError(f"the store {self.name} cannot be used: {why}") from None
            time.sleep(pause := min(pause * 2, 0.5))

    def _has_answered(self, error: psycopg.Error) -> bool:
        """Whether the address is known to be right: the server has worked, or is starting up."""
        if self._is_ready or isinstance(error, psycopg.errors.ConnectionTimeout):
            return self._is_ready
        return pq.PGconn.ping(make_conninfo(**self._settings).encode()) == pq.Ping.REJECT

    @contextlib.contextmanager
    def _connection(self) -> Iterator["psycopg.Connection[Any]"]:
        with self._room:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = psycopg.connect(
                    **self._settings, autocommit=True, prepare_threshold=None
                )
            try:
                if not self._is_ready:
                    self._migrate(connection)
                yield connection
            except BaseException:
                connection.close()
                raise
            self._idle.append(connection)

    def _migrate(self, connection: "psycopg.Connection[Any]") -> None:
        """Make or update the tables. Where they are up to date, this needs no right to do so."""

        def version() -> int:
            if connection.execute("select to_regclass('addenda_format')").fetchall() == [(None,)]:
                return 0
            return int(connection.execute("select count(*) from addenda_format").fetchall()[0][0])

        if (found := version()) < len(_MIGRATIONS):
            with connection.transaction():
                connection.execute("set local idle_in_transaction_session_timeout = '10s'")
                connection.execute("select pg_advisory_xact_lock(hashtext('addenda_format'))")
                connection.execute("create table if not exists addenda_format (version integer)")
                for number in range(version(), len(_MIGRATIONS)):
                    connection.execute(_MIGRATIONS[number])
                    connection.execute("insert into addenda_format values (%s)", [number + 1])
        elif found > len(_MIGRATIONS):
            raise JournalError(
                f"{self.name} has format {found}, and this addenda reads up to "
                f"{len(_MIGRATIONS)}; upgrade it"
            )
        self._is_ready = True

    def _close_idle(self, pid: int) -> None:
        while self._idle and pid == os.getpid():  # a fork shares its parent's sockets
            self._idle.pop().close()


def database_at(url: str) -> Database:
    return _shared(url, os.getpid())


@functools.cache
def _shared(url: str, pid: int) -> Database:
    return Database(url)
