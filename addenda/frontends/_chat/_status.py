"""The status line."""

from rich.cells import cell_len

from addenda.frontends._terminal.output import inert
from addenda.loop import Agent


def status_line(agent: Agent, width: int) -> str:
    """The least needed parts give way on a narrow terminal."""
    route, usage, goal = agent.route, agent.usage, agent.goal
    limit = route and route.context_limit
    used = f"context {_thousands(agent.tokens)}"
    parts = [f"{used}/{_thousands(limit)} ({agent.tokens / limit:.0%})" if limit else used]
    if usage.input and usage.cache_read is not None:
        parts.append(f"cache {usage.cache_read / usage.input:.0%}")
    parts.append("cost unknown" if usage.cost is None else f"${usage.cost:.4f}")
    if goal:
        parts.append(f"goal {goal.status}: {' '.join(goal.objective[:200].split())}")
    line = " · ".join(parts)
    named = f"{route.provider}:{route.model} · {line}" if route else line
    return inert(named if cell_len(named) <= width else line)


def _thousands(count: int) -> str:
    return str(count) if count < 1000 else f"{count / 1000:.1f}k".replace(".0k", "k")
