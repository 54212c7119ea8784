"""How the lab's findings look on a terminal."""

import json
import sys
from typing import Any

import attrs
from rich.text import Text

from addenda.context._events import MessageAdded, Stored, TurnEnded, TurnStarted
from addenda.context._messages import Place
from addenda.frontends._progress import Progress
from addenda.frontends._terminal import make_console, python, styled, write_out
from addenda.lab import Difference, History
from addenda.renderers._literals import literal, shorter_than
from addenda.renderers._prompt_text import render_prompt


def show_transcript(history: History, step: str | None) -> None:
    events = history.events
    if step:
        history.prompt(step)  # refuses a step that there is not
        wanted = history.request_place(step) if step in ("start", "end") else Place.parse(step)
        events = [event for event in events if _within(event, wanted)]
    show = Progress(make_console(), whole=True)
    for event in events:
        show(event)


def show_dict(history: History, step: str) -> None:
    make_console().print(python(f"session = {_laid_out(history.state(step), '')}"))


def show_prompt(history: History, step: str) -> None:
    write_out(render_prompt(history.prompt(step)))


def show_request(history: History, step: str) -> None:
    body = history.request(step)
    if body is None:  # no wire: the prompt itself is what the model was handed
        prompt = history.prompt(str(history.request_place(step)))
        fields = attrs.asdict(prompt, filter=lambda field, _: field.name != "place")
        write_out(json.dumps(fields, ensure_ascii=False, indent=2))
    elif sys.stdout.isatty():
        write_out(json.dumps(json.loads(body), ensure_ascii=False, indent=2))
    else:
        sys.stdout.buffer.write(body)


def show_differences(found: list[Difference], *, values: bool) -> None:
    console = make_console()
    for difference in found:
        console.print(_side_by_side(difference) if values else python(difference.statement))
    if not found:
        make_console(stderr=True).print("no differences")


def _side_by_side(difference: Difference) -> Text:
    old = styled("(absent)" if difference.kind == "added" else literal(difference.old), "red")
    new = styled("(absent)" if difference.kind == "removed" else literal(difference.new), "green")
    return Text.assemble(styled(difference.path, "bold"), ": ", old, " -> ", new)


def _within(event: Stored, wanted: Place) -> bool:
    if isinstance(event, TurnStarted | TurnEnded):
        steps = event.steps if isinstance(event, TurnEnded) else 0
        place: Place | None = Place(event.turn, steps)
    else:
        place = getattr(event.message if isinstance(event, MessageAdded) else event, "place", None)
    return place is not None and place.turn == wanted.turn and wanted.step in (0, place.step)


def _laid_out(value: Any, indent: str) -> str:
    if not isinstance(value, dict | list) or not value or shorter_than(value, 76 - len(indent)):
        return literal(value)
    inner = indent + "    "
    if isinstance(value, list):
        return "[\n" + "".join(f"{inner}{_laid_out(v, inner)},\n" for v in value) + indent + "]"
    items = (f"{inner}{literal(key)}: {_laid_out(v, inner)},\n" for key, v in value.items())
    return "{\n" + "".join(items) + indent + "}"
