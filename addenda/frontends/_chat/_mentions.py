"""The files that a message names: with `@`, by a drop on the terminal, or as pictures."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from addenda._util.log import ignoring

PICTURE_ENDINGS = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")

# Terminals quote a dropped file's path, put a backslash before each space, or give it as a URL.
# Only a plain space ends a word, since the name of a Mac's screenshot has a narrow one.
_WORD = re.compile(
    r"""(?<!\w)(?P<at>@?)(?:(?P<quote>["'`])(?P<quoted>(?>'\\''|[^\n]){1,1000}?)(?P=quote)(?!\\'')"""
    r"""|(?P<bare>(?:\\.|[^ \t\n\\"'`(@])(?:\\.|[^ \t\n\\"`])*))"""
)
_WINDOWS_PATH = re.compile(r"([A-Za-z]):\\(.*)")
_LONGEST_DROP = 20_000


def named_files(message: str, workspace: Path) -> Iterator[tuple[Path, bool]]:
    """The files and folders whose paths are in a message, each with whether it has an `@`."""
    for word in _WORD.finditer(message):
        if word["quote"]:
            names = [word["quoted"].replace("'\\''", "'")]
        else:
            bare = re.sub(r"\\(.)", r"\1", word["bare"])
            names = [bare, bare.rstrip(".,;:!?)'")]
        if word["at"] or names[-1].lower().endswith(PICTURE_ENDINGS):
            paths = (workspace / _as_path(name) for name in names if name)
            if found := next(filter(os.path.exists, paths), None):
                yield found, bool(word["at"])


def dropped_files(pasted: str) -> list[Path]:
    """The files that were dropped on the terminal, if the pasted text is only their paths."""
    text = pasted.strip() if len(pasted) < _LONGEST_DROP else ""
    readings = [text.splitlines(), [line.strip('"') for line in text.splitlines()]]
    with ignoring(ValueError):
        readings.append(shlex.split(text))
    for names in readings:
        paths = [*map(_as_path, names)]
        if paths and all(os.path.isabs(path) and os.path.exists(path) for path in paths):
            return [*map(Path, paths)]
    return []


def mention_of(path: str) -> str:
    """How a path is written in a message, so that its file is attached."""
    quoted = path.replace("'", "'\\''")
    return f"@{path}" if re.fullmatch(r"[\w./~+-]+", path) else f"@'{quoted}'"


def _as_path(name: str) -> str:
    if name.startswith("file://"):
        return unquote(
            f"/{name.removeprefix('file://').partition('/')[2]}", errors="surrogateescape"
        )
    if on_windows := _WINDOWS_PATH.fullmatch(name):  # as WSL has it
        return f"/mnt/{on_windows[1].lower()}/{on_windows[2].replace(chr(92), '/')}"
    with ignoring(ValueError):
        return os.path.expanduser(name)
    return name
