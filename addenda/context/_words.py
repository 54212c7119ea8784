"""What users say to a session, checked."""

from addenda.context._events import NoteSet
from addenda.errors import ConfigError

MAX_NOTE_CHARS = 4000
MAX_NOTES = 64


def not_blank(text: str, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"the {what} must be text that is not blank")
    return text


def make_note(app: str, text: str) -> NoteSet:
    if not app.strip() or len(app) > 200:
        raise ConfigError("a note's app needs a name of 1 to 200 characters")
    if len(text) > MAX_NOTE_CHARS:
        raise ConfigError(f"a note has at most {MAX_NOTE_CHARS:,} characters, not {len(text):,}")
    return NoteSet(app, text if text.strip() else "")


def check_room(note: NoteSet, notes: dict[str, str]) -> NoteSet:
    if note.text and note.app not in notes and len(notes) >= MAX_NOTES:
        raise ConfigError(f"at most {MAX_NOTES} apps can have a note; remove one first")
    return note
