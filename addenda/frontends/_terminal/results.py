"""What a step has made, for a terminal: its changes to files as diffs, and its pictures."""

import functools
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rich.text import Text

from addenda._util.wording import clipped, counted
from addenda.context._data._images import Image, in_base64
from addenda.context._files import IGNORED, worth_showing
from addenda.errors import JournalError
from addenda.events import FilesChanged
from addenda.frontends._terminal.output import as_diff, styled
from addenda.journal._store import Store
from addenda.workspace._trees import Contents, render_file_diffs

_MOST_FILES, _MOST_LINES, _LONGEST_LINE = 8, 40, 300
_TOO_MANY_FILES = 50
_KITTY_CHUNK = 4096
_MOST_COLUMNS, _PIXELS_A_COLUMN = 80, 9


def diffs_of(changed: FilesChanged, store: Store) -> Iterator[Text]:
    """A coloured diff for each file that the agent changed in a step. A long one is cut."""
    if changed.by not in ("agent", "unknown"):
        return
    shown = [
        c
        for c in worth_showing(changed.changes)
        if (s := c.after or c.before) and s.left_out != IGNORED
    ]
    if len(shown) > _TOO_MANY_FILES:  # as an install or a generator makes
        yield styled(f"{counted(len(shown), 'file')}, such as {shown[0].path}", "dim")
        return
    for diff in render_file_diffs(shown[:_MOST_FILES], Contents(store).of):
        heading, *lines = diff.split("\n")
        lines = [clipped(line, _LONGEST_LINE) for line in lines[2:]]
        if more := lines[_MOST_LINES:]:
            lines[_MOST_LINES:] = [f"… and {counted(len(more), 'more line')}"]
        yield Text("\n").join([styled(heading, "bold"), *map(as_diff, lines)])
    if more_files := shown[_MOST_FILES:]:
        yield styled(f"and {counted(len(more_files), 'more file')}", "dim")


def escape_for(image: Image, columns: int) -> str | None:
    """The escape sequence that draws a picture, if this terminal is known to have one."""
    if os.environ.get("TMUX") or os.environ.get("STY"):  # which pass none on
        return None
    width = max(min(columns - 2, _MOST_COLUMNS, image.width // _PIXELS_A_COLUMN), 1)
    if os.environ.get("TERM_PROGRAM") in ("iTerm.app", "WezTerm", "mintty"):
        return f"\x1b]1337;File=inline=1;size={image.size};width={width}:{in_base64(image)}\x07"
    if (
        os.environ.get("TERM") in ("xterm-kitty", "xterm-ghostty")
        and image.media_type == "image/png"
    ):
        rest, chunks = io.StringIO(in_base64(image)), list[str]()
        while chunk := rest.read(_KITTY_CHUNK):
            chunks.append(chunk)
        keys = [f"a=T,f=100,q=2,c={width},", *[""] * len(chunks)]
        return "".join(
            f"\x1b_G{keys[n]}m={int(n + 1 < len(chunks))};{chunk}\x1b\\"
            for n, chunk in enumerate(chunks)
        )
    return None


def saved_as_file(image: Image) -> Text:
    """Write a picture to a folder that only this user can read. Returns the line that names it."""
    try:
        path = _folder() / f"{image.blob[:12]}.{image.media_type.removeprefix('image/')}"
        path.write_bytes(image.data)
    except (OSError, JournalError) as error:
        return styled(f"the picture cannot be saved: {error}", "yellow")
    return styled(f"the picture is in {path}", "cyan")


@functools.cache
def _folder() -> Path:
    return Path(tempfile.mkdtemp(prefix="addenda-pictures-"))
