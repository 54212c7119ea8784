"""The commands that read a stored session. Each follows its handoffs."""

import re
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from addenda import lab
from addenda._util.log import ignoring
from addenda._util.wording import counted
from addenda.errors import ConfigError, JournalError
from addenda.frontends._commands.flags import AsJson, SessionName
from addenda.frontends._terminal import lab_views
from addenda.frontends._terminal.lab_views import show_differences, show_edits, write_json
from addenda.frontends._terminal.output import inert, write_out

_JOURNALS_LINE = re.compile(rb'\{"type": "(session_started|prompt_frozen)"')
_STEP = "A step such as t2/i3, a turn such as t2, `start` or `end`."


def load(session: str) -> lab.History:
    """Read a session. If the file is another agent's log, the error says so."""
    try:
        return lab.load(session)
    except (ConfigError, JournalError):
        if not (requests := _requests_of_another(Path(session))):
            raise
    raise JournalError(
        f"{session} is another agent's log, with {counted(requests, 'request')}, and no session "
        f"of addenda's; `addenda cache audit {shlex.quote(session)}` reads it"
    )


def _requests_of_another(log: Path) -> int:
    """How many requests the audit finds in a file, unless that is a journal, however damaged."""
    with ignoring(ConfigError, JournalError, OSError, ValueError):
        if log.is_file():
            with log.open("rb") as file:
                is_journal = _JOURNALS_LINE.search(file.read(1 << 20))
            return 0 if is_journal else lab.audit(log).requests
    return 0


def show(
    session: SessionName,
    step: Annotated[str | None, Argument(help=_STEP)] = None,
    as_dict: Annotated[bool, Option("--dict", help="The dict that the step saw.")] = False,
    prompt: Annotated[bool, Option("--prompt", help="The step's whole prompt, as text.")] = False,
    request: Annotated[bool, Option("--request", help="The exact body that was sent.")] = False,
    errors: Annotated[
        bool, Option("--errors", help="Only steps in which something failed.")
    ] = False,
    tool: Annotated[str | None, Option(metavar="NAME", help="Only steps that called it.")] = None,
    text: Annotated[str | None, Option(help="Only steps that hold this, in any case.")] = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on while the session runs.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a session's transcript, its dict at a step, or a step's exact request."""
    filtered = errors or tool is not None or text is not None
    if as_dict + prompt + request + filtered + follow > 1 or (follow and (step or as_json)):
        raise ConfigError("choose one of --dict, --prompt, --request, --follow and the filters")
    history = load(session)
    if as_dict:
        lab_views.show_dict(history.state(step or "end"), as_json=as_json)
    elif prompt:
        lab_views.show_prompt(history.prompt(step or "end"), as_json=as_json)
    elif request:
        lab_views.show_request(history, step or "end")
    else:
        steps = lab_views.at(history, step, lab.steps(history, errors=errors, tool=tool, text=text))
        lab_views.show_steps(history, steps, as_json=as_json)
        if follow:
            lab_views.show_events(history.follow())


def diff(
    session: SessionName,
    before: Annotated[str, Argument(metavar="A", help=_STEP)],
    after: Annotated[str, Argument(metavar="B", help="Another, or OTHER_ID:STEP.")],
    values: Annotated[bool, Option("--values", help="Old values beside new ones.")] = False,
    as_json: AsJson = False,
    files: Annotated[bool, Option("--files", help="How the workspace changed instead.")] = False,
) -> None:
    """Show how the dict changed between two steps, as the statements that would do it."""
    if files:
        return lab_views.show_file_diff(load(session), before, after, as_json=as_json)
    names = [named.rpartition(":") for named in (before, after)]
    histories = {name: load(name or session) for name in {n for n, _, _ in names}}
    old, new = (histories[name].state(step) for name, _, step in names)
    return show_differences(lab.differences(old, new), values=values, as_json=as_json)


def blame(
    session: SessionName,
    path: Annotated[str, Argument(help='Such as memory.plan, or session["cart"]["items"][0].')],
    as_json: AsJson = False,
) -> None:
    """Show every step that changed a key, who changed it, and after what."""
    show_edits(lab.blame(load(session), path), as_json=as_json)


def verify(session: SessionName, as_json: AsJson = False) -> None:
    """Check that every prompt was true, and extended the one before it."""
    verdict = lab.verify(load(session))
    if verdict.ok and not verdict.requests:
        raise JournalError("the journal holds no request, so there is nothing to verify")
    if as_json:
        write_json(verdict)
    elif verdict.problem:
        write_out(inert(f"FAILED at line {verdict.line}: {verdict.problem}"))
    else:
        write_out(f"ok: {verdict.requests} requests, each true and extending the one before it")
    raise Exit(0 if verdict.ok else 1)
