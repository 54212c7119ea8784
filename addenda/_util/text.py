"""Text files as people really save them. This is the one place where their bytes become text."""

import io
import json
from pathlib import Path
from typing import IO, Any

from addenda.errors import ConfigError

MAX_FILE_BYTES = 64 << 20
SAMPLE_BYTES = 1 << 20
# Unicode, and the Windows code pages for Western and East Asian text. With any other page of single
# bytes among the choices, a few Western words are often taken for that.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "gb18030", "cp932", "cp949", "big5hkscs"),
)


def encoding_of(data: bytes) -> str:
    """The encoding of the file that starts with `data`. That of plain ASCII is UTF-8."""
    if data.isascii() and b"\0" not in data:
        return "utf-8"
    import chardet  # it takes 0.1 s to load

    found = chardet.detect(
        data, max_bytes=SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False
    )
    return found["encoding"] or "utf-8"


def is_wide(encoding: str) -> bool:
    return encoding.startswith(("utf-16", "utf-32"))


def is_binary(data: bytes) -> bool:
    """By git's rule, a NUL near the start, except in the encodings whose letters have NULs."""
    return b"\0" in (start := data[:8192]) and not is_wide(encoding_of(start))


def open_text(file: IO[bytes], sample: bytes, encoding: str = "") -> io.TextIOWrapper:
    """`file`, which starts with `sample`, as text with LF line ends and no byte order mark."""
    return io.TextIOWrapper(file, encoding or encoding_of(sample), "replace")


def decode_text(data: bytes) -> str:
    return open_text(io.BytesIO(data), data).read()


def read_text(path: Path, what: str) -> str:
    """A file that the user handed over, which may be a pipe. `what` names it in errors."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"no file can be called {str(path)!r:.200}, as the {what} is") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"the {what} {path} is larger than {MAX_FILE_BYTES >> 20} MB")
    return decode_text(data)


def read_json(path: Path, what: str) -> Any:
    text = read_text(path, what)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the {what} {path} is not valid JSON: {error}") from None


def no_formula(value: object) -> object:
    """A cell of a CSV file, which a spreadsheet will not run."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value
