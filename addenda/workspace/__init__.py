"""The folder that cells work in: its tools, the record of its changes, and its copies.

- `_workspace` owns the folder, and says what the dict states of it.
- `_tools` has the file tools, `shell` and `start`. `_confined` does the file tools' work.
- `_record` records who changed which file at each step. `_writes` reads the agent's changes from
  the sandbox's ledgers, and `_scanning` finds everyone else's. `_trees` stores and shows them.
  Where no warden sees the writes, `_clones` stands in for the ledgers.
- `_undoing` does the files' part of an undo, by the plan of `_planning` and with `_restoring`.
- `_copies` rebuilds the folder for a fork or a replay, and `_child_copies` copies it for a child.
"""

__all__: list[str] = []
