"""`read`, `write` and `edit`, and which paths a file tool may use.

`read` gives any part of any file, in bounded memory. A file is replaced in one step, and an edit
changes only what it matched. Under kernel isolation, the check of a path only makes the error
clear. At the language level it is the wall.
"""

import ast
import codecs
import contextlib
import difflib
import errno
import io
import os
import re
import secrets
import stat
import warnings
from collections.abc import Iterator
from typing import IO, Any

from attrs import frozen

from addenda._util.text import SAMPLE_BYTES, decode_text, encoding_of, is_binary, is_wide, open_text
from addenda.renderers._literals import literal

MAX_CHARS = 1_000_000
_COUNTED_BYTES = 16 << 20  # larger files are not read to their end just to count lines

MAX_EDITED_BYTES = 64 << 20
_MAX_PARSED_BYTES = 1 << 20
_MARK = "\ufeff"  # the byte order mark
_LINE_END = re.compile(r"\r\n|\n|\r")
_ANY_LINE_END = r"(?:\r\n|(?<!\r)\n|\r(?!\n))"


# Paths


@frozen
class Scope:
    """The folders that one call of a file tool may read and write."""

    root: str
    read: tuple[str, ...]
    write: tuple[str, ...]
    folder: str  # where relative paths start: the cell's working folder

    def resolve(self, path: str, *, writing: bool = False) -> str:
        """The real path, with every link followed. Raises `PermissionError` if it is outside."""
        real = os.path.realpath(os.path.join(self.folder, path))
        if not any(_within(real, root) for root in self.write + (() if writing else self.read)):
            doing = "written" if writing else "read"
            raise PermissionError(errno.EACCES, f"Permission denied: it may not be {doing}", path)
        return real

    def shown(self, real: str) -> str:
        """The path as a cell would write it, so that it can be given to `open` or to a tool."""
        if _within(real, self.folder):
            return real[len(self.folder) :].lstrip("/") or "."
        both_inside = _within(real, self.root) and _within(self.folder, self.root)
        return os.path.relpath(real, self.folder) if both_inside else real


def check_regular(real: str, path: str) -> os.stat_result:
    """Return a regular file's status, or raise: opening a pipe or a device could hang for ever."""
    try:
        status = os.stat(real)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "it is a folder; use ls", path)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "it is not a regular file", path)
    return status


def _within(path: str, root: str) -> bool:
    return f"{path}/".startswith(root.rstrip("/") + "/")


# Reading


def read(
    scope: Scope, path: str, line: int, end_line: int | None, encoding: str = ""
) -> dict[str, Any]:
    if line < 1 or (end_line is not None and end_line < line):
        raise ValueError("lines count from 1, and end_line cannot come before line")
    real = scope.resolve(path)
    size = check_regular(real, path).st_size
    found: dict[str, Any] = {"path": scope.shown(real)}
    with open(real, "rb") as file:
        text = text_in(file, encoding)
        if text is None:
            return found | {"binary": True, "bytes": size}
        found |= {} if text.encoding.startswith("utf-8") else {"encoding": text.encoding}
        kept: list[str] = []
        room, last, number, cut = MAX_CHARS, line - 1, 0, False
        for number, content in enumerate(lines_of(text), start=1):
            wanted = number >= line and (end_line is None or number <= end_line)
            if wanted and not cut and (len(content) <= room or not kept):
                kept.append(content[:room])
                room, last, cut = room - len(content), number, len(content) > room
            elif number >= line:
                cut |= wanted
                if size > _COUNTED_BYTES:
                    number = -1
                    break
    if line > max(number, 1) and number >= 0:
        raise ValueError(f"{path} has only {number} lines")
    found |= {"line": line, "end_line": last} | (
        {"bytes": size} if number < 0 else {"lines": number}
    )
    return found | ({"truncated": True} if cut else {}) | {"text": "".join(kept)}


