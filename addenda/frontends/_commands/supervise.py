"""The `supervise` command, which keeps a coding agent at work on a goal."""

import asyncio
import os
import re
import signal
from collections.abc import Coroutine
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option

from addenda import supervision
from addenda._util.text import read_prose
from addenda._util.wording import counted
from addenda.context._messages import Usage
from addenda.errors import AddendaError, ConfigError
from addenda.frontends._commands.flags import GoalFile, GoalText, Quiet, chosen_goal
from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import Settings
from addenda.frontends._terminal.output import make_console, styled, write_out
from addenda.loop import Agent
from addenda.renderers._for_people import render_usage
from addenda.renderers._values import cut_text
from addenda.supervision import (
    Activity,
    AgentSettings,
    Linked,
    Opened,
    Outcome,
    Restarted,
    Stepped,
    Supervised,
)
from addenda.supervision._kinds._own import OwnAgent
from addenda.supervision._run_log import Event


def supervise(
    message: Annotated[
        str | None, Argument(help="More for the agent, such as the answer that it waits for.")
    ] = None,
    agent: Annotated[
        str | None, Option(metavar="KIND", help="addenda, pi, omp, acp or script.")
    ] = None,
    goal: GoalText = None,
    goal_file: GoalFile = None,
    goal_budget: Annotated[
        int | None, Option(min=1, help="The steps that the goal may take (200).")
    ] = None,
    resume: Annotated[str | None, Option(metavar="ID", help="Go on with this run.")] = None,
    cwd: Annotated[Path, Option(help="The agent's folder.")] = Path(),
    model: Annotated[str | None, Option(help="The model, as the agent names it.")] = None,
    rules: Annotated[
        str | None, Option(metavar="TEXT|FILE", help="Told to each of the agent's sessions.")
    ] = None,
    max_turns_per_step: Annotated[
        int | None, Option(min=1, help="Take control back after this many model replies.")
    ] = None,
    yolo: Annotated[bool, Option("--yolo", help="Approve all that the agent asks for.")] = False,
    agent_option: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="For this kind of agent. Repeatable.")
    ] = None,
    context_limit: Annotated[
        int | None, Option(min=1, help="Keep the agent's context within this many tokens.")
    ] = None,
    step_timeout: Annotated[float, Option(help="Seconds that a step may take.")] = 1800,
    grace: Annotated[float, Option(help="Seconds from asking it to stop to killing it.")] = 15,
    max_cost: Annotated[float | None, Option(help="Stop once this many dollars are spent.")] = None,
    quiet: Quiet = False,
) -> None:
    """Keep a coding agent at work on a goal, compacting and handing off as its context fills."""
    outcome = _until_signalled(
        supervision.supervise(
            agent,
            chosen_goal(goal, goal_file),
            rules=read_prose(Path(rules), "rules") if rules and _names_a_file(rules) else rules,
            options=dict(map(_pair, agent_option or ())),
            resume=resume,
            message=message,
            cwd=cwd,
            model=model,
            max_turns_per_step=max_turns_per_step,
            yolo=yolo,
            goal_budget=goal_budget,
            context_limit=context_limit,
            step_timeout=step_timeout,
            grace=grace,
            max_cost=max_cost,
            kinds={"addenda": _configured},
            on_event=_Progress(make_console(stderr=True), quiet),
        )
    )
    if outcome.answer:
        write_out(outcome.answer)
    if outcome.status != "completed":
        why = " ".join(f"{outcome.status}: {outcome.reason}".split()).rstrip(":")
        raise AddendaError(f"{why} (--resume {outcome.id} goes on with it)")


def _names_a_file(rules: str) -> bool:
    """Whether `--rules` names a file, even a missing one.

    Otherwise a mistyped name would quietly become the text of the rules.
    """
    return os.path.exists(rules) or bool(re.fullmatch(r"\S+\.(md|txt)", rules))


def _pair(option: str) -> tuple[str, str]:
    key, equals, value = option.partition("=")
    if not key or not equals:
        raise ConfigError("write each --agent-option as KEY=VALUE")
    return key, value


def _configured(settings: AgentSettings) -> Supervised:
    """Make addenda's own agent, with the settings, extensions and MCP servers that `run` uses."""

    def make(**keywords: Any) -> Agent:
        return make_agent(Settings(), **keywords)

    return OwnAgent(settings, make)


def _until_signalled(work: "Coroutine[Any, Any, Outcome]") -> Outcome:
    """Run `work` until it ends, or until a signal cancels it.

    The agent is in a process group of its own, so each signal must be passed on to it.
    """
    received: list[int] = []

    async def main() -> Outcome:
        task = asyncio.create_task(work)

        def stop(number: int) -> None:
            received.append(number)
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise SystemExit(128 + received[0]) from None


class _Progress:
    def __init__(self, console: Console, quiet: bool) -> None:
        self._console = console
        self._quiet = quiet

    def __call__(self, event: Event) -> None:
        match event:
            case Activity("warning", text):
                self._show("warning: ", text, "yellow")
            case _ if self._quiet:
                pass
            case Opened():
                self._show("", f"run {event.id} of {event.agent}", "dim")
            case Linked(agent_session):
                self._show("", f"the agent's session is {agent_session}", "dim")
            case Activity(kind, text):
                self._show("  > " if kind == "tool" else "  ", text, "dim")
            case Stepped(purpose, result):
                self._show("  | ", result.text, "")
                self._show("  ! ", result.error or "", "yellow")
                held = f"; {result.tokens:,} in its context" if result.tokens else ""
                step = "step cut short" if result.cut_short else "step"
                name = "gist" if purpose == "gist" else step
                self._show("", f"{name}{_spent(result.usage)}{held}", "bold")
            case Restarted(action, reason):
                self._show("  ≡ ", f"{action}: {reason}", "blue")
            case Outcome(status=status, steps=steps, usage=usage):
                count = counted(steps, "step")
                self._show("", f"{status} after {count}{_spent(usage)}", "bold")

    def _show(self, gutter: str, text: str, style: str) -> None:
        for line in cut_text(text.strip(), 1500).splitlines():
            self._console.print(styled(gutter + line, style))


def _spent(usage: Usage) -> str:
    return "" if usage.input is None and usage.cost is None else f": {render_usage(usage)}"
