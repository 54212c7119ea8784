"""Reading a journal of format 1, which kept some facts only as part of the text that was sent.

This is the one place where a fact is recovered from our own wording. The words below are those
that format 1 was written with, so they stay as they are when the prompt's wording changes.
"""

import re

from attrs import evolve

from addenda import events as ev
from addenda._util.log import ignoring
from addenda._util.syntax import parse_literal
from addenda.context._data._plain import to_plain
from addenda.context._events import Stored
from addenda.context._messages import Message, Place, System
from addenda.renderers._literals import literal

_ABOUT_SECTIONS = re.compile(r"It is shown once, below\..*?Never write one yourself\.", re.DOTALL)
_CUT_NEAR = 500_000  # a result was cut to fit a million characters
_CUT_MARK = re.compile(r'[\d,]+ more (?:items"|keys"|characters \.\.\.)')
# Only an exception's own name was kept. These are the usual ones that are not built in.
_BASES = {"JSONDecodeError": ["ValueError"], "ValidationError": ["ValueError"]}


class Upgrader:
    """Gives the events of one journal their missing fields. It must see them in order."""

    def __init__(self) -> None:
        self._models_cells: set[Place] = set()  # the last reply's cells that lack a result

    def upgrade(self, event: Stored) -> Stored:
        match event:
            case ev.PromptFrozen(system) | ev.Folded(system=System() as system):
                found = _ABOUT_SECTIONS.search(system.anchor)
                return evolve(
                    event, system=evolve(system, about_sections=found[0] if found else "")
                )
            case ev.MessageQueued(text) if text.startswith("[The host called"):
                return evolve(event, source="host")
            case ev.MessageAdded(Message("assistant", place, calls=calls)):
                numbers = range(1, max(len(calls), 1) + 1)
                self._models_cells = {evolve(place, cell=number) for number in numbers}
            case ev.MessageAdded(message):
                self._models_cells.discard(message.place)
            case ev.TurnEnded():
                self._models_cells = set()
            case ev.CellStarted(place) if place not in self._models_cells:
                return evolve(event, by="user")
            case ev.CellEnded(place, result):
                return evolve(event, cut=f'recall("{place}"' in result)
            case ev.ToolEnded(error=str(error)):
                name, _, text = error.partition(": ")
                argument = text
                if name == "KeyError":  # whose text is the key's repr
                    with ignoring(ValueError, SyntaxError, RecursionError, MemoryError):
                        argument = to_plain(parse_literal(text))
                return evolve(
                    event,
                    ran=name != "PermissionError",
                    error_classes=(name, *_BASES.get(name, [name]), "Exception"),
                    error_arguments=literal([argument]),
                )
            case ev.ToolEnded(result=str(result)) if len(result) > _CUT_NEAR:
                return evolve(event, outlined=bool(_CUT_MARK.search(result)))
        return event
