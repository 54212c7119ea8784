"""Quick ways to pass over the files in which a pattern cannot match. They may keep too many."""

import itertools
import os
import re
import subprocess
from collections.abc import Iterable, Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_CHUNK_BYTES = 1 << 16
_TELLING_BYTES = 4
_BATCH_FILES = 4000
_SEES_LINE_EDGES = re.compile(r"\\[AZzB]|\(\?<?!|\(\?>|[*+?}]\+|\(\?\w*-\w*m")
# Signs of UTF-16 or UTF-32, of Windows-1252, and of CR line ends: such files are left to Python.
_UNUSUAL_TEXT = (
    r"(?-u:\x00|[\xc0-\xff](?:[\x00-\x7f]|$)|(?:^|[\x00-\x7f])[\x80-\xbf]|\r.|\xef\xbb\xbf)"
)
_RIPGREP_FLAGS = (
    *("--files-with-matches", "--null", "--no-config", "--no-messages", "--no-ignore"),
    *("--no-mmap", "--text", "--encoding=none", "-e", _UNUSUAL_TEXT),
)
# Python reads these otherwise than ripgrep, or can match text that ripgrep sees as other bytes.
_DIALECT = re.compile(r"[^\x01-\x7f]|\\[<>AxuUN]|\[.*(?:\[|&&|--|~~)|\{,")


def sift(files: Iterator[str], regex: re.Pattern[str], ripgrep: str | None) -> Iterator[str]:
    """In batches, so that a search that reaches its limit early reads little."""
    if min(map(len, _clues(regex))) >= _TELLING_BYTES:
        ripgrep = None  # handing it the files would take longer than looking for those bytes
    while batch := list(itertools.islice(files, _BATCH_FILES)):
        kept = _ask_ripgrep(batch, regex, ripgrep) if ripgrep else None
        yield from _look_inside(batch if kept is None else kept, regex)


def _ask_ripgrep(files: list[str], regex: re.Pattern[str], ripgrep: str) -> list[str] | None:
    if _DIALECT.search(regex.pattern):
        return None
    command = [ripgrep, *_RIPGREP_FLAGS, "-i" if regex.flags & re.I else "-s", "-e", regex.pattern]
    command += ["-e", r"\r"] if "$" in regex.pattern else []  # to ripgrep, a line ends after the CR
    try:
        ran = subprocess.run([*command, *files], capture_output=True, check=False)
    except OSError:
        return None
    if ran.returncode < 0 or ran.stderr:  # such as a look-behind, which it lacks
        return None
    return sorted(os.fsdecode(ran.stdout).split("\0")[:-1])


def _look_inside(files: Iterable[str], regex: re.Pattern[str]) -> Iterator[str]:
    """One search of a whole file is far quicker than one of each of its lines."""
    clues, caseless = _clues(regex), regex.flags & re.IGNORECASE
    pattern = "" if _SEES_LINE_EDGES.search(regex.pattern) else regex.pattern
    anywhere = re.compile(pattern, regex.flags | re.MULTILINE).search
    overlap = max(map(len, clues))

    def has_clue(data: bytes) -> bool:
        return max(map((data.lower() if caseless else data).find, clues)) >= 0

    def may_match(fd: int) -> bool:
        data = os.read(fd, _CHUNK_BYTES)
        whole = len(data) < _CHUNK_BYTES
        # With a NUL it is binary, or in UTF-16 or UTF-32.
        while 0 not in data and not has_clue(data):
            if whole or not (more := os.read(fd, _CHUNK_BYTES)):
                return False
            data = data[-overlap:] + more
        plain = whole and data.isascii() and 0 not in data and b"\r" not in data
        return not plain or anywhere(data.decode()) is not None

    for file in files:
        try:
            fd = os.open(file, os.O_RDONLY)
            try:
                if may_match(fd):
                    yield file
            finally:
                os.close(fd)
        except OSError:
            continue


def _clues(regex: re.Pattern[str]) -> list[bytes]:
    """Every match holds one of these runs of ASCII, which are the same in any narrow encoding."""

    def best(parts: list[Any]) -> list[bytes]:
        text = bytes(code if kind is _parser.LITERAL and code < 128 else 0 for kind, code in parts)
        if regex.flags & re.IGNORECASE:  # these three letters have cases outside ASCII
            text = re.sub(b"[iks]", b"\0", text.lower())
        choices = [[run] for run in text.split(b"\0")]
        for kind, inner in parts:
            if kind is _parser.BRANCH:
                choices.append([clue for branch in inner[1] for clue in best(branch.data)])
            elif kind is _parser.SUBPATTERN and not inner[1] and not inner[2]:  # it sets no flags
                choices.append(best(inner[3].data))
        return max(choices, key=lambda clues: min(map(len, clues)))

    return best(_parser.parse(regex.pattern).data)
