"""Globs as regular expressions, for `find`, `grep` and `.gitignore` files."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator

ANY_FOLDER = "(?>(?:.*/(?=.))?)"  # all that comes before the last name in a path
_PIECE = re.compile(r"\*+|\\.|\[[!^]?+.[^]]*\]|.", re.DOTALL)


def matching(files: Iterable[str], root: str, glob: str) -> Iterator[str]:
    """A glob without a slash is for a file's name, one with a slash for its path. `!` negates."""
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
    """As git reads it: only `**`, between slashes, crosses folders."""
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
    """With any number of `filler` between them. Atomic, or many would take exponential time."""
    middle = "".join(f"(?>{filler}*?{run})" for run in runs[1:-1])
    return runs[0] + middle + (f"{filler}*{runs[-1]}" if runs[1:] else "")


def _expand_braces(glob: str) -> list[str]:
    parts = re.split(r"\{([^{}]*,[^{}]*)\}", glob)
    choices = [part.split(",") if index % 2 else [part] for index, part in enumerate(parts)]
    return ["".join(choice) for choice in itertools.islice(itertools.product(*choices), 256)]
