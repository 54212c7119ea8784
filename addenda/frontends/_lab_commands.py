"""The commands that read a stored session."""

from typing import Annotated

from typer import Argument, Exit, Option

from addenda.errors import ConfigError, JournalError

SessionName = Annotated[str, Argument(metavar="ID", help="A session's id, `last`, or a journal.")]
_STEP = "A step such as t2/i3, a turn such as t2, `start` or `end`."


def show(
    session: SessionName,
    step: Annotated[str | None, Argument(help=_STEP)] = None,
    as_dict: Annotated[bool, Option("--dict", help="The dict that the step saw.")] = False,
    prompt: Annotated[bool, Option("--prompt", help="The step's whole prompt, as text.")] = False,
    request: Annotated[bool, Option("--request", help="The exact body that was sent.")] = False,
) -> None:
    """Show a session's transcript, its dict at a step, or a step's exact request."""
    from addenda.frontends import _lab_views
    from addenda.lab import load

    if as_dict + prompt + request > 1:
        raise ConfigError("choose one of --dict, --prompt and --request")
    history = load(session)
    if as_dict:
        _lab_views.show_dict(history, step or "end")
    elif prompt:
        _lab_views.show_prompt(history, step or "end")
    elif request:
        _lab_views.show_request(history, step or "end")
    else:
        _lab_views.show_transcript(history, step)


def diff(
    session: SessionName,
    before: Annotated[str, Argument(metavar="A", help=_STEP)],
    after: Annotated[str, Argument(metavar="B", help="Another.")],
    values: Annotated[bool, Option("--values", help="Old values beside new ones.")] = False,
) -> None:
    """Show how the dict changed between two steps, as the statements that would do it."""
    from addenda.frontends._lab_views import show_differences
    from addenda.lab import differences, load

    history = load(session)
    show_differences(differences(history.state(before), history.state(after)), values=values)


def verify(session: SessionName) -> None:
    """Check that every prompt was true, and extended the one before it."""
    from addenda import lab
    from addenda.frontends._terminal import inert, write_out

    verdict = lab.verify(lab.load(session))
    if verdict.problem:
        write_out(inert(f"FAILED at line {verdict.line}: {verdict.problem}"))
        raise Exit(1)
    if not verdict.requests:
        raise JournalError("the journal holds no request, so there is nothing to verify")
    write_out(f"ok: {verdict.requests} requests, each true and extending the one before it")
