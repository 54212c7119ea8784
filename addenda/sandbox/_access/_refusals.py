"""Finding the grants for the paths that a cell is about to be refused, or has been.

The proxy reports a host that it refuses, but the kernel reports nothing, and a process's walls
cannot be widened while it waits. So a path is read from a cell's code before it runs, or else from
the error that it printed. Either is believed only if the path does lie outside the walls.
"""

import ast
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from addenda._util.log import ignoring
from addenda.sandbox._access._access import Grant
from addenda.sandbox._protocol import Walls

_DENIAL_WORDS = "permission denied|EACCES|operation not permitted"
DENIAL = re.compile(f"(?i){_DENIAL_WORDS}")
_DENIAL_LINE = re.compile(f"(?im)^.{{0,500}}(?:{_DENIAL_WORDS}).{{0,500}}")
_PATH = re.compile(r"""['"`‘]((?:\.\.)?/[^'"`’\n]+)|(?<![\w.:/])((?:\.\.)?/[^\s:'"`,;()]+)""")  # noqa: RUF001
_NOT_FILES = ("/proc", "/sys", "/dev")
_SCANNED_CHARS = 20_000
_MOST_NAMED = 3
_MAY_LEAD_OUT = re.compile(r"""["'\s>](?:/|\.\./)\w""")
_WRITES_TO_GIT = re.compile(r"""["'!;&] *git +(?:add|commit|mv|rm|stash|tag)\b""")
_PRINTERS = ("echo", "printf", "git")  # whose words are seldom paths to open
_COMMANDS = ("shell", "start", "system", "run", "check_output", "check_call")
_WRITERS = re.compile(r"write\w*|edit|to_\w+|save\w*|mkdir|makedirs|touch|remove|unlink|rmtree")
_NOT_OPENERS = ("get", "post", "put", "patch", "delete", "route", "print", "replace", "startswith")


def named_paths(code: str, folder: str, walls: Walls) -> list[Grant]:
    """Find the grants for the paths outside the walls that a cell's code spells out."""
    grants: dict[Grant, None] = {}
    for git in (f"{top}/.git" for top in walls.listed if _WRITES_TO_GIT.search(code)):
        if os.path.isdir(git) and git not in walls.write:  # the workspace is a subfolder
            grants[Grant("write", git)] = None
    with ignoring(SyntaxError, ValueError, RecursionError, MemoryError):
        for name, is_written in _paths_in(code) if _MAY_LEAD_OUT.search(code) else ():
            if not name.startswith(("/", "../")) or not name.isprintable():
                continue
            path = Path(os.path.realpath(os.path.join(folder, name)))
            if _is_beneath(path, (*walls.write, *_NOT_FILES)):
                continue
            if is_written:
                existing = next(each for each in (path, *path.parents) if os.path.exists(each))
                if existing != existing.parent:
                    grants[Grant("write", str(existing))] = None
            # A folder at the top, such as /home, is more often a URL's path or a prefix.
            elif len(path.parts) > 2 and os.path.exists(path) and not _is_beneath(path, walls.read):
                grants[Grant("read", str(path))] = None
    return list(grants)[:_MOST_NAMED]


def _paths_in(code: str) -> Iterator[tuple[str, bool]]:
    """The texts that a cell may use as paths, each with whether it is to be written."""
    commands = re.findall(r"(?m)^[ \t]*!(.*)", code)
    for node in ast.walk(ast.parse(re.sub(r"(?m)^([ \t]*)[!%].*", r"\1pass", code))):
        match node:
            case ast.Assign(value=ast.Constant(str(text))):
                yield text, False
            case ast.Call(
                ast.Name(name) | ast.Attribute(attr=name), [ast.Constant(str(text)), *rest]
            ):
                given = [*rest, *(keyword.value for keyword in node.keywords)]
                texts = [
                    v.value for v in given if isinstance(v, ast.Constant) and type(v.value) is str
                ]
                if name in _COMMANDS:
                    commands.append(text)
                elif name in ("grep", "find"):
                    yield from ((each, False) for each in texts)
                elif name == "open":
                    yield text, any(re.fullmatch(r"[rbt]?[wax+][bt+]*", mode) for mode in texts)
                elif name not in _NOT_OPENERS:
                    yield text, bool(_WRITERS.fullmatch(name))
    for command in commands:
        with ignoring(ValueError):
            reader = shlex.shlex(command.partition("<<")[0], posix=True, punctuation_chars=True)
            reader.whitespace_split = True
            program = before = ";"
            for word in reader:
                program = word if before in (";", "&&", "||", "|") else program
                if (is_written := before in (">", ">>", "tee")) or program not in _PRINTERS:
                    yield word, is_written
                before = word


def refused_paths(text: str, folder: str, walls: Walls) -> Iterator[Grant]:
    """Find the grants for the paths that `text` says were denied.

    Relative paths start at `folder`.
    """
    for line in _DENIAL_LINE.findall(text[-_SCANNED_CHARS:])[:20]:
        for quoted, bare in _PATH.findall(line):
            if (name := quoted or bare).isprintable():
                path = Path(os.path.realpath(os.path.join(folder, name)))
                if not _is_beneath(path, (*walls.write, *_NOT_FILES)):
                    yield from _grant_for(path, walls)


def notice_of(grant: Grant, *, may_be_written: bool) -> str:
    notice = f"the sandbox refused {grant.action}; the user can allow it with {grant.flag}"
    # The error does not say whether the path was to be read or written.
    is_either = grant.kind == "read" and may_be_written
    return f"{notice}, or writing with --allow-write" if is_either else notice


def _grant_for(path: Path, walls: Walls) -> Iterator[Grant]:
    """Yield the grant that would allow a refused path, if there is one.

    A file that is missing or readable can only have been refused to a writer.
    """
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
