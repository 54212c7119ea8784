"""An agent's options. This is their one declaration, and the command line's flags come from it."""

import functools
import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, TypedDict

from addenda._util.files import PathLike
from addenda._util.home import Home
from addenda._util.options import (
    Option,
    check_amounts,
    check_counts,
    check_flags,
    one_of,
    options_of,
)
from addenda.context._data._images import Image
from addenda.context._state import check_context
from addenda.context._window import Policy, default_policy
from addenda.errors import ConfigError
from addenda.models._presets import check_extra_body, parse_headers
from addenda.models._protocol import Model, ModelSettings, Prices
from addenda.renderers._dialects._dialects import NEWEST_DIALECT, dialect_numbered
from addenda.sandbox._options import SandboxKeywords
from addenda.tools._permissions import Approver

ActionsChoice = Literal["auto", "native", "fenced"]
Coaching = Literal["auto"] | bool
Tracing = Literal["off", "spans", "content"]
State = Mapping[str, Any]
Context = State | Callable[[], State] | Callable[[], Awaitable[State]]
Extension = Callable[[Any], object]  # it is given the agent


class OpenedStore(Protocol):
    """What `open_store` gives."""

    @property
    def url(self) -> str | None: ...


def store_url(options: "AgentKeywords") -> str | None:
    return getattr(store := options["store"], "url", store)  # type: ignore[arg-type]


def _check_instructions(instructions: object) -> None:
    if not isinstance(instructions, str | None):
        raise ConfigError(f"instructions must be text, not {type(instructions).__name__}")


def _check_approver(approve: object) -> None:
    if approve is not None and not callable(approve):
        raise ConfigError("approve must be a function; yolo=True approves everything")


def _switch(default: bool, help: str) -> Option:
    return Option(default, check_flags, help)


def _count(help: str | None = None) -> Option:
    return Option(None, check_counts, help)


def _amount(help: str, default: float | None = None) -> Option:
    return Option(default, check_amounts, help)


