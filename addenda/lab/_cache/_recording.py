"""A session's requests: as recorded, under other conditions, or with mistakes made on purpose.

A switch is one such mistake, which breaks caches. The switches' docstrings are shown in reports.
"""

import datetime
import itertools
import random
import re
from collections.abc import Callable, Iterable, Iterator

from attrs import evolve, frozen

from addenda import events as ev
from addenda.context._messages import Message, Opaque, Prompt
from addenda.context._state import Assign, Change
from addenda.context._transcript import rewritten
from addenda.errors import ConfigError
from addenda.journal._snapshots import Cursor, standing
from addenda.lab._cache._strategies import (
    OURS,
    Choice,
    StepReader,
    make_strategy,
    named,
    without_reasoning,
)
from addenda.lab._sessions._history import History
from addenda.loop._window._window import RebasePlanner
from addenda.models._prices import Rules
from addenda.renderers._dialects._dialects import body_of, dialect_of
from addenda.renderers._dialects._folds import fold, rebase

GIST_TOKENS, STEPS_KEPT, ENTRY_TOKENS = 200, 4, 9
GIST = " ".join(["word"] * GIST_TOKENS)
_SIGNATURES = re.compile(r"(?<=```python\n)def .*?\n(?=```)", re.S)


@frozen
class Request:
    """One prompt of a session, and when it was sent."""

    prompt: Prompt
    time: float
    after_fold: bool = False


def recorded(history: History, *, folds: bool = True) -> list[Request]:
    """List a session's requests without its rebases, since which rebases pay depends on the cache.

    So every delta is still in place. Steps that were undone are left out. Without `folds`, it is as
    if there had been no fold, compaction or handoff either.
    """
    cursor, requests, reasoning, after_fold, was_rebased = Cursor(), [], "", False, False
    for record in standing(history.records):
        event, first = record.event, cursor.transcript.frozen
        match event:
            case ev.Folded(message=gist) | ev.MessageAdded(gist) if gist.kind == "gist":
                if not folds:
                    continue
                if isinstance(event, ev.Folded) and was_rebased:
                    event = _made_again(event, cursor.transcript.prompt)
                after_fold = True
            case ev.Undone():
                continue
            case ev.Rebased():
                was_rebased = True
                continue
            case ev.SessionStarted() if not folds:
                continue
            case ev.PromptFrozen(system) if not folds and first:
                event = evolve(event, system=evolve(system, block=first.system.block))
            case ev.ReplyReceived(reply=reply):
                reasoning = reply.reasoning
            # Reasoning stands as its readable text: a signature's length says nothing of tokens.
            case ev.MessageAdded(message) if message.opaque:
                opaque = Opaque("text", reasoning) if reasoning else None
                event = ev.MessageAdded(evolve(message, opaque=opaque))
        cursor.feed(event)
        if isinstance(event, ev.RequestSent):
            requests.append(Request(cursor.transcript.prompt, record.time, after_fold))
            after_fold = False
    if not requests:
        raise ConfigError("the session has sent no request, so there is nothing to compare")
    return requests


def _made_again(folded: ev.Folded, prompt: Prompt) -> ev.Folded:
    """Make a recorded fold again, for a prompt whose sections differ from those it was made for."""
    body = body_of(folded.message)
    return (
        rebase(prompt, folded.stop, body)
        if folded.system
        else fold(prompt, folded.start, folded.stop, body)
    )


def rebased(requests: list[Request], rules: Rules) -> list[Request]:
    """Add the rebases that the loop would make on a cache with these rules.

    If there are none, the very same list is returned.
    """
    planner, found, any_made = RebasePlanner(), list[Request](), False
    for before, request in itertools.pairwise([requests[0], *requests]):
        prompt = request.prompt
        if any_made and prompt.extends(before.prompt):
            last = found[-1].prompt
            messages = last.messages + prompt.messages[len(last.messages) :]
            prompt = evolve(prompt, system=last.system, messages=messages)
        if plan := planner.plan(prompt, rules, request.time, before.time):
            prompt, any_made = rewritten(prompt, plan.event), True
        found.append(evolve(request, prompt=prompt))
    return found if any_made else requests


def paused(requests: list[Request], seconds: float) -> list[Request]:
    return [evolve(request, time=n * seconds) for n, request in enumerate(requests)]


