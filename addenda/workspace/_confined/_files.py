"""`read`, `write` and `edit`, and which paths a file tool may use.

`read` gives any part of any file, in bounded memory. A file is replaced in one step, and an edit
changes only what it matched. Each of the three reports what its caller has now `Seen` of the file,
and `write` replaces nothing that is newer than that, or that was left out of it.

Under kernel isolation, the check of a path only makes the error clear. At the language level it is
the wall.
"""

import ast
import codecs
import contextlib
import difflib
import errno
import hashlib
import io
import os
import re
import secrets
import stat
import warnings
from collections.abc import Iterator
from typing import IO, Any

from attrs import astuple, evolve, frozen

from addenda._util.text import Encoding, decode_text, encoding_of, is_binary, is_wide, open_text
from addenda.renderers._literals import literal

MAX_CHARS = 16_000_000  # of what `read` gives, and of a line that `grep` searches
_SCANNED_BYTES = 16 << 20  # no more is read just to count lines, to hash, or to find the encoding

MAX_EDITED_BYTES = 64 << 20
_MAX_PARSED_BYTES = 1 << 20
_MARK = "\ufeff"  # the byte order mark
_LINE_END = re.compile(r"\r\n|\n|\r")
_ANY_LINE_END = r"(?:\r\n|(?<!\r)\n|\r(?!\n))"
_WORD = re.compile(r"[A-Za-z\x80-\U0010ffff]+")
_STRAY_BYTE = re.compile(r"[\udc80-\udcff]")


# Paths


@frozen
class Seen:
    """What the tools' caller knows of one file."""

    version: str
    lines: int  # how many it has read, from the first and with no gap
    is_whole: bool


@frozen
class Scope:
    """The folders that one call of a file tool may read and write."""

    root: str
    read: tuple[str, ...]
    write: tuple[str, ...]
    folder: str  # where relative paths start: the cell's working folder
    seen: Seen | None = None  # of the file that the call names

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
    scope: Scope,
    path: str,
    line: int,
    end_line: int | None,
    encoding: str = "",
    most_chars: int = MAX_CHARS,
) -> dict[str, Any]:
    if line < 1 or (end_line is not None and end_line < line):
        raise ValueError("lines count from 1, and end_line cannot come before line")
    real = scope.resolve(path)
    size = check_regular(real, path).st_size
    found: dict[str, Any] = {"path": scope.shown(real)}
    version = _version(real)  # first, so that a save during the reading makes it stale
    with open(real, "rb") as file:
        source: IO[bytes] = file
        if file.peek(5).startswith(b"%PDF-") and not encoding:
            text, found["pages"] = _text_of_pdf(file, path)
            source = io.BytesIO(text.encode(errors="replace"))
        if not (form := Encoding(encoding) if encoding else encoding_in(source)):
            return found | {"binary": True, "bytes": size, "seen": (version, 0, True)}
        found |= {} if form.name.startswith("utf-8") else {"encoding": form.name}
        kept = io.StringIO()
        room, last, number, cut = most_chars, line - 1, 0, False
        for number, content in enumerate(lines_of(open_text(source, b"", form.name)), start=1):
            wanted = number >= line and (end_line is None or number <= end_line)
            if wanted and not cut and (len(content) <= room or number == line):
                kept.write(content[:room])
                room, last, cut = room - len(content), number, len(content) > room
            elif number >= line:
                cut |= wanted
                if size > _SCANNED_BYTES:
                    number = -1
                    break
    if line > max(number, 1) and number >= 0:
        raise ValueError(f"{path} has only {number} lines")
    found |= {"line": line, "end_line": last} | (
        {"bytes": size} if number < 0 else {"lines": number}
    )
    found |= {"truncated": True} if cut else {}
    found |= {"warning": _ambiguous(path, form.name)} if form.is_guess else {}
    seen = scope.seen if scope.seen and scope.seen.version == version else Seen(version, 0, False)
    if line <= seen.lines + 1:
        lines = max(seen.lines, last - (room < 0))
        seen = Seen(version, lines, seen.is_whole or lines == number)
    return found | {"text": kept.getvalue(), "seen": astuple(seen)}


