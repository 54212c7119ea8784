"""Reading the JSON events that `pi` and `omp` print."""

import json
from collections.abc import Callable
from typing import Any

from attrs import evolve

from addenda._util.figures import count, dollars
from addenda.context._api import Usage, stated_sum
from addenda.supervision._kinds._base import is_overflow
from addenda.supervision._protocol import Activity, StepResult


class PiEvents:
    """Of one run of the command. A line that is no known event is passed over."""

    def __init__(self, tell: Callable[[Activity], None]) -> None:
        self.session_id: str | None = None
        self.result = StepResult()
        self.replies = 0
        self.turns_with_tools = 0  # that have ended
        self._called = False
        self._tell = tell

    def read(self, line: bytes) -> None:
        try:
            event = json.loads(line.decode("utf-8-sig", "replace"))
        except (ValueError, RecursionError):
            return
        match event:
            case {"type": "session", "id": str(session_id)} if session_id.isprintable():
                self.session_id = session_id
            # Several events carry each message; only this one is counted.
            case {"type": "message_end", "message": {"role": "assistant"} as message}:
                self._reply(message)
            case {"type": "tool_execution_start", "toolName": str(name)}:
                self._called = True
                arguments = json.dumps(event.get("args", {}), ensure_ascii=False)
                self._tell(Activity("tool", f"{name} {arguments}"))
            case {"type": "turn_end" | "turn_start"}:
                self.turns_with_tools += self._called
                self._called = False
            case {"type": "auto_retry_start", "errorMessage": str(why)}:
                self._tell(Activity("warning", f"{why}; the agent tries again"))
            case {"error": str(why) | {"message": str(why)}} if why:
                is_full = event.get("reason") == "context_full" or is_overflow(why)
                self.result = evolve(self.result, error=why, overflowed=is_full)

    def _reply(self, message: Any) -> None:
        self.replies += 1
        text, stop = _text(message.get("content")), message.get("stopReason")
        usage = _usage(message.get("usage"))
        error = str(message.get("errorMessage") or stop) if stop in ("error", "aborted") else None
        if text and stop == "toolUse":
            self._tell(Activity("text", text))
        self.result = StepResult(
            text,
            stated_sum(self.result.usage, usage),
            (usage.input or 0) + (usage.output or 0) or self.result.tokens,
            cut_short=stop in ("toolUse", "length"),
            error=error,
            overflowed=is_overflow(error),
        )


def _text(content: object) -> str:
    blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
    texts = (b.get("text") for b in blocks if isinstance(b, dict) and b.get("type") == "text")
    return "\n".join(text for text in texts if isinstance(text, str))


def _usage(stated: object) -> Usage:
    """Its `input` leaves out what was cached."""
    read, written, fresh, output = (
        count(stated, name) for name in ("cacheRead", "cacheWrite", "input", "output")
    )
    if fresh is None or output is None:
        return Usage()
    whole = fresh + (read or 0) + (written or 0)
    return Usage(whole, read, written, output, dollars(stated, "cost", "total"))
