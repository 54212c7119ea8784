"""A cell's error as the model reads it: its own lines, the last message, and the likely cure.

A library's inner frames are long and say nothing that the model can act on, so they are left out
and kept for `recall`. The cure is a hint under the error, such as the nearest name that does exist.
"""

import builtins
import contextlib
import difflib
import errno
import glob
import itertools
import linecache
import os
import re
import socket
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, TracebackType
from typing import Any

from addenda.sandbox._worker._calls import call_host
from addenda.sandbox._worker._policy import Refused
from addenda.sandbox._worker._showing import columns_of

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
_CELL = re.compile(r"<t\d[^>]*>")
_UNDERLINE = re.compile(r"(?m)^(    .*\n)    [ ~^]*[~^]\n")

_MOST_COMPARED = 5000
_PYTHONS_OWN = frozenset(vars(builtins))
_LISTED_CHARS = 500
_ALIASES = {"pd": "pandas", "np": "numpy", "pl": "polars", "plt": "matplotlib.pyplot"}
_COLUMN_IN_SENTENCE = re.compile(r"""\['([^']+)'|"([^"]+)"|not found: (.+)""")
_LOOKUP = re.compile(r"""(?<![\w.])(\w+)\[["']([^"']*)["']\]""")
_NOT_AWAITABLE = re.compile(r"can't be (?:used in 'await'|awaited)|an awaitable is required")


def describe_error(error: BaseException) -> tuple[str, str]:
    """Describe an error twice: in the short form that the model reads, and as a whole traceback."""
    if isinstance(error, Refused):
        return (refusal := f"Refused, and nothing ran. {error}"), refusal
    try:
        report = traceback.TracebackException.from_exception(error, lookup_lines=False)
        for part in _parts(report):
            _keep_frames(part, [f for f in part.stack if not f.filename.startswith(_OURS)])
        whole = "".join(report.format()).rstrip("\n")
        _shorten(report)
        short = "".join(report.format()).rstrip("\n")
    except Exception:  # an exception can misbehave in any way
        return (unknown := f"{type(error).__name__}, which could not be described"), unknown
    if not isinstance(error, SyntaxError):
        short = _UNDERLINE.sub(r"\1", short)
    return "\n".join(filter(None, [short, hint_for(error, is_models_own)])), whole


def is_models_own(filename: str) -> bool:
    """Whether a frame is in a cell, or in a file that the model could mend."""
    if not os.path.isabs(filename):  # compiled extensions give relative names too
        return bool(_CELL.fullmatch(filename))
    return not filename.startswith((_OURS, _STANDARD_LIBRARY)) and not _INSTALLED.search(filename)


def _shorten(report: traceback.TracebackException) -> None:
    """Drop the frames of libraries, and the errors that a library raised and handled itself."""
    for part in _parts(report):
        _keep_frames(part, [frame for frame in part.stack if is_models_own(frame.filename)])
    for part in _parts(report):
        for link in ("__cause__", "__context__"):
            if (earlier := getattr(part, link)) and not earlier.stack:
                setattr(part, link, None)


def _parts(report: traceback.TracebackException) -> Iterator[traceback.TracebackException]:
    pending = [report]
    for part in pending:
        yield part
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])


def _keep_frames(part: traceback.TracebackException, frames: list[traceback.FrameSummary]) -> None:
    part.stack = traceback.StackSummary.from_list(frames)


# Hints


def hint_for(error: BaseException, is_own: Callable[[str], bool]) -> str | None:
    """A line that points to the error's cure, if one is known.

    `is_own` tells the model's files from libraries'.
    """
    with contextlib.suppress(Exception):  # this looks into objects that may misbehave
        own = [tb for tb in _tracebacks(error) if is_own(tb.tb_frame.f_code.co_filename)]
        if own and (hint := _hint(error, own[-1].tb_frame, own[-1].tb_lineno)):
            return hint[: 2 * _LISTED_CHARS]
    return None


