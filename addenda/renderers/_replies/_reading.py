"""What a reply asks for: an answer, cells to run, or nothing that can be trusted.

A model may copy sections and the host's lines in brackets into its reply, whole or in part. These
echoes are taken out: they mean nothing to the user, and a model that sees them in an earlier reply
of its own goes on writing them. What an answer quotes as code is left alone, since it may be about
them.
"""

import ast
import json
import re
from collections.abc import Container, Iterable, Sequence

from attrs import evolve, frozen

from addenda._util.log import ignoring
from addenda.context._messages import TOOL_NAME, Actions, Call, Message, Place, Reply, sendable
from addenda.renderers._dialects._statements import fenced, is_block
from addenda.renderers._instructions import NOTHING_RAN
from addenda.renderers._replies._code import (
    BrokenFence,
    WrittenCall,
    code_in,
    find_written_call,
    first_fence,
    mask_quoted,
    parse_code,
    plain_name,
    sound_fence,
    without_thought,
)
from addenda.renderers._values import cut_text

MAX_CELLS = 64
_CALL_ID = re.compile(r"[^\s\x00-\x1f\ud800-\udfff]{1,200}")
_SHOW_MARK = re.compile(r"^([ \t]{0,20}`{3,20}python) show\b", re.MULTILINE)
_UNLABELLED_FENCE = re.compile(r"```[ \t]*\r?\n([^`]*)```")
_HOW_TO_ACT: dict[Actions, str] = {
    "native": 'Call your one tool with {"code": "..."}; other tools are functions in that code',
    "fenced": "Write the code in a ```python fence; tools are functions in that code",
}

_PLACE = r"\ [ti]\d[\w./-]{0,40}"
# A section that is copied anywhere into an answer, in which quoted code has been masked. Unlike
# `_COPIED_SECTION` it is strict, since the words around it are for the user: it needs an opening
# tag, with a place as its label or else with nothing but code or statements on `session` inside.
_SECTION = re.compile(
    rf"""
      ^[ \t]*+<context{_PLACE}/> | <context{_PLACE}/>[ \t]*+$
    | <context{_PLACE}>(?=[ \t]*+$|\s*+(?:del\ )?session\b)
      (?: (?s:(?!<context).)*?</context> | (?:\s*+(?:del\ )?session\b.*)* )
    | (?P<unlabelled> <context> \s*+ (?:`++\s*+ | (?:(?:del\ )?session\b.*\s*+)++)
      (?:</context>|\Z))
    """,
    re.MULTILINE | re.VERBOSE,
)
# A section that is copied at the very start of a reply whose fence runs. Unlike `_SECTION` it is
# loose, and goes by whole lines: any <context> tags and statements on `session[...]`, in any order
# and even with no tag. It stops at the first line of any other kind.
_COPIED_SECTION = re.compile(
    r"(?:\s*+(?:</?context[^>\n]*>|session\[.*\] [+|]?= .*|del session\[.*\])\n)+\s*"
)
_SENTENCE = re.compile(r"\S[^\n]*?(?:[.:?!]\]?(?=\s)|$)", re.MULTILINE)
# What stands for a reply where roles must take turns.
_FILLER = re.compile(r"\A\s*\.\.\.(?:\n+|\Z)")
_LEAST_WORDS = 4  # a shorter run may be the model's own


@frozen
class Action:
    """One cell to run."""

    code: str
    call_id: str | None


@frozen
class Accepted:
    """A reply as it stays in the prompt, and the cells that it asks for."""

    message: Message
    actions: tuple[Action, ...]  # empty if the message is the answer

    @property
    def answer(self) -> str:
        """The words for the user, without the thought, and without the `show` marks on fences."""
        return _SHOW_MARK.sub(r"\1", without_thought(self.message.text))


@frozen
class Rejected:
    """A reply of which nothing runs."""

    reason: str
    advice: str
    message: Message | None  # what of the reply stays in the prompt
    is_echo: bool = False  # it was nothing but a copy of the host's words

    @property
    def notice(self) -> str:
        """The notice that nothing ran. The model would otherwise go on as if its code had run."""
        return NOTHING_RAN.format(reason=self.reason, advice=self.advice)