def _text_of_pdf(file: IO[bytes], path: str) -> tuple[str, int]:
    """A PDF's text, with a line that names each page, and the number of pages."""
    import pypdf

    try:
        pages = [page.extract_text().replace("\0", "") for page in pypdf.PdfReader(file).pages]
    except pypdf.errors.FileNotDecryptedError:
        raise ValueError(f"{path} needs a password") from None
    except Exception as error:  # a damaged file can fail anywhere in the library
        raise ValueError(f"{path} cannot be read as a PDF: {error}") from None
    texts = (text if text.strip() else "(no text; it may be a scan)" for text in pages)
    return "".join(f"[page {n}]\n{text}\n" for n, text in enumerate(texts, start=1)), len(pages)


def encoding_in(file: IO[bytes]) -> Encoding | None:
    """The encoding of an open file, or None if it is binary."""
    if is_binary(sample := file.read(8192)):
        return None
    if len(sample) == 8192:
        sample += file.read(_SCANNED_BYTES)
        for _ in range(3):  # so that it does not end inside a character
            sample += b"" if sample[-1:].isascii() else file.read(1)
    file.seek(0)
    return encoding_of(sample)


def lines_of(text: IO[str]) -> Iterator[str]:
    """Yield the lines of a text. One that is too long is cut, to `MAX_CHARS` and one more."""
    while line := text.readline(MAX_CHARS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(MAX_CHARS)


def _ambiguous(path: str, guess: str) -> str:
    return f"the encoding of {path} is ambiguous, and {guess} is only a guess; name it in encoding="


def _version(real: str, data: bytes | None = None) -> str:
    """A text that changes when the file's contents do. `data` is those, if they are at hand."""
    if (status := os.stat(real)).st_size > _SCANNED_BYTES:
        return f"{status.st_size} {status.st_mtime_ns}"
    with open(real, "rb") if data is None else io.BytesIO(data) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# Writing and editing


def write(scope: Scope, path: str, text: str, encoding: str = "") -> dict[str, Any]:
    if path.endswith("/"):
        raise IsADirectoryError(f"{path} names a folder")
    real = scope.resolve(path, writing=True)
    existed, data = os.path.lexists(real), None
    if existed:
        size = check_regular(real, path).st_size
        _check_seen(scope.seen, real, path)
        data = _in_the_files_form(real, path, text, encoding) if size <= MAX_EDITED_BYTES else None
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
        "seen": astuple(Seen(_version(real, data), 0, is_whole=True)),
    }


