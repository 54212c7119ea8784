"""Reading a log: JSON Lines, a JSON array or HAR, packed with gzip or not, or a folder of those."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

from attrs import evolve

from addenda._util.log import ignoring
from addenda._util.text import open_unicode
from addenda.errors import ConfigError
from addenda.lab._audit._formats import Entry, entries_in

Values = Iterator[tuple[Any, str]]  # each with its place

# The limit for one line, or for a log that has to be parsed whole. JSON Lines may be of any length.
MAX_CHARS = 256 << 20
CUT_SHORT = "cut short"
_LOG_NAME = re.compile(r"\.(?:jsonl?|ndjson|har)(?:\.\d+)?(?:\.gz)?$", re.IGNORECASE)
_SPACE = re.compile(r"\s*")


def read_log(path: Path) -> Iterator[Entry]:
    return entries_in(_in_folder(path) if path.is_dir() else _in_file(path))


def _in_folder(folder: Path) -> Values:
    """Read the logs under a folder in the order of their names, with 2 before 10."""
    paths = (path for path in folder.rglob("*") if _LOG_NAME.search(path.name) and path.is_file())
    for path in sorted(paths, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), str(p))):
        for value, place in _in_file(path):
            place = f"{path.relative_to(folder)}, {place}"
            yield evolve(value, place=place) if isinstance(value, Entry) else value, place


def _in_file(path: Path) -> Values:
    try:
        with open(path, "rb", buffering=1 << 16) as file:
            assert isinstance(file, io.BufferedReader)
            is_packed = file.peek().startswith(b"\x1f\x8b")
            data: Any = gzip.GzipFile(fileobj=file) if is_packed else file
            yield from _values(open_unicode(data, data.peek(4), "replace"), path)
    except EOFError:
        yield Entry("the end", skipped=CUT_SHORT), "the end"
    except (OSError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot read the log {path}: {reason}") from None


def _values(file: TextIO, path: Path) -> Values:
    first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARS + 1), ""), 1):
        _check_size(len(line), f"line {number} of {path}")
        if not (line := line.lstrip("\ufeff")).strip():  # joined files have a byte order mark each
            continue
        try:
            value = json.loads(line)
        except ValueError as error:
            if first and line.lstrip()[0] in "{[":
                _check_size(path.stat().st_size, f"{path}, which is not JSON Lines,")
                text = line + file.read(MAX_CHARS)
                _check_size(len(text), f"{path}, which is not JSON Lines,")
                yield from _document("\n" * (number - 1) + text, path)
            elif not first and not file.read(4096).strip():  # the last, and still being written
                yield Entry(f"line {number}", skipped=CUT_SHORT), f"line {number}"
            else:
                raise _not_json(path, number, error) from None
        else:
            yield from _within(value, f"line {number}")
        first = False


def _document(text: str, path: Path) -> Values:
    """Parse JSON values that each take several lines: one, or a series of them as jq prints it."""
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise _not_json(path, getattr(error, "lineno", line), error) from None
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


def _not_json(path: Path, line: int, error: ValueError) -> ConfigError:
    return ConfigError(f"line {line} of {path} is not JSON: {getattr(error, 'msg', error)}")
