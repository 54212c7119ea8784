"""What a reply asks for: an answer, cells to run, or nothing that can be trusted."""

import json
import re

from attrs import evolve, frozen

from addenda.context._messages import TOOL_NAME, Actions, Call, Message, Place, Reply, sendable
from addenda.loop._fences import BrokenFence, first_fence, without_thought
from addenda.renderers._block import is_block
from addenda.renderers._values import cut_text

MAX_CELLS = 64
_CALL_ID = re.compile(r"[^\s\x00-\x1f\ud800-\udfff]{1,200}")


@frozen
class Action:
    code: str
    call_id: str | None


@frozen
class Accepted:
    message: Message
    actions: tuple[Action, ...]  # none: the message is the answer

    @property
    def answer(self) -> str:
        return without_thought(self.message.text)


@frozen
class Rejected:
    reason: str
    advice: str
    message: Message | None  # what of the reply stays in the prompt


class _Unusable(Exception):
    pass


def read_reply(
    reply: Reply, place: Place, actions: Actions, *, must_act: bool = False
) -> Accepted | Rejected:
    message = Message("assistant", place, sendable(reply.text), opaque=reply.opaque)
    try:
        if reply.stop == "length":
            raise _Unusable(
                "it was cut off by the output limit", "Split the work into smaller steps"
            )
        if reply.stop == "invalid":
            raise _Unusable("its call did not fit the tool's schema", "Make the call again")
        if not reply.calls and not without_thought(reply.text).strip():
            raise _Unusable("it was empty", "Run a cell, or answer")
        if reply.stop == "calls" and not reply.calls:
            raise _Unusable("its tool call did not arrive", "Make the call again")
        if reply.calls and actions == "fenced":
            raise _Unusable("it called a tool, and there are none", "Write a ```python fence")
        read = _read_calls(reply.calls, message) if actions == "native" else _read_fence(message)
        copied = not read.actions or is_block(read.answer + "\n</context>")
        if copied and read.answer.lstrip().startswith("<context"):
            message = evolve(message, text="")  # or a small model would go on copying it
            raise _Unusable("only the host writes sections", "Run a cell, or answer in plain words")
        if must_act and not read.actions:
            raise _Unusable("prose cannot end this turn", "Call finish(value) in a cell")
        return read
    except _Unusable as unusable:
        # Its calls are left out: broken arguments would fail every later request on some servers.
        kept = Message("assistant", place, cut_text(message.text, 1000))
        reason, advice = unusable.args
        return Rejected(reason, advice, kept if kept.text.strip() else None)


def call_ids_of(message: Message, actions: Actions) -> list[str | None]:
    """One entry for each cell that an accepted reply asked for."""
    if message.calls:  # whatever the mode is now
        return [call.id for call in message.calls]
    read = read_reply(Reply(message.text), message.place, actions)
    return [action.call_id for action in read.actions] if isinstance(read, Accepted) else []


def _read_fence(message: Message) -> Accepted:
    try:
        fence = first_fence(message.text)
    except BrokenFence as broken:
        raise _Unusable(str(broken), "Send the whole cell again") from None
    if fence is None:
        return Accepted(message, ())
    # What follows was written without the result, and is often an invented one.
    return Accepted(evolve(message, text=message.text[: fence.end]), (Action(fence.code, None),))


def _read_calls(calls: tuple[Call, ...], message: Message) -> Accepted:
    if len(calls) > MAX_CELLS:
        raise _Unusable(f"it has more than {MAX_CELLS} calls", "Use a loop in one cell")
    named: dict[str, Call] = {}
    for number, call in enumerate(calls, start=1):
        if call.id in named or not _CALL_ID.fullmatch(call.id):
            call = evolve(call, id=f"call_{message.place.turn}_{message.place.step}_{number}")
        while call.id in named:  # the model may have copied an id that we made
            call = evolve(call, id=f"{call.id}_")
        named[call.id] = call
    actions = tuple(Action(_code_of(call), call.id) for call in named.values())
    kept = tuple(_as_valid_json(c, a.code) for c, a in zip(named.values(), actions, strict=True))
    return Accepted(evolve(message, calls=kept), actions)


def _code_of(call: Call) -> str:
    usage = f'Call `{TOOL_NAME}` with {{"code": "..."}}; other tools are functions in that code'
    if call.name != TOOL_NAME:
        raise _Unusable(f"there is no tool named {call.name[:60]!r}", usage)
    try:
        arguments = json.loads(call.arguments, strict=False)  # a raw newline is unambiguous
    except (ValueError, RecursionError) as error:
        raise _Unusable(f"a call's arguments are not valid JSON ({error})", usage) from None
    if not isinstance(arguments, dict) or not isinstance(code := arguments.get("code"), str):
        raise _Unusable('a call has no string as its "code"', usage)
    return code


def _as_valid_json(call: Call, code: str) -> Call:
    try:
        json.dumps(json.loads(call.arguments.encode()), allow_nan=False)
    except (ValueError, RecursionError):
        return evolve(call, arguments=json.dumps({"code": code}))
    return call
