"""An agent's working parts, and bringing them up to date between steps."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from addenda.context._api import check_room
from addenda.errors import ConfigError
from addenda.events import NoteSet
from addenda.loop import _store
from addenda.loop._advice import Advice
from addenda.loop._control import Control
from addenda.loop._folding import Folder
from addenda.loop._goals import Goals
from addenda.loop._log import Log
from addenda.loop._options import AgentOptions
from addenda.loop._requests import Requester
from addenda.loop._routing import Routing
from addenda.loop._session import Session
from addenda.loop._toolbox import Toolbox
from addenda.sandbox._api import Repl

if TYPE_CHECKING:
    from addenda.loop._own_tools import Finish


class Runtime:
    def __init__(self, options: AgentOptions, log: Log, repl: Repl, routing: Routing) -> None:
        self.options, self.log, self.routing = options, log, routing
        self.advice = Advice()
        self.session = Session(log, repl, options)
        self.requester = Requester(
            routing, log, self.advice, options.max_retries, self.session.warn
        )
        self.toolbox = Toolbox(repl, log, self.advice, options, self.session.warn)
        self.goals = Goals(log)
        self.folder = Folder(self.session)
        self.control = Control(self.session, self.requester, self.folder, options.policy)
        self.finished: Finish | None = None
        self.before_first_step: list[Callable[[], Awaitable[None]]] = []

    async def prepare(self) -> None:
        """Take in all that the next request should know. Host changes land here, and only here."""
        self.session.watch_git()
        self.read_inbox()
        while self.before_first_step:
            await self.before_first_step[0]()
            del self.before_first_step[0]
        await self.routing.settle(self.requester.describe)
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
        return {"instructions": self.options.instructions or ""}
