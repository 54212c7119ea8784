"""`Agent`: the turn loop and its journal."""

from addenda.loop._agent import Agent, Turn

__all__ = ["Agent", "Turn"]
