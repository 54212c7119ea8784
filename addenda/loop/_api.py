"""The face of `loop`: what the other packages may use of it. It is not for users."""

from addenda.loop._agent import backend_of, offer_grants
from addenda.loop._images import MOST_GIVEN, read_images
from addenda.loop._limits import Budget, Limits, Repeats
from addenda.loop._options import AgentKeywords, Extension, model_settings
from addenda.loop._permissions import Approval, ToolCall
from addenda.loop._rebasing import RebasePlanner

__all__ = [
    "MOST_GIVEN",
    "AgentKeywords",
    "Approval",
    "Budget",
    "Extension",
    "Limits",
    "RebasePlanner",
    "Repeats",
    "ToolCall",
    "backend_of",
    "model_settings",
    "offer_grants",
    "read_images",
]
