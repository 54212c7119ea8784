"""`Agent`: the turn loop and its journal."""

from addenda.context._goal import Goal
from addenda.loop._agent import Agent
from addenda.loop._permissions import PermissionRequest, ToolCall
from addenda.loop._policy import Decision, Situation, default_policy
from addenda.loop._turn import Turn

__all__ = [
    "Agent",
    "Decision",
    "Goal",
    "PermissionRequest",
    "Situation",
    "ToolCall",
    "Turn",
    "default_policy",
]
