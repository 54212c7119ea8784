"""The commands that manage stored sessions, running or not."""

import json
import os
import shlex
import time
import warnings
from pathlib import Path
from typing import Annotated

import attrs
from typer import Argument, Option

from addenda import lab
from addenda._util.wording import counted
from addenda.context._events import make_note, not_blank
from addenda.errors import ConfigError
from addenda.events import MessageQueued
from addenda.frontends._commands.flags import AsJson, store_flags
from addenda.frontends._terminal.output import inert, make_console, tell_user, write_out
from addenda.journal._sessions import StoredSession
from addenda.lab._sessions import history_of

SessionId = Annotated[str, Argument(metavar="ID", help="A session's id, or `last`.")]


def sessions(
    remove: Annotated[
        list[str] | None, Option(metavar="ID", help="Delete this one. Repeatable.")
    ] = None,
    remove_owner: Annotated[
        str | None, Option(metavar="NAME", help="Delete all that is this owner's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the stored sessions, newest first, or remove some."""
    store = lab.open_store()
    if remove_owner is not None:
        if os.environ.get("ADDENDA_OWNER", remove_owner) != remove_owner:
            raise ConfigError("--owner and --remove-owner name different owners")
        count = len(store.sessions(owner=remove_owner))
        store.remove(owner=remove_owner)
        write_out(inert(f"removed {counted(count, 'session')} of {remove_owner}"))
    elif remove:
        for stored in dict.fromkeys([StoredSession.of_anyone(name) for name in remove]):
            stored.remove()
            write_out(f"removed {stored.id}")
    elif as_json:
        write_out(json.dumps([attrs.asdict(summary) for summary in store.sessions()], indent=1))
    else:
        for each in store.sessions():
            when = time.strftime("%Y-%m-%d %H:%M", time.localtime(each.updated))
            about = f"continued in {each.continued_in}" if each.continued_in else each.first_prompt
            name = f"{each.id} (of {each.owner})" if each.owner else each.id
            write_out(
                inert(f"{name:10}  {when}  {each.workspace or '-'}  {' '.join(about[:60].split())}")
            )


def fork(
    session: SessionId,
    step: Annotated[str, Argument(help="The step before which it branches off, or `end`.")] = "end",
    session_id: Annotated[str | None, Option(metavar="ID", help="Name the new session.")] = None,
    files: Annotated[
        Path | None, Option(metavar="FOLDER", help="Copy that step's files to this new folder.")
    ] = None,
) -> None:
    """Start a new session from a step of another, sharing its cached prefix. Prints its id."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        forked = lab.load(session).fork(step, session_id=session_id, files=files)
    write_out(forked)
    for warning in caught:
        tell_user(str(warning.message))
    about_files = f"Its files are in {files}" if files else "Files are not rewound"
    flags = shlex.join([forked, *(["--cwd", str(files)] if files else []), *store_flags()])
    make_console(stderr=True).print(
        f"The prompt, memory and variables are as at {step}. {about_files}.\n"
        f'Go on with: addenda run --resume {flags} "..."'
    )


def export(
    session: SessionId,
    file: Annotated[Path | None, Argument(help="By default, ID.addenda here.")] = None,
    move: Annotated[
        bool, Option("--move", help="Take the calls that wait along. They no longer wait here.")
    ] = False,
) -> None:
    """Write a session, with its images and variables, as one file. Prints the file's name."""
    history = history_of(stored := StoredSession.of_anyone(session).latest())
    history.export(path := file or Path(f"{stored.id}.addenda"), move=move)
    if history.pending and not move:
        tell_user("its waiting calls stay here; --move takes them along")
    if isinstance(stored.saved_variables().newest(), list):
        tell_user("its variables, from addenda 0.1, are left out; resume it once to keep them")
    write_out(str(path))


def import_(
    file: Annotated[Path, Argument(help="What `addenda export` wrote.")],
    session_id: Annotated[
        str | None, Option(metavar="ID", help="Store it as a fork with this name.")
    ] = None,
) -> None:
    """Store the session of an exported file. Prints its id."""
    write_out(lab.import_session(file, session_id=session_id))


def note(
    session: SessionId,
    app: Annotated[str, Argument(help="The app or page that the note is from.")],
    text: Annotated[str, Argument(help="Blank removes the note.")],
) -> None:
    """Set an app's note. A session that is running takes it before its next step."""
    StoredSession.existing(session).post(make_note(app, text))


def steer(session: SessionId, text: Annotated[str, Argument(help="The message.")]) -> None:
    """Send a session a message, which it takes before its next step."""
    StoredSession.existing(session).post(MessageQueued(not_blank(text, "message")))
