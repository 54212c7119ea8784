"""The arguments and flags that several commands share, and the helpers that act on them.

A report is written only to a new or empty file, or over an earlier report of its own kind.
"""

import functools
import inspect
import io
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from addenda._util.files import private
from addenda._util.text import read_prose
from addenda.errors import AddendaError, ConfigError
from addenda.journal._sessions import StoredSession, summaries

Workspace = Annotated[Path, Option(help="The workspace.")]
SessionName = Annotated[str, Argument(metavar="ID", help="A session's id, `last`, or a journal.")]
AsJson = Annotated[bool, Option("--json", help="For programs.")]
PricesFlag = Annotated[
    str | None, Option(metavar="IN,OUT,READ[,WRITE]", help="Dollars for a million tokens.")
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
NewId = Annotated[str | None, Option(metavar="ID", help="Name the new session.")]
Resume = Annotated[str | None, Option(metavar="ID", help="Go on with this session.")]
Continue = Annotated[bool, Option("--continue", help="Go on with this folder's last session.")]
GoalText = Annotated[str | None, Option(help="Work on until this is achieved.")]
GoalFile = Annotated[Path | None, Option(help="Read the goal from this file.")]
GoalCheck = Annotated[str | None, Option(metavar="COMMAND", help="Must pass to complete the goal.")]

_STORE = {
    "store": Annotated[
        str | None,
        Option(metavar="URL", help="Keep sessions in PostgreSQL."),
    ],
    "owner": Annotated[
        str | None,
        Option(metavar="NAME", help="Whose sessions to use."),
    ],
}

# Text near the start of a file that shows it to be an earlier report of that kind.
PAGES = ('<meta name="generator" content="addenda cache', "<title>Cache comparison: ")
TABLES = ("format,source,cache,", "format,place,conversation,")


def with_store(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command --store and --owner. They set their variables, which its workers get too."""

    @functools.wraps(command)
    def expanded(*, store: str | None, owner: str | None, **given: Any) -> Any:
        chosen = {"ADDENDA_STORE": store, "ADDENDA_OWNER": owner}
        if "" in (store, owner):  # as from a variable that the shell does not have
            raise ConfigError(f"--{'store' if store == '' else 'owner'} is empty")
        before = {name: os.environ.get(name) for name in chosen}
        os.environ.update({name: text for name, text in chosen.items() if text})
        try:
            return command(**given)
        finally:
            for name, text in before.items():
                os.environ.pop(name, None) if text is None else os.environ.update({name: text})

    own = inspect.signature(command).parameters.values()
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter(name, keyword, default=None, annotation=kind)
        for name, kind in _STORE.items()
    ]
    expanded.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    expanded.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return expanded


def store_flags() -> list[str]:
    """The flags that choose the present store again, for the user to read. No password shows."""
    url, owner = os.environ.get("ADDENDA_STORE", ""), os.environ.get("ADDENDA_OWNER")
    shown = re.sub(r"(?<=password=)[^&]*|(?<=:)[^:/]*(?=@)", "...", url)
    return [*(["--store", shown] if url else []), *(["--owner", owner] if owner else [])]


def chosen_goal(text: str | None, file: Path | None) -> str | None:
    """The goal that --goal or --goal-file gives."""
    if text is not None and file:
        raise ConfigError("give --goal or --goal-file, not both")
    return read_prose(file, "goal") if file else text


def chosen_session(new: str | None, resume: str | None, go_on: bool, cwd: Path) -> str | None:
    """The id that --session-id, --resume or --continue gives. None means a new, unnamed session."""
    if (new is not None) + (resume is not None) + go_on > 1:
        raise ConfigError("choose one of --session-id, --resume and --continue")
    if new is not None and StoredSession.named(new).exists():
        raise ConfigError(f"the session {new} already exists; --resume goes on with it")
    if go_on:
        here = (each.id for each in summaries() if each.workspace == str(cwd.resolve()))
        if not (resume := next(here, None)):
            raise AddendaError(f"no session was started in {cwd.resolve()}")
    return new if resume is None else StoredSession.existing(resume).id


def check_place(path: Path | None, signs: Sequence[str]) -> None:
    """Refuse a path that cannot take a report, or whose content has none of the `signs`.

    This is apart from `save`, so that a bad name is refused before anything is paid for.
    """
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir():
        raise ConfigError(f"cannot write a report to {path}")
    try:
        with path.open("rb") if path.is_file() else io.BytesIO() as file:
            start = file.read(500)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    if start and not any(sign.encode() in start for sign in signs):
        raise ConfigError(f"cannot write a report to {path}, which holds something else")


def save(path: Path, text: str) -> None:
    """Write a report. The file is as private as a journal, since it may quote a prompt."""
    try:
        with open(path, "wb", opener=private) as target:
            target.write(text.encode(errors="backslashreplace"))
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
