"""`--tools` and `--no-tools`, as an extension."""

from collections.abc import Awaitable, Callable
from typing import Any

from addenda.loop import Agent
from addenda.loop._api import Extension, ToolCall

# These steer the session, and reach nothing outside it.
_ALWAYS = {"apropos", "doc", "finish", "fold", "history", "update_goal"}


def allow_only(names: frozenset[str]) -> Extension:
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
