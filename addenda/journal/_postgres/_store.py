"""The `Store` of one owner in a PostgreSQL database."""

import io
import itertools
import math
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, LiteralString

from addenda._util.home import Home, state_folder
from addenda._util.log import ignoring
from addenda.errors import ConfigError, JournalError
from addenda.journal._postgres._database import Database
from addenda.journal._postgres._writer import IS_HELD, Writer, lease_seconds
from addenda.journal._store import Attachment, BlobFacts, Need, Store, blob_name
from addenda.journal._variables import blobs_of_newest_saves

_FIRST_PAGE_BYTES, _LARGEST_PAGE_BYTES = 16 << 10, 8 << 20  # many readers want only the start
_LINES_A_ROW, _SAVES_A_PAGE = 50, 200

_THIS = "addenda_sessions where owner = %(owner)s and id = %(id)s"
_KEY = f"(select key from {_THIS})"
_IF_OURS = "and writer is not distinct from %(writer)s"  # or nobody's, if we are not its writer
_UNUSED = """not exists (
    select from addenda_uses u join addenda_sessions s on s.key = u.session
    where s.owner = %(owner)s and u.name = b.name
)"""


class PostgresStore(Store):
    """Keeps sessions in `database`. Only what is on its way there is kept under `home`."""

    is_remote = True

    def __init__(self, database: Database, home: Home, owner: str | None) -> None:
        super().__init__(owner)
        self._database, self._home = database, home
        self._writers: dict[str, Writer] = {}

    def _rows(
        self, statement: LiteralString, session: str | None = None, **values: Any
    ) -> list[Any]:
        writer = self._writers.get(session or "")
        token = writer.token if writer and not writer.closed else None
        return self._database.rows(
            statement, owner=self.owner or "", id=session, writer=token, **values
        )

    def _quietly(
        self, statement: LiteralString, session: str | None = None, **values: Any
    ) -> list[Any]:
        with ignoring(JournalError):
            return self._rows(statement, session, **values)
        return []

    # Owners

    def of_owner(self, owner: str | None) -> "PostgresStore":
        return PostgresStore(self._database, self._home, owner)

    def owners(self, session: str | None = None) -> list[str]:
        rows = self._rows(
            "select distinct owner from addenda_sessions "
            "where owner <> '' and (%(id)s::text is null or id = %(id)s) order by owner",
            session,
        )
        return [owner for (owner,) in rows]

    def forget_owner(self) -> None:
        self._rows("delete from addenda_sessions where owner = %(owner)s and size = 0")
        self._rows(f"delete from addenda_blobs b where owner = %(owner)s and {_UNUSED}")

    # List

    def sessions(self) -> dict[str, float]:
        rows = self._rows(
            "select id, updated from addenda_sessions "
            "where owner = %(owner)s and size > 0 order by updated desc"
        )
        return {session: updated.timestamp() for session, updated in rows}

    def exists(self, session: str) -> bool:
        return bool(self._rows(f"select key from {_THIS}", session))

    def location(self, session: str) -> Path:
        return Path(self._database.name.replace("://", ":"), session)

    def scratch(self, session: str) -> Path:
        with ignoring(OSError):
            for folder in (state_folder(self._home).path, state_folder(self._home).scratch):
                folder.mkdir(0o700, parents=True, exist_ok=True)
        return self._scratch_of(session)

    def _scratch_of(self, session: str) -> Path:
        name = blob_name(ascii((self._database.name, self.owner, session)).encode())
        return state_folder(self._home).scratch / name[:32]

    def remove(self, session: str) -> None:
        self._rows(f"delete from {_THIS} {_IF_OURS}", session)
        if writer := self._writers.pop(session, None):
            writer.discard()
        shutil.rmtree(self._scratch_of(session), ignore_errors=True)

    # Lock and append

    def lock(self, session: str) -> Writer:
        writer = self._writers[session] = Writer(self._database, self.owner or "", session)
        return writer

    def is_locked(self, session: str) -> bool:
        return bool(
            self._rows(f"select key from {_THIS} and {IS_HELD}", session, lease=lease_seconds())
        )

    def create(self, session: str, lines: Iterable[bytes]) -> None:
        rest, rows, key = iter(lines), list[bytes](), uuid.uuid4()
        while row := b"".join(line + b"\n" for line in itertools.islice(rest, _LINES_A_ROW)):
            rows.append(row)
        *positions, size = itertools.accumulate(map(len, rows), initial=0)
        self._rows(
            """with made as (
                insert into addenda_sessions (key, owner, id, size)
                values (%(key)s, %(owner)s, %(id)s, %(size)s) on conflict do nothing returning key
            )
            insert into addenda_lines select key, position, lines
            from made, unnest(%(positions)s::bigint[], %(rows)b::bytea[]) given(position, lines)""",
            session,
            key=key,
            size=size,
            positions=positions,
            rows=rows,
        )
        if self._rows(f"select key from {_THIS}", session) != [(key,)]:
            raise ConfigError(f"the session {session} already exists")

    def append_saves(self, session: str, lines: Iterable[bytes]) -> bool:
        added = self._quietly(
            f"""with held as (select key from {_THIS} {_IF_OURS} for share), added as (
                insert into addenda_saves (session, line) select key, line
                from held, unnest(%(lines)b::bytea[]) with ordinality as given(line, n) order by n
            )
            select key from held""",
            session,
            lines=[line + b"\n" for line in lines],
        )
        return bool(added)

    def post(self, session: str, letter: bytes) -> None:
        self._rows(
            f"insert into addenda_letters (session, key, line) select key, %(key)s, %(line)b "
            f"from {_THIS} on conflict do nothing",
            session,
            key=uuid.uuid4(),
            line=letter,
        )

    # Read

    def read(self, session: str, offset: int = 0) -> Iterator[bytes]:
        self._flush(session)
        if not (found := self._rows(f"select key, size from {_THIS}", session)):
            raise JournalError(f"cannot read the journal {self.location(session)}: it is gone")
        (key, size), page = found[0], _FIRST_PAGE_BYTES
        while offset < size:
            rows = self._rows(
                """select position, lines from addenda_lines
                where session = %(key)s and position < %(end)s and position >= (
                    select max(position) from addenda_lines
                    where session = %(key)s and position <= %(start)s
                ) order by position""",
                key=key,
                start=offset,
                end=offset + page,
            )
            data = b"".join(lines for _, lines in rows)[offset - rows[0][0] :] if rows else b""
            if not data:
                raise JournalError(f"cannot read the journal {self.location(session)}: it is gone")
            yield from io.BytesIO(data)
            offset, page = offset + len(data), min(page * 16, _LARGEST_PAGE_BYTES)

    def last_line(self, session: str) -> bytes:
        self._flush(session)
        rows = self._rows(
            "select substring(lines from greatest(length(lines) - 4096, 1)) from addenda_lines "
            f"where session = {_KEY} order by position desc limit 1",
            session,
        )
        return bytes(rows[0][0]).rstrip().rpartition(b"\n")[2] if rows else b""

    def saves(self, session: str) -> Iterator[bytes]:
        before, count = 1 << 62, 1
        while rows := self._rows(
            f"select number, line from addenda_saves where session = {_KEY} "
            "and number < %(before)s order by number desc limit %(count)s",
            session,
            before=before,
            count=count,
        ):
            yield from (line for _, line in rows)
            before, count = rows[-1][0], _SAVES_A_PAGE

    def letters(self, sessions: Iterable[str]) -> Iterator[tuple[bytes, Callable[[], None]]]:
        def remove(session: uuid.UUID, key: uuid.UUID) -> None:
            self._flush(*self._writers)  # or a crash would lose it between the two tables
            self._rows(
                "delete from addenda_letters where session = %(to)s and key = %(key)s",
                to=session,
                key=key,
            )

        rows = self._rows(
            "select line, session, l.key from addenda_letters l join addenda_sessions s "
            "on s.key = session where owner = %(owner)s and id = any(%(ids)s) order by posted",
            ids=list(sessions),
        )
        return ((line, partial(remove, session, key)) for line, session, key in rows)

    def _flush(self, *sessions: str) -> None:
        for writer in map(self._writers.get, sessions):
            if writer and not writer.closed:
                writer.flush()

    # Put and get

    def _write(self, session: str, name: str, data: bytes) -> bool:
        written = self._quietly(
            f"""with listed as (
                insert into addenda_uses select key, %(name)s, 0 from {_THIS} on conflict do nothing
            )
            insert into addenda_blobs select owner, %(name)s, clock_timestamp(), %(data)b
            from {_THIS} on conflict (owner, name) do update set used = excluded.used,
                data = case when addenda_blobs.data = excluded.data
                then addenda_blobs.data else excluded.data end
            returning name""",
            session,
            name=name,
            data=data,
        )
        return bool(written)

    def _size(self) -> int:
        rows = self._quietly("select sum(length(data)) from addenda_blobs where owner = %(owner)s")
        return int(rows[0][0] or 0) if rows else 0

    def get(self, name: str, most_bytes: float = math.inf) -> bytes | None:
        # A server that is away raises, since the caller would take the blob for lost.
        rows = name.isalnum() and self._rows(
            "select data from addenda_blobs "
            "where owner = %(owner)s and name = %(name)s and length(data) <= %(most)s",
            name=name,
            most=float(most_bytes),
        )
        return rows[0][0] if rows and blob_name(rows[0][0]) == name else None

    def keep(self, session: str, names: Iterable[str], need: Need = Need.RECORD) -> None:
        if names := sorted(set(filter(str.isalnum, names))):
            self._quietly(
                f"""with renewed as (
                    update addenda_blobs set used = used + interval '1 microsecond'
                    where owner = %(owner)s and name = any(%(names)s)
                )
                insert into addenda_uses select key, unnest(%(names)s::text[]), %(need)s
                from {_THIS} on conflict (session, name) do update
                set need = greatest(addenda_uses.need, excluded.need)""",
                session,
                names=names,
                need=int(need),
            )

    def renew(self, names: Iterable[str]) -> bool:
        wanted = sorted(set(filter(str.isalnum, names)))
        found = wanted and self._rows(
            "update addenda_blobs set used = clock_timestamp() "
            "where owner = %(owner)s and name = any(%(names)s) returning name",
            names=wanted,
        )
        return len(found) == len(wanted)

    def blobs_of(self, session: str) -> set[str]:
        return {
            name
            for (name,) in self._rows(
                f"select name from addenda_uses where session = {_KEY}", session
            )
        }

    def collect(self) -> None:
        with ignoring(JournalError):
            rows = self._rows(
                """select b.name, used, length(data), (
                    select max(need) from addenda_uses u join addenda_sessions s on s.key = session
                    where s.owner = %(owner)s and u.name = b.name
                ) from addenda_blobs b where owner = %(owner)s"""
            )
            used = {name: time for name, time, _, _ in rows}
            doomed = [name for name, _, _, need in rows if need is None]
            kept = [
                BlobFacts(Need(n), t.timestamp(), s, name)
                for name, t, s, n in rows
                if n is not None
            ]
            if sum(blob.size for blob in kept) > self.limit:
                saves = blobs_of_newest_saves(self, self.sessions())
                doomed += (blob.name for blob in self._too_many(kept, saves))
            # Whoever has put or kept one of them since has changed its time, and so saved it.
            self._rows(
                "delete from addenda_blobs where owner = %(owner)s and (name, used) in "
                "(select * from unnest(%(names)s::text[], %(times)s::timestamptz[]))",
                names=doomed,
                times=[used[name] for name in doomed],
            )

    def attach(self, session: str, name: Attachment, content: IO[bytes]) -> None:
        self._rows(
            f"insert into addenda_attachments select key, %(name)s, %(content)b from {_THIS} "
            "on conflict (session, name) do update set content = excluded.content",
            session,
            name=name,
            content=content.read(),
        )

    def attachment(self, session: str, name: Attachment) -> IO[bytes] | None:
        rows = self._rows(
            f"select content from addenda_attachments where session = {_KEY} and name = %(name)s",
            session,
            name=name,
        )
        return io.BytesIO(rows[0][0]) if rows else None

    def shares_blobs_with(self, other: Store) -> bool:
        is_here = isinstance(other, PostgresStore) and other._database is self._database
        return is_here and other.owner == self.owner
