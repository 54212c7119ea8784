"""`/model`, `/effort`, `/ls-here` and `/help`."""

import inspect
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from addenda import Agent


def setup(agent: "Agent") -> None:
    def model(spec: str) -> str:
        """Show the model, or change it: /model KIND:NAME."""
        if spec:
            agent.set_model(spec)
            return f"{spec} answers from the next step on, with a cold cache"
        return ":".join(agent.session.get("routing", {}).values()) or "no model has answered yet"

    def effort(level: str) -> str:
        """Set the reasoning effort: /effort high. Alone, the default."""
        agent.set_effort(level or None)
        return f"the effort is {level or 'the default'} from the next step on"

    async def ls_here(path: str) -> str:
        """List a folder, for you and for the model."""
        listing = await agent.call_tool("ls", {"path": path or "."})
        return "\n".join(entry["name"] for entry in listing["entries"])

    def help_(_: str) -> str:
        """List the commands."""
        return "\n".join(f"/{n:10} {inspect.getdoc(f) or ''}" for n, f in agent.commands.items())

    agent.add_command("model", model)
    agent.add_command("effort", effort)
    agent.add_command("help", help_)
    if "ls" in agent.tools:
        agent.add_command("ls-here", ls_here)
