"""Walking the files that git would not ignore, and matching them against globs.

The libraries for this wait for ever on a `.gitignore` that is a pipe, and are slower.
"""

import codecs
import fnmatch
import itertools
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from attrs import frozen

ANY_FOLDER = "(?>(?:.*/(?=.))?)"  # all that comes before the last name in a path
_PIECE = re.compile(r"\*+|\\.|\[[!^]?+.[^]]*\]|.", re.DOTALL)

OnIgnored = Callable[[str], object]  # gets each path that is passed over; a folder's ends in /

_MAX_IGNORE_BYTES = 1 << 20


# Globs as regular expressions, for `find`, `grep` and `.gitignore` files


def matching(files: Iterable[str], root: str, glob: str) -> Iterator[str]:
    """Yield the files that match a glob.

    A glob without a slash is for a file's name, and one with a slash for its path. `!` negates.
    """
    wanted = not glob.startswith("!")
    glob = glob.removeprefix("!").removeprefix(root + "/").removeprefix("./")
    choices = [re.escape(glob)]  # a name may have brackets in it
    for choice in _expand_braces(re.sub(r"(?<=/)\*\*(?=[^/*])", "**/*", glob)):
        choices.append(("" if "/" in choice else ANY_FOLDER) + glob_regex(choice))
    matches, start = re.compile("|".join(choices), re.DOTALL).fullmatch, len(root.rstrip("/")) + 1
    for file in files:
        if bool(matches(file[start:] or file.rpartition("/")[2])) == wanted:
            yield file


def glob_regex(glob: str) -> str:
    """Translate a glob to a regex as git reads it: only `**`, between slashes, crosses folders."""
    *folders, name = glob.split("/")
    runs = [""]  # the folders that stand between the double stars
    for part in folders:
        if part == "**":
            runs.append("")
        else:
            runs[-1] += _name_regex(part) + "/"
    start = _joined(runs, "(?:[^/]*/)")
    return start + (".*[^/]" if name == "**" else "(?=[^/])" + _name_regex(name))


def _name_regex(glob: str) -> str:
    runs = [""]  # what stands between the stars
    for piece in _PIECE.findall(glob):
        if piece.startswith("*"):
            runs.append("")
        elif piece == "?" or (piece.startswith("[") and piece.endswith("]")):
            runs[-1] += "(?!/)" + fnmatch.translate(re.sub(r"^\[\^", "[!", piece))[:-2]
        else:
            runs[-1] += re.escape(piece[-1])
    return _joined(runs, "[^/]")


def _joined(runs: list[str], filler: str) -> str:
    """Join regexes with any number of `filler` between them.

    The groups are atomic, since many would otherwise take exponential time.
    """
    middle = "".join(f"(?>{filler}*?{run})" for run in runs[1:-1])
    return runs[0] + middle + (f"{filler}*{runs[-1]}" if runs[1:] else "")


def _expand_braces(glob: str) -> list[str]:
    parts = re.split(r"\{([^{}]*,[^{}]*)\}", glob)
    choices = [part.split(",") if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(choice) for choice in itertools.islice(itertools.product(*choices), 256)]


# Walking


@frozen
class _Rule:
    """A run of lines that all ignore, or all take back. A folder's path ends in a slash."""

    paths: re.Pattern[str]
    ignores: bool


_Rules = tuple[_Rule, ...]  # the first that matches decides


def walk(top: str, workspace: str, on_ignored: OnIgnored = lambda _: None) -> Iterator[str]:
    """The regular files at or under `top`."""
    if stat.S_ISREG(os.stat(top).st_mode):
        return iter([top])
    found = entries(top, workspace, on_ignored)
    return (entry.path for entry in found if entry.is_file(follow_symlinks=False))


