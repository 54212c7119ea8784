"""`addenda repl`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from addenda.errors import ConfigError
from addenda.frontends import _repl
from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import Settings, with_settings
from addenda.lab import load


@with_settings
def repl(
    settings: Settings,
    session: Annotated[
        str | None, Argument(metavar="ID", help="A stored session, or `last`. Else a new one.")
    ] = None,
    step: Annotated[str, Argument(help="Such as t2/i3.")] = "end",
    task: Annotated[str, Option(help="A new session's first message.")] = "Look around.",
    cwd: Annotated[
        Path | None, Option(help="The workspace; for a stored session, a copy as it was found.")
    ] = None,
) -> None:
    """Play the model: see just what it would see, and write its cells."""

    if session is None:
        _repl.play_afresh(lambda model: make_agent(settings, cwd or Path(), model=model), task)
    elif settings != Settings():
        raise ConfigError("a stored session is played as it was, and takes no settings")
    else:
        _repl.play_at(load(session), step, cwd)
