"""The narrator: which text of a session is the user's, a thought, prose, or the answer.

The terminal, the chat, the editor and Paperclip all ask it, so they agree. It works the same on
live events, where a reply comes in pieces, and on a journal's, where it comes whole.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal

from attrs import frozen

from addenda import events as ev
from addenda.context._messages import Reply
from addenda.renderers._replies._code import sound_fence, without_thought

_THOUGHT_TAGS = ("<think>", "<thinking>")
# Where text may stop being prose: a fence, or a call that the server did not parse.
_FENCE_MARKS = re.compile(r"```|~~~|`{1,2}\Z|~{1,2}\Z")
_CALL_TAGS = ("<tool_call>", "<function", "[TOOL_CALLS]", "<|")


@frozen
class Words:
    """A piece of text. An `answer` is one that came through `finish`, and so was not prose."""

    kind: Literal["user", "thought", "prose", "answer"]
    text: str
    anew: bool = False  # this is all of the reply's prose, and replaces the earlier pieces


class Narrator:
    """Turns events into `Words`. Prose never includes the fence that runs as a cell.

    While `is_fenced()`, streamed text is held back from its first fence, until the next events
    show whether that was a cell.
    """

    def __init__(self, is_fenced: Callable[[], bool] = lambda: False) -> None:
        self._is_fenced = is_fenced
        self._ran_last = False  # a cell has run, and no reply has come since
        self._text: str | None  # the whole reply, and then what the prompt keeps of it
        self._expect_reply()

    @property
    def held(self) -> str:
        """Streamed text that is not yet known to be prose."""
        return self._stream.held

    @property
    def has_streamed_text(self) -> bool:
        return "text" in self._streamed

    def words(self, event: ev.Event) -> list[Words]:
        """The words that `event` adds. Show them before the event itself."""
        return [words for words in self._words(event) if words.text or words.anew]

    def _words(self, event: ev.Event) -> Iterator[Words]:
        match event:
            case ev.TurnStarted(text=text, by="user") | ev.MessageQueued(text, "user"):
                yield Words("user", text)
            case ev.RequestSent() | ev.RequestRetried():
                self._expect_reply()
                self._ran_last = False
            case ev.TextStreamed(_, "reasoning", text):
                self._streamed.add("reasoning")
                yield Words("thought", text)
            case ev.TextStreamed(_, "text", text):
                self._streamed.add("text")
                yield from self._stream.add(text)
            case ev.ReplyReceived(reply=reply):
                yield from self._unstreamed_thoughts(reply)
                self._text = reply.text
            case ev.MessageAdded(message) if message.role == "assistant":
                self._text = message.text
                if message.calls:
                    yield from self._settle(cell_follows=False)
            case ev.CellStarted(by="model"):
                self._ran_last = True
                yield from self._settle(cell_follows=True)
            case ev.MessageAdded() | ev.ReplyRejected():
                yield from self._settle(cell_follows=False)
            case ev.TurnEnded(answer=answer):
                yield from self._settle(cell_follows=False)
                yield Words("answer", answer if self._ran_last else "")
                self._ran_last = False

    def _expect_reply(self) -> None:
        self._stream = _Stream(holds_fences=self._is_fenced())
        self._streamed: set[str] = set()
        self._text = None
        self._settled = False

    def _unstreamed_thoughts(self, reply: Reply) -> Iterator[Words]:
        if "reasoning" not in self._streamed:
            yield Words("thought", reply.reasoning)
        stream = self._stream if self.has_streamed_text else _Stream(holds_fences=False)
        unread = "" if self.has_streamed_text else reply.text
        pieces = (*stream.add(unread), stream.rest_of_thought())
        yield from (words for words in pieces if words.kind == "thought")

    def _settle(self, *, cell_follows: bool) -> Iterator[Words]:
        """The rest of the reply's prose, now that it is known what became of the reply."""
        if self._settled:
            return
        released, held = self._stream.released, self._stream.held
        self._settled, self._stream = True, _Stream(holds_fences=False)
        # With no whole text, the reply was cut short.
        prose = released + held if self._text is None else without_thought(self._text).lstrip()
        if cell_follows and (fence := sound_fence(prose)):
            prose = prose[: fence.start]
        if prose.startswith(released):
            yield Words("prose", prose.removeprefix(released))
        elif prose.strip() != released.strip():
            yield Words("prose", prose, anew=True)


class _Stream:
    """Sorts a reply's text as it arrives. What is shown cannot be taken back, so some is held."""

    def __init__(self, *, holds_fences: bool) -> None:
        self.held = ""
        self._released: list[str] = []
        self._holds_fences = holds_fences
        self._closing_tag = ""  # of the thought that is open
        self._in_prose = False

    @property
    def released(self) -> str:
        """The prose that has been given out."""
        return "".join(self._released)

    def add(self, text: str) -> Iterator[Words]:
        self.held += text
        if not self._in_prose and not self._closing_tag:
            start = self.held.lstrip()
            if tag := next((tag for tag in _THOUGHT_TAGS if start.startswith(tag)), None):
                self.held, self._closing_tag = start.removeprefix(tag), f"</{tag[1:]}"
            elif start.startswith(_CALL_TAGS):
                return
            elif any(tag.startswith(start) for tag in (*_THOUGHT_TAGS, *_CALL_TAGS)):
                return  # it is too short to tell
            else:
                self.held, self._in_prose = start, True
        if tag := self._closing_tag:
            thought, closed, rest = self.held.partition(tag)
            if closed:
                self.held = self._closing_tag = ""
                yield Words("thought", thought)
                yield from self.add(rest)
            else:
                yield Words("thought", self._take(max(len(thought) - len(tag), 0)))
        else:
            marks = _FENCE_MARKS.search(self.held) if self._holds_fences else None
            self._released.append(self._take(marks.start() if marks else len(self.held)))
            yield Words("prose", self._released[-1])

    def rest_of_thought(self) -> Words:
        """Take the held end of a thought that was never closed, once the reply is over."""
        return Words("thought", self._take(len(self.held) if self._closing_tag else 0))

    def _take(self, count: int) -> str:
        taken, self.held = self.held[:count], self.held[count:]
        return taken


def with_prose(so_far: str, added: Iterable[Words]) -> str:
    """Add new words to a reply's prose, for a view that gathers it before showing it."""
    for words in added:
        if words.kind == "prose":
            so_far = words.text if words.anew else so_far + words.text
    return so_far
