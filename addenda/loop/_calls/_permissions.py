"""Asking the user. Answers are remembered for the session, and never read back from a journal."""

import asyncio
import functools
import secrets
import typing
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

from attrs import Factory, field, frozen

from addenda.renderers._literals import render_arguments
from addenda.tools._op import Op, arguments_by_name
from addenda.tools._table import invoke

Approval = Literal["allow_once", "allow_always", "reject_once", "reject_always"]


@frozen
class ToolCall:
    """One call of a tool, before its arguments have been checked."""

    op: Op
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = Factory(dict)

    @property
    def name(self) -> str:
        """The tool's name, as cells write it."""
        return self.op.python_name

    @property
    def arguments(self) -> dict[str, Any]:
        """All the arguments that were given, by name."""
        return arguments_by_name(self.op, self.args, self.kwargs)

    @property
    def written(self) -> str:
        """The arguments as Python, without the parentheses."""
        return render_arguments(self.args, self.kwargs)


@frozen
class PermissionRequest:
    """What an `approve` function is asked."""

    key: str  # what an "always" answer applies to: for a tool, its name
    action: str  # all of what would be done, for the user to read
    call: ToolCall | None = None
    call_number: int | None = field(default=None, eq=False)  # as in its `ToolStarted` event
    id: str = field(factory=lambda: secrets.token_hex(4), eq=False)  # for `Agent.decide`


@frozen
class Defer:
    """An `approve` function's answer: not now. The turn ends as `waiting`, until `Agent.decide`."""

    def __bool__(self) -> bool:
        return False


@frozen
class Reject:
    """An answer that refuses a request, and tells the model why."""

    reason: str

    def __bool__(self) -> bool:
        return False


Verdict = bool | Defer | Reject
Approver = Callable[[PermissionRequest], Approval | Verdict | Awaitable[Approval | Verdict]]


class Permissions:
    """Decides each request: by `yolo`, by an earlier "always", or by asking the approver."""

    def __init__(self, approver: Approver | None, yolo: bool, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._approver = approver
        self._yolo = yolo
        self._always: dict[str, bool] = {}
        self._turns_to_ask: weakref.WeakKeyDictionary[object, asyncio.Lock] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def nobody_to_ask(self) -> bool:
        return self._approver is None and not self._yolo

    def may_ask(self, request: PermissionRequest) -> bool:
        return bool(self._approver) and not self._yolo and request.key not in self._always

    async def decide(self, request: PermissionRequest) -> Verdict:
        approver = self._approver
        if self._yolo or approver is None:
            return self._yolo
        # One question at a time, so that an "always" also answers those that are waiting.
        async with self._turns_to_ask.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            if request.key in self._always:
                return self._always[request.key]
            answer = await self._ask(approver, request)
            if isinstance(answer, Defer | Reject):
                return answer
            allowed = answer in (True, "allow_once", "allow_always")
            if answer in ("allow_always", "reject_always"):
                self._always[request.key] = allowed
            return allowed

    async def _ask(self, approver: Approver, request: PermissionRequest) -> object:
        """Ask the approver. A fault in it counts as a refusal, with a warning for its author."""
        try:
            answer = await invoke(functools.partial(approver, request))
            if isinstance(answer, Verdict) or answer in typing.get_args(Approval):
                return answer
            fault = f"answered {answer!r:.60}, which is no approval"
        except Exception as error:
            fault = f"raised {type(error).__name__}: {error}"
        self._warn(f"the approve function {fault}")
        return False
