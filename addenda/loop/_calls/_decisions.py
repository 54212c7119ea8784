"""The user's decisions on the calls that wait.

A call that waits is made at most once. The order on disk is what keeps that promise: the decision
is synced, then the call is made, then its outcome is recorded. So a decision with no outcome marks
a call that may have been cut short. It is reported, and never made again.
"""

import asyncio

from addenda._util.aio import in_thread
from addenda._util.log import ignoring
from addenda.context._messages import Place
from addenda.errors import AddendaError, ConfigError, StateError
from addenda.events import CallDecided, CallDeferred, CallSettled
from addenda.journal._log import Log
from addenda.loop._calls._toolbox import Toolbox
from addenda.renderers._instructions import (
    APPROVED,
    CUT_SHORT,
    DECLINED,
    RAISED,
    RETURNED,
    RETURNED_AS,
)
from addenda.renderers._values import cut_text, render_data
from addenda.sandbox._host._bridge import set_cell_folder
from addenda.sandbox._repl import Repl
from addenda.tools._permissions import CheckedCall, PermissionRequest, Reject, ToolCall
from addenda.workspace._record import FileRecord

_ACTION_CHARS = 300


class Decisions:
    """Lists the calls that wait, and settles them."""

    def __init__(self, log: Log, toolbox: Toolbox, repl: Repl, files: FileRecord) -> None:
        self._log, self._toolbox, self._repl, self._files = log, toolbox, repl, files

    @property
    def pending(self) -> tuple[PermissionRequest, ...]:
        return tuple(map(self._request, list(self._log.transcript.pending.values())))

    def check(self, request_id: str, answer: bool | Reject) -> None:
        """Raise unless this decision can be carried out, or has been."""
        if not (deferred := self._log.transcript.pending.get(request_id)):
            self._check_decided(request_id, bool(answer))
        elif answer:
            self._toolbox.call_of(deferred)
            root = self._repl.backend.access.workspace
            if deferred.workspace != (str(root) if root else None):
                raise ConfigError(f"the call {request_id} needs the workspace {deferred.workspace}")

    async def settle(self, request_id: str, answer: bool | Reject) -> None:
        """Record a checked decision, and make the call if it is allowed. A second does nothing."""
        if not (deferred := self._log.transcript.pending.get(request_id)):
            return
        call = self._toolbox.call_of(deferred) if answer else None  # before anything is recorded
        reason = answer.reason if isinstance(answer, Reject) else ""
        async with self._files.recording(Place(self._log.transcript.turn + 1)):
            self._log.record(decided := CallDecided(request_id, bool(answer), reason))
            await in_thread(self._log.sync)
            try:
                text = await self._make(call, deferred) if call else _declined(deferred, decided)
            except asyncio.CancelledError:
                self.report_unsettled()
                raise
            self._log.record(CallSettled(request_id, text))

    def report_unsettled(self) -> None:
        """Report the calls that a crash or a cancellation left with a decision and no outcome."""
        for deferred, decided in list(self._log.transcript.unsettled.values()):
            text = _declined(deferred, decided)
            if decided.allowed:
                text = CUT_SHORT.format(action=brief(deferred.action))
                self._log.warn(f"the approved call {deferred.id} may have been cut short")
            self._log.record(CallSettled(deferred.id, text))

    async def _make(self, call: ToolCall, deferred: CallDeferred) -> str:
        """Make an approved call. Returns what the model is to be told of it."""
        room = self._repl.bounds.result_chars
        set_cell_folder(deferred.folder)
        try:
            result = await self._toolbox.call_approved(call, deferred.action)
        except Exception as error:
            outcome = RAISED.format(error=cut_text(f"{type(error).__name__}: {error}", room))
            self._log.warn(f"the approved call {deferred.id} raised {type(error).__name__}")
        else:
            outcome = RETURNED.format(
                value=(value := render_data(self._repl.secrets.hide_in(result), room))
            )
            if result is not None and (name := await self._keep(call, result)):
                outcome = RETURNED_AS.format(name=name, value=value)
        finally:
            set_cell_folder(None)
        return APPROVED.format(action=brief(deferred.action), outcome=outcome)

    async def _keep(self, call: ToolCall, result: object) -> str | None:
        """Keep a call's result as a variable, since its cell is over. Returns the name."""
        repl, known = self._repl, self._repl.mirror.symbols
        names = (f"{call.name}_result{number or ''}" for number in range(len(known) + 1))
        name, place = next(n for n in names if n not in known), Place(self._log.transcript.turn + 1)
        with ignoring(AddendaError):
            await in_thread(
                lambda: repl.variables.put(repl.variables.pack({name: result}), str(place))
            )
            return name
        return None

    def _request(self, deferred: CallDeferred) -> PermissionRequest:
        call = None
        with ignoring(ConfigError, StateError):
            call = self._toolbox.call_of(deferred)
            with ignoring(Exception):  # advice may yet make it fit, or its tool has changed
                call = CheckedCall.of(call)
        key = call.name if call else deferred.name
        return PermissionRequest(key, deferred.action, call, id=deferred.id)

    def _check_decided(self, request_id: str, allowed: bool) -> None:
        for record in self._log.stored_records():
            if isinstance(record.event, CallDecided) and record.event.id == request_id:
                if record.event.allowed != allowed:
                    why = f": {record.event.reason}" if record.event.reason else ""
                    fate = "refused" if allowed else "approved"
                    raise ConfigError(f"the call {request_id} was already {fate}{why}")
                return
        raise ConfigError(f"no call of this session has the id {request_id!r:.40}")


def brief(action: str) -> str:
    """Shorten a call's text for the model, which wrote it and needs only to recognise it."""
    return cut_text(action, _ACTION_CHARS)


def _declined(deferred: CallDeferred, decided: CallDecided) -> str:
    reason = f" They say: {decided.reason}" if decided.reason else ""
    return DECLINED.format(action=brief(deferred.action), reason=reason)