def _hint(error: BaseException, frame: FrameType, line: int) -> str | None:
    match error:
        case NameError(name=str(name)):
            return _for_name(name, frame)
        case ModuleNotFoundError(name=str(name)):
            return _for_module(name, frame)
        case Exception() if hint := _for_connection(error):
            return hint
        case FileNotFoundError():
            return _for_file(os.fsdecode(error.filename or str(error).rpartition(": ")[2]))
        case AttributeError(name=str(name)):
            return _for_attribute(name, error.obj)
        case KeyError() if tool := _tool_that_raised(error):
            return f"The tool {tool} raised this, so check what you gave it."
        case KeyError(args=[key]):
            return _for_key(key, _frame_in_library(error)) or _what_lacks_the_key(frame, line)
        case TypeError() if "string indices" in str(error):
            return _what_lacks_the_key(frame, line)
        case Exception() if type(error).__name__ == "ColumnNotFoundError":  # polars'
            return _for_key(str(error), _frame_in_library(error))
        case TypeError() if _NOT_AWAITABLE.search(str(error)):
            return "If that was a tool, it has run: call tools without await."
    return None


def _for_name(name: str, frame: FrameType) -> str | None:
    if name in frame.f_builtins.get("session", ()):
        return f'It is a key of the dict: write session["{name}"].'
    if name in _ALIASES:
        return f"Write `import {_ALIASES[name]} as {name}` first."
    if name in sys.stdlib_module_names:
        return f"Write `import {name}` first."
    tools = frame.f_builtins.keys() - _PYTHONS_OWN
    return _did_you_mean(name, [*frame.f_locals, *frame.f_globals, *tools], cutoff=0.7)


def _for_module(name: str, frame: FrameType) -> str:
    if name in frame.f_builtins:
        return f"`{name}` needs no import: it is already defined."
    session = frame.f_builtins.get("session", {})
    root, access = (session.get("workspace") or {}).get("root"), session.get("access", {})
    if glob.glob(f"{glob.escape(root or '')}/.venv/lib/*/site-packages/{glob.escape(name)}*"):
        return "It is in .venv, which has another Python than cells do. Run its code with shell."
    if "shell" in frame.f_builtins and any(map(access.get, ("network", "hosts", "asks_for_more"))):
        return "It is not installed. `%pip install` can add it."
    return "It is not installed. Use the standard library, or a package that is."


def _for_connection(error: BaseException) -> str | None:
    """The hint for a failed connection that bypassed the proxy, which reports its own refusals."""
    causes = [error]
    while len(causes) < 10 and (cause := causes[-1].__cause__ or causes[-1].__context__):
        causes.append(cause)
    failed = next((c for c in causes if isinstance(c, OSError) and _is_unreachable(c)), None)
    access = vars(builtins).get("session", {}).get("access", {})
    if not failed or access.get("network") is not False:
        return None
    scopes = [entry.tb_frame.f_locals for entry in _tracebacks(failed)]
    named = [f"{s['host']}:{s['port']}" for s in scopes if "host" in s and "port" in s]
    host = named[-1].replace("localhost:", "127.0.0.1:") if named else "HOST:PORT"
    if isinstance(failed, ConnectionRefusedError):
        return (
            "Nothing listens there on the sandbox's own loopback. If the server is the user's, "
            f"they can allow it with --allow-host {host}."
        )
    return (
        f"The sandbox has no route there. The user can allow it with --allow-host {host}, for "
        "clients that use HTTPS_PROXY, or with --allow-net."
    )


def _is_unreachable(error: OSError) -> bool:
    if error.errno == errno.EPERM:  # where the sandbox has no network of its own
        return any(tb.tb_frame.f_code.co_name == "create_connection" for tb in _tracebacks(error))
    unrouted = error.errno in (errno.ENETUNREACH, errno.ECONNREFUSED)
    return unrouted or isinstance(error, socket.gaierror)


def _for_file(path: str) -> str | None:
    folder, name = os.path.split(path)
    below = itertools.islice(_files_below(), _MOST_COMPARED)
    if elsewhere := next((file for file in below if os.path.basename(file) == name), None):
        return f"Did you mean {elsewhere!r}?"
    while folder and not os.path.isdir(folder):
        folder, name = os.path.split(folder)
    present = sorted(entry for entry in os.listdir(folder or ".") if not entry.startswith("."))
    nearest = _nearest(name, present, cutoff=0.6)
    if nearest:
        return f"Did you mean {os.path.join(folder, nearest)!r}?"
    return f"{folder or 'The working folder'} holds: {_listed(present) or 'nothing'}."


