"""What is sent to a model and what comes back, in no provider's format, and the names of steps."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any, Literal

from attrs import astuple, field, frozen

from addenda.context._data._images import Image
from addenda.errors import ConfigError

Actions = Literal["native", "fenced"]
# What a message to the model is: the user's request, a cell's result, the host's own words, words
# that came during a turn, or the gist that replaces folded steps.
Kind = Literal["turn", "result", "notice", "aside", "gist"]
Stop = Literal["done", "calls", "length", "refusal", "invalid"]
TOOL_NAME = "run_python"  # OpenAI reserves "python", and gpt-oss takes it for its own tool

_PLACE = re.compile(r"t(\d{1,9})(?:/i([1-9]\d{0,8})(?:\.([1-9]\d{0,8}))?)?")
_END_OF_TURN = 10**9
_SPAN = re.compile(r"t(\d{1,9})(?:/i(\d{1,9}))?(?:-(?:t(\d{1,9})(?:/i(\d{1,9}))?|i(\d{1,9})))?")


@frozen(order=True)
class Place:
    """The name of a moment in a session.

    `t2` is a turn's boundary, `t2/i3` its third step, and `t2/i3.2` that step's second cell.
    """

    turn: int
    step: int = 0
    cell: int = 1

    @classmethod
    def parse(cls, text: str) -> "Place":
        match = _PLACE.fullmatch(text.strip())
        if not match:
            raise ConfigError(f"{text[:40]!r} is not a step; write it like t2, t2/i3 or t2/i3.2")
        return cls(int(match[1]), int(match[2] or 0), int(match[3] or 1))

    def __str__(self) -> str:
        step = f"/i{self.step}" if self.step else ""
        return f"t{self.turn}{step}" + (f".{self.cell}" if self.cell > 1 else "")


@frozen
class Call:
    """A native tool call. The arguments stay the JSON text that the model wrote."""

    id: str
    name: str
    arguments: str


@frozen
class Opaque:
    """Reasoning, signatures and the like, as JSON text, for the wire that they came from."""

    wire: str
    data: str
    only_layout: bool = False  # it holds no reasoning, so a model loses nothing if it is dropped


@frozen
class Message:
    """One message of a prompt. Once it has been sent, its form never changes."""

    role: Literal["user", "assistant", "tool"]
    place: Place
    text: str
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    is_error: bool = False
    opaque: Opaque | None = None
    kind: Kind | None = None
    until: Place | None = None  # of a gist: the last step that it stands for
    images: tuple[Image, ...] = ()  # which follow the text


@frozen
class System:
    """The start of a prompt, from the most widely shared part to the least."""

    tool_description: str | None  # None with fenced actions, where no tool is declared
    anchor: str
    instructions: str
    block: str
    dialect: int = 1  # in which the block and the sections are written
    # The sentences of the anchor that explain sections, for whoever sends the state another way.
    about_sections: str = field(default="", eq=False, repr=False)
    tool_name: str = TOOL_NAME

    @property
    def actions(self) -> Actions:
        return "fenced" if self.tool_description is None else "native"

    @property
    def parts(self) -> tuple[str, ...]:
        return tuple(part for part in (self.anchor, self.instructions, self.block) if part)

    @property
    def text(self) -> str:
        return "\n\n".join(self.parts)


@frozen
class Constraint:
    """What one reply is held to, as far as its server has a way to do that.

    It is no part of the prompt, so the next request need not have it.
    """

    cells: Literal["allowed", "required", "ruled out"] = "allowed"
    first_words: str = ""
    only_cell: str = ""  # the one cell that it may have, with no words around it
    max_tokens: int | None = None


@frozen
class Prompt:
    """All that one request gives a model: the system text, the messages and the effort."""

    system: System
    messages: tuple[Message, ...]
    effort: str | None = None
    # How many of the messages an earlier request already ended with: where a cache marker goes.
    cached_messages: int = field(default=0, eq=False)
    # Set on a request whose reply is thrown away: the most tokens that it should get.
    max_output: int | None = field(default=None, eq=False)
    constraint: Constraint = field(default=Constraint(), eq=False)

    def extends(self, earlier: "Prompt") -> bool:
        is_alike = (self.system, self.effort) == (earlier.system, earlier.effort)
        return is_alike and self.messages[: len(earlier.messages)] == earlier.messages


@frozen
class Usage:
    """Tokens as the provider reported them. None means unknown, never zero."""

    input: int | None = None  # the whole prompt, cached or not
    cache_read: int | None = None
    cache_write: int | None = None
    output: int | None = None  # reasoning included
    cost: float | None = None  # US dollars
    saved: float | None = None  # by caching; less than 0 while writes outweigh reads

    @property
    def fresh(self) -> int | None:
        """Prompt tokens neither read from a cache nor charged as written to one."""
        if self.input is None or self.cache_read is None:
            return None
        return self.input - self.cache_read - (self.cache_write or 0)

    def __add__(self, other: "Usage") -> "Usage":
        pairs = ((getattr(self, name), getattr(other, name)) for name in self.__match_args__)
        sums: list[Any] = [None if a is None or b is None else a + b for a, b in pairs]
        return Usage(*sums)


NO_USAGE = Usage(0, 0, 0, 0, 0.0, 0.0)


def stated_sum(total: Usage, more: Usage) -> Usage:
    """Add up the figures that are known.

    With `+`, one reply without figures would hide what the others cost.
    """
    pairs = zip(astuple(total), astuple(more), strict=True)
    return Usage(*(b if a is None else a + (b or 0) for a, b in pairs))


@frozen
class Reply:
    """A model's whole reply. With `calls`, it asks for cells to be run."""

    text: str = ""
    calls: tuple[Call, ...] = ()
    stop: Stop = "done"
    usage: Usage = Usage()
    reasoning: str = ""
    opaque: Opaque | None = None
    body_hash: str | None = None  # SHA-256 of the bytes that asked for this reply