def text_in(file: IO[bytes], encoding: str = "") -> io.TextIOWrapper | None:
    """The file as text with LF line ends, or None if it is binary."""
    if is_binary(sample := file.read(8192)) and not encoding:
        return None
    sample += file.read(SAMPLE_BYTES - len(sample))
    file.seek(0)
    return open_text(file, sample, encoding)


def lines_of(text: IO[str]) -> Iterator[str]:
    """Yield the lines of a text, and of a line that is too long only the start."""
    while line := text.readline(MAX_CHARS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(MAX_CHARS)


# Writing and editing


def write(scope: Scope, path: str, text: str, encoding: str = "") -> dict[str, Any]:
    if path.endswith("/"):
        raise IsADirectoryError(f"{path} names a folder")
    real = scope.resolve(path, writing=True)
    existed, data = os.path.lexists(real), None
    if existed and check_regular(real, path).st_size <= MAX_EDITED_BYTES:
        data = _in_the_files_form(real, path, text, encoding)
    recoded = {"encoding": encoding or "utf-8"} if existed and data is None else {}
    data = text.encode(encoding or "utf-8") if data is None else data
    os.makedirs(os.path.dirname(real), exist_ok=True)
    _replace(real, data)
    return {
        "path": scope.shown(real),
        "bytes": len(data),
        "created": not existed,
        **recoded,
        **_syntax_error(real, data),
    }


def _in_the_files_form(real: str, path: str, text: str, encoding: str) -> bytes | None:
    """Encode `text` with the file's own encoding and line ends, since `read` gave plain lines.

    Returns None if the file's form cannot hold `text`, and nothing is lost by giving it another.
    """
    with open(real, "rb") as file:
        old = file.read()
    try:
        document = _Document(old, path, encoding)
    except ValueError:
        document = None
    if not encoding and "\ufffd" in text and not (document and "\ufffd" in document.text):
        raise ValueError(f"read could not decode all of {path}; use edit, or give both encoding=")
    with contextlib.suppress(ValueError):
        if document:
            styled = text if "\r" in text else text.replace("\n", document.line_end(0))
            return document.encode(styled)
    # If the guess was wrong, what `read` gave is not the old text, and UTF-8 would keep it so.
    guessed = set() if encoding or is_binary(old) else set(decode_text(old))
    if any(not character.isascii() for character in guessed.intersection(text)):
        raise ValueError(
            f"{path} seems to be in {encoding_of(old)}, which cannot hold this text, so nothing "
            'changed. If it read correctly, write it with encoding="utf-8"; if not, first read it '
            "with the right encoding="
        )
    return None


def edit(
    scope: Scope, path: str, old: str, new: str, every: bool, encoding: str = ""
) -> dict[str, Any]:
    if not old:
        raise ValueError("old is empty; use write for a whole file")
    real = scope.resolve(path, writing=True)
    if check_regular(real, path).st_size > MAX_EDITED_BYTES:
        raise ValueError(f"{path} is larger than {MAX_EDITED_BYTES >> 20} MB, too large to edit")
    with open(real, "rb") as file:
        document = _Document(file.read(), path, encoding)
    text = document.text
    pattern = re.compile(_ANY_LINE_END.join(map(re.escape, _LINE_END.split(old))))
    if not (first := pattern.search(text)):
        raise ValueError(f"old is not in {path}, so nothing changed{_nearest(text, old)}")
    if not every and (second := pattern.search(text, first.start() + 1)):
        lines = " and ".join(str(_line_at(text, match.start())) for match in (first, second))
        raise ValueError(
            f"old is in {path} more than once (lines {lines}), so nothing changed; "
            "include more of the text around it, or pass every=True"
        )
    new_lines = _LINE_END.split(new)
    edited, count = pattern.subn(lambda m: document.line_end(m.start()).join(new_lines), text)
    _replace(real, data := document.encode(edited))
    line = _line_at(text, first.start())
    end_line = line + max(len(new_lines) - 1 - (not new_lines[-1]), 0)
    found = {"path": scope.shown(real), "line": line, "end_line": end_line} | _syntax_error(
        real, data
    )
    return found | {"replaced": count} if every else found


def _syntax_error(real: str, data: bytes) -> dict[str, str]:
    """Warn if a Python file does not parse, since the model would otherwise take it for mended."""
    if real.endswith(".py") and len(data) <= _MAX_PARSED_BYTES:
        try:
            with warnings.catch_warnings(action="ignore"):
                ast.parse(data)
        except SyntaxError as error:
            return {"warning": f"it is now not valid Python: line {error.lineno}: {error.msg}"}
        except (ValueError, RecursionError, MemoryError):
            pass
    return {}


class _Document:
    """A file as text that encodes back to the very same bytes, valid or not."""

    def __init__(self, data: bytes, path: str, encoding: str) -> None:
        if not encoding and is_binary(data):
            raise ValueError(f"{path} is binary; change it with open() in a cell")
        self._encoding = codecs.lookup(encoding or encoding_of(data)).name
        if self._encoding in ("utf-16", "utf-32"):  # which would write this machine's byte order
            is_big = data.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
            self._encoding += "-be" if is_big else "-le"
        self._errors = "surrogatepass" if is_wide(self._encoding) else "surrogateescape"
        whole = data.decode(self._encoding, self._errors)
        self.text = whole.removeprefix(_MARK)
        self._mark = whole.removesuffix(self.text)
        if self.encode(self.text) != data:  # some code pages have two codes for one character
            raise ValueError(f"{path} would not be saved exactly; change it with open() in a cell")
        last = max(self.text.rfind("\n"), self.text.rfind("\r"))
        self._last_end_at = last - self.text.endswith("\r\n", 0, last + 1)

    def line_end(self, position: int) -> str:
        """The line end of the line at `position`, or of the line before if it has none."""
        if self._last_end_at < 0:
            return "\n"
        found = _LINE_END.search(self.text, min(position, self._last_end_at))
        return found[0] if found else "\n"

    def encode(self, text: str) -> bytes:
        try:
            return (self._mark + text).encode(self._encoding, self._errors)
        except UnicodeEncodeError as error:
            character = literal(error.object[error.start])
            raise ValueError(f"the file is in {self._encoding}, which has no {character}") from None


def _replace(real: str, data: bytes) -> None:
    draft = os.path.join(os.path.dirname(real), f".addenda-{secrets.token_hex(6)}")
    before = os.stat(real) if os.path.exists(real) else None
    mode = stat.S_IMODE(before.st_mode) if before else 0o666
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            if before:
                with contextlib.suppress(PermissionError):  # only root can give a file away
                    os.fchown(file.fileno(), before.st_uid, before.st_gid)
                with contextlib.suppress(PermissionError):  # no broker: the mode it was made with
                    os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        os.replace(draft, real)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


def _line_at(text: str, position: int) -> int:
    ends = (text.count(end, 0, position) for end in ("\n", "\r", "\r\n"))
    return 1 + next(ends) + next(ends) - next(ends)


def _nearest(text: str, old: str) -> str:
    """The line most like the first of `old` that is missing, with its whitespace visible."""
    lines = [line[:300] for line in _LINE_END.split(text, 20_000)[:20_000]]
    wanted = [line[:300] for line in _LINE_END.split(old) if line.strip()] or [old]
    # Every line but the first must be found with all of its indentation.
    sought = [wanted[0], *(f"\n{line}" for line in wanted[1:])]
    missing = next((line for line in sought if line not in text), wanted[0])
    stripped = [line.strip() for line in lines]
    if not (near := difflib.get_close_matches(missing.strip(), set(stripped), 1, 0.5)):
        return ""
    index = stripped.index(near[0])
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in literal(lines[index]))
    return f"; the nearest is line {index + 1}: {shown}"
