"""`ls`, `find` and `grep`."""

import itertools
import os
import re
import stat
from collections.abc import Iterable, Iterator
from typing import Any

from addenda.sandbox._workspace._confined._reading import lines_of, text_in
from addenda.sandbox._workspace._confined._scope import Scope
from addenda.sandbox._workspace._confined._sifting import sift
from addenda.sandbox._workspace._globs import matching
from addenda.sandbox._workspace._walking import walk

_LINE_CHARS = 400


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
    return _bounded("paths", map(scope.shown, _files(scope, path, pattern)), limit)


def grep(
    scope: Scope, pattern: str, path: str, glob: str | None, ignore_case: bool, limit: int
) -> dict[str, Any]:
    """Python's `re` decides what matches."""
    try:
        regex = re.compile(pattern, re.IGNORECASE if ignore_case else 0)
    except re.error as error:
        raise ValueError(
            f"the pattern is not a regular expression ({error}); see re.escape"
        ) from None
    files = sift(_files(scope, path, glob), regex, scope.ripgrep)
    return _bounded("matches", (m for file in files for m in _search(scope, file, regex)), limit)


def _files(scope: Scope, path: str, glob: str | None) -> Iterator[str]:
    real = scope.resolve(path)
    files = walk(real, scope.root)
    return matching(files, real, glob) if glob else files


def _bounded(name: str, items: Iterable[object], limit: int) -> dict[str, Any]:
    found = list(itertools.islice(items, limit + 1))
    return {name: found[:limit]} | ({"truncated": True} if len(found) > limit else {})


def _search(scope: Scope, real: str, regex: re.Pattern[str]) -> Iterator[dict[str, Any]]:
    try:
        with open(real, "rb") as file:
            text = text_in(file)
            for number, line in enumerate(lines_of(text) if text else (), start=1):
                if match := regex.search(line := line.removesuffix("\n")):
                    start = max(min(match.start() - _LINE_CHARS // 4, len(line) - _LINE_CHARS), 0)
                    shown = line[start : start + _LINE_CHARS]
                    yield {"path": scope.shown(real), "line": number, "text": shown}
    except OSError:
        return
