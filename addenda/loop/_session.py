"""Keeps promise 1: the prompt, the baseline and the worker's dict move by the same changes."""

from collections.abc import Sequence

from addenda.context._bounds import Bounds
from addenda.context._changes import applied
from addenda.context._events import MessageAdded, PromptFrozen, Routed, TurnStarted
from addenda.context._messages import Message, Place, Route, sendable
from addenda.context._plain import Data
from addenda.context._projection import current_map, without_turn_keys
from addenda.loop._application import Context, read_context
from addenda.loop._facts import env_facts, workspace_facts
from addenda.loop._log import Log
from addenda.renderers._block import render_projected_block
from addenda.renderers._delta import diff
from addenda.renderers._instructions import render_system
from addenda.renderers._literals import digest
from addenda.renderers._sections import boundary_changes, render_section
from addenda.sandbox._repl import Repl
from addenda.sandbox._threads import in_thread


class Session:
    def __init__(
        self,
        session_id: str,
        log: Log,
        repl: Repl,
        context: Context | None,
        context_tokens: int | None,
    ) -> None:
        self.id = session_id
        self.log = log
        self.repl = repl
        self.baseline: Data = {}
        self.warnings = repl.access.warnings
        self._context = context
        self._context_tokens = context_tokens
        self._access: Data | None = None
        self._host: Data = {}  # as last read; it moves only between steps

    @property
    def route(self) -> Route:
        assert self.log.transcript.route
        return self.log.transcript.route

    def set_route(self, route: Route) -> None:
        self.repl.bounds = Bounds.for_limit(route.context_limit)
        if route != self.log.transcript.route:
            self.log.record(Routed(route))

    async def refresh(self) -> None:
        """Read what the host and the application have to say now. If that fails, nothing moves."""
        self._access = self._access or await in_thread(self.repl.describe)
        budget = self._context_tokens or self.repl.bounds.context_tokens
        application = await read_context(self._context, budget)
        route, access = self.route, self.repl.access
        routing = {"provider": route.provider, "model": route.model, "effort": route.effort}
        self._host = {
            "id": self.id,
            "workspace": workspace_facts(access.workspace),
            "access": self._access,
            "env": env_facts(self.repl.python_version),
            "routing": {key: value for key, value in routing.items() if value},
            "warnings": self.warnings,
            "notes": dict(self.log.transcript.notes),
            "utilization": self._host.get("utilization"),
            **application,
        }

    def freeze(self, instructions: Sequence[str]) -> None:
        self.baseline = without_turn_keys(self._current())
        block = render_projected_block(self.baseline)
        texts = [sendable(text) for text in instructions]
        self.log.record(PromptFrozen(render_system(self.route.actions, texts, block)))
        self.repl.reset(self.baseline)

    def open_turn(self, text: str) -> int:
        turn = self.log.transcript.turn + 1
        self.log.record(TurnStarted(turn, text))
        self.tell(Place(turn), text)
        return turn

    def tell(
        self, place: Place, body: str, *, call_id: str | None = None, is_error: bool = False,
        ends_step: bool = True,
    ) -> None:  # fmt: skip
        """Append a message of the host's, opening with all that has moved since the last one."""
        if ends_step:
            self._host["utilization"] = self.log.meter.utilization(self.route.context_limit)
        changes = (diff if place.step else boundary_changes)(self.baseline, self._current())
        text = sendable(render_section(place, changes, body))
        message = Message("tool" if call_id else "user", place, text, (), call_id, is_error)
        self.log.record(MessageAdded(message))
        self.baseline = applied(self.baseline, changes)
        self.repl.update(changes, self.baseline)

    async def workers_digest(self) -> dict[str, str]:
        """What the worker says that its dict is. One that a cell has forced open is set right."""

        def ask() -> dict[str, str]:
            said = self.repl.digest()
            self.repl.checkpoint()
            return said

        said = await in_thread(ask)
        if list(said.items()) != list(digest(self.baseline).items()):
            self.repl.reset(self.baseline)
        return said

    def _current(self) -> Data:
        cells = {"symbols": self.repl.symbols, "memory": self.repl.memory}
        return current_map({**self._host, **cells, "turn": self.log.transcript.turn})
