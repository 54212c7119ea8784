"""Project instructions: AGENTS.md, else CLAUDE.md. An edit reaches the model at its next step."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from addenda import Agent

MAX_CHARS = 32_000


def setup(agent: "Agent") -> None:
    async def add(proceed: Callable[[], Awaitable[dict[str, str]]]) -> dict[str, str]:
        for name in ("AGENTS.md", "CLAUDE.md"):
            if text := (agent.read_file(name, limit=MAX_CHARS + 1) or "").strip():
                rest = f"\n[... read {name} for the rest]" if len(text) > MAX_CHARS - 100 else ""
                return await proceed() | {name: text[:MAX_CHARS] + rest}
        return await proceed()

    agent.advise("system_prompt", "project_instructions", add)
