"""`Agent`: the turn loop, and the parts that it drives."""

from addenda.context._events import StopReason
from addenda.context._goal import Goal, GoalStatus
from addenda.context._window import Decision, Situation, default_policy
from addenda.loop._advice import AdviceStep
from addenda.loop._agent import Agent
from addenda.loop._calls._permissions import Approval, Defer, PermissionRequest, Reject, ToolCall
from addenda.loop._options import AgentKeywords, RunKeywords
from addenda.loop._turn import Turn
from addenda.loop._undo import Undo

__all__ = [
    "AdviceStep",
    "Agent",
    "AgentKeywords",
    "Approval",
    "Decision",
    "Defer",
    "Goal",
    "GoalStatus",
    "PermissionRequest",
    "Reject",
    "RunKeywords",
    "Situation",
    "StopReason",
    "ToolCall",
    "Turn",
    "Undo",
    "default_policy",
]
