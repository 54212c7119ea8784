"""`Agent`: the turn loop, and the session that it drives.

- `_agent` is the public class. `_options` declares its keywords, `_advice` is how it is extended,
  and `_recipes` holds the extensions that are on by default. `_insides` opens it to front ends.
- `_loop` is what one call of an agent does, and `_turn` is the order of a turn. Start there.
  `_limits` says when a turn ends, and `_requests` chooses and asks the model.
- `_session` owns the journal, the dict, the sandbox and the files. `_undo` takes it back a step.
- `_calls` has the tools' table, permissions and the calls that wait. `_children` has `spawn`.
- `_window` keeps the prompt to what its provider takes.
- `_coaching` helps small models, and `_skills` lists the skills that a model may read.
- `_listening`, `_notebook` and `_tracing` pass events to a caller, a notebook and OpenTelemetry.
"""

from addenda.context._events import StopReason
from addenda.context._goal import Goal, GoalStatus
from addenda.context._window import Decision, Situation, default_policy
from addenda.loop._advice import AdviceStep
from addenda.loop._agent import Agent
from addenda.loop._options import AgentKeywords, RunKeywords
from addenda.loop._turn import Turn
from addenda.loop._undo import Undo
from addenda.tools._permissions import Approval, Defer, PermissionRequest, Reject, ToolCall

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