@frozen(kw_only=True)
class Expecting:
    """What is known when a reply comes, which decides how it is read."""

    actions: Actions
    tool_name: str = TOOL_NAME
    tools: Container[str] = ()  # the names that cells can call
    said: Sequence[str] = ()  # the host's own recent lines, which no answer may repeat
    asked: Sequence[str] = ()  # the user's words
    must_act: bool = False  # prose cannot end the turn
    must_look: bool = False  # prose cannot end it until the model has seen the files in question
    after_rejection: bool = False
    calls_in_doubt: bool = False  # the server may not be giving the model its tool at all
    fences_are_new: bool = False  # the reply was written when fences did not run


class _Unusable(Exception):
    def __init__(self, reason: str, advice: str, kept: str | None = None) -> None:
        self.reason, self.advice, self.kept = reason, advice, kept


def read_reply(reply: Reply, place: Place, expecting: Expecting) -> Accepted | Rejected:
    message = Message("assistant", place, sendable(reply.text), opaque=reply.opaque)
    try:
        _check_whole(reply)
        if reply.calls:
            read = _read_calls(reply.calls, message, expecting)
        else:
            read = _read_text(message, expecting)
        if not (own := _without_echoes(read, expecting)):
            # Nothing is kept, or a small model would go on copying it.
            reason = "it only copied a section or a note, which the host alone writes"
            return Rejected(reason, "Run a cell, or answer in plain words", None, is_echo=True)
        if expecting.must_act and not read.actions:
            raise _Unusable("prose cannot end this turn", "Call finish(value) in a cell")
        if expecting.must_look and not read.actions:
            raise _Unusable("it is a guess", "Print the files in a cell first", kept="")
        return own
    except _Unusable as unusable:
        # Its calls are left out: broken arguments would fail every later request on some servers.
        text = cut_text(message.text if unusable.kept is None else unusable.kept, 1000)
        kept = Message("assistant", place, text) if text.strip() else None
        return Rejected(unusable.reason, unusable.advice, kept)


def read_last_reply(reply: Reply, place: Place, expecting: Expecting) -> Accepted | Rejected:
    """Read the answer of a stopped turn. If it has a cell anyway, keep the words before that."""
    if reply.stop == "refusal":
        return Rejected("the model declined to answer", "", None)
    if reply.stop == "length":  # only its whole paragraphs, each once, since it may have looped
        *whole, _ = without_thought(reply.text).split("\n\n")
        reply = Reply("\n\n".join(dict.fromkeys(whole)))
    if reply.calls:
        reply = evolve(reply, calls=(), stop="done", opaque=None)
    elif expecting.actions == "fenced" and (fence := sound_fence(reply.text)):
        reply = evolve(reply, text=reply.text[: fence.start].rstrip(), opaque=None)
    only_words = evolve(expecting, must_act=False, must_look=False, calls_in_doubt=False)
    read = read_reply(reply, place, only_words)
    has_cell = isinstance(read, Accepted) and read.actions  # as a call that is written as text
    return Rejected("it is a cell, and no answer", "", None) if has_cell else read


def shows_that_calls_fail(reply: Reply, expecting: Expecting) -> bool:
    """Whether the model tried to act and no call came of it: as text, or twice in other ways."""
    if reply.calls:
        return False
    text = without_thought(reply.text)
    if written := find_written_call(text, expecting.tools):
        # A provider's calls are known to work, so it takes more than what may be an example.
        return expecting.calls_in_doubt or bool(written.call and written.opens_reply)
    call_was_lost = reply.stop in ("calls", "invalid") or not text.strip()
    repeated = expecting.calls_in_doubt and expecting.after_rejection
    return repeated and (call_was_lost or _has_working_fence(text))


def call_ids_of(message: Message, actions: Actions) -> list[str | None]:
    """One entry for each cell that an accepted reply asked for."""
    if message.calls:  # whatever the mode is now
        return [call.id for call in message.calls]
    return [None] if actions == "fenced" and sound_fence(message.text) else []


