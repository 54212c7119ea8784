"""The command line of Paperclip's adapter, which is omp's, and what each flag means here."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from attrs import frozen
from typer import Argument, Option

from addenda.frontends._cli import GroupedHelp
from addenda.frontends._config.settings import Settings, with_settings
from addenda.loop import Agent
from addenda.loop._options import Extension
from addenda.models._presets import PRESETS
from addenda.tools._permissions import ToolCall

_Unused = Annotated[str | None, Option(hidden=True)]
_KINDS = {kind: kind for kind in PRESETS} | {"google": "gemini"}
_OUR_TOOL_NAMES = {"bash": "shell", "glob": "find"}
# These tools are always allowed: they steer the session, and reach nothing outside it.
_ALWAYS = {"apropos", "doc", "finish", "fold", "history", "update_goal"}


@frozen(kw_only=True)
class Launch:
    """What Paperclip's command line asks for, in addenda's terms."""

    prompt: str
    settings: Settings
    resume: str | None
    home: Path | None
    tools: frozenset[str] | None  # None is all of them
    use_extensions: bool
    use_rules: bool
    use_skills: bool
    show_thinking: bool
    ignored: tuple[str, ...]


def command() -> Any:
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    example = '\b\nExample: addenda --mode json --print --model anthropic/NAME "fix the tests"'
    help_flags = {"help_option_names": ["-h", "--help"]}
    app.command(cls=GroupedHelp, context_settings=help_flags, epilog=example)(_launch)
    return typer.main.get_command(app)


def parse(arguments: list[str]) -> Launch:
    """Parse the adapter's arguments. After `--help` or wrong usage, exit as any command does."""
    parser = command()
    flags = {"-h", "--help"}.union(*(p.opts + p.secondary_opts for p in parser.params))
    *before, last = arguments
    is_flag = last.partition("=")[0] in flags and len(last.split()) == 1
    if last.startswith("-") and not is_flag and "--" not in before:
        arguments = [*before, "--", last]  # the adapter does not mark where the prompt starts
    launches: list[Launch] = []
    try:
        parser.main(arguments, prog_name="addenda --mode json --print", obj=launches)
    except SystemExit:
        if not launches:
            raise
    return launches[0]


def model_spec(name: str) -> str:
    """`KIND:NAME` for omp's `PROVIDER/NAME`. A provider that we do not know is a gateway."""
    provider, slash, rest = name.partition("/")
    return f"{_KINDS.get(provider, 'chat')}:{rest}" if slash and ":" not in provider else name


@with_settings
def _launch(
    settings: Settings,
    context: typer.Context,
    prompt: Annotated[str, Argument(help="The task.")],
    mode: Annotated[Literal["json"], Option(hidden=True)] = "json",
    once: Annotated[bool, Option("--print", hidden=True)] = True,
    resume: Annotated[str | None, Option(metavar="ID", help="Go on with this session.")] = None,
    session_dir: Annotated[Path | None, Option(help="Keep sessions under this folder.")] = None,
    thinking: Annotated[
        str | None, Option(metavar="LEVEL", help="Like --effort; off and auto set none.")
    ] = None,
    tools: Annotated[str | None, Option(metavar="A,B", help="Allow only these tools.")] = None,
    no_tools: Annotated[bool, Option("--no-tools", help="Allow no tools.")] = False,
    no_extensions: Annotated[bool, Option("--no-extensions", help="Load no extensions.")] = False,
    no_rules: Annotated[bool, Option("--no-rules", help="Leave out AGENTS.md.")] = False,
    hide_thinking: Annotated[bool, Option("--hide-thinking", help="Print no reasoning.")] = False,
    smol: _Unused = None,
    slow: _Unused = None,
    plan: _Unused = None,
    profile: _Unused = None,
    skill_filter: Annotated[str | None, Option("--skills", hidden=True)] = None,
    config: _Unused = None,
    no_lsp: Annotated[bool, Option("--no-lsp", hidden=True)] = False,
    no_pty: Annotated[bool, Option("--no-pty", hidden=True)] = False,
    no_skills: Annotated[bool, Option("--no-skills", help="List no skills.")] = False,
    allow_home: Annotated[bool, Option("--allow-home", hidden=True)] = False,
    advisor: Annotated[bool, Option("--advisor", hidden=True)] = False,
) -> None:
    """Give the agent one task, and print the JSON events that Paperclip's omp adapter reads."""
    meaningless = {
        "--smol": smol,
        "--slow": slow,
        "--plan": plan,
        "--profile": profile,
        "--skills": skill_filter,
        "--config": config,
        "--no-lsp": no_lsp,
        "--no-pty": no_pty,
        "--allow-home": allow_home,
        "--advisor": advisor,
    }
    settings = settings.changed(
        model=settings.model and model_spec(settings.model),
        effort=settings.effort or (None if thinking in ("off", "auto") else thinking),
    )
    allowed = None
    if tools or no_tools:
        names = (tools or "").lower().replace(",", " ").split()
        allowed = frozenset(_OUR_TOOL_NAMES.get(name, name) for name in names)
    context.obj.append(
        Launch(
            prompt=prompt,
            settings=settings,
            resume=resume,
            home=session_dir,
            tools=allowed,
            use_extensions=not no_extensions,
            use_rules=not no_rules,
            use_skills=not no_skills,
            show_thinking=not hide_thinking,
            ignored=tuple(flag for flag, given in meaningless.items() if given),
        )
    )


def allow_only(names: frozenset[str]) -> Extension:
    """The extension that carries out `--tools` and `--no-tools`, by refusing other tools."""

    def setup(agent: Agent) -> None:
        def allowed(name: str) -> bool:
            return name.lower() in names or name in _ALWAYS or name.startswith("paperclip_")

        async def tell(proceed: Callable[[], Awaitable[dict[str, str]]]) -> dict[str, str]:
            off = ", ".join(op.python_name for op in agent.tools if not allowed(op.python_name))
            return await proceed() | ({"tools": f"These are switched off: {off}."} if off else {})

        async def refuse(proceed: Callable[[ToolCall], Awaitable[Any]], call: ToolCall) -> Any:
            if not allowed(call.name):
                raise PermissionError(f"the user has switched {call.name} off")
            return await proceed(call)

        agent.advise("system_prompt", "allowed_tools", tell)
        agent.advise("call_tool", "allowed_tools", refuse)

    return setup
