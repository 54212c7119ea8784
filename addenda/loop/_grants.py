"""Offering the user the grant that a cell lacked, then and there."""

from collections.abc import Awaitable, Callable, Iterable

from addenda._util.aio import in_thread
from addenda.errors import AddendaError
from addenda.events import MessageQueued
from addenda.journal._api import Log
from addenda.loop._permissions import Approval, PermissionRequest
from addenda.renderers._api import GRANTED
from addenda.sandbox._api import Grant, Repl

AskUser = Callable[[PermissionRequest], Awaitable[Approval]]


class Grants:
    """Only a front end with a person at it sets `ask`.

    Neither `yolo` nor an `approve` function is ever asked, since neither may remove a wall.
    """

    def __init__(self, repl: Repl, log: Log) -> None:
        self.ask: AskUser | None = None
        self._repl, self._log = repl, log
        self._offered: set[Grant] = set()

    async def offer(self, lacked: Iterable[Grant]) -> None:
        """Each is offered once."""
        for grant in lacked:
            if self.ask and grant not in self._offered:
                self._offered.add(grant)
                request = PermissionRequest(grant.flag, await self._describe(grant))
                if (await self.ask(request)).startswith("allow"):
                    await self._widen(grant)

    async def _describe(self, grant: Grant) -> str:
        lost = await in_thread(lambda: self._repl.lost_by_widening(grant))
        cost = f" (which loses the variables {', '.join(lost[:10])})" if lost else ""
        return f"{grant.action}, until you leave{cost}"

    async def _widen(self, grant: Grant) -> None:
        try:
            await in_thread(lambda: self._repl.widen(grant))
        except AddendaError as error:
            self._log.warn(f"{grant.action} cannot be allowed: {error}")
        else:
            self._log.record(MessageQueued(GRANTED.format(action=grant.action), "host"))
