"""The `repl` command, in which a person plays the model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from addenda.errors import ConfigError
from addenda.frontends import _repl
from addenda.frontends._commands.flags import Continue, GoalCheck, GoalText, Resume, chosen_session
from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import Settings, with_settings
from addenda.lab import load
from addenda.loop import Agent
from addenda.models import Model


@with_settings
def repl(
    settings: Settings,
    session: Annotated[
        str | None, Argument(metavar="ID", help="A stored session, or `last`. Else a new one.")
    ] = None,
    step: Annotated[str, Argument(help="Such as t2/i3.")] = "end",
    task: Annotated[str, Option(help="The user's first message.")] = "Look around.",
    cwd: Annotated[
        Path | None, Option(help="The workspace; for a stored session, a copy as it was found.")
    ] = None,
    resume: Resume = None,
    go_on: Continue = False,
    goal: GoalText = None,
    check: GoalCheck = None,
) -> None:
    """Play the model: see just what it would see, and write its cells."""
    if check and goal is None:
        raise ConfigError("--check needs --goal")

    def open_agent(model: Model) -> Agent:
        chosen = chosen_session(None, resume, go_on, cwd or Path())
        return make_agent(settings, cwd or Path(), model=model, session_id=chosen)

    if session is None:
        _repl.play_for_real(open_agent, task, goal, check)
    elif settings != Settings() or resume or go_on or goal:
        raise ConfigError(
            "a stored step takes no settings; to go on with its session, use --resume ID"
        )
    else:
        _repl.play_at(load(session), step, cwd)
