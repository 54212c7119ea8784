"""The `addenda` command. Only the command that is named is imported, so that each starts fast."""

import importlib
import io
import keyword
import os
import sys
from collections.abc import Container
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from addenda import __version__
from addenda._util.wording import NOT_ON_WINDOWS
from addenda.errors import AddendaError, ConfigError

_MODEL = "--model chat:NAME --base-url URL"
# The commands of each module. Each has a name, a summary, and the arguments of an example.
_COMMANDS = {
    "chat": [("chat", "Talk with the agent.", f"{_MODEL} --continue")],
    "run": [
        ("run", "Give the agent one task.", f'"sum the totals in sales.csv" {_MODEL}'),
        ("tools", "List the agent's tools.", "--read-only"),
        ("decide", "Allow or refuse a call that waits.", f"last 5f2a9c1e --allow {_MODEL}"),
        ("undo", "Take back a turn, with its variables and files.", "last t2/i3"),
    ],
    "project": [
        ("trust", "Trust a project's settings, extension and servers.", "--cwd my-project"),
        ("allowed", "List or forget what you allowed in a project.", "--forget all"),
        ("login", "Log in to an MCP server that uses OAuth.", "shop"),
    ],
    "demo": [("demo", "Watch a scripted model work. Needs no key.", "")],
    "doctor": [
        ("doctor", "Try this machine's isolation, or a model.", "--python .venv/bin/python")
    ],
    "models": [("models", "List models, with limits and prices.", "anthropic --json")],
    "sessions": [
        ("sessions", "List or remove stored sessions.", "--remove k3f9abcd"),
        ("fork", "Start a session from a step of another.", "last t2/i3"),
        ("export", "Write a session as one file.", "last report.addenda"),
        ("import", "Store the session of such a file.", "report.addenda"),
        ("note", "Set an app's note in a session.", 'last editor "line 40 is selected"'),
        ("steer", "Send a running session a message.", 'last "leave the tests alone"'),
    ],
    "reading": [
        ("show", "Show a session, or its dict or request at a step.", "last t1/i2 --dict"),
        (
            "diff",
            "Show how the dict or the files changed between two steps.",
            "last t1 end --values",
        ),
        ("blame", "Show when a key changed, and who changed it.", "last memory.plan"),
        ("verify", "Check that every prompt was true, and only grew.", "last"),
    ],
    "replay": [("replay", "Run a session's cells again, and compare.", "last")],
    "inspect": [("inspect", "Write a session as one HTML page.", "last --open")],
    "repl": [("repl", "Play the model, and see what it sees.", "last t1/i3")],
    "servers": [
        ("mcp", "Serve the sandbox to an MCP host.", "--cwd my-project --read-only"),
        ("acp", "Be an editor's agent.", _MODEL),
    ],
    "batch": [("batch", "Run many tasks.", f"tasks.jsonl {_MODEL} --workers 4")],
    "supervise": [
        ("supervise", "Keep another agent at work on a goal.", '--agent pi --goal "fix the tests"')
    ],
    "cache": [
        ("cache compare", "Price a session under other strategies or settings.", "last --tune"),
        ("cache probe", "Ask a real model whether it tracks deltas.", _MODEL),
    ],
    "audit": [
        ("cache audit", "Find what breaks any agent's prompt cache.", "requests.jsonl"),
        ("cache record", "Log any agent's requests.", "--upstream https://api.openai.com/v1"),
    ],
}
_WITHOUT_SESSIONS = ("project", "demo", "doctor", "models", "cache record")  # modules or commands


class GroupedHelp(TyperCommand):
    """A command whose `--help` lists each flag under the heading in its `rich_help_panel`.

    Typer does this only when it draws the help with rich, which is slow to import.
    """

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                heading = getattr(parameter, "rich_help_panel", None) or usual
                sections.setdefault(heading, []).append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


def make_app(wanted: Container[str] | None = None) -> typer.Typer:
    """Build the command line, importing only the `wanted` commands, or all if that is None.

    The other commands are listed in `--help`, but cannot be run.
    """
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(epilog=_example(f'run "count the lines here" {_MODEL}'))(_options)
    cache = typer.Typer(
        help="Experiment with prompt caches.", no_args_is_help=True, rich_markup_mode=None
    )
    app.add_typer(cache, name="cache", epilog=_example("cache compare last"))
    for module, commands in _COMMANDS.items():
        for words, summary, example in commands:
            group, _, name = words.rpartition(" ")
            function = _only_listed
            if wanted is None or name in wanted:
                home = importlib.import_module(f"{__package__}._commands.{module}")
                function = getattr(home, f"{name}_" if keyword.iskeyword(name) else name)
                if {module, words}.isdisjoint(_WITHOUT_SESSIONS):
                    flags = importlib.import_module(f"{__package__}._commands.flags")
                    function = flags.with_store(function)
            epilog = _example(f"{words} {example}")
            parent = cache if group else app
            parent.command(name, cls=GroupedHelp, short_help=summary, epilog=epilog)(function)
    return app


def _example(words: str) -> str:
    return f"\b\nExample: addenda {words}".rstrip()  # the mark keeps it on one line, to be copied


def _only_listed() -> None:
    raise AssertionError("a command that is run is always loaded")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"addenda {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A code-action agent whose prompt only grows, and can be checked by running it.

    Alone, or with the flags of `addenda chat`, it opens a chat. With `--mode json --print
    PROMPT`, it prints the events that Paperclip reads.
    """


def _dispatch(arguments: list[str]) -> None:
    """Run the named command. With no name, open the chat, or print Paperclip's JSON stream."""
    first = arguments[0] if arguments else "--"
    if first.startswith("-") or first == "chat":  # typer has no flag whose value is optional
        pairs = zip(arguments, [*arguments[1:], "-"], strict=False)
        arguments = [f"{a}=" if a == "--resume" and b.startswith("-") else a for a, b in pairs]
    if not first.startswith("-") or first in ("-h", "--help", "--version"):
        make_app(arguments)(arguments, prog_name="addenda")
    elif {"--mode", "--print"} & {argument.partition("=")[0] for argument in arguments}:
        from addenda.frontends._paperclip import print_mode

        sys.exit(print_mode(arguments))
    else:
        make_app(["chat"])(["chat", *arguments], prog_name="addenda")


def main() -> None:
    if os.name == "nt":
        sys.exit(f"addenda: {NOT_ON_WINDOWS}")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            unset = stream.encoding.lower() in ("ascii", "ansi_x3.4-1968")  # no locale was chosen
            stream.reconfigure(encoding="utf-8" if unset else None, errors="backslashreplace")
    try:
        _dispatch(sys.argv[1:])
    except AddendaError as error:
        from addenda.frontends._terminal.output import inert

        print(f"addenda: {inert(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