def _without_echoes(read: Accepted, expecting: Expecting) -> Accepted | None:
    """The reply without what it copied from the host. None if nothing of its own is left."""
    if read.actions:
        is_the_block = read.answer.lstrip().startswith("<context") and is_block(
            read.answer + "\n</context>"
        )
        return None if is_the_block else read
    words = without_thought(read.message.text)
    if (own := without_echoes(words, expecting.said, expecting.asked)) == words:
        return read
    return Accepted(evolve(read.message, text=own), ()) if own else None


def _check_whole(reply: Reply) -> None:
    if reply.stop == "length":
        # Its code is not kept: a model that has run into a loop would copy it and run on.
        words = sendable(reply.text.partition("```")[0])
        reason = "it was cut off by the output limit"
        raise _Unusable(reason, "Split the work into smaller steps", kept=words)
    if reply.stop == "invalid":
        raise _Unusable("its call did not fit the tool's schema", "Make the call again")
    if not reply.calls and not without_thought(reply.text).strip():
        raise _Unusable("it was empty", "Run a cell, or answer")
    if reply.stop == "calls" and not reply.calls:
        raise _Unusable("its tool call did not arrive", "Make the call again")


def _read_text(message: Message, expecting: Expecting) -> Accepted:
    words = without_thought(message.text)
    written = find_written_call(words, expecting.tools)
    may_mean_to_act = expecting.actions == "fenced" or expecting.calls_in_doubt
    if may_mean_to_act and not written and _is_unlabelled_cell(words, expecting.tools):
        how = f"{_HOW_TO_ACT[expecting.actions]}. To only show code, open with ```python show"
        raise _Unusable("its fence names no language", how, kept="")
    if expecting.actions == "fenced":
        fence_comes_first = written is None or sound_fence(words[: written.start])
        if fence_comes_first and expecting.fences_are_new and sound_fence(words):
            raise _Unusable(
                "fences run only from now on",
                "Send the fence again to run it, or open it with ```python show to only show it",
            )
        if fence_comes_first:
            return _read_fence(message)
    if written:
        return _read_written(written, evolve(message, text=words[: written.start]), expecting)
    if expecting.calls_in_doubt and _has_working_fence(words):
        raise _Unusable(
            "a fence does not run",
            "To run the code, call your tool with it. If it is only for the user to read, "
            "answer again and open the fence with ```python show",
        )
    return Accepted(message, ())


def _read_fence(message: Message) -> Accepted:
    try:
        fence = first_fence(message.text)
    except BrokenFence as broken:
        raise _Unusable(str(broken), "Send the whole cell again") from None
    if fence is None:
        return Accepted(message, ())
    words, after = message.text[: fence.start].rstrip(), message.text[fence.end :].strip()
    is_empty = (tree := parse_code(fence.code)) and not tree.body
    if is_empty and without_thought(words).strip() and not after and message.place.step > 1:
        # A small model that has ended each reply with a cell ends its answer with "# Done" too.
        return Accepted(evolve(message, text=words), ())
    # What follows was written without the result, and is often an invented one.
    kept = message.text[: fence.end]
    if (copied := _COPIED_SECTION.match(kept)) and "```" not in copied[0]:
        kept = kept[copied.end() :]  # or the model would take it for its way of replying
    return Accepted(evolve(message, text=kept), (Action(fence.code, None),))


def _read_written(written: WrittenCall, before: Message, expecting: Expecting) -> Accepted:
    """Accept a call that is written as text, or refuse it.

    After other words a call may be an example, so it runs only when the model insists.
    """
    meant = written.opens_reply or (expecting.after_rejection and written.ends_reply)
    try:
        if written.call and meant:
            return _read_calls((written.call,), evolve(before, opaque=None), expecting)
        raise _Unusable(
            "it has a tool call written as text",
            f"{_HOW_TO_ACT[expecting.actions]}. To show a call, explain it and put it in backticks",
        )
    except _Unusable as unusable:
        raise _Unusable(unusable.reason, unusable.advice, kept=before.text) from None


