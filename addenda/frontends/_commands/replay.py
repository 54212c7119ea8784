"""`addenda replay`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from addenda import lab
from addenda.frontends._commands.flags import AsJson, SessionName
from addenda.frontends._terminal.lab_views import show_replay
from addenda.sandbox._api import Isolation


def replay(
    session: SessionName,
    workspace: Annotated[Path | None, Option(help="A copy of the workspace as it was.")] = None,
    isolation: Annotated[
        Isolation, Option(help="How cells are confined. none: not at all.")
    ] = "auto",
    as_json: AsJson = False,
) -> None:
    """Run a session's cells again in a scratch folder. Exits 1 if any result differs."""

    cells = lab.replay(lab.load(session), workspace=workspace, isolation=isolation)
    if not show_replay(cells, as_json=as_json):
        raise Exit(1)