@frozen
class Route:
    """Which model answers, and all that is needed to encode a prompt for it again."""

    provider: str
    model: str
    effort: str | None = None
    context_limit: int | None = None
    actions: Actions = "native"
    wire: str | None = None  # with the encoder's version, as in "chat/1"
    wire_options: str = "{}"
    cache_seconds: int | None = None  # how long an entry lasts unused
    cache_minimum: int = 0  # tokens; a shorter prompt is not cached
    strategy: str | None = None  # a rival way to carry state, which is outside the promises
    # Set once a refusal has lowered `context_limit`: what it had been, or 0 if it was unknown.
    stated_limit: int | None = None
    vision: bool = False  # the model can see images
    image_limit: int | None = None  # of one request, once a refusal has shown that there is one
    parameters: int | None = None  # the model's size, where its server or its name states that
    probed_tokens: int = 0  # up to this size, it is known whether the server cuts a prompt


def chain_hash(previous: str, part: System | Message) -> str:
    """The hash of a prompt that ends in `part`, given the `previous` hash of all before it.

    Chaining them means that each message is hashed only once.
    """
    fields: list[object]
    if isinstance(part, System):
        fields = [part.tool_description, part.anchor, part.instructions, part.block]
    else:
        calls = [[call.id, call.name, call.arguments] for call in part.calls]
        opaque = part.opaque and [part.opaque.wire, part.opaque.data]
        fields = [part.role, part.text, calls, part.call_id, part.is_error, opaque]
        fields += [image.blob for image in part.images]
    return hashlib.sha256((previous + json.dumps(fields)).encode()).hexdigest()[:32]


def sendable(text: str) -> str:
    """`text` with surrogates paired up or else spelled out, since UTF-8 cannot carry them."""
    if text.isascii():
        return text
    paired = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
    return paired.encode("utf-8", "backslashreplace").decode()


# Runs of steps


@frozen
class Span:
    """A run of steps, as people and models write it: `t2`, `t2/i3-i9` or `t1-t3`.

    Both ends are included. Step 0 is a turn's own message.
    """

    first: Place
    last: Place

    @classmethod
    def of(cls, message: Message) -> "Span":
        last = message.until or message.place
        return cls(Place(message.place.turn, message.place.step), Place(last.turn, last.step))

    def covers(self, other: "Span") -> bool:
        return self.first <= other.first and other.last <= self.last

    def touches(self, other: "Span") -> bool:
        return self.first <= other.last and other.first <= self.last

    def __str__(self) -> str:
        first, last = self.first, self.last
        if last.step == _END_OF_TURN:
            return f"{first}" + ("" if first == Place(last.turn) else f"-t{last.turn}")
        if first.turn == last.turn and first.step:
            return f"{first}" + ("" if first == last else f"-i{last.step}")
        return f"{first}" + ("" if first == last else f"-{last}")


def parse_spans(steps: str | Iterable[str]) -> list[Span]:
    """Parse runs of steps from a text or a list of texts. Commas or spaces separate them."""
    words = re.findall(r"[^\s,]+", steps if isinstance(steps, str) else " ".join(steps))
    if not 0 < len(words) <= 1000:
        raise ConfigError("name from 1 to 1,000 steps or ranges, such as t2 or t2/i3-i9")
    return [_parse(word) for word in words]


def _parse(word: str) -> Span:
    if match := _SPAN.fullmatch(word):
        turn, step, to_turn, to_step, same_turn_step = match.groups()
        last_step = to_step if to_turn else same_turn_step or step
        last = Place(int(to_turn or turn), _END_OF_TURN if last_step is None else int(last_step))
        if (first := Place(int(turn), int(step or 0))) <= last:
            return Span(first, last)
    raise ConfigError(f"{word!r:.40} is not a run of steps; write t2, t2/i3, t2/i3-i9 or t1-t3")
