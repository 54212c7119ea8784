"""The work of `ls`, `find` and `grep`: listing a folder, and searching by name or by contents."""

import contextlib
import itertools
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from addenda._util.text import open_text
from addenda.workspace._confined._files import MAX_CHARS, Scope, encoding_in, lines_of
from addenda.workspace._confined._walking import matching, walk

_LINE_CHARS = 400
_MOST_CONTEXT = 50
_MOST_IGNORED = 8
_MOST_DOUBTS = 3
_CACHE = re.compile(r"/(?:__pycache__|node_modules|\.venv|\.\w+_cache)/$")

_CHUNK_BYTES = 1 << 16
_SEES_LINE_EDGES = re.compile(r"\\[AZzB]|\(\?<?!|\(\?>|[*+?}]\+|\(\?\w*-\w*m")


def ls(scope: Scope, path: str, limit: int) -> dict[str, Any]:
    real = scope.resolve(path)

    def describe(name: str) -> dict[str, Any]:
        status = os.lstat(os.path.join(real, name))
        if stat.S_ISREG(status.st_mode):
            return {"name": name, "bytes": status.st_size}
        kinds = {stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
        return {"name": name, "type": kinds.get(stat.S_IFMT(status.st_mode), "special")}

    return _bounded("entries", map(describe, sorted(os.listdir(real))), limit)


def find(scope: Scope, pattern: str, path: str, limit: int) -> dict[str, Any]:
    files = _Files(scope, path, pattern)
    found = _bounded("paths", map(scope.shown, files), limit)
    return found | files.passed_over(found_any=bool(found["paths"]))


def grep(
    scope: Scope,
    pattern: str,
    path: str,
    glob: str | None,
    ignore_case: bool,
    limit: int,
    context: int,
) -> dict[str, Any]:
    """Find the lines that match a pattern, by the rules of Python's `re`."""
    if not 0 <= context <= _MOST_CONTEXT:
        raise ValueError(f"context must be from 0 to {_MOST_CONTEXT} lines, not {context}")
    try:
        regex = re.compile(pattern, re.IGNORECASE if ignore_case else 0)
    except re.error as error:
        raise ValueError(
            f"the pattern is not a regular expression ({error}); see re.escape"
        ) from None
    files = _Files(scope, path, glob)
    likely = _sift(files, regex)
    doubts: list[str] = []
    matches = (m for file in likely for m in _search(scope, file, regex, context, doubts.append))
    found = _bounded("matches", matches, limit)
    if doubts:
        more = f"; and {len(doubts) - _MOST_DOUBTS:,} more" if doubts[_MOST_DOUBTS:] else ""
        found["warning"] = f"matches may be missing: {'; '.join(doubts[:_MOST_DOUBTS])}{more}"
    return found | files.passed_over(found_any=bool(found["matches"]))


class _Files:
    """The files that a search looks at. It remembers those that git's rules made it pass over."""

    def __init__(self, scope: Scope, path: str, glob: str | None) -> None:
        self._scope, self._root, self._glob = scope, scope.resolve(path), glob
        self._ignored: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return self._matching(walk(self._root, self._scope.root, self._ignored.append))

    def passed_over(self, *, found_any: bool) -> dict[str, Any]:
        """Name the ignored paths, so that they are not taken for absent.

        Caches are named only if nothing was found.
        """
        folders = [path for path in self._ignored if path.endswith("/")]
        caches = [path for path in folders if _CACHE.search(path)]
        files = self._matching(path for path in self._ignored if not path.endswith("/"))
        paths = [
            *files,
            *(p for p in folders if not _CACHE.search(p)),
            *([] if found_any else caches),
        ]
        shown = [self._scope.shown(path) for path in paths[:_MOST_IGNORED]]
        more = [f"and {len(paths) - len(shown):,} more"] if len(paths) > len(shown) else []
        return {"ignored": shown + more} if shown else {}

    def _matching(self, files: Iterator[str]) -> Iterator[str]:
        return matching(files, self._root, self._glob) if self._glob else files


def _bounded(name: str, items: Iterable[object], limit: int) -> dict[str, Any]:
    found = list(itertools.islice(items, limit + 1))
    return {name: found[:limit]} | ({"truncated": True} if len(found) > limit else {})


def _search(
    scope: Scope,
    real: str,
    regex: re.Pattern[str],
    context: int,
    on_doubt: Callable[[str], object] = lambda _: None,
) -> Iterator[dict[str, Any]]:
    """Yield one file's matches. `on_doubt` gets each reason why some may be missing."""
    before = deque[str](maxlen=context)
    waiting = deque[dict[str, Any]]()  # matches, until the lines after them have been read
    with contextlib.suppress(OSError), open(real, "rb") as file:
        if not (form := encoding_in(file)):
            return
        may_be_misread = form.is_guess and not regex.pattern.isascii()
        for number, line in enumerate(lines_of(open_text(file, b"", form.name)), start=1):
            line = line.removesuffix("\n")
            if len(line) > MAX_CHARS:
                line = line[:MAX_CHARS]
                where = f"line {number} of {scope.shown(real)}"
                on_doubt(f"{where} was searched only in its first {MAX_CHARS:,} characters")
            for earlier in waiting:
                earlier["after"].append(line[:_LINE_CHARS])
            if match := regex.search(line):
                may_be_misread = False
                start = max(min(match.start() - _LINE_CHARS // 4, len(line) - _LINE_CHARS), 0)
                found = {"path": scope.shown(real), "line": number}
                found["text"] = line[start : start + _LINE_CHARS]
                waiting.append(found | {"before": [*before], "after": []} if context else found)
            if waiting and waiting[0]["line"] + context == number:
                yield waiting.popleft()
            before.append(line[:_LINE_CHARS])
        if may_be_misread:
            on_doubt(f"the encoding of {scope.shown(real)} is ambiguous, so read it with encoding=")
    yield from waiting


# Quick ways to pass over the files in which a pattern cannot match. They may keep too many.


def _sift(files: Iterable[str], regex: re.Pattern[str]) -> Iterator[str]:
    """The files that may match. One search of a whole file is far quicker than one of each line."""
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
    """Find runs of ASCII of which every match holds one. They are alike in any narrow encoding."""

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
