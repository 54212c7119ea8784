"""The face of `loop`: what the other packages may use of it. It is not for users."""

from addenda.loop._control import MAX_TRIES
from addenda.loop._extensions import Extension
from addenda.loop._journal import Journal, is_open
from addenda.loop._log import Listener
from addenda.loop._options import AgentKeywords
from addenda.loop._permissions import Approval, ToolCall, written
from addenda.loop._policy import Decision, Policy, Situation, default_policy
from addenda.loop._records import JOURNAL, LineFormat, Record, is_torn, structured
from addenda.loop._store import journal_path, new_session_id

__all__ = [
    "JOURNAL",
    "MAX_TRIES",
    "AgentKeywords",
    "Approval",
    "Decision",
    "Extension",
    "Journal",
    "LineFormat",
    "Listener",
    "Policy",
    "Record",
    "Situation",
    "ToolCall",
    "default_policy",
    "is_open",
    "is_torn",
    "journal_path",
    "new_session_id",
    "structured",
    "written",
]
