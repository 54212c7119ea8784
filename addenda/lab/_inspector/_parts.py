"""What the page says about each event."""

import itertools
import textwrap
from collections.abc import Iterator
from typing import Literal

from attrs import evolve, frozen

from addenda import events as ev
from addenda.context._api import Image, Message, Stored, worth_showing
from addenda.errors import JournalError
from addenda.journal._api import Contents
from addenda.lab._sessions import History, child_of, own_events
from addenda.renderers._api import (
    NEWEST_DIALECT,
    cut_text,
    render_file_diffs,
    render_usage,
    sound_fence,
)

_TOOL_CHARS = 2000  # the model read only what the cell showed
_DIFF_CHARS, _MOST_DIFFS = 10_000, 30
_CHANGED_BY = {
    "agent": "changed by the agent",
    "user": "changed by the user",
    "unknown": "changed by the user, a job or an interrupted cell",
    "undo": "put back",
}


@frozen
class Part:
    """A "note" is one line. A "detail" or "child" is closed at first. An "image" has a `url`."""

    kind: Literal[
        "user", "prose", "code", "result", "delta", "note", "detail", "image", "diff", "child"
    ]
    label: str
    text: str
    tone: Literal["", "error", "warning"] = ""
    aside: str = ""
    url: str = ""


def add_parts(parts: list[Part], event: Stored) -> None:
    """Add what `event` shows to the parts that came before it."""
    if isinstance(event, ev.CellStarted) and parts and parts[-1].label == "Model":
        parts[-1:] = _without_cell(parts[-1], event.code)
    parts += _words(event)
    if isinstance(event, ev.TurnStarted | ev.CellEnded):
        parts += map(_picture, event.images)


def _without_cell(said: Part, code: str) -> list[Part]:
    """The model's words without the fence that ran, which is shown as the cell."""
    fence = sound_fence(said.text)
    if not fence or fence.code != code:
        return [said]
    words = (said.text[: fence.start] + said.text[fence.end :]).strip()
    return [evolve(said, text=words)] if words else []


def files_part(event: ev.FilesChanged, contents: Contents) -> Iterator[Part]:
    diffs = render_file_diffs(event.changes, contents.of)
    if shown := [cut_text(diff, _DIFF_CHARS) for diff in itertools.islice(diffs, _MOST_DIFFS)]:
        more = len(worth_showing(event.changes)) - len(shown)
        text = "\n".join([*shown, f"and {more:,} more"] if more else shown)
        yield Part("diff", "Files", text, aside=_CHANGED_BY[event.by])


def child_part(parent: History, ended: ev.ChildEnded) -> Part:
    """A child's task, cells and answer, with its own children's indented under them."""
    aside = f"{ended.stop_reason}; {render_usage(ended.usage)}"
    tone: Literal["", "warning"] = "" if ended.stop_reason == "answered" else "warning"
    if not (child := child_of(parent, ended.id)):
        return Part("child", f"Child {ended.id}", "Its journal is not here.", tone, aside)
    parts: list[Part] = []
    for event in own_events(child):
        if isinstance(event, ev.ChildEnded):
            parts.append(child_part(child, event))
        else:
            add_parts(parts, event)
    lines = [
        f"{part.label}:\n{textwrap.indent(_cut(part.text), '    ')}"
        for part in parts
        if part.kind in ("user", "prose", "code", "result", "child")
    ]
    return Part("child", f"Child {ended.id}", "\n".join(lines), tone, aside)


def _picture(image: Image) -> Part:
    try:
        return Part("image", "Image", str(image), url=image.url)
    except JournalError as error:
        return Part("note", "Image", str(error), "warning")