def _read_calls(calls: tuple[Call, ...], message: Message, expecting: Expecting) -> Accepted:
    if len(calls) > MAX_CELLS:
        raise _Unusable(f"it has more than {MAX_CELLS} calls", "Use a loop in one cell")
    cells = [_code_of(call, expecting.actions) for call in calls]
    if expecting.actions == "fenced":
        # It is kept as the fence that it should have been, which the model will then imitate.
        text = f"{without_thought(message.text).strip()}\n{fenced(cells[0])}".lstrip()
        return Accepted(
            evolve(message, text=sendable(text), opaque=None), (Action(cells[0], None),)
        )
    named: dict[str, Call] = {}
    for number, (call, code) in enumerate(zip(calls, cells, strict=True), start=1):
        if call.id in named or not _CALL_ID.fullmatch(call.id):
            call = evolve(call, id=f"call_{message.place.turn}_{message.place.step}_{number}")
        while call.id in named:  # the model may have copied an id that we made
            call = evolve(call, id=f"{call.id}_")
        named[call.id] = Call(call.id, expecting.tool_name, _as_valid_json(call.arguments, code))
    kept = evolve(message, calls=tuple(named.values()))
    return Accepted(kept, tuple(map(Action, cells, named)))


def _code_of(call: Call, actions: Actions) -> str:
    if plain_name(call.name) != TOOL_NAME:
        raise _Unusable(f"there is no tool named {call.name[:60]!r}", _HOW_TO_ACT[actions])
    try:
        return code_in(call.arguments)
    except ValueError as error:
        raise _Unusable(str(error), _HOW_TO_ACT[actions]) from None


def _as_valid_json(arguments: str, code: str) -> str:
    """The arguments as the model wrote them, unless they needed a repair."""
    with ignoring(ValueError, RecursionError, TypeError, KeyError):
        data = json.loads(arguments.encode())
        json.dumps(data, allow_nan=False)
        if data["code"] == code:
            return arguments
    return json.dumps({"code": code})


def _has_working_fence(text: str) -> bool:
    """Whether a fence holds code that is written for its output, unlike a definition."""
    tree = (fence := sound_fence(text)) and parse_code(fence.code)
    return bool(tree and tree.body and isinstance(tree.body[-1], ast.Expr | ast.For | ast.With))


def _is_unlabelled_cell(text: str, tools: Container[str]) -> bool:
    """Whether `text` is only a fence with no language, whose code prints or calls a tool."""
    tree = (fence := _UNLABELLED_FENCE.fullmatch(text.strip())) and parse_code(fence[1])
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call)) if tree else ()
    return any(isinstance(f, ast.Name) and (f.id == "print" or f.id in tools) for f in calls)


# Taking echoes out of an answer


def without_echoes(text: str, said: Iterable[str], asked: Iterable[str]) -> str:
    """Remove sections from `text`, and the sentences that it copies from what the host `said`.

    The host may repeat what the user `asked`, so such words are removed only where they follow a
    copied sentence of the host's own.
    """
    if "<context" in text:
        tagged = _SECTION.finditer(mask_quoted(text))
        ours = (s for s in tagged if not s["unlabelled"] or "session" in text[s.start() : s.end()])
        text = _without(text, [section.span() for section in ours])
    text = _FILLER.sub("", text)
    hosts = "|".join(["", *map(_words_of, _SENTENCE.findall("\n".join(said))), ""])
    if hosts == "|":  # the host said nothing
        return text
    users = _words_of("\n".join(asked))
    copied, follows_a_copy, masked = [], False, mask_quoted(text)
    for sentence in _SENTENCE.finditer(masked):
        start, end = sentence.span()
        words = _words_of(text[start:end])
        # Words from the middle of a sentence, such as "the work is done", may be the model's own.
        is_the_hosts = f"|{words}" in hosts or f"{words}|" in hosts
        is_the_hosts &= bool(words.strip() and sentence[0].strip("`"))
        is_sure = len(words.split()) >= _LEAST_WORDS and words not in users
        follows_a_copy = is_the_hosts and (is_sure or follows_a_copy)
        if follows_a_copy:
            copied.append((start, end))
            follows_a_copy = not sentence[0].endswith("]")
    return _without(text, copied)


def _words_of(text: str) -> str:
    return " " + " ".join(re.findall(r"\w+", text.lower())) + " "


def _without(text: str, spans: list[tuple[int, int]]) -> str:
    if not spans:
        return text
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    kept = "".join(text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return kept.strip()
