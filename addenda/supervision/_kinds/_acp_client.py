"""Our side of an ACP connection: it hears updates and answers requests for permission."""

import asyncio
from collections.abc import Callable
from typing import Any

from acp import schema

from addenda.context._api import Usage
from addenda.supervision._protocol import Activity, AgentSettings


class Client:
    """It offers no files and no terminal, so an agent uses its own."""

    def __init__(self, settings: AgentSettings, tell: Callable[[Activity], None]) -> None:
        self._settings = settings
        self._tell = tell
        self.session_id: str | None = None  # updates of any other, and a replay, are passed over
        self.stopping = asyncio.Event()
        self.text = ""  # the agent's last message
        self._text_is_whole = False  # a tool call has followed it, so more text is another message
        self.context: schema.UsageUpdate | None = None
        self._finished: set[str] = set()

    def start_prompt(self, session_id: str) -> None:
        self.session_id, self.text, self.context, self._finished = session_id, "", None, set()
        self.stopping.clear()

    async def session_update(self, session_id: str, update: object, **_: Any) -> None:
        if session_id != self.session_id:
            return
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)):
                self.text = text if self._text_is_whole else self.text + text
                self._text_is_whole = False
            case schema.UsageUpdate():
                self.context = update
            case schema.ToolCallStart():
                # A call that is reported once it is over, such as a turn's diff, may follow the
                # answer. Any other shows that the text was not the answer.
                if update.status != "completed":
                    if self.text.strip():
                        self._tell(Activity("text", self.text.strip()))
                    self.text = ""
                self._text_is_whole = True
                self._tell(Activity("tool", update.title))
                self._count(update.tool_call_id, update.status)
            case schema.ToolCallProgress():
                self._count(update.tool_call_id, update.status)

    async def request_permission(
        self, options: list[schema.PermissionOption], tool_call: schema.ToolCallUpdate, **_: Any
    ) -> schema.RequestPermissionResponse:
        # An "always" might be kept by the agent, and outlive this run.
        kinds = ("allow_once", "allow_always") if self._settings.yolo else ("reject_once",)
        offered = (option for kind in kinds for option in options if option.kind == kind)
        if not self._settings.yolo:
            self._tell(
                Activity("warning", f"refused without --yolo: {tool_call.title or 'a tool'}")
            )
        if self.stopping.is_set() or not (chosen := next(offered, None)):
            return schema.RequestPermissionResponse(
                outcome=schema.DeniedOutcome(outcome="cancelled")
            )
        return schema.RequestPermissionResponse(
            outcome=schema.AllowedOutcome(outcome="selected", option_id=chosen.option_id)
        )

    def _count(self, call: str, status: str | None) -> None:
        """The protocol does not show a model's turns, so tool calls stand for them."""
        if status in ("completed", "failed"):
            self._finished.add(call)
            if len(self._finished) == self._settings.max_turns_per_step:
                self.stopping.set()


def usage_of(stated: schema.Usage | None, cost: float | None) -> Usage:
    if not stated:
        return Usage(cost=cost)
    read, written = stated.cached_read_tokens, stated.cached_write_tokens or 0
    cached = (read or 0) + written
    # Agents differ on whether the input has the cached tokens in it. The total tells.
    apart = stated.total_tokens >= stated.input_tokens + cached + stated.output_tokens
    return Usage(stated.input_tokens + cached * apart, read, written, stated.output_tokens, cost)
