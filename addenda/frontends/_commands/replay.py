"""The `replay` command, which runs a session's cells again and compares the results."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from addenda import __version__, lab
from addenda.events import SessionStarted
from addenda.frontends._commands.flags import AsJson, SessionName
from addenda.frontends._commands.reading import load
from addenda.frontends._terminal.lab_views import show_replay
from addenda.frontends._terminal.output import tell_user
from addenda.sandbox._host._backends import Isolation


def replay(
    session: SessionName,
    workspace: Annotated[Path | None, Option(help="A copy of the workspace as it was.")] = None,
    isolation: Annotated[
        Isolation, Option(help="How cells are confined. none: not at all.")
    ] = "auto",
    as_json: AsJson = False,
) -> None:
    """Run a session's cells again in a scratch folder. Exits 1 if any result differs."""
    history = load(session)
    if show_replay(lab.replay(history, workspace=workspace, isolation=isolation), as_json=as_json):
        return
    first = history.events[0]
    if isinstance(first, SessionStarted) and first.version != __version__:
        tell_user(f"addenda {first.version} recorded this, and may have laid results out otherwise")
    raise Exit(1)
