"""Keeping any coding agent at work on a goal: continuing, compacting and handing off as needed."""

from addenda.supervision._protocol import (
    Activity,
    AgentSettings,
    Resumable,
    SessionForgotten,
    StepResult,
    Supervised,
    Watchable,
    register_agent,
)
from addenda.supervision._run_log import Linked, Opened, Outcome, Restarted, Stepped
from addenda.supervision._supervise import supervise

__all__ = [
    "Activity",
    "AgentSettings",
    "Linked",
    "Opened",
    "Outcome",
    "Restarted",
    "Resumable",
    "SessionForgotten",
    "StepResult",
    "Stepped",
    "Supervised",
    "Watchable",
    "register_agent",
    "supervise",
]
