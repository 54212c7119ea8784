"""A cell's error as the model reads it: its own lines, the last message, and the likely cure.

A library's inner frames are long and say nothing that the model can act on, so they are kept
for `recall`.
"""

import os
import re
import sysconfig
import traceback
from collections.abc import Iterator

from addenda.sandbox._worker._hints import hint_for
from addenda.sandbox._worker._policy import Refused

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
_CELL = re.compile(r"<t\d[^>]*>")
_UNDERLINE = re.compile(r"(?m)^(    .*\n)    [ ~^]*[~^]\n")


def describe_error(error: BaseException) -> tuple[str, str]:
    """The short form, and the whole traceback."""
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
