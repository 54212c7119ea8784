"""Text files as people really save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from addenda.errors import ConfigError

MAX_FILE_BYTES = 64 << 20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def sniff_encoding(data: bytes, *, whole: bool = True) -> tuple[bytes, str]:
    """The byte order mark that `data` starts with, if any, and the encoding of the rest."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return mark, encoding
    sample = data[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > len(sample) // 4 and not min(even, odd):
        return b"", "utf-16-le" if odd else "utf-16-be"
    if data.isascii():
        return b"", "utf-8"
    # A stray byte does not make a file of UTF-8 something else.
    text = codecs.getincrementaldecoder("utf-8")("replace").decode(data, final=whole)
    invalid = text.count("\ufffd") - data.count("\ufffd".encode())
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return b"", "utf-8" if valid >= invalid else "cp1252"


def is_binary(data: bytes, encoding: str) -> bool:
    return encoding in ("utf-8", "cp1252") and b"\0" in data[:8192]


def decode_text(data: bytes, *, whole: bool = True) -> str:
    """`data` as text with LF line ends."""
    mark, encoding = sniff_encoding(data, whole=whole)
    text = data[len(mark) :].decode(encoding, "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
