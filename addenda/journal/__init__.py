"""What is kept of a session. Users read it through `lab`.

- `_store` says what a store must do, and `_folders` is the store that keeps sessions in folders.
- `_sessions` reads and makes sessions in any store, and `_log` is the writer of a running one.
- `_snapshots` is a session as it stood at a step, and the events that put a journal there.
"""

__all__: list[str] = []
