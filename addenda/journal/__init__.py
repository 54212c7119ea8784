"""What is kept of a session. Users read it through `lab`.

- `_store` says what a store must do, and `_folders` and `_postgres` are the two stores.
- `_sessions` reads and makes sessions in any store, and `_log` is the writer of a running one.
- `_bookmarks` lets a long session open without reading all its journal.
- `_snapshots` is a session as it stood at a step, and the events that put a journal there.
"""

__all__: list[str] = []
