"""A run's events as the JSON lines of omp and pi, arranged for how Paperclip's adapter reads them.

The adapter must not take a live session for a stale one. After a failed run it searches stdout and
stderr for a word such as "missing" near "session", and on a match drops the session and runs the
task again. A cell, a model or a server can write those words, so they are disguised in all output.
"""

import io
import json
import os
import re
import sys
from typing import IO, Any

from addenda import events as ev
from addenda.context._messages import Reply, Usage, stated_sum
from addenda.frontends._terminal.output import inert
from addenda.renderers._narrator import Narrator, with_prose
from addenda.renderers._values import cut_text

_GONE = re.compile(rb"unknown|missing|not found|could not find|no such|expired", re.IGNORECASE)
_SESSION = re.compile(rb"session|conversation|resume", re.IGNORECASE)
_WORD_JOINER = "\u2060".encode()
# The adapter keeps only the last 4 MiB. That must always hold the session's id, and in the end
# the whole answer too, at up to 12 bytes a character.
_ANNOUNCE_EVERY_BYTES = 1 << 19
_MOST_CHARS = 250_000


class EventStream:
    """Writes a run's events to `out`. A reply is one message, written once its fate is known."""

    def __init__(self, out: IO[bytes], session_id: str | None) -> None:
        self.session_id = session_id
        self.show_thinking = True
        self.route: dict[str, str] = {}  # the provider and the model
        self._out = out
        self._unannounced_bytes = 0
        self._total = Usage()
        self._stop_reason = "error"  # until the turn has ended
        self._reply: Reply | None = None  # held until it is known whether it has cells
        self._narrator = Narrator()
        self._prose = self._thought = ""  # of that reply
        self._summary = ""  # the adapter takes the assistant's last text as one, even a thought
        self._summary_is_thought = False

    def start(self, session_id: str, prompt: str) -> None:
        self.session_id = session_id
        self.announce()
        self._write("agent_start")
        self._write("message_end", message={"role": "user", "content": _content(prompt)})

    def announce(self) -> None:
        self._unannounced_bytes = 0
        if self.session_id:
            self._write("session", id=self.session_id)

    def __call__(self, event: ev.Event) -> None:
        words = self._narrator.words(event)
        self._prose = with_prose(self._prose, words)
        self._thought += "".join(each.text for each in words if each.kind == "thought")
        match event:
            case ev.RequestSent():
                self._show_reply("stop")
                self._prose = self._thought = ""
                self._write("turn_start")
            case ev.RequestRetried(_, attempt, error, wait):
                self._prose = self._thought = ""
                delay = round(wait * 1000)
                self._write("auto_retry_start", attempt=attempt, delayMs=delay, errorMessage=error)
            case ev.ReplyReceived(reply=reply):
                self._total, self._reply = stated_sum(self._total, reply.usage), reply
            case ev.Completed(reply=Reply(usage=usage)) | ev.ChildEnded(usage=usage):
                self._total = stated_sum(self._total, usage)
                self._assistant([], stopReason="stop", usage=_usage(usage))
            case ev.ReplyRejected(_, reason):
                self._show_reply("error", errorMessage=f"reply rejected: {reason}")
            case ev.CellStarted(place, code):
                self._show_reply("toolUse")
                call = {"toolCallId": str(place), "toolName": "python"}
                self._write("tool_execution_start", **call, args={"code": code})
            case ev.CellEnded(place, result, status):
                call = {"toolCallId": str(place), "toolName": "python"}
                shown = {"content": _content(result)}
                self._write("tool_execution_end", **call, result=shown, isError=status != "ok")
            case ev.HandedOff(successor):
                self.session_id = successor
                self.announce()
            case ev.Warned(text):
                warn(text)
            case ev.TurnEnded(stop_reason=reason):
                self._stop_reason = reason
            case ev.Said(text):
                print(inert(text), file=sys.stderr)

    def end(self, answer: str = "", error: str | None = None) -> None:
        self._show_reply("stop")
        if answer and answer.strip() != self._summary.strip():
            # The answer came from `finish`, or from an extension.
            self._assistant(_content(answer), stopReason="stop")
        elif self._summary_is_thought:
            self._assistant(_content("(no answer)"), stopReason="error" if error else "stop")
        if error:
            self._write("error", error=cut_text(error, 4000), reason=self._stop_reason)
        self.announce()
        # The last usage wins, so this one is the sum. With text, it would be shown once more.
        totals = {"role": "assistant", "content": [], **self.route, "usage": _usage(self._total)}
        self._write("agent_end", message=totals)

    def _show_reply(self, stop: str, **more: str) -> None:
        if not (reply := self._reply):
            return
        self._reply = None
        if self.show_thinking and self._thought.strip():
            # A thought is a message of its own, or the adapter would join it to the text.
            self._assistant(_content(self._thought, "thinking"))
            self._summary, self._summary_is_thought = "", True
        text = "" if stop == "error" else self._prose
        if stop == "toolUse":
            text = text.strip()
        self._assistant(_content(text), stopReason=stop, usage=_usage(reply.usage), **more)
        if text:
            self._summary, self._summary_is_thought = text, False

    def _assistant(self, content: list[dict[str, str]], **more: object) -> None:
        message = {"role": "assistant", "content": content, **self.route, **more}
        self._write("message_end", message=message)

    def _write(self, kind: str, **fields: object) -> None:
        # In ASCII, since the adapter decodes each chunk of the pipe by itself.
        line = disguise_json(json.dumps({"type": kind, **fields}).encode()) + b"\n"
        self._out.write(line)
        self._out.flush()
        self._unannounced_bytes += len(line)
        if self._unannounced_bytes > _ANNOUNCE_EVERY_BYTES:
            self.announce()