def _check_seen(seen: Seen | None, real: str, path: str) -> None:
    """Refuse to replace a file with text that may come from an old or a partial reading of it."""
    if seen and seen.version != _version(real):
        raise ValueError(
            f"{path} has changed since you last read or wrote it, and writing would lose that "
            "change, so nothing was written; read it again, or use edit"
        )
    if seen and not seen.is_whole:
        raise ValueError(
            f"you have read only a part of {path}, and writing would lose the rest, so nothing "
            "was written; use edit, or read all of it first, or replace it with open() in a cell"
        )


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
    old_text = document.text if document else ""
    if "\ufffd" in text and (
        _STRAY_BYTE.search(old_text) or not (encoding or "\ufffd" in old_text)
    ):
        raise ValueError(
            f"read could not decode all of {path}, so nothing changed; use edit, or give read and "
            "write the right encoding="
        )
    if document and document.can_hold(text):
        document.check_words(text)
        return document.encode(text if "\r" in text else text.replace("\n", document.line_end(0)))
    # If the guess was wrong, what `read` gave is not the old text, and UTF-8 would keep it so.
    guessed = set() if encoding or is_binary(old) else set(decode_text(old))
    if any(not character.isascii() for character in guessed.intersection(text)):
        raise ValueError(
            f"{path} seems to be in {encoding_of(old).name}, which cannot hold this text, so "
            'nothing changed. If it read correctly, write it with encoding="utf-8"; if not, first '
            "read it with the right encoding="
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
        document = _Document(before := file.read(), path, encoding)
    is_current = scope.seen and scope.seen.version == _version(real, before)
    text = document.text
    pattern = re.compile(_ANY_LINE_END.join(map(re.escape, _LINE_END.split(old))))
    if not (first := pattern.search(text)):
        doubt = f"; {document.doubt}" if document.doubt and not old.isascii() else ""
        raise ValueError(f"old is not in {path}, so nothing changed{_nearest(text, old)}{doubt}")
    if not every and (second := pattern.search(text, first.start() + 1)):
        lines = " and ".join(str(_line_at(text, match.start())) for match in (first, second))
        raise ValueError(
            f"old is in {path} more than once (lines {lines}), so nothing changed; "
            "include more of the text around it, or pass every=True"
        )
    new_lines = _LINE_END.split(new)
    edited, count = pattern.subn(lambda m: document.line_end(m.start()).join(new_lines), text)
    document.check_words(edited)
    _replace(real, data := document.encode(edited))
    line = _line_at(text, first.start())
    end_line = line + max(len(new_lines) - 1 - (not new_lines[-1]), 0)
    found = {"path": scope.shown(real), "line": line, "end_line": end_line} | _syntax_error(
        real, data
    )
    if scope.seen and is_current:  # or else someone's change is still unseen
        found["seen"] = astuple(evolve(scope.seen, version=_version(real, data)))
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
        form = Encoding(encoding) if encoding else encoding_of(data)
        self.doubt = _ambiguous(path, form.name) if form.is_guess else None
        self._encoding = codecs.lookup(form.name).name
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

    def check_words(self, text: str) -> None:
        """Refuse `text` if its bytes would depend on a guess.

        They do not for ASCII, nor for the file's own words, which go back to the bytes they had.
        """
        if self.doubt and (new := _words_beyond_ascii(text) - _words_beyond_ascii(self.text)):
            word = literal(min(new)[:40])
            raise ValueError(f"nothing changed, since {word} needs an encoding: {self.doubt}")

    def can_hold(self, text: str) -> bool:
        with contextlib.suppress(ValueError):
            self.encode(text)
            return True
        return False

    def encode(self, text: str) -> bytes:
        try:
            return (self._mark + text).encode(self._encoding, self._errors)
        except UnicodeEncodeError as error:
            character = literal(error.object[error.start])
            raise ValueError(f"the file is in {self._encoding}, which has no {character}") from None


def _words_beyond_ascii(text: str) -> set[str]:
    lines = (line for line in text.split("\n") if not line.isascii())
    return {word for line in lines for word in _WORD.findall(line) if not word.isascii()}


def _replace(real: str, data: bytes) -> None:
    draft = os.path.join(os.path.dirname(real), f".addenda-{secrets.token_hex(6)}")
    before = os.stat(real) if os.path.exists(real) else None
    mode = stat.S_IMODE(before.st_mode) if before else 0o666
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
            file.flush()
            if before:
                with contextlib.suppress(OSError):  # only root can give a file away
                    os.fchown(file.fileno(), before.st_uid, before.st_gid)
                with contextlib.suppress(PermissionError):  # no broker: the mode it was made with
                    os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
            made = os.fstat(file.fileno())
        loses_owner = before and (made.st_uid, made.st_gid) != (before.st_uid, before.st_gid)
        if before and loses_owner and before.st_nlink == 1 and os.access(real, os.W_OK):
            os.unlink(draft)  # it has shown that there is room, and the file itself keeps its owner
            with open(real, "wb") as file:
                file.write(data)
        else:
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
