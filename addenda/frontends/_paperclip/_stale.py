"""Keeping the adapter from taking a live session for a stale one.

After a failed run it searches stdout and stderr for a word such as "missing" near "session", and
on a match drops the session and runs the task again. A cell, a model or a server can write those.
"""

import io
import os
import re
import sys
from typing import Any

_GONE = re.compile(rb"unknown|missing|not found|could not find|no such|expired", re.IGNORECASE)
_SESSION = re.compile(rb"session|conversation|resume", re.IGNORECASE)
_WORD_JOINER = "\u2060".encode()


def disguise_json(line: bytes) -> bytes:
    """The same JSON value. The last letter is escaped, since the first may belong to a `\\n`."""
    return _GONE.sub(lambda word: word[0][:-1] + b"\\u%04x" % word[0][-1], line)


def disguise_stderr() -> None:
    """From now on, all that Python prints goes to stderr, and looks the same but cannot match."""
    sys.stdout = sys.stderr = io.TextIOWrapper(
        io.BufferedWriter(_Disguising(2, "w", closefd=False)),
        encoding="utf-8",
        errors="backslashreplace",
        line_buffering=True,
    )


def report_stale(session_id: str) -> None:
    """The one line that is meant to match."""
    os.write(2, f"addenda: unknown session: {ascii(session_id[:128])[1:-1]}\n".encode())


class _Disguising(io.FileIO):
    def write(self, data: Any) -> int:
        text = bytes(data)
        if _SESSION.search(text):
            text = _GONE.sub(lambda word: word[0][:-1] + _WORD_JOINER + word[0][-1:], text)
        while text:
            text = text[super().write(text) :]
        return len(data)
