"""An agent's settings, checked before anything is started or stored."""

import difflib
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import attrs
from attrs import field, frozen

from addenda._util.checks import check_amounts, check_counts, check_flags
from addenda._util.files import Home, PathLike
from addenda.errors import ConfigError
from addenda.loop._application import Context, check_context
from addenda.loop._extensions import Extension
from addenda.loop._permissions import Approver
from addenda.loop._policy import Policy, default_policy
from addenda.models._api import Prices
from addenda.sandbox._api import SandboxKeywords, SandboxOptions

ActionsChoice = Literal["auto", "native", "fenced"]


class AgentKeywords(SandboxKeywords, total=False):
    """What `Agent` takes besides its model, for typing a function that passes them on."""

    workspace: PathLike | None
    tools: Iterable[object]
    builtins: bool
    keep_workspace: bool
    mcp_servers: Mapping[str, Any] | PathLike | None
    context: Context | None
    context_tokens: int | None
    instructions: str | None
    output_type: Any
    extensions: Iterable[Extension]
    approve: Approver | None
    yolo: bool
    approve_writes: bool
    unconfined_shell: bool
    session_id: str | None
    home: Home
    base_url: str | None
    api_key: str | None
    actions: ActionsChoice
    context_limit: int | None
    fold_above: int | None
    max_output_tokens: int | None
    max_steps: int | None
    policy: Policy
    max_retries: int
    max_cost: float | None
    max_time: float | None
    effort: str | None
    cache_ttl: str | None
    prices: Prices | str | None
    headers: Mapping[str, str] | None
    idle_timeout: float


@frozen(kw_only=True)
class AgentOptions:
    sandbox: SandboxOptions
    workspace: PathLike | None = "."
    tools: Iterable[object] = ()
    builtins: bool = True
    keep_workspace: bool = True
    mcp_servers: Mapping[str, Any] | PathLike | None = field(default=None, repr=False)
    context: Context | None = None
    context_tokens: int | None = None
    instructions: str | None = None
    output_type: Any = None
    extensions: Iterable[Extension] = ()
    approve: Approver | None = None
    yolo: bool = False
    approve_writes: bool = False
    unconfined_shell: bool = False
    session_id: str | None = None
    home: Home = None
    base_url: str | None = field(default=None, repr=False)
    api_key: str | None = field(default=None, repr=False)
    actions: ActionsChoice = "auto"
    context_limit: int | None = None
    fold_above: int | None = None
    max_output_tokens: int | None = None
    max_steps: int | None = None
    policy: Policy = default_policy
    max_retries: int = 4
    max_cost: float | None = None
    max_time: float | None = None
    effort: str | None = None
    cache_ttl: str | None = None
    prices: Prices | str | None = None
    headers: Mapping[str, str] | None = field(default=None, repr=False)
    idle_timeout: float = 300

    def __attrs_post_init__(self) -> None:
        check_context(self.context)
        if self.actions not in ("auto", "native", "fenced"):
            raise ConfigError(f"actions must be auto, native or fenced, not {self.actions!r}")
        if not isinstance(self.instructions, str | None):
            raise ConfigError(f"instructions must be text, not {type(self.instructions).__name__}")
        if not (self.approve is None or callable(self.approve)):
            raise ConfigError("approve must be a function; yolo=True approves everything")
        check_flags(
            builtins=self.builtins,
            keep_workspace=self.keep_workspace,
            yolo=self.yolo,
            approve_writes=self.approve_writes,
            unconfined_shell=self.unconfined_shell,
        )
        check_counts(
            max_steps=self.max_steps,
            context_limit=self.context_limit,
            fold_above=self.fold_above,
            context_tokens=self.context_tokens,
            max_output_tokens=self.max_output_tokens,
        )
        check_counts(0, max_retries=self.max_retries)
        check_amounts(
            max_cost=self.max_cost, max_time=self.max_time, idle_timeout=self.idle_timeout
        )


def read_options(keywords: AgentKeywords) -> AgentOptions:
    own: dict[str, Any] = dict(keywords)
    if unknown := sorted(own.keys() - AgentKeywords.__optional_keys__):
        near = difflib.get_close_matches(unknown[0], AgentKeywords.__optional_keys__, 1)
        hint = f"; did you mean {near[0]}?" if near else "; help(Agent) lists them"
        raise TypeError(f"Agent() got an unexpected keyword argument {unknown[0]!r}{hint}")
    sandbox = {name: own.pop(name) for name in attrs.fields_dict(SandboxOptions) if name in own}
    return AgentOptions(sandbox=SandboxOptions(**sandbox), **own)


def spelled_out(signature: inspect.Signature) -> inspect.Signature:
    """With each keyword and its default in place of `**keywords`, for `help` and notebooks."""
    fields = attrs.fields_dict(AgentOptions) | attrs.fields_dict(SandboxOptions)
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for name, field in fields.items()
        if name != "sandbox"
    ]
    return signature.replace(parameters=[*list(signature.parameters.values())[:-1], *keywords])
