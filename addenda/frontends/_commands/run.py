"""`addenda run`, and `addenda tools`, which lists what a run starts with."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from addenda.errors import AddendaError, ConfigError
from addenda.frontends._commands.flags import (
    Continue,
    GoalCheck,
    GoalFile,
    GoalText,
    NewId,
    Quiet,
    Resume,
    Workspace,
    chosen_goal,
    chosen_session,
)
from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import Settings, with_settings
from addenda.frontends._slash import is_command
from addenda.frontends._terminal.approval import defer_all
from addenda.frontends._terminal.one_turn import conclude, watching
from addenda.frontends._terminal.output import write_out
from addenda.frontends._terminal.piped import piped_text
from addenda.models import ScriptedModel


@with_settings
def run(
    settings: Settings,
    prompt: Annotated[
        str | None, Argument(help="The task. Piped input is added to it; - reads it from there.")
    ] = None,
    cwd: Workspace = Path(),
    session_id: NewId = None,
    resume: Resume = None,
    go_on: Continue = False,
    goal: GoalText = None,
    goal_file: GoalFile = None,
    goal_budget: Annotated[int, Option(min=1, help="The steps that the goal may take.")] = 200,
    check: GoalCheck = None,
    quiet: Quiet = False,
    image: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Send this with the task. Repeatable.")
    ] = None,
    defer: Annotated[
        bool, Option("--defer", help="Ask no permission now: stop, for `addenda decide`.")
    ] = False,
) -> None:
    """Give the agent one task, and print its answer."""
    goal = chosen_goal(goal, goal_file)
    if check and goal is None:
        raise ConfigError("--check needs --goal or --goal-file")
    chosen = chosen_session(session_id, resume, go_on, cwd)
    if (piped := piped_text(needed=prompt == "-")) or prompt == "-":
        prompt = piped if prompt in (None, "-") else f"{prompt}\n\n{piped}"
    if prompt is not None and not prompt.strip():
        raise ConfigError("the prompt is empty; give a prompt, piped input or a goal")
    approver: dict[str, Any] = {"approve": defer_all} if defer else {}
    with make_agent(settings, cwd, session_id=chosen, **approver) as agent:
        if goal is not None:
            agent.set_goal(goal, budget=goal_budget, check=check)
        pursued = bool(agent.goal and agent.goal.status == "active")
        if not (prompt := "Work on the goal." if prompt is None and pursued else prompt):
            raise ConfigError("give a prompt, piped input or a goal")
        with watching(agent, quiet=quiet) as show:
            if not piped and is_command(prompt, agent.commands):
                return write_out(agent.command(prompt, on_event=show) or "")
            turn = agent.run(prompt, images=image or (), on_event=show)
    conclude(turn, agent.session_id)
    if pursued and agent.goal and agent.goal.status != "complete":
        raise AddendaError(f"the goal is {agent.goal.status}: {agent.goal.reason}")
    return None


@with_settings
def tools(settings: Settings, cwd: Workspace = Path()) -> None:
    """List the tools that an agent here starts with, as a Markdown table."""
    with make_agent(settings, cwd, model=ScriptedModel([])) as agent:
        write_out(agent.tools.reference())