def _words(event: Stored) -> Iterator[Part]:
    match event:
        case ev.TurnStarted(_, text, by=by):
            yield Part("user", by.capitalize(), text)
        case ev.MessageAdded(message) | ev.Folded(message=message):
            yield from _message(message)
        case ev.PromptFrozen(system):
            yield Part("detail", "System text", system.text)
        case ev.ReplyReceived(_, reply, _, miss):
            if miss:
                lost = f"{miss.tokens:,} tokens were not served: {miss.cause}"
                yield Part("note", "Cache miss", lost, "warning")
            if reply.reasoning:
                yield Part("detail", "Reasoning", reply.reasoning)
        case ev.CellStarted(place, code):
            yield Part("code", "Cell" if place.cell == 1 else f"Cell {place.cell}", code)
        case ev.ToolStarted(name=name, arguments=arguments):
            yield Part("detail", f"Called {name}", _cut(arguments))
        case ev.ToolEnded(name=name, error=str(error)):
            yield Part("detail", f"{name} raised", _cut(error), "warning")
        case ev.CellEnded(_, result, "ok", seconds):
            yield Part("result", "Result", result, aside=_duration(seconds))
        case ev.CellEnded(_, result, status, seconds):
            yield Part("result", status.capitalize(), result, "error", _duration(seconds))
        case ev.Rebased(sections=[*_, (_, section)]):
            delta = NEWEST_DIALECT.split_section(section)[0]
            yield Part("delta", "Net delta", delta, aside="in place of the earlier deltas")
        case ev.Mended(message=Message() as message):
            yield Part("detail", f"{message.place}, as it is sent from now on", message.text)
        case ev.Completed(reply=reply, kept_warm=True):
            yield Part("note", "Cache renewed", render_usage(reply.usage))
        case ev.Completed(_, prompt, reply, seconds):
            exchange = f"{_cut(prompt)}\n\n→ {_cut(reply.text)}"
            yield Part("detail", "Side call to the model", exchange, aside=_duration(seconds))
        case _ if note := _note(event):
            yield note


def _message(message: Message) -> Iterator[Part]:
    if message.role == "assistant":
        if message.text:
            yield Part("prose", "Model", message.text)
        return
    delta, body = NEWEST_DIALECT.split_section(message.text)
    if message.kind == "gist":
        yield Part("prose", "Gist", body, aside=f"for {message.place} to {message.until}")
    elif body and message.kind in ("notice", "aside"):
        yield Part("prose", "Host" if message.kind == "notice" else "Added message", body)
    if delta and message.kind == "gist":
        yield Part("delta", "Net delta", delta, aside="in place of the folded steps")
    elif delta:
        yield Part("delta", "Delta", delta, aside="appended to the prompt")


def _note(event: Stored) -> Part | None:
    match event:
        case ev.SessionStarted(id=name, version=version):
            return Part("note", "Session", f"{name}, recorded by addenda {version}")
        case ev.Routed(route):
            return Part("note", "Model", f"{route.provider}:{route.model}")
        case ev.BreakDeclared(cause, tokens, reason):
            lost = f"{cause}: a cache can no longer serve {tokens:,} tokens"
            return Part("note", "Declared break", f"{lost}; {reason}" if reason else lost)
        case ev.Decided(_, action, reason) if action != "continue":
            return Part("note", "Policy", f"{action}: {reason}")
        case ev.HandedOff(to, reason):
            return Part("note", "Handed off", f"to {to}: {reason}")
        case ev.Forked(source, at):
            return Part("note", "Forked", f"from {source}, at {at}")
        case ev.RequestRetried(error=error, wait=wait):
            return Part("note", "Retried", f"after {_duration(wait)}: {error}", "warning")
        case ev.RequestFailed(error=error):
            return Part("note", "Request failed", error, "error")
        case ev.ReplyRejected(_, reason):
            return Part("note", "Reply rejected", reason, "error")
        case ev.PermissionDecided(_, key, allowed):
            return Part("note", "Allowed", key) if allowed else Part("note", "Denied", key, "error")
        case ev.CallDeferred(request_id, action=action):
            return Part("note", "Waits", f"{request_id}: {_cut(action)}", "warning")
        case ev.CallDecided(request_id, allowed, reason):
            return Part(
                "note", "Allowed" if allowed else "Denied", f"{request_id} {reason}".strip()
            )
        case ev.Undone(step=step, is_redo=is_redo):
            return Part("note", "Redo" if is_redo else "Undo", f"back to before {step}")
        case ev.Warned(text):
            return Part("note", "Warning", text, "warning")
        case ev.Said(text):
            return Part("note", "Said", text)
        case ev.TurnEnded(stop_reason=reason, error=error) if reason not in ("answered", "waiting"):
            return Part("note", "Turn stopped", f"{reason}: {error}" if error else reason, "error")
    return None


def _cut(text: str) -> str:
    left = len(text) - _TOOL_CHARS
    return f"{text[:_TOOL_CHARS]}… [{left:,} more characters]" if left > 0 else text


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"
