"""`Agent`: the turn loop and its journal."""

from addenda.loop._agent import Agent
from addenda.loop._permissions import PermissionRequest, ToolCall
from addenda.loop._turn import Turn

__all__ = ["Agent", "PermissionRequest", "ToolCall", "Turn"]
