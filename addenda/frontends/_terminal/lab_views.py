"""How the lab's findings look on a terminal, and as JSON."""

import difflib
import json
import math
import sys
from collections.abc import Iterable
from typing import Any

import attrs
from rich.console import Console
from rich.text import Text

from addenda import lab
from addenda.context._data._plain import Data
from addenda.context._events import Stored
from addenda.context._messages import Place, Prompt
from addenda.context._state import Extend, Replace
from addenda.events import ChildStarted
from addenda.frontends._terminal.output import as_diff, make_console, python, styled, write_out
from addenda.frontends._terminal.progress import Progress
from addenda.journal._format import JOURNAL
from addenda.lab import Difference, Edit, History, Replayed, Step
from addenda.lab._sessions import child_of, request_place
from addenda.renderers._dialects._edits import text_edits
from addenda.renderers._for_people import render_prompt
from addenda.renderers._literals import laid_out, literal
from addenda.renderers._values import cut_text, render_data


def at(history: History, step: str | None, steps: list[Step]) -> list[Step]:
    if step is None:
        return steps
    history.prompt(step)  # refuses a step that there is not
    wanted = request_place(history, step) if step in ("start", "end") else Place.parse(step)
    return [s for s in steps if s.place.turn == wanted.turn and wanted.step in (0, s.place.step)]


def show_steps(history: History, steps: list[Step], *, as_json: bool) -> None:
    if as_json:
        marks = (
            {
                "step": str(s.place),
                "folded": s.folded,
                "cut": s.cut,
                "failed": s.failed,
                "undone": s.undone,
                "not_put_back": s.not_put_back,
            }
            for s in steps
        )
        events = ([JOURNAL.fields(event) for event in step.events] for step in steps)
        write_json([mark | {"events": them} for mark, them in zip(marks, events, strict=True)])
        return
    _print_steps(history, steps, make_console())
    if not steps:
        make_console(stderr=True).print("no step matches")


def _print_steps(history: History, steps: list[Step], console: Console, margin: str = "") -> None:
    show = Progress(console, whole=True, most_calls=200, stored=True, margin=margin)
    for step in steps:
        for event in step.events:
            show(event)
            if isinstance(event, ChildStarted) and (child := child_of(history, event.id)):
                # Its start has only what it took over from its parent.
                _print_steps(child, lab.steps(child)[1:], console, f"{margin}  │ ")
        marks = {
            f"did not put back {', '.join(step.not_put_back)}": step.not_put_back,
            "was later undone": step.undone,
            "was cut: the model saw only the above": step.cut,
            "was later folded out of the model's sight": step.folded,
        }
        for words in filter(marks.get, marks):
            show.lines("  ≡ ", styled(f"{step.place} {words}", "blue"))


def show_file_diff(history: History, before: str, after: str, *, as_json: bool) -> None:
    if as_json:
        write_json([{"path": c.path, "kind": c.kind} for c in history.files(before, after)])
        return
    if text := history.file_diff(before, after):
        make_console().print(as_diff(text))
    else:
        make_console(stderr=True).print("no files changed")


def show_events(events: Iterable[Stored]) -> None:
    show = Progress(make_console(), whole=True, stored=True)
    for event in events:
        show(event)


def show_dict(state: Data, *, as_json: bool) -> None:
    write_json(state) if as_json else make_console().print(python(f"session = {laid_out(state)}"))


def show_prompt(prompt: Prompt, *, as_json: bool) -> None:
    write_json(prompt) if as_json else write_out(render_prompt(prompt))


def show_request(history: History, step: str) -> None:
    body = history.request(step)
    if body is None:  # no wire: the prompt itself is what the model was handed
        write_json(history.prompt(str(request_place(history, step))))
    elif sys.stdout.isatty():
        write_json(json.loads(body))
    else:
        sys.stdout.buffer.write(body)


def show_differences(found: list[Difference], *, values: bool, as_json: bool) -> None:
    if as_json:
        write_json(found)
        return
    console = make_console()
    for difference in found:
        console.print(_side_by_side(difference) if values else python(difference.statement))
    if not found:
        make_console(stderr=True).print("no differences")


def show_edits(edits: list[Edit], *, as_json: bool) -> None:
    if as_json:
        write_json(edits)
        return
    console, asked, last = make_console(), None, None
    for edit in edits:
        whole = styled(render_data(edit.value, 200) if edit.present else "(removed)")
        value, last = _as_edits(last, edit.value, 200) or whole, edit.value
        console.print(
            Text.assemble((f"{edit.place:10} ", "bold"), (f"{edit.who:12}", "cyan"), value)
        )
        causes = [(">", python(line)) for line in cut_text(edit.code or "", 400).splitlines()]
        if edit.calls:
            causes.append(("after", python(_one_line("; ".join(edit.calls)))))
        if edit.asked and edit.asked != asked:
            causes.append(("asked", styled(_one_line(asked := edit.asked))))
        for label, words in causes:
            console.print(Text.assemble((f"{'':11}{label} ", "dim"), words))


def show_replay(cells: Iterable[Replayed], *, as_json: bool) -> bool:
    """Show the cells whose results differ in a replay. Return whether all were the same."""
    console, seen = make_console(), []
    for cell in cells:
        seen.append(cell)
        if not cell.same and not as_json:
            console.print(styled(f"{cell.place} differs", "bold"), python(cell.code), sep="\n")
            lines = difflib.unified_diff(
                cell.recorded.splitlines(), cell.replayed.splitlines(), "then", "now", lineterm=""
            )
            for line in (*lines, *(f"+{line}" for line in cell.memory_delta.splitlines())):
                console.print(styled(line, {"-": "red", "+": "green"}.get(line[:1], "dim")))
    same = sum(cell.same for cell in seen)
    if as_json:
        write_json([attrs.asdict(cell) | {"same": cell.same} for cell in seen])
    else:
        write_out(f"{same} of {len(seen)} cells gave the same result")
    return same == len(seen)


def write_json(value: object) -> None:
    write_out(json.dumps(_for_json(value), indent=1))


def _for_json(value: Any) -> Any:
    """Convert a value to JSON's types.

    A number that JSON cannot hold becomes its Python literal, as a string.
    """
    if isinstance(value, Place):
        return str(value)
    if attrs.has(type(value)):
        value = attrs.asdict(value, recurse=False, filter=lambda field, _: field.name[0] != "_")
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_for_json(item) for item in value]
    huge = isinstance(value, int) and value.bit_length() > 2000
    return (
        literal(value) if huge or (isinstance(value, float) and not math.isfinite(value)) else value
    )


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 200 else f"{line[:199]}…"


def _as_edits(old: object, new: object, chars: int) -> Text:
    """Show each changed passage of a long string, cut to `chars`. Other changes give no text."""
    passages = []
    for change in text_edits(old, new):
        if isinstance(change, Replace):
            was, now = (render_data(text, chars) for text in (change.old, change.new))
            passages.append(Text.assemble(styled(was, "red"), " -> ", styled(now, "green")))
        elif isinstance(change, Extend):
            passages.append(Text.assemble("+= ", styled(render_data(change.value, chars), "green")))
    return Text("; ").join(passages)


def _side_by_side(difference: Difference) -> Text:
    if edits := _as_edits(difference.old, difference.new, sys.maxsize):
        return Text.assemble(styled(difference.path, "bold"), ": ", edits)
    old = styled("(absent)" if difference.kind == "added" else literal(difference.old), "red")
    new = styled("(absent)" if difference.kind == "removed" else literal(difference.new), "green")
    return Text.assemble(styled(difference.path, "bold"), ": ", old, " -> ", new)
