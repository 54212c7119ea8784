"""Agents whose command prints JSON events and exits: `pi` and `omp`. Each step is one process."""

import asyncio
import json
import re
import signal
from collections.abc import Callable
from typing import Any

from attrs import evolve, frozen

from addenda._util.figures import count, dollars
from addenda._util.log import ignoring
from addenda.context._messages import Usage, stated_sum
from addenda.supervision._kinds._base import Child, PromptedAgent, is_overflow, parse_command
from addenda.supervision._protocol import Activity, AgentSettings, SessionForgotten, StepResult

_FORGOTTEN = re.compile(
    r"(unknown|missing|no such|no|could not find) (session|conversation)"
    r"|(session|conversation)\b.{0,80}(not found|expired|does not exist)",
    re.IGNORECASE,
)


# Reading the events


class PiEvents:
    """Reads the JSON events of one run of `pi` or `omp` into a `StepResult`.

    A line that is no known event is passed over.
    """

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
    """Convert the usage that a message states, whose `input` leaves out the cached tokens."""
    read, written, fresh, output = (
        count(stated, name) for name in ("cacheRead", "cacheWrite", "input", "output")
    )
    if fresh is None or output is None:
        return Usage()
    whole = fresh + (read or 0) + (written or 0)
    return Usage(whole, read, written, output, dollars(stated, "cost", "total"))


# Running the command


@frozen
class CommandLine:
    """How the program of a headless agent is called."""

    program: str
    resume_flag: str
    prompt_on_stdin: bool  # where no other user can read it, and its size has no limit


def pi(settings: AgentSettings) -> "HeadlessAgent":
    return HeadlessAgent(settings, CommandLine("pi", "--session", prompt_on_stdin=True))


def omp(settings: AgentSettings) -> "HeadlessAgent":
    return HeadlessAgent(settings, CommandLine("omp", "--resume", prompt_on_stdin=False))


class HeadlessAgent(PromptedAgent):
    """An agent whose program is run anew for each step."""

    def __init__(self, settings: AgentSettings, command_line: CommandLine) -> None:
        super().__init__(settings)
        self._command_line = command_line
        flags = dict(settings.options)
        self._command = parse_command(flags.pop("command", command_line.program))
        self._command += ["--mode", "json", "--print"]
        self._command += ["--model", settings.model] if settings.model else []
        for name, value in flags.items():
            self._command += filter(None, [f"--{name.lstrip('-')}", value])
        self._warned = settings.yolo

    async def step(self, prompt: str) -> StepResult:
        prompt = self._with_context(prompt)
        command_line, resumed = self._command_line, self.session_id
        if not self._warned:
            self._warned = True
            self._tell(
                Activity("warning", f"addenda cannot approve or confine {command_line.program}")
            )
        command = [*self._command, *([command_line.resume_flag, resumed] if resumed else [])]
        command += [] if command_line.prompt_on_stdin else [prompt]
        events = PiEvents(self._tell)
        async with Child(command, self._settings.cwd) as child:
            child.stdin.write(prompt.encode() if command_line.prompt_on_stdin else b"")
            child.stdin.close()
            if await self._follow(child, events):
                return evolve(events.result, cut_short=True, error=None, overflowed=False)
            result, status = events.result, await child.wait()
            # This counts only before any reply, or a tool's output could pass for the error.
            said = f"{result.error} {child.last_words()}"
            if resumed and not events.replies and _FORGOTTEN.search(said):
                raise SessionForgotten(f"the agent no longer has the session {resumed}")
            if not result.error and (status or not events.replies):
                return evolve(result, error=child.obituary())
            return result

    async def _follow(self, child: Child, events: PiEvents) -> bool:
        """Read the process's events to their end, and return whether it had to be stopped."""
        with ignoring(asyncio.CancelledError):
            if await self._read(child, events, self._settings.max_turns_per_step):
                return False
        child.send(signal.SIGTERM)
        with ignoring(asyncio.CancelledError):  # the grace period is over
            await self._read(child, events, None)
        return True

    async def _read(self, child: Child, events: PiEvents, most_turns: int | None) -> bool:
        while not child.stdout.at_eof():
            with ignoring(ValueError):  # a line that is too long, and has been dropped
                events.read(await child.stdout.readline())
            self.session_id = events.session_id or self.session_id
            if most_turns and events.turns_with_tools >= most_turns:
                return False
        await child.wait()
        return True
