"""`ls`, `find` and `grep`."""

import fnmatch
import itertools
import os
import re
import stat
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import rignore

from addenda.tools._confined._reading import lines_of, open_text
from addenda.tools._confined._scope import Scope

_LINE_CHARS = 400
_SMALL_BYTES = 1 << 16
_SEES_LINE_EDGES = re.compile(r"\\[AZ]|\(\?<?!|\(\?>|[*+?}]\+")
# Signs of UTF-16 or UTF-32, of Windows-1252, and of CR line ends: such files are left to Python.
_UNUSUAL_TEXT = (
    r"(?-u:\x00|[\xc0-\xff](?:[\x00-\x7f]|$)|(?:^|[\x00-\x7f])[\x80-\xbf]|\r.|\xef\xbb\xbf)"
)
_RIPGREP_FLAGS = (
    *("--files-with-matches", "--null", "--no-config", "--no-messages", "--hidden"),
    *("--no-require-git", "--no-ignore-global", "--no-ignore-dot", "--glob=!.git"),
    *("--text", "--encoding=none", "-e", _UNUSUAL_TEXT),
)
# Python reads these otherwise than ripgrep, or can match text that ripgrep sees as other bytes.
_DIALECT = re.compile(r"[^\x00-\x7f]|\\[<>AxuUN]|\[.*(?:\[|&&|--|~~)|\{,")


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
    real = scope.resolve(path)
    return _bounded("paths", map(scope.shown, _matching(_walk(real), real, pattern)), limit)


def grep(
    scope: Scope, pattern: str, path: str, glob: str | None, ignore_case: bool, limit: int
) -> dict[str, Any]:
    """Python's `re` decides what matches. ripgrep, where it is installed, says where to look."""
    try:
        regex = re.compile(pattern, re.IGNORECASE if ignore_case else 0)
    except re.error as error:
        raise ValueError(
            f"the pattern is not a regular expression ({error}); see re.escape"
        ) from None
    real = scope.resolve(path)
    likely = _ask_ripgrep(scope, pattern, ignore_case, real)
    files = _matching(_walk(real) if likely is None else likely, real, glob or "*")
    if not _SEES_LINE_EDGES.search(pattern):
        anywhere = re.compile(pattern, regex.flags | re.MULTILINE)
        files = (file for file in files if _may_match(file, anywhere))
    return _bounded("matches", (m for file in files for m in _search(scope, file, regex)), limit)


def _bounded(name: str, items: Iterable[object], limit: int) -> dict[str, Any]:
    found = list(itertools.islice(items, limit + 1))
    return {name: found[:limit]} | ({"truncated": True} if len(found) > limit else {})


def _walk(real: str) -> list[str]:
    if stat.S_ISREG(os.stat(real).st_mode):
        return [real]
    entries: Any = rignore.walk(
        Path(real),
        ignore_hidden=False,
        read_ignore_files=False,
        require_git=False,
        read_global_git_ignore=False,
        overrides=["!.git"],
    )
    files = []
    while True:
        try:
            entry = os.fspath(next(entries))
            if stat.S_ISREG(os.lstat(entry).st_mode):
                files.append(entry)
        except (OSError, ValueError):
            continue  # one that cannot be read must not hide the rest
        except StopIteration:
            return sorted(files)


def _ask_ripgrep(scope: Scope, pattern: str, ignore_case: bool, real: str) -> list[str] | None:
    if not scope.ripgrep or _DIALECT.search(pattern) or "\0" in pattern or not os.path.isdir(real):
        return None
    command = [scope.ripgrep, *_RIPGREP_FLAGS, "-i" if ignore_case else "-s", "-e", pattern, real]
    command += ["-e", r"\r"] if "$" in pattern else []  # to ripgrep, a line ends after the CR
    try:
        ran = subprocess.run(command, capture_output=True, check=False)
    except OSError:
        return None
    if ran.returncode not in (0, 1) and ran.stderr:  # such as a look-behind, which it lacks
        return None
    return sorted(os.fsdecode(ran.stdout).split("\0")[:-1])


def _matching(files: list[str], root: str, glob: str) -> Iterator[str]:
    """A glob without a slash is for a file's name, one with a slash for its path. `!` negates."""
    wanted = not glob.startswith("!")
    glob = glob.removeprefix("!").removeprefix(root + "/").removeprefix("./")
    matches = re.compile(
        "|".join([re.escape(glob) + "$", *map(_glob_regex, _expand_braces(glob))])
    ).match
    names = ((file, file[len(root) + 1 :] or os.path.basename(file)) for file in files)
    return (file for file, name in names if bool(matches(name)) == wanted)


def _expand_braces(glob: str) -> list[str]:
    parts = re.split(r"\{([^{}]*,[^{}]*)\}", glob)
    choices = [part.split(",") if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(choice) for choice in itertools.islice(itertools.product(*choices), 256)]


def _glob_regex(glob: str) -> str:
    if "/" not in glob:
        return r"(?s:.*/)?+" + fnmatch.translate(glob)
    wild = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = re.findall(r"\*\*/|\*\*|\[[^]]+\]|.", glob)
    sets = (p.replace("[!", "[^", 1) if len(p) > 1 else re.escape(p) for p in pieces)
    return (
        "".join(wild.get(piece, other) for piece, other in zip(pieces, sets, strict=True)) + r"\Z"
    )


def _may_match(real: str, anywhere: re.Pattern[str]) -> bool:
    """One search of a small, plain file is far quicker than one of each of its lines."""
    try:
        fd = os.open(real, os.O_RDONLY)
        try:
            data = os.read(fd, _SMALL_BYTES)
        finally:
            os.close(fd)
    except OSError:
        return False
    plain = len(data) < _SMALL_BYTES and data.isascii() and b"\r" not in data and b"\0" not in data
    return not plain or anywhere.search(data.decode()) is not None


def _search(scope: Scope, real: str, regex: re.Pattern[str]) -> Iterator[dict[str, Any]]:
    try:
        with open(real, "rb") as file:
            text = open_text(file)
            for number, line in enumerate(lines_of(text) if text else (), start=1):
                if match := regex.search(line := line.removesuffix("\n")):
                    start = max(min(match.start() - _LINE_CHARS // 4, len(line) - _LINE_CHARS), 0)
                    shown = line[start : start + _LINE_CHARS]
                    yield {"path": scope.shown(real), "line": number, "text": shown}
    except OSError:
        return
