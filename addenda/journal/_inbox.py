"""A session's inbox: notes and messages from other processes, one a file."""

import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from addenda._util.files import private
from addenda._util.log import note_ignored
from addenda.errors import JournalError
from addenda.events import MessageQueued, NoteSet
from addenda.journal._lines import JOURNAL

Letter = NoteSet | MessageQueued

_SUFFIX = ".1"  # the version of a letter's format


def post_letter(inbox: Path, letter: Letter) -> None:
    draft = inbox / f"{time.time_ns():020}-{os.getpid()}.draft"
    try:
        inbox.mkdir(0o700, exist_ok=True)
        with open(draft, "xb", opener=private) as file:
            file.write(JOURNAL.encode(letter, time.time()) + b"\n")
        draft.rename(draft.with_suffix(_SUFFIX))
    except OSError as error:
        raise JournalError(f"cannot write to {inbox}: {error.strerror}") from None


def take_letters(inboxes: Iterable[Path]) -> Iterator[Letter]:
    """What was posted to any of `inboxes`, oldest first. Each is removed once it is taken."""
    paths = [path for inbox in inboxes if inbox.is_dir() for path in inbox.glob(f"*{_SUFFIX}")]
    for path in sorted(paths, key=lambda path: path.name):
        try:
            _, letter = JOURNAL.decode(json.loads(path.read_bytes()))
        except (OSError, ValueError, RecursionError) as error:
            note_ignored(error)
            continue
        if isinstance(letter, Letter):
            yield letter
        path.unlink(missing_ok=True)
