"""Command lines that print JSON events and exit: `pi` and `omp`. Each step is one process."""

import asyncio
import re
import signal

from attrs import evolve, frozen

from addenda._util.log import ignoring
from addenda.supervision._kinds._base import PromptedAgent
from addenda.supervision._kinds._child import Child, parse_command
from addenda.supervision._kinds._pi_events import PiEvents
from addenda.supervision._protocol import Activity, AgentSettings, SessionForgotten, StepResult

_FORGOTTEN = re.compile(
    r"(unknown|missing|no such|no|could not find) (session|conversation)"
    r"|(session|conversation)\b.{0,80}(not found|expired|does not exist)",
    re.IGNORECASE,
)


@frozen
class CommandLine:
    """How one such program is called."""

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
            # Only before any reply, or a tool's output could pass for it.
            said = f"{result.error} {child.last_words()}"
            if resumed and not events.replies and _FORGOTTEN.search(said):
                raise SessionForgotten(f"the agent no longer has the session {resumed}")
            if not result.error and (status or not events.replies):
                return evolve(result, error=child.obituary())
            return result

    async def _follow(self, child: Child, events: PiEvents) -> bool:
        """Read to its end. Whether it had to be stopped."""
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
