"""The face of `renderers`: what the other packages may use of it. It is not for users."""

from addenda.renderers._block import block_literal, fenced
from addenda.renderers._call_code import parse_code
from addenda.renderers._delta import diff
from addenda.renderers._dialects import (
    DIALECT_1,
    NEWEST_DIALECT,
    Dialect,
    body_of,
    dialect_numbered,
    dialect_of,
    state_of,
)
from addenda.renderers._edits import count_tokens, text_edits
from addenda.renderers._fences import FenceWatch, sound_fence, without_thought
from addenda.renderers._folds import drop_dead_deltas, fold, net_changes, rebase
from addenda.renderers._instructions import render_instructions, render_system
from addenda.renderers._literals import digest, laid_out, literal, render_arguments
from addenda.renderers._notices import (
    AFTER_FINISH,
    ASK_FOR_GIST,
    COMPACTED,
    GIST_FOLLOWS,
    GIST_IS_ABOVE,
    GIST_IS_PARTIAL,
    GO_ON,
    GRANTED,
    HANDED_OFF,
    HOSTS_CALL,
    INTERRUPTED,
    NEVER_STARTED,
    NOT_RUN,
    OPEN_REQUEST,
    REBASED,
    RESUMED,
    USERS_CELL,
)
from addenda.renderers._prompt_text import render_message, render_prompt
from addenda.renderers._reading import read_arguments, read_changes, read_literal
from addenda.renderers._replies import (
    Accepted,
    Action,
    Expecting,
    Rejected,
    call_ids_of,
    read_reply,
    shows_that_calls_fail,
)
from addenda.renderers._results import as_told, render_result
from addenda.renderers._statements import render_change, render_changes, render_joined, render_path
from addenda.renderers._tracker import HOW_TO_READ
from addenda.renderers._usage import render_bytes, render_usage
from addenda.renderers._values import DEFAULT_CHARS, Fitted, cut_text, render_data, render_value
from addenda.renderers._weight import check_weight

__all__ = [
    "AFTER_FINISH",
    "ASK_FOR_GIST",
    "COMPACTED",
    "DEFAULT_CHARS",
    "DIALECT_1",
    "GIST_FOLLOWS",
    "GIST_IS_ABOVE",
    "GIST_IS_PARTIAL",
    "GO_ON",
    "GRANTED",
    "HANDED_OFF",
    "HOSTS_CALL",
    "HOW_TO_READ",
    "INTERRUPTED",
    "NEVER_STARTED",
    "NEWEST_DIALECT",
    "NOT_RUN",
    "OPEN_REQUEST",
    "REBASED",
    "RESUMED",
    "USERS_CELL",
    "Accepted",
    "Action",
    "Dialect",
    "Expecting",
    "FenceWatch",
    "Fitted",
    "Rejected",
    "as_told",
    "block_literal",
    "body_of",
    "call_ids_of",
    "check_weight",
    "count_tokens",
    "cut_text",
    "dialect_numbered",
    "dialect_of",
    "diff",
    "digest",
    "drop_dead_deltas",
    "fenced",
    "fold",
    "laid_out",
    "literal",
    "net_changes",
    "parse_code",
    "read_arguments",
    "read_changes",
    "read_literal",
    "read_reply",
    "rebase",
    "render_arguments",
    "render_bytes",
    "render_change",
    "render_changes",
    "render_data",
    "render_instructions",
    "render_joined",
    "render_message",
    "render_path",
    "render_prompt",
    "render_result",
    "render_system",
    "render_usage",
    "render_value",
    "shows_that_calls_fail",
    "sound_fence",
    "state_of",
    "text_edits",
    "without_thought",
]
