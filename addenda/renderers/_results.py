"""A cell's result, as the model reads it below the section."""

from collections.abc import Sequence

from addenda.events import CellEnded
from addenda.renderers._screen import as_on_screen
from addenda.renderers._texts import with_cut_located
from addenda.renderers._values import Fitted, cut_text

NO_OUTPUT = "[no output]"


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
) -> Fitted:
    """What was printed, then the `outcome` (a value or an error), then the host's notices."""
    stdout, stderr = as_on_screen(stdout), as_on_screen(stderr)
    room = max(limit - len(outcome), limit // 3)
    stderr_room = min(len(stderr), max(room // 3, room - len(stdout)))
    out = cut_text(stdout, room - stderr_room, recall=place, of="stdout", whole=printed_chars[0])
    err = cut_text(stderr, stderr_room, recall=place, of="stderr", whole=printed_chars[1])
    parts = [with_cut_located(stdout, out), f"[stderr]\n{err}" if err else "", outcome]
    parts += (f"[{line}]" for line in notices)
    text = "\n".join(part.removesuffix("\n") for part in parts if part)
    return Fitted(text or NO_OUTPUT, cut=(out, err) != (stdout, stderr))
