"""A store as an application sees it: its sessions can be listed, read and removed."""

from attrs import field, frozen

from addenda._util.home import Home
from addenda.errors import ConfigError
from addenda.journal import _sessions
from addenda.journal._sessions import StoredSession, Summary, remove_owner, summaries
from addenda.journal._store import Store
from addenda.lab._sessions._history import History, history_of


@frozen
class SessionStore:
    """The sessions in the folders, or in one database. Reading never waits for a running turn.

    Without `owner`, each method reaches the sessions of all owners.
    """

    url: str | None = field(repr=False)
    _home: Home = field(repr=False)

    def sessions(self, *, owner: str | None = None) -> list[Summary]:
        """A summary of each session that is no child, the most recently written first."""
        store = self._of(owner)
        stores = [store] if store.owner else [store, *map(store.of_owner, store.owners())]
        found = (summary for each in stores for summary in summaries(each))
        return sorted(found, key=lambda summary: -summary.updated)

    def load(self, session_id: str, *, owner: str | None = None) -> History:
        """Read a session, as far as it has been written."""
        return history_of(StoredSession.of_anyone(session_id, self._of(owner)))

    def remove(self, session_id: str | None = None, *, owner: str | None = None) -> None:
        """Delete a session with its children; or, given only `owner`, all that is theirs."""
        if session_id is not None:
            StoredSession.of_anyone(session_id, self._of(owner)).remove()
        elif owner is not None:
            remove_owner(self._of(owner))
        else:
            raise ConfigError("say which session to remove, or whose")

    def _of(self, owner: str | None) -> Store:
        return _sessions.open_store(self._home, self.url, owner)


def open_store(url: str | None = None, *, home: Home = None) -> SessionStore:
    """The store at a postgresql:// URL. With none, that of ADDENDA_STORE, or the folders."""
    _sessions.open_store(home, url)  # which refuses a bad URL
    return SessionStore(url, home)
