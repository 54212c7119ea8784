"""The face of `context`: what the other packages may use of it. It is not for users."""

from addenda.context._bounds import Bounds
from addenda.context._cache_watch import CacheWatch
from addenda.context._changes import Assign, Change, Delete, Key, KeyPath, applied, apply, lookup
from addenda.context._events import CellStatus, Passing, StopReason, Stored
from addenda.context._goal import DEFAULT_BUDGET, Goal, GoalStatus, moved, stated
from addenda.context._messages import (
    NO_USAGE,
    TOOL_NAME,
    Actions,
    Call,
    Kind,
    Message,
    Opaque,
    Place,
    Prompt,
    Reply,
    Route,
    Stop,
    System,
    Usage,
    sendable,
    stated_sum,
)
from addenda.context._meter import FOLD_ABOVE, Meter
from addenda.context._plain import Data, copy_plain, to_plain, to_plain_dict
from addenda.context._policy import (
    GIST_SHARE,
    KEPT_SHARE,
    MAX_TRIES,
    Decision,
    Policy,
    Situation,
    decide,
    default_policy,
)
from addenda.context._projection import (
    RESERVED_KEYS,
    TURN_KEYS,
    current_map,
    static_map,
    without_turn_keys,
)
from addenda.context._saves import SavedStep, VariableStore
from addenda.context._steps import Span, parse_spans
from addenda.context._transcript import Transcript, break_between
from addenda.context._vocabulary import Vocabulary, choose_vocabulary, estimate_tokens
from addenda.context._words import check_room, make_note, not_blank

__all__ = [
    "DEFAULT_BUDGET",
    "FOLD_ABOVE",
    "GIST_SHARE",
    "KEPT_SHARE",
    "MAX_TRIES",
    "NO_USAGE",
    "RESERVED_KEYS",
    "TOOL_NAME",
    "TURN_KEYS",
    "Actions",
    "Assign",
    "Bounds",
    "CacheWatch",
    "Call",
    "CellStatus",
    "Change",
    "Data",
    "Decision",
    "Delete",
    "Goal",
    "GoalStatus",
    "Key",
    "KeyPath",
    "Kind",
    "Message",
    "Meter",
    "Opaque",
    "Passing",
    "Place",
    "Policy",
    "Prompt",
    "Reply",
    "Route",
    "SavedStep",
    "Situation",
    "Span",
    "Stop",
    "StopReason",
    "Stored",
    "System",
    "Transcript",
    "Usage",
    "VariableStore",
    "Vocabulary",
    "applied",
    "apply",
    "break_between",
    "check_room",
    "choose_vocabulary",
    "copy_plain",
    "current_map",
    "decide",
    "default_policy",
    "estimate_tokens",
    "lookup",
    "make_note",
    "moved",
    "not_blank",
    "parse_spans",
    "sendable",
    "stated",
    "stated_sum",
    "static_map",
    "to_plain",
    "to_plain_dict",
    "without_turn_keys",
]