class AgentKeywords(SandboxKeywords, total=False):
    """What `Agent` takes besides its model, for typing a function that passes them on."""

    workspace: Annotated[PathLike | None, Option(".")]
    tools: Annotated[Iterable[object], Option(())]
    builtins: Annotated[bool, _switch(True, "Give the model file tools, shell and ask (yes).")]
    keep_workspace: Annotated[bool, _switch(True, "Record the files, for undo and replay (yes).")]
    mcp_servers: Annotated[Mapping[str, Any] | PathLike | None, Option()]
    context: Annotated[Context | None, Option(None, check_context)]
    context_tokens: Annotated[int | None, _count()]
    instructions: Annotated[str | None, Option(None, _check_instructions)]
    output_type: Annotated[Any, Option()]
    history: Annotated[Iterable[Mapping[str, Any]], Option(())]
    skills: Annotated[
        Iterable[PathLike] | None,
        Option(
            (),
            help="A skill, or a folder of them. Repeatable.",
            metavar="PATH",
            flag_type=list[Path],
            flag="skill",
        ),
    ]
    tracing: Annotated[
        Tracing,
        Option("off", one_of(Tracing), "Make OpenTelemetry spans; content: with the words."),
    ]
    extensions: Annotated[Iterable[Extension], Option(())]
    approve: Annotated[Approver | None, Option(None, _check_approver)]
    yolo: Annotated[bool, _switch(False, "Approve every request. No wall is removed.")]
    approve_writes: Annotated[bool, _switch(False, "Ask before the workspace is changed.")]
    approve_commands: Annotated[
        bool, _switch(True, "Ask even before a command that is confined and can be undone.")
    ]
    unconfined_shell: Annotated[bool, _switch(False, "Allow shell without kernel isolation.")]
    session_id: Annotated[str | None, Option()]
    home: Annotated[Home, Option()]
    store: Annotated[str | OpenedStore | None, Option()]
    owner: Annotated[str | None, Option()]
    base_url: Annotated[str | None, Option(help="The model's server.", metavar="URL")]
    api_key: Annotated[str | None, Option()]
    actions: Annotated[
        ActionsChoice, Option("auto", one_of(ActionsChoice), "Tool calls, or fenced code.")
    ]
    coaching: Annotated[
        Coaching,
        Option(
            "auto",
            one_of(Literal["auto", True, False]),
            "Give the help that small models need (only to those).",
            flag_type=bool,
        ),
    ]
    vision: Annotated[
        bool | None, Option(help="The model can see images (as its server says).", flag_type=bool)
    ]
    allow_models: Annotated[
        Iterable[str] | Mapping[str, str | Model],
        Option(
            (),
            help="Let ask and spawn use this model too. Repeatable.",
            metavar="KIND:NAME",
            flag_type=list[str],
            flag="allow-model",
        ),
    ]
    context_limit: Annotated[int | None, _count("The model's window, in tokens.")]
    fold_above: Annotated[int | None, _count("Fold past this many tokens (80% of the window).")]
    result_chars: Annotated[
        int | None,
        Option(
            None,
            functools.partial(check_counts, 400),
            "Cut a cell's result to this many characters (a quarter of the window's tokens).",
        ),
    ]
    dialect: Annotated[
        int, Option(NEWEST_DIALECT.number, dialect_numbered, "How a new session writes deltas (2).")
    ]
    rebase: Annotated[bool, _switch(True, "Drop dead deltas when that pays (yes).")]
    keep_warm: Annotated[bool, _switch(False, "Renew the cache during long cells and questions.")]
    max_output_tokens: Annotated[int | None, _count("Cap each reply.")]
    max_steps: Annotated[
        int | None, _count("Stop a turn after this many replies (100; none with a goal).")
    ]
    policy: Annotated[Policy, Option(default_policy)]
    max_retries: Annotated[
        int, Option(4, functools.partial(check_counts, 0), "Further tries of a failed request (4).")
    ]
    max_cost: Annotated[float | None, _amount("Stop once this many dollars are spent.")]
    max_time: Annotated[float | None, _amount("Stop after this many seconds.")]
    effort: Annotated[str | None, Option(help="Reasoning effort, such as low or high.")]
    cache_ttl: Annotated[str | None, Option(help="The cache's lifetime, such as 5m or 1h.")]
    prices: Annotated[
        Prices | str | None,
        Option(help="Dollars a million tokens.", metavar="IN,OUT[,READ,WRITE]", flag_type=str),
    ]
    cache_markers: Annotated[
        bool | None,
        Option(help="Send cache markers (where they are known to work).", flag_type=bool),
    ]
    headers: Annotated[
        Mapping[str, str] | Iterable[str] | None,
        Option(
            check=parse_headers,
            help="Add this header to each request. Repeatable.",
            metavar="'NAME: VALUE'",
            flag_type=list[str],
            flag="header",
        ),
    ]
    extra_body: Annotated[
        Mapping[str, Any] | str | None,
        Option(
            check=check_extra_body,
            help="Add these fields to each request.",
            metavar="JSON",
            flag_type=str,
        ),
    ]
    key_command: Annotated[
        str | None, Option(help="A command that prints a short-lived key.", metavar="COMMAND")
    ]
    idle_timeout: Annotated[float, _amount("Seconds to wait for a silent model (300).", 300)]


class RunKeywords(TypedDict, total=False):
    """What `run` takes for one turn. The last three hold for that turn alone."""

    variables: Annotated[Mapping[str, object] | None, Option()]
    images: Annotated[Iterable[PathLike | bytes | Image], Option(())]
    output_type: Annotated[Any, Option()]
    tools: Annotated[Iterable[object], Option(())]
    instructions: Annotated[str | None, Option(None, _check_instructions)]


def model_settings(options: Mapping[str, Any]) -> ModelSettings:
    """Pick the model's settings out of an agent's options. Any of them may be missing."""
    prices = options.get("prices")
    as_given = ("api_key", "key_command", "max_output_tokens", "cache_ttl", "cache_markers")
    return ModelSettings(
        base_url=options.get("base_url") or os.environ.get("ADDENDA_BASE_URL"),
        headers=parse_headers(options.get("headers")),
        extra_body=check_extra_body(options.get("extra_body")),
        prices=Prices.parse(prices) if isinstance(prices, str) else prices,
        **{name: options[name] for name in (*as_given, "idle_timeout") if name in options},
    )


def spelled_out(signature: inspect.Signature) -> inspect.Signature:
    """Replace `**keywords` by each keyword and its default, for `help` and notebooks."""
    options, sandbox = options_of(AgentKeywords), options_of(SandboxKeywords)
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=options[name].default)
        for name in sorted(options, key=sandbox.__contains__)
    ]
    return signature.replace(parameters=[*list(signature.parameters.values())[:-1], *keywords])
