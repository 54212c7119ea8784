"""A cell's result, as the model reads it below the section."""

from collections.abc import Sequence

from addenda.events import CellEnded
from addenda.renderers._values import cut_text

NOT_RUN = "[not run: an earlier cell of this reply failed]"
AFTER_FINISH = "[not run: an earlier cell of this reply called finish]"
USERS_CELL = "[The user ran this cell.]"
NEVER_STARTED = "[not run: the host stopped before this cell]"
INTERRUPTED = "[interrupted: the host stopped during this cell, so its effects are unknown]"


def as_told(cell: CellEnded) -> str:
    """The body of the message that gives a cell's result."""
    return f"{cell.result}\n{cell.reminder}" if cell.reminder else cell.result


def render_result(
    place: str,
    stdout: str,
    stderr: str,
    outcome: str,
    notices: Sequence[str],
    limit: int,
    printed_chars: tuple[int | None, int | None] = (None, None),
) -> str:
    """What was printed, then the `outcome` (a value or an error), then the host's notices."""
    room = max(limit - len(outcome), limit // 3)
    stderr_room = min(len(stderr), max(room // 3, room - len(stdout)))
    parts = [
        cut_text(stdout, room - stderr_room, recall=place, of="stdout", whole=printed_chars[0]),
        stderr
        and "[stderr]\n"
        + cut_text(stderr, stderr_room, recall=place, of="stderr", whole=printed_chars[1]),
        outcome,
        *(f"[{notice}]" for notice in notices),
    ]
    return "\n".join(part.removesuffix("\n") for part in parts if part) or "[no output]"
