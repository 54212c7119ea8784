"""The face of `renderers`: what the other packages may use of it. It is not for users."""

from addenda.renderers._block import (
    block_literal,
    fenced,
    is_block,
    render_block,
    render_projected_block,
)
from addenda.renderers._call_code import code_in, parse_code
from addenda.renderers._delta import diff, render_change, render_changes, render_path
from addenda.renderers._fences import BrokenFence, Fence, FenceWatch, first_fence, without_thought
from addenda.renderers._folds import fold, net_changes, rebase
from addenda.renderers._instructions import render_instructions, render_system
from addenda.renderers._literals import digest, laid_out, literal
from addenda.renderers._prompt_text import render_message, render_prompt
from addenda.renderers._reading import advance, read_block, read_changes, read_literal, state_of
from addenda.renderers._results import (
    AFTER_FINISH,
    INTERRUPTED,
    NEVER_STARTED,
    NOT_RUN,
    USERS_CELL,
    as_told,
    render_result,
)
from addenda.renderers._sections import boundary_changes, render_section, split_section
from addenda.renderers._usage import render_bytes, render_usage
from addenda.renderers._values import DEFAULT_CHARS, cut_text, render_data, render_value
from addenda.renderers._written_calls import WrittenCall, find_written_call, plain_name

__all__ = [
    "AFTER_FINISH",
    "DEFAULT_CHARS",
    "INTERRUPTED",
    "NEVER_STARTED",
    "NOT_RUN",
    "USERS_CELL",
    "BrokenFence",
    "Fence",
    "FenceWatch",
    "WrittenCall",
    "advance",
    "as_told",
    "block_literal",
    "boundary_changes",
    "code_in",
    "cut_text",
    "diff",
    "digest",
    "fenced",
    "find_written_call",
    "first_fence",
    "fold",
    "is_block",
    "laid_out",
    "literal",
    "net_changes",
    "parse_code",
    "plain_name",
    "read_block",
    "read_changes",
    "read_literal",
    "rebase",
    "render_block",
    "render_bytes",
    "render_change",
    "render_changes",
    "render_data",
    "render_instructions",
    "render_message",
    "render_path",
    "render_projected_block",
    "render_prompt",
    "render_result",
    "render_section",
    "render_system",
    "render_usage",
    "render_value",
    "split_section",
    "state_of",
    "without_thought",
]
