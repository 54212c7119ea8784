"""Where cells run: a worker process inside kernel walls, and the bridge to the host's tools.

In the host:

- `_sandbox.py` is the public `Sandbox`, and `_options.py` builds a REPL from its options.
- `_repl.py` runs cells in a worker. Start reading here. `_cell.py` holds what each one gives.
- `_variables.py` saves the cells' variables, and brings them back when a worker is lost.
- `_dumps.py` writes and reads the bytes of `Sandbox.dump`.
- `_secrets/` keeps the workspace's secrets out of all that leaves the sandbox.
- `_access/` says which files, programs and hosts may be reached, and has the network proxy.
- `_host/` starts and watches the sandbox's processes, and serves the cells' tool calls.

On both sides:

- `_protocol.py` defines the messages between the processes, and how they travel.
- `_reports.py` checks what a worker reports, and keeps the host's copy of the worker's dict.

In the sandbox's processes, which load nothing that only the host has:

- `_boot.py` is the first code of a fork server, or of a worker in another Python.
- `_walls/` confines: the fork server, the warden, its broker, Landlock, seccomp and namespaces.
  On macOS the walls are a profile, which `_host/_seatbelt.py` writes.
- `_writes/` is the warden's making of each change to a file, with its guards and its ledger.
- `_worker/` runs the cells, from `_main.py`. Its `_saving/` pickles and restores their variables.
"""

from addenda.sandbox._cell import Cell
from addenda.sandbox._host._bridge import off_the_clock
from addenda.sandbox._sandbox import Sandbox

__all__ = ["Cell", "Sandbox", "off_the_clock"]
