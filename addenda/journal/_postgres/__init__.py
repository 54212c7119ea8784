"""The store that keeps sessions in PostgreSQL, where any number of machines can take them up.

- `_database` has the connections and the tables.
- `_writer` is a journal's one writer, with its lease.
- `_store` has all else that a store does.
"""
