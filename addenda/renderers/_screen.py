"""A program's output as a terminal would leave it: without colours, and with no earlier redraws."""

import re

_REDRAWN = "[lines that were redrawn show only their last state]"
_MOVE = re.compile(r"(\n|\x1b\[\d{0,4}[ABEF])")  # to another row
_LETTERS = re.compile(r"[A-Za-z]+")
_LINE_START = re.compile(r"\x1b\[[01]?G")
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*+[ -/]*+[@-~]|\][^\a\x1b\n]*+(?:\a|\x1b\\)|[()][\w]|[78=>])")


def as_on_screen(output: str) -> str:
    """`output` with each progress bar at its last frame, and without escape sequences."""
    if "\x1b" not in output and "\r" not in output:
        return output
    rows, row, was_redrawn = [""], 0, False
    text, *rest = _MOVE.split(output)
    for move, piece in [("", text), *zip(rest[::2], rest[1::2], strict=True)]:
        if move.startswith("\x1b"):
            count = int(move[2:-1] or 1)
            row = max(row - count, 0) if move[-1] in "AF" else min(row + count, len(rows) - 1)
        elif move and (row := row + 1) == len(rows):
            rows.append("")
        parts = _ESCAPE.sub("", _LINE_START.sub("\r", piece)).split("\r")
        frames = [part for part in parts if part.strip()] or parts[:1]
        shown = frames[-1] if _is_redrawn(piece, frames) else "\n".join(frames)
        if shown:
            was_redrawn = was_redrawn or bool(rows[row]) or shown != "\n".join(frames)
            rows[row] = shown
    text = "\n".join(rows)
    return f"{text.rstrip()}\n{_REDRAWN}" if was_redrawn else text


def _is_redrawn(line: str, frames: list[str]) -> bool:
    """Whether carriage returns part the frames of a display, and not the lines of an old file."""
    if len(frames) < 2 or "\x1b" in line or line.startswith("\r"):
        return True
    return _LETTERS.findall(frames[0]) == _LETTERS.findall(frames[1])
