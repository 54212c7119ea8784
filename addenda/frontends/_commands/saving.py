"""Writing a report to a file, over nothing but an earlier report of its kind."""

import io
from collections.abc import Sequence
from pathlib import Path

from addenda._util.files import private
from addenda.errors import ConfigError

# How each kind's first lines show what it is.
PAGES = ('<meta name="generator" content="addenda cache', "<title>Cache comparison: ")
TABLES = ("format,source,cache,", "format,place,conversation,")


def check_place(path: Path | None, signs: Sequence[str]) -> None:
    """Apart from `save`, so that a bad name is refused before anything is paid for."""
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"cannot write a report to {path}")
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            start = file.read(500)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    if start and not any(sign.encode() in start for sign in signs):
        raise ConfigError(f"cannot write a report to {path}, which holds something else")


def save(path: Path, text: str) -> None:
    """As private as a journal, since it may quote a prompt."""
    try:
        with open(path, "wb", opener=private) as target:
            target.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
