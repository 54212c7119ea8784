"""Reading a log: JSON Lines, a JSON array or HAR, packed or not; a database; or a folder of those.

What cannot be read becomes an entry that says so, and the rest is read all the same.
"""

import contextlib
import gzip
import io
import itertools
import json
import re
import sqlite3
import sys
import zlib
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

from attrs import evolve

from addenda._util.log import ignoring
from addenda._util.text import open_unicode
from addenda.errors import ConfigError, JournalError
from addenda.journal._sessions import StoredSession
from addenda.lab._audit._formats import Entry, entries_in

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Values = Iterator[tuple[Any, str]]  # each with its place

# The limit for one line, or for a log that has to be parsed whole. JSON Lines may be of any length.
MAX_CHARS = 256 << 20
_LOG_NAME = re.compile(r"\.(?:jsonl?|ndjson|har|db)(?:\.\d+)?(?:\.gz|\.zst)?$", re.IGNORECASE)
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"\x28\xb5": zstd.open}
_SPACE = re.compile(r"[\s\ufeff]*")
_FIRST_LINES = 3  # that are not blank, by which the kind of file is told


def read_log(path: Path) -> Iterator[Entry]:
    """The entries of a file or a folder, or of the stored session that has this id."""
    if not path.exists() and re.fullmatch(r"[\w-]+", str(path)):
        try:
            session = StoredSession.of_anyone(str(path))
        except JournalError as error:
            raise ConfigError(f"there is no such file or folder, and {error}") from None
        return entries_in(_in_session(session.latest()))
    return entries_in(_in_folder(path) if path.is_dir() else _in_file(path))


def _in_session(last: StoredSession) -> Values:
    """Read a session with its handoffs, and then its children, and theirs."""
    sessions, store = last.chain(), last.store
    parents = {each: each.parent_id for each in map(last.sibling, store.sessions())}
    for session in sessions:
        children = (child for child, parent in parents.items() if parent == session.id)
        sessions += [each for child in children for each in child.chain() if each not in sessions]
        yield from _under(session.id, _lines(store.read(session.id)))


def _in_folder(folder: Path) -> Values:
    """Read the logs under a folder in the order of their names, with 2 before 10."""
    paths = filter(Path.is_file, folder.rglob("*"))
    for path in sorted(paths, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), str(p))):
        name = str(path.relative_to(folder))
        try:
            if _LOG_NAME.search(name):
                yield from _under(name, _in_file(path))
            else:
                yield _skipped(name, "not named as a log is")
        except ConfigError as error:
            yield _skipped(name, str(error).replace(str(path), "it"))


def _under(name: str, values: Values) -> Values:
    for value, place in values:
        place = f"{name}, {place}"
        yield evolve(value, place=place) if isinstance(value, Entry) else value, place


def _in_file(path: Path) -> Values:
    try:
        with open(path, "rb", buffering=1 << 16) as file:
            assert isinstance(file, io.BufferedReader)
            if file.peek().startswith(b"SQLite format 3"):
                yield from _in_database(path)
            else:
                data = _UNPACKERS.get(file.peek()[:2], lambda same: same)(file)
                yield from _values(open_unicode(data, data.peek(4)[:4], "replace"), path)
    except EOFError:
        yield _skipped("the end", "cut short")
    except (OSError, zlib.error, zstd.ZstdError, sqlite3.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read the log {path}: {reason}") from None


def _in_database(path: Path) -> Values:
    """Read the messages in opencode's database."""
    query = "select id, session_id, data from message order by id"
    # Even a reader would make a write-ahead log, and leave it beside the database.
    mode = "mode=ro" if Path(f"{path.resolve()}-wal").exists() else "immutable=1"
    with contextlib.closing(sqlite3.connect(f"{path.resolve().as_uri()}?{mode}", uri=True)) as db:
        for name, session, text in db.execute(query):
            try:
                yield json.loads(text) | {"sessionID": session}, str(name)
            except (ValueError, TypeError, RecursionError):
                yield _skipped(str(name), "not JSON")


def _values(file: TextIO, path: Path) -> Values:
    def lines() -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MAX_CHARS + 1), ""), 1):
            _check_size(len(line), f"line {number} of {path}")
            yield line

    rest, start, filled = lines(), list[str](), list[str]()
    while len(filled) < _FIRST_LINES and (line := next(rest, "")):
        start.append(line)
        filled += filter(None, [line.lstrip("\ufeff").strip()])
    opening = filled[0] if filled else ""
    # In JSON Lines the first may be damaged, but then another is whole.
    if not opening.startswith(("{", "[")) or (
        len(opening) > 1 and any(map(_is_a_whole_value, filled))
    ):
        yield from _lines(itertools.chain(start, rest))
    else:
        _check_size(path.stat().st_size, f"{path}, which is not JSON Lines,")
        _check_size(len(text := "".join(start) + file.read(MAX_CHARS)), f"{path}, unpacked,")
        yield from _document(text)


def _is_a_whole_value(line: str) -> bool:
    with ignoring(ValueError, RecursionError):
        return isinstance(json.loads(line), dict | list)
    return False


def _lines(lines: Iterable[str | bytes]) -> Values:
    for number, line in enumerate(lines, 1):
        text = line.lstrip("\ufeff") if isinstance(line, str) else line  # joined files have several
        try:
            if text.strip():
                yield from _within(json.loads(text), f"line {number}")
        except (ValueError, RecursionError) as error:
            yield _unparsed(number, error)


def _document(text: str) -> Values:
    """Parse JSON values that each take several lines: one, or a series of them as jq prints it."""
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            yield _unparsed(getattr(error, "lineno", line), error)
            return
        yield from _within(value, f"line {line}")


def _within(value: Any, place: str) -> Values:
    match value:
        case {"log": {"entries": list(entries)}} | list(entries):
            numbered = list(enumerate(entries, 1))
            with ignoring(LookupError, TypeError, ValueError):  # HAR need not be sorted
                numbered = sorted(
                    numbered, key=lambda pair: datetime.fromisoformat(pair[1]["startedDateTime"])
                )
            yield from ((entry, f"entry {number}") for number, entry in numbered)
        case _:
            yield value, place


def _check_size(size: int, what: str) -> None:
    if size > MAX_CHARS:
        raise ConfigError(f"{what} is larger than {MAX_CHARS >> 20} MB")


def _unparsed(line: int, error: Exception) -> tuple[Entry, str]:
    is_deep = isinstance(error, RecursionError)
    return _skipped(f"line {line}", "nested too deeply" if is_deep else "not JSON, or cut short")


def _skipped(place: str, why: str) -> tuple[Entry, str]:
    return Entry(place, skipped=why), place
