"""The commands that act once on an agent: `run`, `tools`, `decide` and `undo`.

`tools` lists what a run starts with, and `decide` answers a call that `run --defer` left waiting.
"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from addenda.context._transcript import Transcript
from addenda.errors import AddendaError, ConfigError
from addenda.events import FilesFound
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
from addenda.frontends._config.settings import (
    SANDBOX_SETTINGS,
    Settings,
    with_settings,
    with_settings_showing,
    with_some,
)
from addenda.frontends._terminal.approval import defer_all
from addenda.frontends._terminal.one_turn import conclude, request_line, watching
from addenda.frontends._terminal.output import inert, make_console, print_warnings, write_out
from addenda.frontends._terminal.piped import piped_text
from addenda.journal._sessions import StoredSession
from addenda.loop import Reject
from addenda.loop._insides import connected_tools
from addenda.loop._recipes.commands import is_command
from addenda.models import ScriptedModel
from addenda.workspace._trees import is_record_of, since_found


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
    with make_agent(
        settings, cwd, session_id=chosen, **(_deferring(settings) if defer else {})
    ) as agent:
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


def _deferring(settings: Settings) -> dict[str, Any]:
    """The keywords with which calls wait. Commands do too, since a question at a wall cannot."""
    return {"approve": defer_all, "approve_commands": settings.approve_commands is not False}


# Only these change the table. The others are accepted, so that a run's flags can be given again.
@with_settings_showing(["read_only", "isolation", "unconfined_shell", "extension", "builtins"])
def tools(settings: Settings, cwd: Workspace = Path()) -> None:
    """List the tools that an agent here starts with, as a Markdown table."""
    with make_agent(settings, cwd, model=ScriptedModel([])) as agent:
        write_out(connected_tools(agent).reference())
        print_warnings(agent.warnings, make_console(stderr=True))


@with_settings
def decide(
    settings: Settings,
    session: Annotated[str, Argument(metavar="ID", help="A session's id, or `last`.")],
    requests: Annotated[
        list[str] | None, Argument(help="The calls' ids. Without any, they are listed.")
    ] = None,
    allow: Annotated[bool, Option("--allow", help="Make the call.")] = False,
    reject: Annotated[bool, Option("--reject", help="Refuse it.")] = False,
    reason: Annotated[str, Option(help="With --reject: tell the model why.")] = "",
    cwd: Annotated[Path | None, Option(help="The workspace (that of the call).")] = None,
    quiet: Quiet = False,
) -> None:
    """Allow or refuse a call that waits, and let the turn go on. Give the run's own flags again."""
    stored = StoredSession.existing(session).latest()
    transcript = Transcript.of(record.event for record in stored.records())
    if not requests and not (allow or reject or reason):
        for call in transcript.pending.values():
            write_out(request_line(call.id, call.action))
        return
    if not requests or allow == reject or (allow and reason):
        raise ConfigError("give a call's id, and either --allow or --reject, which takes --reason")
    deferred = transcript.pending.get(requests[0])
    workspace = cwd or Path((deferred and deferred.workspace) or "")
    with (
        make_agent(settings, workspace, session_id=stored.id, **_deferring(settings)) as agent,
        watching(agent, quiet=quiet) as show,
    ):
        turn = agent.decide(dict.fromkeys(requests, allow or Reject(reason)), on_event=show)
    conclude(turn, agent.session_id)


@with_some(SANDBOX_SETTINGS)
def undo(
    settings: Settings,
    session: Annotated[str, Argument(metavar="ID", help="A session's id, or `last`.")],
    step: Annotated[str | None, Argument(help="Go back to before this (the last turn).")] = None,
    force: Annotated[bool, Option("--force", help="Overwrite files that you changed too.")] = False,
    redo: Annotated[bool, Option("--redo", help="Take back the last undo.")] = False,
    cwd: Workspace = Path(),
) -> None:
    """Put the prompt, the variables and the files back as they were before a turn or a step."""
    if redo and step:
        raise ConfigError("--redo takes no step")
    stored = StoredSession.existing(session).latest()
    match since_found(record.event for record in stored.lineage()):
        # The folder is not taken from the journal, which may be a stranger's.
        case [FilesFound(root) as found, *_] if not is_record_of(found, str(cwd.resolve())):
            raise ConfigError(f"the session's files are in {root}; go there, or give it as --cwd")
    with make_agent(settings, cwd, session_id=stored.id, model=ScriptedModel([])) as agent:
        write_out(inert(str(agent.redo(force=force) if redo else agent.undo(step, force=force))))