def with_state(requests: list[Request], tokens: float, churn: float) -> list[Request]:
    """Put the same conversation over a made-up dict of about `tokens` tokens.

    The share `churn` of its entries changes at each step.
    """
    chance = random.Random(0)
    table = {f"item{n}": chance.randrange(1000, 9000) for n in range(int(tokens // ENTRY_TOKENS))}
    dialect = dialect_of(requests[-1].prompt.system)
    block = dialect.render_block({"app": dict(table)})
    messages: list[Message] = []
    due = 0.0
    for message in requests[-1].prompt.messages:
        if message.role != "assistant":
            statements, body = dialect.split_section(message.text)
            # The token counter's changes are kept, so that our strategy still pays for them.
            changes: list[Change] = [
                change
                for change in dialect.read_changes(statements)
                if change.path[0] == "utilization" and (messages or isinstance(change, Assign))
            ]
            due += churn * len(table) if messages else 0
            before = dict(table)
            for key in chance.sample(list(table), min(int(due), len(table))):
                table[key] += 1
            due %= 1
            changes += dialect.diff({"app": before}, {"app": dict(table)})
            message = evolve(message, text=dialect.render_section(message.place, changes, body))
        messages.append(message)

    def restated(prompt: Prompt) -> Prompt:
        system = evolve(prompt.system, block=block)
        return evolve(prompt, system=system, messages=tuple(messages[: len(prompt.messages)]))

    return [evolve(request, prompt=restated(request.prompt)) for request in requests]


def folded(
    requests: list[Request], above: float, size: Callable[[Prompt], int]
) -> Iterator[Request]:
    """Yield the requests as if each prompt larger than `above` had been answered with a fold.

    Each fold therefore costs one more request.
    """
    messages: list[Message] = []
    seen = sent = 0
    for request in requests:
        messages += request.prompt.messages[seen:]
        seen = len(request.prompt.messages)
        prompt = evolve(request.prompt, messages=tuple(messages), cached_messages=sent)
        yield evolve(request, prompt=prompt)
        smaller = fold_settled(prompt) if size(prompt) > above else None
        if smaller and size(smaller) < size(prompt):
            messages = list(smaller.messages)
            yield Request(evolve(smaller, cached_messages=1), request.time, after_fold=True)
        sent = len(messages)


def fold_settled(prompt: Prompt) -> Prompt | None:
    """Replace all between the first message and the last few steps by a gist.

    Gives None if there is nothing between them.
    """
    replies = [i for i, message in enumerate(prompt.messages) if message.role == "assistant"]
    if len(replies) <= STEPS_KEPT or (stop := replies[-STEPS_KEPT]) <= 1:
        return None
    gist = fold(prompt, 1, stop, GIST).message
    return evolve(prompt, messages=(prompt.messages[0], gist, *prompt.messages[stop:]))


# Switches and arms.


def _clock(prompt: Prompt, number: int, time: float) -> Prompt:
    """The time, at the top of the system prompt."""
    now = datetime.datetime.fromtimestamp(time, datetime.UTC).isoformat(timespec="milliseconds")
    anchor = f"It is {now} (request {number + 1}).\n{prompt.system.anchor}"
    return evolve(prompt, system=evolve(prompt.system, anchor=anchor))


def _shuffled_tools(prompt: Prompt, number: int, time: float) -> Prompt:
    """The tools' signatures, in a new order each time."""

    def shuffled(match: re.Match[str]) -> str:
        tools = re.split(r"^(?=def )", match[0], flags=re.M)
        return "".join(random.Random(number).sample(tools, len(tools)))

    instructions = _SIGNATURES.sub(shuffled, prompt.system.instructions, count=1)
    return evolve(prompt, system=evolve(prompt.system, instructions=instructions))


def _stripped_reasoning(prompt: Prompt, number: int, time: float) -> Prompt:
    """Only the newest reply keeps its reasoning."""
    roles = [message.role for message in reversed(prompt.messages)]
    return without_reasoning(prompt, roles.index("assistant") + 1 if "assistant" in roles else 0)


SWITCHES: dict[str, Callable[[Prompt, int, float], Prompt]] = {
    "clock": _clock,
    "shuffled-tools": _shuffled_tools,
    "stripped-reasoning": _stripped_reasoning,
}


@frozen
class Arm:
    """One side of a comparison: a strategy, with or without a switch."""

    name: str
    strategy: Choice
    switch: str | None = None

    def prompts(self, requests: Iterable[Request]) -> Iterator[Prompt]:
        reader, rewriter = StepReader(), make_strategy(self.name, self.strategy)
        for number, request in enumerate(requests):
            prompt = request.prompt
            if self.strategy != OURS:  # ours skips taking the prompt apart, which is slow
                prompt = rewriter.rewrite(reader.read(prompt))
            yield SWITCHES[self.switch](prompt, number, request.time) if self.switch else prompt


def arms(strategies: Iterable[Choice], switches: Iterable[str]) -> list[Arm]:
    """Check and list the arms: each strategy as it is, then the first under each switch."""
    chosen = [Arm(name, strategy) for name, strategy in named(strategies).items()]
    for switch in dict.fromkeys(switches):
        if switch not in SWITCHES:
            raise ConfigError(f"there is no switch {switch!r:.60}; choose {', '.join(SWITCHES)}")
        chosen.append(Arm(arm_name(chosen[0].name, switch), chosen[0].strategy, switch))
    return chosen


def arm_name(strategy: str, switch: str) -> str:
    return f"{strategy} + {switch}"
