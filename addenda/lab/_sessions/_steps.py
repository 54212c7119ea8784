"""A session as a list of steps, to filter and to read."""

from attrs import frozen

from addenda import events as ev
from addenda.context._events import Stored
from addenda.context._messages import Place
from addenda.lab._sessions._account import Entry, is_a_failure
from addenda.lab._sessions._history import History


@frozen
class Step:
    """One request with its reply and cells; or a turn's start, a user's own cell or an undo."""

    place: Place
    events: tuple[Stored, ...]
    folded: bool  # a gist has taken its place, so the model no longer sees it
    undone: bool = False
    not_put_back: tuple[
        str, ...
    ] = ()  # of an undo: the files that it left with the agent's changes

    @property
    def cut(self) -> bool:
        """Whether the model was shown only part of a result."""
        return any(isinstance(event, ev.CellEnded) and event.cut for event in self.events)

    @property
    def failed(self) -> bool:
        """Whether a request, a reply, a cell, a tool, a command or the turn went wrong."""
        return any(map(is_a_failure, self.events))

    def _called(self, tool: str) -> bool:
        return any(isinstance(e, ev.ToolStarted) and e.name == tool for e in self.events)

    def _mentions(self, text: str) -> bool:
        return any(text.casefold() in words.casefold() for words in map(_words, self.events))


def steps(
    history: History, *, errors: bool = False, tool: str | None = None, text: str | None = None
) -> list[Step]:
    """The session's steps, or those that failed, called `tool` and mention `text`."""
    groups: dict[Place, list[Entry]] = {}
    place = Place(0)
    for entry in history._account:
        place = entry.place or place  # a break is listed with the step before it
        groups.setdefault(place, []).append(entry)
    found = (
        Step(
            at,
            tuple(event for entry in entries for event in entry.events),
            entries[0].folded_by is not None,
            entries[0].undone,
            entries[0].not_put_back,
        )
        for at, entries in groups.items()
    )
    return [
        step
        for step in found
        if (not errors or step.failed)
        and (tool is None or step._called(tool))
        and (text is None or step._mentions(text))
    ]


def _words(event: Stored) -> str:
    match event:
        case ev.MessageAdded(message):
            return message.text
        case ev.CellStarted(code=words) | ev.ToolStarted(arguments=words) | ev.Warned(words):
            return words
    return ""
