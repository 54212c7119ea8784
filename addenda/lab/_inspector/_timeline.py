"""A session's account as the rows of a timeline, with what the page says about each event."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from attrs import evolve, frozen

from addenda import events as ev
from addenda._util.wording import counted
from addenda.context._data._images import Image
from addenda.context._events import Stored
from addenda.context._files import FileChange, worth_showing
from addenda.context._messages import Message, Reply
from addenda.context._window import estimate_tokens
from addenda.errors import JournalError
from addenda.renderers._dialects._dialects import NEWEST_DIALECT
from addenda.renderers._for_people import render_usage
from addenda.renderers._instructions import USERS_CELL
from addenda.renderers._replies._code import sound_fence
from addenda.renderers._values import cut_text
from addenda.workspace._trees import Contents, render_file_diffs

if TYPE_CHECKING:
    from addenda.lab._sessions import History
    from addenda.lab._sessions._account import Entry

Kind = Literal[
    "user", "prose", "code", "result", "delta", "note", "detail", "image", "diff", "child", "step"
]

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
    """One labelled piece of an entry, such as a message, a cell or its result.

    A "note" is one line, and a "detail" is closed at first. An "image" has a `url`. A "child" has
    `parts` of its own, with a "step" as the heading of each step's.
    """

    kind: Kind
    label: str
    text: str
    tone: Literal["", "error", "warning"] = ""
    aside: str = ""
    url: str = ""
    parts: Sequence["Part"] = ()


@frozen
class Tokens:
    """One request's tokens, for the strip along the steps."""

    cached: int
    fresh: int  # including those written to the cache
    output: int
    reported: bool  # by the provider; otherwise `cached` is the prefix that the host reused


@frozen
class Row:
    """One row of the inspector's list: an entry of the account, as the page shows it."""

    kind: str
    name: str
    time: float
    parts: list[Part]
    failed: bool
    undone: bool
    folded_by: int | None
    tokens: Tokens | None = None
    cause: str = ""  # the reason for its break or its cache miss


def row_of(history: "History", entry: "Entry") -> Row:
    """What the page shows of one entry of a session's account."""
    parts, time = _parts(history, entry), entry.records[0].time
    row = Row(entry.kind, entry.name, time, parts, entry.failed, entry.undone, entry.folded_by)
    for event in entry.events:
        match event:
            case ev.BreakDeclared(cause):
                row = evolve(row, cause=cause if entry.kind == "break" else entry.name)
            case ev.RequestSent(tokens=tokens, reused_tokens=reused):
                row = evolve(row, tokens=Tokens(reused, max(tokens - reused, 0), 0, reported=False))
            case ev.ReplyReceived(reply=reply, miss=miss) if row.tokens:
                missed = miss.cause if miss else ""
                row = evolve(row, tokens=_answered(row.tokens, reply), cause=missed)
    return row


def _answered(sent: Tokens, reply: Reply) -> Tokens:
    usage, output = reply.usage, reply.usage.output
    if output is None:
        written = [reply.reasoning, reply.text, *(call.arguments for call in reply.calls)]
        output = estimate_tokens("".join(written))
    if usage.input is None or usage.cache_read is None:
        return evolve(sent, output=output)
    return Tokens(usage.cache_read, max(usage.input - usage.cache_read, 0), output, reported=True)


# What the page says about each event.


def _parts(history: "History", entry: "Entry") -> list[Part]:
    parts: list[Part] = []
    for event in entry.events:
        if isinstance(event, ev.CellStarted) and parts and parts[-1].label == "Model":
            parts[-1:] = _without_cell(parts[-1], event.code)
        parts += _words(event)
        match event:
            case ev.TurnStarted(images=images) | ev.CellEnded(images=images):
                parts += map(_picture, images)
            case ev.FilesChanged(by=by, changes=changes) if text := _diffs(history, changes):
                is_users = (entry.kind, by) == ("cell", "agent")
                aside = "changed by the user's cell" if is_users else _CHANGED_BY[by]
                parts.append(Part("diff", "Files", text, aside=aside))
            case ev.ChildStarted():
                parts.append(_child(history, entry, event))
    if files := entry.turns_files:
        aside = counted(len(files), "file")
        parts.append(Part("diff", "Changed in this turn", "\n".join(_listed(files)), aside=aside))
    if entry.not_put_back:
        parts.append(Part("note", "Not put back", ", ".join(entry.not_put_back), "warning"))
    if entry.kind == "undo":  # what it could not do must not be lost below long diffs
        parts.sort(key=lambda part: part.kind == "diff")
    return parts


def _without_cell(said: Part, code: str) -> list[Part]:
    """The model's words without the fence that ran, which is shown as the cell."""
    fence = sound_fence(said.text)
    if not fence or fence.code != code:
        return [said]
    words = (said.text[: fence.start] + said.text[fence.end :]).strip()
    return [evolve(said, text=words)] if words else []


def _diffs(history: "History", changes: Sequence[FileChange]) -> str:
    """The diffs of the first files, and the names of all the rest."""
    diffs = render_file_diffs(changes, Contents(history._stored.store).of)
    shown = [cut_text(diff, _DIFF_CHARS) for diff in itertools.islice(diffs, _MOST_DIFFS)]
    return "\n".join([*shown, *_listed(worth_showing(changes)[_MOST_DIFFS:])])


def _listed(changes: Iterable[FileChange]) -> list[str]:
    return [f"{change.kind} {change.path}" for change in changes]


def _child(parent: "History", entry: "Entry", started: ev.ChildStarted) -> Part:
    """A child's steps, without those that it took over from its parent by forking."""
    parts, failures = [Part("note", "Missing", "Its journal is not here.")], 0
    if child := parent._child(started.id):
        own = list(itertools.dropwhile(lambda each: each.kind != "turn", child._account))
        parts = [part for e in own for part in (Part("step", e.name, ""), *_parts(child, e))]
        parts = [evolve(part, label="Task") if part.kind == "user" else part for part in parts]
        failures = sum(each.failed for each in own)
    ends = (e for e in entry.events if isinstance(e, ev.ChildEnded) and e.id == started.id)
    aside = next((f"{e.stop_reason}; {render_usage(e.usage)}" for e in ends), "did not end")
    label = f"Child {started.id}" + (f", with {counted(failures, 'error')}" if failures else "")
    return Part("child", label, started.task, "warning" if failures else "", aside, parts=parts)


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
        case ev.CellStarted(_, code, "user"):
            yield Part("code", "The user's own cell", code)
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
        case ev.Undone(step=step, is_redo=True):
            yield Part("prose", "Redo", f"the undo at {step} is taken back")
        case ev.Undone(step=step):
            yield Part("prose", "Undo", f"back to before {step}")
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
    elif body and message.kind in ("notice", "aside") and not body.startswith(USERS_CELL):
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
            lost = f"a cache can no longer serve {tokens:,} tokens"
            lost = lost if cause == "undo" else f"{cause}: {lost}"  # which may be a redo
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
        case ev.MessageQueued(text, "undo"):
            return Part("note", "Not taken back", text, "warning")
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
