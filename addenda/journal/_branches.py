"""A journal's steps as a tree. An undo deletes nothing: it starts a branch from an earlier step."""

from collections.abc import Sequence

from addenda import events as ev
from addenda.context._api import Place
from addenda.journal._lines import Record


def starts(records: Sequence[Record]) -> dict[Place, int]:
    """Where each turn, step and undo begins, as the index of its first record."""
    found: dict[Place, int] = {}
    for index, record in enumerate(records):
        match record.event:
            case ev.TurnStarted(turn):
                found.setdefault(Place(turn), index)
            case ev.RequestSent(place) | ev.Undone(place):
                found.setdefault(place, index)
    return found


def standing(records: Sequence[Record]) -> list[Record]:
    """The records of the branch that the session is on: all but what has been undone."""
    begins, branch, index = starts(records), [], len(records) - 1
    while index >= 0:
        branch.append(record := records[index])
        if isinstance(record.event, ev.Undone):
            index = min(begins.get(record.event.step, index), index)
        index -= 1
    return branch[::-1]
