"""`addenda undo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from addenda.errors import ConfigError
from addenda.events import FilesFound
from addenda.frontends._commands.flags import Workspace
from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import SANDBOX_SETTINGS, Settings, with_some
from addenda.frontends._terminal.output import inert, write_out
from addenda.journal._api import SessionFolder, since_found
from addenda.models import ScriptedModel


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
    folder = SessionFolder.existing(session).latest()
    match since_found(record.event for record in folder.lineage()):
        # It is not taken from the journal, which may be a stranger's.
        case [FilesFound(root), *_] if root != str(cwd.resolve()):
            raise ConfigError(f"the session's files are in {root}; go there, or give it as --cwd")
    with make_agent(settings, cwd, session_id=folder.id, model=ScriptedModel([])) as agent:
        write_out(inert(str(agent.redo(force=force) if redo else agent.undo(step, force=force))))
