"""`addenda decide`: the other half of `addenda run --defer`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from addenda.context._api import Transcript
from addenda.errors import ConfigError
from addenda.frontends._commands.flags import Quiet
from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import Settings, with_settings
from addenda.frontends._terminal.approval import defer_all
from addenda.frontends._terminal.one_turn import conclude, request_line, watching
from addenda.frontends._terminal.output import write_out
from addenda.journal._api import SessionFolder
from addenda.loop import Reject


@with_settings
def decide(
    settings: Settings,
    session: Annotated[str, Argument(metavar="ID", help="A session's id, or `last`.")],
    request: Annotated[
        str | None, Argument(help="A call's id. Without it, they are listed.")
    ] = None,
    allow: Annotated[bool, Option("--allow", help="Make the call.")] = False,
    reject: Annotated[bool, Option("--reject", help="Refuse it.")] = False,
    reason: Annotated[str, Option(help="With --reject: tell the model why.")] = "",
    cwd: Annotated[Path | None, Option(help="The workspace (that of the call).")] = None,
    quiet: Quiet = False,
) -> None:
    """Allow or refuse a call that waits, and let the turn go on. Give the run's own flags again."""
    folder, transcript = SessionFolder.existing(session).latest(), Transcript()
    for record in folder.records():
        transcript.add(record.event)
    if request is None and not (allow or reject or reason):
        for call in transcript.pending.values():
            write_out(request_line(call.id, call.action))
        return
    if request is None or allow == reject or (allow and reason):
        raise ConfigError("give a call's id, and either --allow or --reject, which takes --reason")
    deferred = transcript.pending.get(request)
    workspace = cwd or Path((deferred and deferred.workspace) or "")
    with (
        make_agent(settings, workspace, session_id=folder.id, approve=defer_all) as agent,
        watching(agent, quiet=quiet) as show,
    ):
        turn = agent.decide(request, allow or Reject(reason), on_event=show)
    conclude(turn, agent.session_id)
