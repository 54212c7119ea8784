"""What the host has to say of an event, in the words that every front end uses."""

from typing import Literal

from attrs import frozen

from addenda import events as ev
from addenda._util.wording import clipped
from addenda.context._messages import Span
from addenda.renderers._values import cut_text
from addenda.workspace._trees import render_changed_files

# Why a request does not extend the last. An undo is not here: it leaves a prefix that is cached.
_BREAKS = {
    "model": "the model has changed",
    "effort": "the reasoning effort has changed",
    "actions": "the model is now asked for code in another way",
    "encoder": "requests are now written in another form",
    "fold": "earlier steps are summed up to make room",
    "rebase": "the start of the prompt is rewritten to make it shorter",
    "handoff": "a new session takes over",
    "images": "old pictures are dropped to make room",
    "refusal": "a message that the provider refused is withheld",
}


@frozen
class Notice:
    """Something that the host has to say, in the words that every view uses."""

    kind: Literal["trouble", "cache", "said", "warning", "fold", "goal", "files"]
    text: str


def notice_of(event: ev.Event) -> Notice | None:
    match event:
        case ev.RequestRetried(_, attempt, error, wait):
            return Notice("trouble", f"{error}; retry {attempt} in {wait:.1f} s")
        case ev.ReplyRejected(_, reason):
            return Notice("trouble", f"reply rejected: {reason}")
        case ev.ReplyReceived(miss=ev.Miss(cause, tokens)):
            return Notice("cache", f"cache miss of {tokens:,} tokens: {cause}")
        case ev.BreakDeclared(cause, tokens, reason) if (tokens or reason) and cause in _BREAKS:
            said = f"{_BREAKS[cause]}, so {tokens:,} tokens are sent uncached once"
            return Notice("cache", f"{said}: {reason}" if reason else said)
        case ev.Said(text):
            return Notice("said", text)
        case ev.CallDeferred(request_id, action=action):
            return Notice("said", f"waits for a decision, as {request_id}: {cut_text(action, 300)}")
        case ev.CallDecided(request_id, allowed):
            return Notice("said", f"{request_id} was {'allowed' if allowed else 'refused'}")
        case ev.TurnEnded(files=files, more_files=more) if files:
            return Notice("files", f"files: {render_changed_files(files, more)}")
        case ev.Warned(text):
            return Notice("warning", text)
        case ev.Folded(message=gist):
            return Notice("fold", f"{Span.of(gist)} folded")
        case ev.HandedOff(successor, reason):
            return Notice("fold", f"handed off to {successor}: {reason}")
        case ev.GoalSet(goal):
            return Notice("goal", f"goal {goal.status}: {goal.reason or goal.objective}")
    return None


def child_line(event: ev.Event, depth: int = 0) -> tuple[int, str] | None:
    """One line for a step of a running child, with how deeply it is nested."""
    match event:
        case ev.ChildStarted(id=child, task=task, fork=fork):
            return depth, f"{child} {'forks' if fork else 'starts'}: {_first_line(task)}"
        case ev.ChildEnded(id=child, stop_reason=reason):
            return depth, f"{child} ends: {reason}"
        case ev.ChildEvent(child, ev.CellStarted(code=code)):
            return depth + 1, f"{child} > {_first_line(code)}"
        case ev.ChildEvent(child, ev.CellEnded(result=result)):
            return depth + 1, f"{child} | {_first_line(result)}"
        case ev.ChildEvent(_, inner):
            return child_line(inner, depth + 1)
    return None


def _first_line(text: str) -> str:
    first, more, _ = text.strip().partition("\n")
    return clipped(first, 100) + (" …" if more else "")