def entries(
    top: str, workspace: str, on_ignored: OnIgnored = lambda _: None
) -> Iterator[os.DirEntry[str]]:
    """All that is under `top`, sorted by path. Links are not followed."""
    rules: _Rules = ()
    for folder in reversed(_ruling_folders(Path(top), Path(workspace))):
        rules = _rules_in(os.path.join(folder, ""), rules)
    pending = [_listing(os.path.join(top, ""), rules, on_ignored)]
    while pending:
        for entry, rules in pending[-1]:
            yield entry
            if entry.is_dir(follow_symlinks=False):
                pending.append(_listing(entry.path + "/", rules, on_ignored))
                break
        else:
            pending.pop()


class IgnoreRules:
    """Says of single paths under `workspace` whether git would ignore them, by today's rules."""

    def __init__(self, workspace: str) -> None:
        outer: _Rules = ()
        for folder in reversed(_ruling_folders(Path(workspace), Path(workspace))):
            outer = _rules_in(os.path.join(folder, ""), outer)
        self._root = os.path.join(workspace, "")
        self._rules = {"": _rules_in(self._root, outer)}

    def ignore(self, path: str, *, is_folder: bool) -> bool:
        """Whether git would ignore `path`, which is relative to the workspace."""
        return _is_ignored(self._root + path + "/" * is_folder, self._of(os.path.dirname(path)))

    def _of(self, folder: str) -> _Rules:
        if folder not in self._rules:
            outer = self._of(os.path.dirname(folder))
            self._rules[folder] = _rules_in(f"{self._root}{folder}/", outer)
        return self._rules[folder]


def _ruling_folders(top: Path, workspace: Path) -> list[Path]:
    """The folders above `top` whose rules apply: in its repository, or else in the workspace."""
    for depth, folder in enumerate([top, *top.parents]):
        if os.path.lexists(folder / ".git"):
            return list(top.parents[:depth])
    return [folder for folder in top.parents if folder.is_relative_to(workspace)]


def _listing(
    folder: str, rules: _Rules, on_ignored: OnIgnored
) -> Iterator[tuple[os.DirEntry[str], _Rules]]:
    try:
        with os.scandir(folder) as scan:
            named = {entry.name: entry for entry in scan}
        if named.pop(".git", None) or ".gitignore" in named:
            rules = _rules_in(folder, rules)
        paths = {
            f"{e.path}/" if e.is_dir(follow_symlinks=False) else e.path: e for e in named.values()
        }
    except OSError:  # one that cannot be read must not hide the rest
        return
    for path in sorted(paths):
        if _is_ignored(path, rules):
            on_ignored(path)
        else:
            yield paths[path], rules


def _is_ignored(path: str, rules: _Rules) -> bool:
    for rule in rules:
        if rule.paths.fullmatch(path):
            return rule.ignores
    return False


def _rules_in(folder: str, outer: _Rules) -> _Rules:
    lines = _lines(folder + ".gitignore")
    if os.path.lexists(folder + ".git"):  # a repository has only its own rules
        lines, outer = _lines(folder + ".git/info/exclude") + lines, ()
    runs = itertools.groupby(reversed(lines), lambda line: not line.startswith("!"))
    return (*(_Rule(_compile(folder, run), ignores) for ignores, run in runs), *outer)


def _compile(folder: str, lines: Iterator[str]) -> re.Pattern[str]:
    names, paths = ["(?!)"], list[str]()
    for line in lines:
        glob = line.removeprefix("!").removesuffix("/")
        regex = glob_regex(glob.removeprefix("/")) + ("/" if line.endswith("/") else "/?")
        (paths if "/" in glob else names).append(regex)
    choices = "|".join([f"{ANY_FOLDER}(?:{'|'.join(names)})", *paths])
    return re.compile(f"{re.escape(folder)}(?:{choices})", re.DOTALL)


def _lines(path: str) -> list[str]:
    try:
        if not stat.S_ISREG(os.lstat(path).st_mode):
            return []
        with open(path, "rb") as file:
            text = os.fsdecode(file.read(_MAX_IGNORE_BYTES).removeprefix(codecs.BOM_UTF8))
    except OSError:
        return []
    lines = (line.rstrip(" ") for line in re.split(r"\r?\n", text))
    # A backslash keeps the space after it.
    return [
        f"{line} " if line.endswith("\\") else line for line in lines if line and line[0] != "#"
    ]
