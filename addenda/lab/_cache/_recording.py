"""A session's requests, as recorded or as they would have been under other conditions."""

import random
from collections.abc import Callable, Iterator

from attrs import evolve, frozen

from addenda.context import _events as ev
from addenda.context._changes import Assign, Change
from addenda.context._messages import Message, Opaque, Prompt
from addenda.context._transcript import Transcript
from addenda.errors import ConfigError
from addenda.lab._history import History
from addenda.renderers._block import render_projected_block
from addenda.renderers._delta import diff
from addenda.renderers._folds import fold
from addenda.renderers._reading import read_changes
from addenda.renderers._sections import render_section, split_section

GIST_TOKENS, STEPS_KEPT, ENTRY_TOKENS = 200, 4, 9
GIST = " ".join(["word"] * GIST_TOKENS)


@frozen
class Request:
    prompt: Prompt
    time: float


def recorded(history: History, *, folds: bool = True) -> list[Request]:
    """Reasoning stands as its readable text, since a signature's length says nothing of tokens."""
    transcript, requests, reasoning = Transcript(), [], ""
    for record in history.records:
        event = record.event
        if isinstance(event, ev.ReplyReceived):
            reasoning = event.reply.reasoning
        elif isinstance(event, ev.MessageAdded) and event.message.opaque:
            opaque = Opaque("text", reasoning) if reasoning else None
            event = ev.MessageAdded(evolve(event.message, opaque=opaque))
        if folds or not isinstance(event, ev.Folded):
            transcript.add(event)
        if isinstance(event, ev.RequestSent):
            requests.append(Request(transcript.prompt, record.time))
    if not requests:
        raise ConfigError("the session has sent no request, so there is nothing to compare")
    return requests


def paused(requests: list[Request], seconds: float) -> list[Request]:
    return [evolve(request, time=n * seconds) for n, request in enumerate(requests)]


def with_state(requests: list[Request], tokens: float, churn: float) -> list[Request]:
    """The same talk over a made-up dict, of which the share `churn` changes at each step."""
    chance = random.Random(0)
    table = {f"item{n}": chance.randrange(1000, 9000) for n in range(int(tokens // ENTRY_TOKENS))}
    block = render_projected_block({"app": dict(table)})
    messages: list[Message] = []
    due = 0.0
    for message in requests[-1].prompt.messages:
        if message.role != "assistant":
            statements, body = split_section(message.text)
            # Ours goes on paying for its token counter.
            changes: list[Change] = [
                change
                for change in read_changes(statements)
                if change.path[0] == "utilization" and (messages or isinstance(change, Assign))
            ]
            due += churn * len(table) if messages else 0
            before = dict(table)
            for key in chance.sample(list(table), min(int(due), len(table))):
                table[key] += 1
            due %= 1
            changes += diff({"app": before}, {"app": dict(table)})
            message = evolve(message, text=render_section(message.place, changes, body))
        messages.append(message)

    def restated(prompt: Prompt) -> Prompt:
        system = evolve(prompt.system, block=block)
        return evolve(prompt, system=system, messages=tuple(messages[: len(prompt.messages)]))

    return [evolve(request, prompt=restated(request.prompt)) for request in requests]


def folded(
    requests: list[Request], above: float, size: Callable[[Prompt], int]
) -> Iterator[tuple[Request, bool]]:
    """Each request, and whether a fold came before it, had each prompt past `above` been folded."""
    messages: list[Message] = []
    seen = 0
    for request in requests:
        messages += request.prompt.messages[seen:]
        seen = len(request.prompt.messages)
        prompt = evolve(request.prompt, messages=tuple(messages))
        smaller = fold_settled(prompt) if size(prompt) > above else None
        if smaller and size(smaller) < size(prompt):
            messages = list(smaller.messages)
            yield evolve(request, prompt=smaller), True
        else:
            yield evolve(request, prompt=prompt), False


def fold_settled(prompt: Prompt) -> Prompt | None:
    """With a gist in place of all between the first message and the last few steps."""
    replies = [i for i, message in enumerate(prompt.messages) if message.role == "assistant"]
    if len(replies) <= STEPS_KEPT or (stop := replies[-STEPS_KEPT]) <= 1:
        return None
    gist = fold(prompt, 1, stop, GIST).message
    return evolve(prompt, messages=(prompt.messages[0], gist, *prompt.messages[stop:]))
