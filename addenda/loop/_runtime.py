"""An agent's working parts, and bringing them up to date between steps."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from attrs import evolve

from addenda.context._events import BreakDeclared, NoteSet, Routed
from addenda.context._messages import Actions
from addenda.context._transcript import break_between
from addenda.errors import ConfigError
from addenda.loop import _store
from addenda.loop._advice import Advice
from addenda.loop._control import Control
from addenda.loop._folding import Folder
from addenda.loop._goals import Goals
from addenda.loop._policy import Policy
from addenda.loop._requests import Requester
from addenda.loop._session import Session
from addenda.loop._toolbox import Toolbox
from addenda.loop._words import check_room
from addenda.models._protocol import Model

if TYPE_CHECKING:
    from addenda.loop._own_tools import Finish


class Runtime:
    def __init__(
        self,
        session: Session,
        requester: Requester,
        toolbox: Toolbox,
        advice: Advice,
        policy: Policy,
    ) -> None:
        self.session = session
        self.log = session.log
        self.requester = requester
        self.toolbox = toolbox
        self.advice = advice
        self.goals = Goals(self.log)
        self.folder = Folder(session)
        self.control = Control(session, requester, self.folder, policy)
        self.instructions: dict[str, str] = {}
        self.actions: Actions | None = None  # these three overrule what the model says of itself
        self.context_limit: int | None = None
        self.effort: str | None = None
        self.next_model: Model | None = requester.model
        self.must_finish = False
        self.finished: Finish | None = None
        self.before_first_step: list[Callable[[], Awaitable[None]]] = []
        self._routed = False

    async def prepare(self) -> None:
        """Take in all that the next request should know. Host changes land here, and only here."""
        self.session.watch_git()
        self.read_inbox()
        while self.before_first_step:
            await self.before_first_step[0]()
            del self.before_first_step[0]
        if model := self.next_model:
            await self._switch_to(model)
        instructions = await self.advice.around("system_prompt", self._own_instructions)()
        if not all(isinstance(text, str | None) for text in instructions.values()):
            raise ConfigError("system_prompt advice must return a dict of named texts")
        self.toolbox.connect()
        await self.session.refresh(self.toolbox, instructions)

    def read_inbox(self) -> None:
        for event in _store.collect(self.log.journal.path):
            try:
                notes = self.log.transcript.notes
                self.log.record(check_room(event, notes) if isinstance(event, NoteSet) else event)
            except ConfigError as error:
                self.session.warn(f"a note was dropped: {error}")

    async def _own_instructions(self) -> dict[str, str]:
        return dict(self.instructions)

    async def _switch_to(self, model: Model) -> None:
        route = await self.requester.describe(model)
        old = self.log.transcript.route
        if old and not self._routed and (old.provider, old.model) == (route.provider, route.model):
            # A resumed session goes on as it was, unless told otherwise.
            self.effort, self.actions = self.effort or old.effort, self.actions or old.actions
        self._routed = True
        limit = self.context_limit or route.context_limit
        route = evolve(
            route,
            actions=self.actions or route.actions,
            context_limit=limit,
            effort=self.effort or route.effort,
        )
        self.requester.model = model
        self.next_model = None if self.next_model is model else self.next_model
        self.log.meter.vocabulary.load(download=route.provider != "script")
        if route != old:
            if old and (cause := break_between(old, route)):
                self.log.record(BreakDeclared(cause, self.log.meter.tokens))
            self.log.record(Routed(route))
