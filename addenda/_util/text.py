"""Text files as people really save them. This is the one place where their bytes become text.

Settings, JSON and TOML are UTF-8, or what their byte order mark says. Python files go by Python's
own rule. Only prose and the workspace's files have no stated encoding, so they go by their bytes.
"""

import io
import json
from pathlib import Path
from typing import IO, Any, NamedTuple

from addenda.errors import ConfigError

MAX_FILE_BYTES = 64 << 20
_WIDE = ("utf-16", "utf-16-le", "utf-16-be", "utf-32")
# The Windows code pages for Western and East Asian text. With any other page of single bytes among
# the choices, a few Western words are often taken for that.
_CODE_PAGES = ("cp1252", "gb18030", "cp932", "cp949", "big5hkscs")
_SURE, _NOISE = 0.4, 0.05  # of chardet's confidence


class Encoding(NamedTuple):
    """A file's encoding. If it `is_guess`, the bytes could as well be in another."""

    name: str
    is_guess: bool = False


def encoding_of(data: bytes) -> Encoding:
    """Find the encoding of the file that holds `data`. Plain ASCII counts as UTF-8."""
    if (marked := json.detect_encoding(data)) in ("utf-8-sig", "utf-16", "utf-32"):
        return Encoding(marked)
    if b"\0" in data[:8192] and is_wide(name := _detect(data[:8192], (*_WIDE, "cp1252"))[0]):
        return Encoding(name)
    if data.isascii():
        return Encoding("utf-8")
    valid = data.decode(errors="ignore")
    strays = len(data.decode(errors="replace")) - len(valid)
    # Text in a code page is seldom valid UTF-8 by chance.
    if (wide := len(valid) - len(valid.encode("ascii", "ignore"))) >= strays:
        return Encoding("utf-8", is_guess=strays > max(1, wide // 4))
    # The lines that say something: the first two may declare an encoding.
    lines = (line for n, line in enumerate(io.BytesIO(data)) if n < 2 or not line.isascii())
    name, confidence = _detect(b"".join(lines), _CODE_PAGES)
    return Encoding(name if confidence > _NOISE else "cp1252", is_guess=confidence < _SURE)


def _detect(data: bytes, choices: tuple[str, ...]) -> tuple[str, float]:
    import chardet  # it takes 0.1 s to load

    found = chardet.detect(
        data, include_encodings=choices, compat_names=False, empty_input_encoding="cp1252"
    )
    return (found["encoding"], found["confidence"]) if found["encoding"] else ("cp1252", 0)


def is_wide(encoding: str) -> bool:
    return encoding.startswith(("utf-16", "utf-32"))


def is_binary(data: bytes) -> bool:
    """Whether a file is binary by git's rule, a NUL near the start. UTF-16 and UTF-32 are text."""
    return b"\0" in (start := data[:8192]) and not is_wide(encoding_of(start).name)


def open_text(file: IO[bytes], sample: bytes, encoding: str = "") -> io.TextIOWrapper:
    """Open `file`, which starts with `sample`, as text with LF line ends and no BOM."""
    return io.TextIOWrapper(file, encoding or encoding_of(sample).name, "replace")


def decode_text(data: bytes) -> str:
    return open_text(io.BytesIO(data), data).read()


def open_unicode(file: IO[bytes], sample: bytes, errors: str = "strict") -> io.TextIOWrapper:
    """Open `file` as UTF-8, or in the encoding that its first bytes, `sample`, name."""
    return io.TextIOWrapper(file, json.detect_encoding(sample), errors)


def decode_settings(data: bytes, name: object) -> str:
    """The text of settings, JSON or TOML. `name` is the file's, for the error."""
    try:
        return open_unicode(io.BytesIO(data), data).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line} of {name} is not UTF-8; save the file as UTF-8") from None


def read_settings(path: Path, what: str) -> str:
    """The text of a file of settings, JSON or TOML that the user handed over."""
    return decode_settings(read_bytes(path, what), path)


def python_source(data: bytes) -> bytes | str:
    """Prepare a Python file for `compile`, which decodes all but UTF-16 and UTF-32 by itself."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding, "replace") if is_wide(encoding) else data


def read_prose(path: Path, what: str) -> str:
    """The text of a file of words that the user handed over, in whatever encoding it has."""
    return decode_text(read_bytes(path, what))


def read_bytes(path: Path, what: str) -> bytes:
    """Read a file that the user handed over, which may be a pipe. `what` names it in errors."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None
    except ValueError:
        raise ConfigError(f"no file can be called {str(path)!r:.200}, as the {what} is") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"the {what} {path} is larger than {MAX_FILE_BYTES >> 20} MB")
    return data


def read_json(path: Path, what: str) -> Any:
    text = read_settings(path, what)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the {what} {path} is not valid JSON: {error}") from None


def no_formula(value: object) -> object:
    """Escape a cell of a CSV file, so that a spreadsheet will not run it as a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value
