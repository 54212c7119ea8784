"""The host's copy of the worker's dict, and the updates that will bring the two into step."""

from collections.abc import Sequence
from typing import Any

import attrs

from addenda.context._api import Change, Data, paths_of
from addenda.sandbox._memory import settle
from addenda.sandbox._reports import Report

Update = tuple[str, Any]


class Mirror:
    """Updates wait here for the worker's next order, so that they cost no round trip."""

    def __init__(self) -> None:
        self.state: Data = {"memory": {}}
        self.memory: Data = {}  # as the last cell left it, which `state` may not yet show
        self.symbols: dict[str, str] = {}
        self._tool_docs: dict[str, str] = {}
        self._updates: list[Update] = []
        self._memory_moved = False

    def set_tools(self, docs: dict[str, str]) -> None:
        self._tool_docs = docs
        self._updates.append(("tools", docs))

    def reset(self, state: Data) -> None:
        """Make the worker's dict `state`, which the caller must not change afterwards."""
        self.state, self.memory = state, state["memory"]
        self._updates = [("tools", self._tool_docs), ("reset", state)]

    def resend(self) -> None:
        """For a worker that has taken another's place."""
        self.reset(self.state | {"memory": self.memory})

    def restore_memory(self, memory: Data) -> None:
        """Give the worker a `memory` that a cell had left, and that the dict does not yet state."""
        self.reset(self.state | {"memory": memory})
        self._memory_moved = True

    def update(self, changes: Sequence[Change], state: Data) -> None:
        """Queue `changes`, which lead to `state`."""
        self.state, self.memory = state, state["memory"]
        hosts = [c for c in changes if any(path[0] != "memory" for path in paths_of(c))]
        if any(path[0] == "memory" for c in hosts for path in paths_of(c)):
            self.reset(state)  # a move into or out of `memory`, of which a cell has made one half
        elif hosts:
            wire = [(type(c).__name__, attrs.asdict(c, recurse=False)) for c in hosts]
            self._updates.append(("changes", wire))
        # The cell made these changes itself. What is left to settle is the order of the keys.
        if self._memory_moved or len(hosts) < len(changes):
            self._updates.append(("memory", self.memory))
            self._memory_moved = False

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

    def accept(self, report: Report, memory_chars: int) -> list[str]:
        """Take in what a cell changed. Returns why any entry of `memory` was put back."""
        if report.symbols is not None:
            self.symbols = report.symbols
        if report.memory is None:
            return []
        self.memory, problems = settle(self.memory, report.memory, memory_chars)
        self._memory_moved = True
        return problems
