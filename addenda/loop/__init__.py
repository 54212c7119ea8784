"""`Agent`: the turn loop and its journal."""

from addenda.context._api import Goal, GoalStatus, StopReason
from addenda.loop._advice import AdviceStep
from addenda.loop._agent import Agent
from addenda.loop._options import AgentKeywords
from addenda.loop._permissions import Approval, PermissionRequest, ToolCall
from addenda.loop._policy import Decision, Situation, default_policy
from addenda.loop._turn import Turn

__all__ = [
    "AdviceStep",
    "Agent",
    "AgentKeywords",
    "Approval",
    "Decision",
    "Goal",
    "GoalStatus",
    "PermissionRequest",
    "Situation",
    "StopReason",
    "ToolCall",
    "Turn",
    "default_policy",
]
