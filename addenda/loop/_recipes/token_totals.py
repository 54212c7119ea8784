"""Token totals, as `/usage`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from addenda import Agent


def setup(agent: "Agent") -> None:
    def usage(_: str) -> str:
        """Show the tokens that this session has used."""
        total = agent.usage
        counts = {"in": total.input, "of them cached": total.cache_read, "out": total.output}
        return ", ".join(f"{'unknown' if n is None else f'{n:,}'} {k}" for k, n in counts.items())

    agent.add_command("usage", usage)
