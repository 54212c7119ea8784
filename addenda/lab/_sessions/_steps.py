"""A session as a list of steps, to filter and to read."""

import collections

from attrs import frozen

from addenda import events as ev
from addenda._util.log import ignoring
from addenda.context._events import Stored
from addenda.context._messages import Place, Span
from addenda.errors import StateError
from addenda.journal._snapshots import standing, starts
from addenda.lab._sessions._history import History
from addenda.renderers._dialects._statements import read_literal


@frozen
class Step:
    """One request with its reply and cells. Step 0 of a turn is the turn's start instead."""

    place: Place
    events: tuple[Stored, ...]
    folded: bool  # a gist has taken its place, so the model no longer sees it
    undone: bool = False

    @property
    def cut(self) -> bool:
        """Whether the model was shown only part of a result."""
        return any(isinstance(event, ev.CellEnded) and event.cut for event in self.events)

    @property
    def failed(self) -> bool:
        """Whether a request, a reply, a cell, a tool, a command or the turn went wrong."""
        return any(
            isinstance(event, ev.ReplyRejected | ev.RequestRetried | ev.RequestFailed)
            or (isinstance(event, ev.CellEnded) and event.status != "ok")
            or (isinstance(event, ev.ToolEnded | ev.TurnEnded) and event.error)
            or _is_a_failed_command(event)
            for event in self.events
        )

    def _called(self, tool: str) -> bool:
        return any(isinstance(e, ev.ToolStarted) and e.name == tool for e in self.events)

    def _mentions(self, text: str) -> bool:
        return any(text.casefold() in words.casefold() for words in map(_words, self.events))


def steps(
    history: History, *, errors: bool = False, tool: str | None = None, text: str | None = None
) -> list[Step]:
    """The session's steps, or those that failed, called `tool` and mention `text`."""
    groups: dict[Place, list[Stored]] = collections.defaultdict(list)
    place = Place(0)
    gists: list[Span] = []
    for event in history.events:
        match event:
            case ev.TurnStarted(turn):
                place = Place(turn)
            case ev.RequestSent():
                place = event.place
            case ev.Folded(message=gist) | ev.MessageAdded(gist) if gist.kind == "gist":
                span = Span.of(gist)
                gists = [*(older for older in gists if not span.covers(older)), span]
        groups[place].append(event)
    stands = starts(standing(history.records))
    found = (
        Step(
            at,
            tuple(events),
            any(span.covers(Span(at, at)) for span in gists),
            at != Place(0) and at not in stands,
        )
        for at, events in groups.items()
    )
    return [
        step
        for step in found
        if (not errors or step.failed)
        and (tool is None or step._called(tool))
        and (text is None or step._mentions(text))
    ]


def _is_a_failed_command(event: Stored) -> bool:
    if isinstance(event, ev.ToolEnded) and event.name == "shell" and event.result:
        with ignoring(StateError):
            return (
                isinstance(ran := read_literal(event.result), dict) and ran.get("exit_code", 0) != 0
            )
    return False


def _words(event: Stored) -> str:
    match event:
        case ev.MessageAdded(message):
            return message.text
        case ev.CellStarted(code=words) | ev.ToolStarted(arguments=words) | ev.Warned(words):
            return words
    return ""
