"""The agent's tools. Every call is advised, checked, authorised and journaled, in that order."""

import contextvars
import functools
import itertools
import time
from collections.abc import Callable, Iterable
from typing import Any

from addenda._util.aio import in_thread
from addenda.context._api import Place, to_plain
from addenda.errors import JournalError
from addenda.events import PermissionDecided, ToolEnded, ToolStarted
from addenda.loop._advice import Advice
from addenda.loop._log import Log
from addenda.loop._options import AgentOptions
from addenda.loop._permissions import PermissionRequest, Permissions, ToolCall
from addenda.renderers._api import literal, render_data
from addenda.sandbox._api import EndCell, Repl, cell_folder, off_the_clock
from addenda.tools import _listing
from addenda.tools._api import OpTable, invoke

_JOURNALED_CHARS = 1_000_000

CURRENT_CELL: contextvars.ContextVar[Place | None] = contextvars.ContextVar("cell", default=None)


class Toolbox:
    def __init__(
        self,
        repl: Repl,
        log: Log,
        advice: Advice,
        options: AgentOptions,
        warn: Callable[[str], None],
    ) -> None:
        self.table = OpTable()
        self.permissions = Permissions(options.approve, options.yolo, warn)
        self.unasked: set[str] = set()  # tagged write, but only within what cells may write anyway
        self._repl = repl
        self._log = log
        self._advice = advice
        self._read_only = options.sandbox.read_only
        self._built_in: set[str] = set()
        self._connected: OpTable | None = None
        self._announced: tuple[object, object, dict[str, str | None]] = (None, None, {})
        self._calls = itertools.count(1)

    def add(self, sources: Iterable[object], *, built_in: bool = False) -> None:
        added = OpTable(sources)
        added = added.safe_reads() if self._read_only else added
        self.table = OpTable([self.table, added])
        if built_in:
            self._built_in |= {op.python_name for op in added}

    def connect(self) -> None:
        """Give cells the table as it is now. Tools change between steps, like the dict."""
        if (table := self.table) is not self._connected:
            self._connected = table
            calls = {op.python_name: functools.partial(self.call, op.name) for op in table}
            self._repl.set_tools(calls, {op.python_name: op.stub() for op in table})

    @property
    def given(self) -> list[str]:
        """The names of the tools that are not built in."""
        return [op.python_name for op in self.table if op.python_name not in self._built_in]

    def render(self) -> str:
        return _listing.render_tools(self.table, self._built_in)

    def announcements(self, frozen: dict[str, str]) -> dict[str, str | None]:
        if self._announced[0] is not self.table or self._announced[1] is not frozen:
            self._announced = self.table, frozen, _listing.announcements(self.table, frozen)
        return self._announced[2]

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        call, log = ToolCall(self.table[name], args, kwargs), self._log
        place, number, started = self._place, next(self._calls), time.monotonic()
        log.record(ToolStarted(place, number, call.name, call.written))
        shown = error = None
        try:
            result = await self._advice.around("call_tool", self._make)(call)
            result = to_plain(result, f"the result of {call.name}()")
            shown = render_data(result, _JOURNALED_CHARS)
            return result
        except EndCell:
            raise
        except BaseException as failure:
            error = f"{type(failure).__name__}: {failure}"
            raise
        finally:
            seconds = round(time.monotonic() - started, 4)
            try:
                log.record(ToolEnded(place, number, call.name, shown, error, seconds))
            except JournalError:
                if not error:  # a call that was abandoned may end after the session has been closed
                    raise

    async def request_permission(self, request: PermissionRequest) -> bool:
        with off_the_clock():
            allowed = await self._advice.around("approve", self.permissions.decide)(request)
        self._log.record(PermissionDecided(self._place, request.key, allowed))
        return allowed

    @property
    def _place(self) -> Place:
        return CURRENT_CELL.get() or Place(self._log.transcript.turn)

    async def _make(self, call: ToolCall) -> Any:
        # Checking may import pydantic, or take long, which would hold up the event loop.
        ready = await in_thread(functools.partial(call.op.bind, call.args, call.kwargs))
        if call.op.tag != "read" and call.name not in self.unasked:
            request = PermissionRequest(
                call.name, f"{call.name}({call.written}){self._where()}", call
            )
            if not await self.request_permission(request):
                raise PermissionError(self._refusal(call.name))
        return await invoke(ready)

    def _where(self) -> str:
        """Whoever approves a relative path or a command must know the folder that it starts in."""
        folder, root = cell_folder(), self._repl.access.workspace
        return f"  # in {literal(folder)}" if folder and root and folder != str(root) else ""

    def _refusal(self, name: str) -> str:
        if self.permissions.nobody_to_ask:
            return (
                f"{name} needs the user's permission, and there is nobody to ask; "
                "they can run with --yolo, or give the agent an approve= callback"
            )
        return (
            f"permission for this call of {name} was refused; do not look for another way to do it"
        )
