"""What the walls refused during a cell, each with the grant that would allow it.

The proxy reports a host. The kernel reports nothing, so a path is read from the error that a cell
or a program printed, and believed only if it does lie outside the walls.
"""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from attrs import frozen

from addenda.sandbox._launch import Walls

_DENIAL_WORDS = "permission denied|EACCES|operation not permitted"
_DENIAL = re.compile(f"(?i){_DENIAL_WORDS}")
_DENIAL_LINE = re.compile(f"(?im)^.{{0,500}}(?:{_DENIAL_WORDS}).{{0,500}}")
_PATH = re.compile(r"""['"`‘]((?:\.\.)?/[^'"`’\n]+)|(?<![\w.:/])((?:\.\.)?/[^\s:'"`,;()]+)""")  # noqa: RUF001
_NOT_FILES = ("/proc", "/sys", "/dev")
_SCANNED_CHARS = 20_000
_MOST_TOLD = 3


@frozen
class Grant:
    """One more thing that a user could let the sandbox reach."""

    kind: Literal["read", "write", "host"]
    target: str

    @property
    def flag(self) -> str:
        return f"--allow-{self.kind} {shlex.quote(self.target)}"

    @property
    def action(self) -> str:
        verb = {"read": "reading", "write": "writing in", "host": "connecting to"}[self.kind]
        return f"{verb} {self.target}"


class Refusals:
    """Gathers them from any thread, until the cell's result takes them."""

    def __init__(self) -> None:
        self._grants: dict[Grant, None] = {}

    def add(self, grant: Grant) -> None:
        if len(self._grants) < _MOST_TOLD:
            self._grants[grant] = None

    def take(self) -> tuple[Grant, ...]:
        grants, self._grants = self._grants, {}
        return tuple(grants)


def mentions_a_denial(text: str) -> bool:
    return bool(text) and _DENIAL.search(text[-_SCANNED_CHARS:]) is not None


def refused_paths(text: str, folder: str, walls: Walls) -> Iterator[Grant]:
    """From the lines of `text` that tell of a denial. Relative paths start at `folder`."""
    for line in _DENIAL_LINE.findall(text[-_SCANNED_CHARS:])[:20]:
        for quoted, bare in _PATH.findall(line):
            if (name := quoted or bare).isprintable():
                path = Path(os.path.realpath(os.path.join(folder, name)))
                if not _is_beneath(path, (*walls.write, *_NOT_FILES)):
                    yield from _grant_for(path, walls)


def notice_of(grant: Grant) -> str:
    notice = f"the sandbox refused {grant.action}; the user can allow it with {grant.flag}"
    # The error does not say which was meant.
    return f"{notice}, or writing with --allow-write" if grant.kind == "read" else notice


def _grant_for(path: Path, walls: Walls) -> Iterator[Grant]:
    """A file that is missing or readable can only have been refused to a writer."""
    repository = next((folder for folder in path.parents if folder.name == ".git"), None)
    if repository and _is_beneath(repository, walls.read):  # git writes all over it
        yield Grant("write", str(repository))
    elif not os.path.exists(path):
        existing = next(folder for folder in path.parents if os.path.exists(folder))
        if existing != existing.parent:
            yield Grant("write", str(existing))
    elif not _is_beneath(path, walls.read):
        yield Grant("read", str(path))
    elif os.path.isdir(path) or not os.access(path, os.X_OK):  # else it is the program's own name
        yield Grant("write", str(path))


def _is_beneath(path: Path, folders: tuple[str, ...]) -> bool:
    return any(map(path.is_relative_to, folders))
