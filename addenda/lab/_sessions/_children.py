"""Finding the journals of a session's child agents."""

from addenda._util.log import ignoring
from addenda.context._api import Stored
from addenda.errors import ConfigError, JournalError
from addenda.events import SessionStarted, TurnStarted
from addenda.journal._api import SessionFolder
from addenda.lab._sessions._history import History, load


def child_of(parent: History, child_id: str) -> History | None:
    """None if it is gone, or is another session's, as after a fork or an import."""
    ids = {event.id for event in parent.events if isinstance(event, SessionStarted)}
    with ignoring(ConfigError, JournalError):
        if (folder := SessionFolder(parent.path).sibling(child_id)).parent_id in ids - {child_id}:
            return load(folder.journal_path)
    return None


def own_events(child: History) -> list[Stored]:
    """Without what a fork took over from its parent."""
    events = child.events
    return events[next((n for n, e in enumerate(events) if isinstance(e, TurnStarted)), 0) :]
