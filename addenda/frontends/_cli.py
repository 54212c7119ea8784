"""The `addenda` command. Each command imports what it needs when it runs, so help is quick."""

import io
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from addenda import __version__
from addenda.errors import AddendaError, ConfigError
from addenda.frontends import (
    _acp_command,
    _audit_commands,
    _batch_commands,
    _cache_commands,
    _chat_command,
    _inspect_commands,
    _lab_commands,
    _models_command,
    _playing_commands,
    _run_command,
    _session_commands,
    _supervise_command,
)

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"addenda {__version__}")
        raise typer.Exit


@app.callback(epilog='Example: addenda run "count the lines here" --model chat:NAME --base-url URL')
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A code-action agent whose prompt only grows, and can be checked by running it.

    Alone, or with the flags of `addenda chat`, it opens a chat. With `--mode json --print
    PROMPT`, it prints the events that Paperclip reads.
    """


def demo() -> None:
    """Watch a scripted model work in the real sandbox. Needs no key and no network."""
    from addenda.frontends._demo import run_demo

    run_demo()


def doctor(
    python: Annotated[str | None, typer.Option(metavar="PATH", help="Try this Python.")] = None,
) -> None:
    """Report what isolation this machine gives, by trying it."""
    from addenda.frontends._doctor import report

    raise typer.Exit(0 if report(python) else 1)


def _add(group: typer.Typer, *commands: tuple[Callable[..., None], str]) -> None:
    for command, example in commands:
        group.command(epilog=f"Example: addenda {example}")(command)


_MODEL = "--model chat:NAME --base-url URL"
_add(
    app,
    (_chat_command.chat, f"{_MODEL} --continue"),
    (_run_command.run, f'run "sum the totals in sales.csv" {_MODEL}'),
    (demo, "demo"),
    (doctor, "doctor --python .venv/bin/python"),
    (_models_command.models, "models anthropic --json"),
    (_run_command.tools, "tools --read-only"),
    (_run_command.trust, "trust --cwd my-project"),
    (_session_commands.sessions, "sessions --remove k3f9abcd"),
    (_session_commands.fork, "fork last t2/i3"),
    (_session_commands.note, 'note last editor "line 40 is selected"'),
    (_session_commands.steer, 'steer last "leave the tests alone"'),
    (_lab_commands.show, "show last t1/i2 --dict"),
    (_lab_commands.diff, "diff last t1 end --values"),
    (_lab_commands.blame, "blame last memory.plan"),
    (_inspect_commands.inspect, "inspect last --open"),
    (_lab_commands.replay, "replay last"),
    (_lab_commands.verify, "verify last"),
    (_playing_commands.repl, "repl last t1/i3"),
    (_batch_commands.batch, f"batch tasks.jsonl {_MODEL} --workers 4"),
    (_playing_commands.mcp, "mcp --cwd my-project --read-only"),
    (_acp_command.acp, f"acp {_MODEL}"),
    (_supervise_command.supervise, 'supervise --agent pi --goal "make the tests pass"'),
)

cache = typer.Typer(
    help="Experiment with prompt caches.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(cache, name="cache", epilog="Example: addenda cache compare last")
_add(
    cache,
    (_cache_commands.compare, "cache compare last --tune --html cache.html"),
    (_cache_commands.probe, f"cache probe {_MODEL}"),
    (_audit_commands.audit, "cache audit requests.jsonl"),
    (_audit_commands.record, "cache record --upstream https://api.openai.com/v1"),
)


def _dispatch(arguments: list[str]) -> None:
    """Without a command's name, it is the chat, or the JSON stream that Paperclip asks for."""
    first = arguments[0] if arguments else "--"
    if not first.startswith("-") or first in ("-h", "--help", "--version"):
        app(arguments, prog_name="addenda")
    elif {"--mode", "--print"} & {argument.partition("=")[0] for argument in arguments}:
        from addenda.frontends._paperclip import print_mode

        sys.exit(print_mode(arguments))
    else:
        app(["chat", *arguments], prog_name="addenda")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            unset = stream.encoding.lower() in ("ascii", "ansi_x3.4-1968")  # no locale was chosen
            stream.reconfigure(encoding="utf-8" if unset else None, errors="backslashreplace")
    try:
        _dispatch(sys.argv[1:])
    except AddendaError as error:
        from addenda.frontends._terminal import inert

        print(f"addenda: {inert(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
