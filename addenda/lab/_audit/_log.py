"""Reading logs of requests: JSON Lines, a JSON array or HAR."""

import io
import json
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

from attrs import frozen

from addenda._util.log import ignoring
from addenda._util.text import open_text
from addenda.errors import ConfigError
from addenda.lab._audit._blocks import is_request, is_stateful

VERSION = 1  # of the lines that the recorder writes
# Of one line, or of a log that has to be parsed whole. JSON Lines may be of any length.
MAX_CHARS = 256 << 20
CUT_SHORT = "cut short"
_WRAPPERS = ("request", "body", "request_body", "postData", "text")
# These take a prompt too, but use no cache.
_NOT_A_PROMPT = re.compile(r"/(count_tokens|input_tokens|embeddings|moderations|tokenize)\b")
_SPACE = re.compile(r"\s*")


@frozen
class Entry:
    place: str  # such as "line 7"
    body: dict[str, Any] | None
    skipped: str = ""  # why there is no body


def read_log(path: Path) -> Iterator[Entry]:
    try:
        with open(path, "rb", buffering=1 << 16) as file:
            assert isinstance(file, io.BufferedReader)
            yield from _entries(open_text(file, file.peek()), path)
    except OSError as error:
        raise ConfigError(f"cannot read the log {path}: {error.strerror}") from None


def _entries(file: TextIO, path: Path) -> Iterator[Entry]:
    first = True
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARS + 1), ""), 1):
        _check_size(len(line), f"line {number} of {path}")
        if not (line := line.lstrip("\ufeff")).strip():  # joined files have a mark each
            continue
        try:
            value = json.loads(line)
        except ValueError as error:
            if first and line.lstrip()[0] in "{[":
                _check_size(path.stat().st_size, f"{path}, which is not JSON Lines,")
                yield from _document("\n" * (number - 1) + line + file.read(MAX_CHARS), path)
            elif not first and not line.endswith("\n"):  # it is still being written
                yield Entry(f"line {number}", None, CUT_SHORT)
            else:
                raise _not_json(path, number, error) from None
        else:
            yield from _within(value, f"line {number}")
        first = False


def _document(text: str, path: Path) -> Iterator[Entry]:
    """Values that each take several lines: one, or a row of them as jq prints it."""
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise _not_json(path, getattr(error, "lineno", line), error) from None
        yield from _within(value, f"line {line}")


def _within(value: Any, place: str) -> Iterator[Entry]:
    match value:
        case {"log": {"entries": list(entries)}} | list(entries):
            numbered = list(enumerate(entries, 1))
            with ignoring(LookupError, TypeError, ValueError):  # HAR need not be sorted
                numbered = sorted(
                    numbered, key=lambda pair: datetime.fromisoformat(pair[1]["startedDateTime"])
                )
            yield from (_entry(entry, f"entry {number}") for number, entry in numbered)
        case {"addenda_record": version} if version != VERSION:
            raise ConfigError(f"{place} was recorded by a newer addenda; upgrade to read it")
        case _:
            yield _entry(value, place)


def _entry(value: Any, place: str) -> Entry:
    while isinstance(value, dict) and not is_request(value):
        if _NOT_A_PROMPT.search(str(value.get("url") or value.get("path"))):
            break
        value = next((value[name] for name in _WRAPPERS if value.get(name)), None)
        if isinstance(value, str):
            with ignoring(ValueError):
                value = json.loads(value)
    if not is_request(value):
        return Entry(place, None, "not a request to a model")
    if is_stateful(value):
        return Entry(place, None, "its history is kept by the server")
    return Entry(place, value)


def _check_size(size: int, what: str) -> None:
    if size > MAX_CHARS:
        raise ConfigError(f"{what} is larger than {MAX_CHARS >> 20} MB")


def _not_json(path: Path, line: int, error: ValueError) -> ConfigError:
    return ConfigError(f"line {line} of {path} is not JSON: {getattr(error, 'msg', error)}")