def _files_below() -> Iterable[str]:
    for folder, folders, files in os.walk("."):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "node_modules")))
        yield os.path.relpath(folder)  # so that empty folders count toward the bound
        yield from (os.path.relpath(os.path.join(folder, name)) for name in sorted(files))


def _for_attribute(name: str, owner: object) -> str | None:
    if isinstance(owner, dict):
        return f"It is a dict, with the keys {_listed(owner)}." if owner else None
    public = [attribute for attribute in dir(owner) if not attribute.startswith("_")]
    if (columns := columns_of(owner)) is not None and not _nearest(name, public, cutoff=0.9):
        return _for_key(name, owner) if _nearest(name, columns, cutoff=0.5) else None
    return _did_you_mean(name, public, cutoff=0.8)


def _for_key(key: object, owner: object) -> str | None:
    """The hint for a column that a data frame lacks."""
    if not (columns := columns_of(owner)):
        return None
    if holders := _columns_holding(owner, key):
        advice = f"select its rows with df[df[{holders[0]!r}] == {key!r}]"
        return f"{key!r} is a value, not a label: {advice}. The columns are {_listed(columns)}."
    if len(columns) == 1 and (mark := re.search(r"[,;|\t]", str(columns[0]))):
        return f"It has one column, {columns[0]!r}: read the file with {mark[0]!r} as separator."
    named = _COLUMN_IN_SENTENCE.search(str(key))
    wanted = next(filter(None, named.groups())) if named else str(key)
    suggestion = _did_you_mean(wanted, columns, cutoff=0.6)
    return f"{suggestion or ''} The columns are {_listed(columns)}.".lstrip()


def _what_lacks_the_key(frame: FrameType, line: int) -> str | None:
    """Say what `row` is, if the failing line has a lookup like `row["id"]` that cannot work."""
    source = linecache.getline(frame.f_code.co_filename, line)
    for name, key in _LOOKUP.findall(source[:_MOST_COMPARED]):
        value = frame.f_locals.get(name, frame.f_globals.get(name))
        if isinstance(value, dict) and value and key not in value:
            return f"`{name}` has the keys {_listed(value)}."
        if isinstance(value, str):
            key = repr(value[:60])
            return f"`{name}` is the text {key}. If that is a dict's key, its value is at [{key}]."
    return None


def _columns_holding(frame: Any, key: object) -> list[object]:
    """The columns of a pandas frame that have `key` among their first values."""
    if not hasattr(frame, "iloc"):
        return []
    return list(frame.columns[frame.head(_MOST_COMPARED).isin([key]).any()])


def _did_you_mean(name: str, present: Iterable[object], cutoff: float) -> str | None:
    nearest = _nearest(name, present, cutoff)
    return None if nearest is None else f"Did you mean {nearest!r}?"


def _nearest(name: str, present: Iterable[Any], cutoff: float) -> Any:
    """The item of `present` that is closest to `name`, ignoring case.

    If none is close, one that has `name` as one of its words will do.
    """
    wanted = name[:200].casefold()
    folded = {str(key)[:200].casefold(): key for key in itertools.islice(present, _MOST_COMPARED)}
    close = difflib.get_close_matches(wanted, folded, 1, cutoff)
    close = close or [text for text in folded if wanted in re.split(r"[\W_]+", text)]
    return folded[close[0]] if close else None


def _listed(names: Iterable[object]) -> str:
    text = ", ".join(repr(name)[:100] for name in itertools.islice(names, _LISTED_CHARS))
    return (
        text if len(text) <= _LISTED_CHARS else f"{text[:_LISTED_CHARS].rpartition(', ')[0]}, ..."
    )


def _tracebacks(error: BaseException) -> Iterable[TracebackType]:
    entry = error.__traceback__
    while entry:
        yield entry
        entry = entry.tb_next


def _tool_that_raised(error: BaseException) -> str | None:
    *_, last = _tracebacks(error)
    return last.tb_frame.f_locals["name"] if last.tb_frame.f_code is call_host.__code__ else None


def _frame_in_library(error: BaseException) -> object:
    """The data frame whose method raised `error`."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if columns_of(owner) is None and type(owner).__module__.startswith("pandas."):
            owner = getattr(owner, "obj", None)  # where `loc` and groups keep their frame
        if columns_of(owner) is not None:
            return owner
    return None
