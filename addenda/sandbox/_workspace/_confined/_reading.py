"""`read`: any part of any file, in bounded memory."""

import io
from collections.abc import Iterator
from typing import IO, Any

from addenda._util.text import SAMPLE_BYTES, is_binary, open_text
from addenda.sandbox._workspace._confined._scope import Scope, check_regular

MAX_CHARS = 1_000_000
_COUNTED_BYTES = 16 << 20  # larger files are not read to their end just to count lines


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
    """Of a line that is too long, only the start."""
    while line := text.readline(MAX_CHARS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(MAX_CHARS)
