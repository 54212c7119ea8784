"""Token totals, as `/usage`."""

from typing import TYPE_CHECKING

from addenda.renderers import render_usage

if TYPE_CHECKING:
    from addenda import Agent


def setup(agent: "Agent") -> None:
    def usage(_: str) -> str:
        """Show the tokens that this session has used, and their cost."""
        return render_usage(agent.usage)

    agent.add_command("usage", usage)