def warn(text: str) -> None:
    print(f"addenda: warning: {inert(text)}", file=sys.stderr)


def _content(text: str, kind: str = "text") -> list[dict[str, str]]:
    return [{"type": kind, "text": cut_text(text, _MOST_CHARS)}] if text else []


def _usage(usage: Usage) -> dict[str, Any]:
    """Convert usage to pi's form, whose `input` leaves out what was read from or put in a cache."""
    read, written = usage.cache_read or 0, usage.cache_write or 0
    figures = {
        "input": None if usage.input is None else usage.input - read - written,
        "output": usage.output,
        "cacheRead": usage.cache_read,
        "cacheWrite": usage.cache_write,
        "cost": None if usage.cost is None else {"total": usage.cost},
    }
    return {name: figure for name, figure in figures.items() if figure is not None}


# Disguising the words that mark a stale session


def disguise_json(line: bytes) -> bytes:
    """Escape a letter of each word that marks a stale session. The JSON value stays the same.

    It is the last letter that is escaped, since the first may belong to a `\\n`.
    """
    return _GONE.sub(lambda word: word[0][:-1] + b"\\u%04x" % word[0][-1], line)


def disguise_stderr() -> None:
    """Send all that Python prints to stderr, where it looks the same but cannot match as stale."""
    sys.stdout = sys.stderr = io.TextIOWrapper(
        io.BufferedWriter(_Disguising(2, "w", closefd=False)),
        encoding="utf-8",
        errors="backslashreplace",
        line_buffering=True,
    )


def report_stale(session_id: str) -> None:
    """Tell the adapter that the session is stale. This is the one line that is not disguised."""
    os.write(2, f"addenda: unknown session: {ascii(session_id[:128])[1:-1]}\n".encode())


class _Disguising(io.FileIO):
    def write(self, data: Any) -> int:
        text = bytes(data)
        if _SESSION.search(text):
            text = _GONE.sub(lambda word: word[0][:-1] + _WORD_JOINER + word[0][-1:], text)
        while text:
            text = text[super().write(text) :]
        return len(data)
