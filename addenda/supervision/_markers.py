"""The line with which an agent says where its goal stands."""

import re
from typing import Literal, cast

from attrs import frozen

MarkerStatus = Literal["completed", "failed", "blocked", "waiting", "phase"]

HOW_TO_MARK = """\
You will be asked to go on until your reply ends with a line `GOAL_STATUS: WORD - one sentence`, \
where WORD is one of:
- completed: the whole goal is achieved, and you have checked it
- failed: it cannot be achieved
- blocked: something that you cannot change is in the way
- waiting: you need an answer from the user, or for something to happen
- phase: one phase is finished and more remains; a fresh session will take the next
Write no such line while you are in the middle of the work."""

# Models wrap it in Markdown, and vary its case and punctuation.
_MARKER = re.compile(
    r"[\s*_`#\[-]*goal(?:\\?_| )status[*_`]*:[\s*_`]*"
    r"(completed?|failed|blocked|waiting|phase)(?:[ _]boundary)?(?![^\W_]|\s*[|/])(.*)",
    re.IGNORECASE,
)
_FENCE = re.compile(r"\s*(```|~~~)[^`]*")


@frozen
class Marker:
    """What an agent said of its goal at the end of a reply."""

    status: MarkerStatus
    reason: str


def find_marker(reply: str) -> Marker | None:
    """The last one that starts a line. In a code block, only if that is all of the last block."""
    lines = [line for line in reply.split("\n") if line.strip()]
    found, fenced, previous = None, False, ""
    for number, line in enumerate(lines, start=1):
        alone = number == len(lines) - 1 and _FENCE.fullmatch(previous)
        if _FENCE.fullmatch(line):
            fenced = not fenced
        elif not fenced or alone:
            found = _MARKER.match(line) or found
        previous = line
    if not found:
        return None
    word = found[1].lower()
    status = cast(MarkerStatus, "completed" if word == "complete" else word)
    return Marker(status, found[2].lstrip(" *_`]:.,-\u2013\u2014").rstrip(" *\r")[:1000])


def without_markers(reply: str) -> str:
    """For quoting to a later session, which must not take an old status for its own."""
    return "\n".join(line for line in reply.split("\n") if not _MARKER.match(line)).strip()
