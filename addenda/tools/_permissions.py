"""Asking the user whether a call may be made, for an agent or a bare `Sandbox`.

Answers are remembered while the agent is open, and never read back from a journal. A front end may
also keep them for a project.
"""

import asyncio
import functools
import inspect
import secrets
import typing
import weakref
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, Protocol

from attrs import Factory, field, frozen

from addenda._util.log import ignoring
from addenda.context._data._plain import to_rich
from addenda.errors import ConfigError, StateError
from addenda.renderers._literals import render_arguments
from addenda.tools._op import Op, arguments_by_name, field_with_default
from addenda.tools._table import invoke
from addenda.tools._types import as_data, shown_default

Approval = Literal["allow_once", "allow_always", "reject_once", "reject_always"]


@frozen
class ToolCall:
    """One call of a tool. Advice gets it as it was written, and an approver as it will be made."""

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


@frozen(kw_only=True)
class CheckedCall(ToolCall):
    """A call whose arguments have been checked. It states them as its tool will get them, as data.

    So "5" is 5, and a count that was left out is there. `make` makes the call.
    """

    make: Callable[[], Any] = field(eq=False, repr=False)
    _signature: inspect.Signature = field(eq=False, repr=False)  # of the overload that fits

    @classmethod
    def of(cls, call: ToolCall) -> "CheckedCall":
        """Check `call`, or raise `TypeError` or `ValueError`."""
        function, bound = call.op._fit(call.args, call.kwargs)
        count, parameters = len(call.args), bound.signature.parameters
        named = dict(zip(list(parameters)[count:], bound.args[count:], strict=False)) | bound.kwargs
        of_fields = {name for name, p in parameters.items() if field_with_default(p)}  # defaults
        kwargs = {
            name: as_data(value, call.kwargs.get(name))
            for name, value in named.items()
            if name in call.kwargs or name in call.op.ceilings or name not in of_fields
        }
        args = tuple(map(as_data, bound.args, call.args))
        make = functools.partial(function, *bound.args, **bound.kwargs)
        return cls(call.op, args, kwargs, make=make, signature=bound.signature)

    @property
    def arguments(self) -> dict[str, Any]:
        """All the arguments by name. Of those that were left out, the defaults that are data."""
        arguments = self._given
        for name, default in self._defaults.items():
            with ignoring(StateError):
                arguments[name] = to_rich(default)
        return arguments

    @property
    def written_in_full(self) -> str:
        """The arguments as Python, and then the defaults as the tool's signature shows them."""
        left_out = {name: value for name, value in self._defaults.items() if value is not None}
        defaults = (f"{name}={shown_default(value)!r}" for name, value in left_out.items())
        return ", ".join(filter(None, [self.written, *defaults]))

    @property
    def _given(self) -> dict[str, Any]:
        parameters = self._signature.parameters
        given = self._signature.bind_partial(*self.args).arguments
        given |= {name: value for name, value in self.kwargs.items() if name in parameters}
        rest = {name: value for name, value in self.kwargs.items() if name not in parameters}
        return given | ({list(parameters)[-1]: rest} if rest else {})  # as `**` gathers them

    @property
    def _defaults(self) -> dict[str, Any]:
        given = self._given
        left_out = (p for p in self._signature.parameters.values() if p.name not in given)
        return {p.name: p.default for p in left_out if p.default is not p.empty}


@frozen
class PermissionRequest:
    """What an `approve` function is asked."""

    key: str  # what an "always" answer applies to: for a tool, its name
    action: str  # all of what would be done, for the user to read
    call: ToolCall | None = None
    call_number: int | None = field(default=None, eq=False)  # as in its `ToolStarted` event
    id: str = field(factory=lambda: secrets.token_hex(4), eq=False)  # for `Agent.decide`
    diff: str | None = field(default=None, eq=False)  # what `write` or `edit` would change
    once: str = field(default="once", eq=False)  # how long a plain yes holds, in words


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
Choice = Approval | Literal["allow_in_project"]
Answer = Choice | Reject  # a person's, at a front end
Approver = Callable[[PermissionRequest], Approval | Verdict | Awaitable[Approval | Verdict]]
AskUser = Callable[[PermissionRequest], Answer | Awaitable[Answer]]


class ProjectAnswers(Protocol):
    """Where a front end keeps the requests that the user has allowed for a whole project."""

    def __contains__(self, key: str, /) -> bool: ...
    def add(self, key: str, /) -> None: ...


class Permissions:
    """Decides each request: by `yolo`, by an earlier "always", or by asking the approver.

    Only a front end sets `user` and `project`. A grant moves a wall, so it is put to that user, and
    never to `yolo` or an application's approver.
    """

    def __init__(self, approver: Approver | None, yolo: bool, warn: Callable[[str], None]) -> None:
        self.user: AskUser | None = None
        self.project: ProjectAnswers = set()
        self._warn = warn
        self.approver = approver
        self._yolo = yolo
        self._always: dict[str, Answer] = {}
        self._turns_to_ask: weakref.WeakKeyDictionary[object, asyncio.Lock] = (
            weakref.WeakKeyDictionary()
        )

    @property
    def nobody_to_ask(self) -> bool:
        return self.approver is None and not self._yolo

    async def decide(self, request: PermissionRequest, *, is_at_a_wall: bool = False) -> Verdict:
        """Decide a request. `yolo` removes no wall, so it does not answer one that is at a wall."""
        if self._yolo and not is_at_a_wall:
            return True
        answer = await self._answer(self.approver, request)
        return answer if isinstance(answer, Defer | Reject) else is_yes(answer)

    async def ask_user(self, request: PermissionRequest) -> Answer:
        """Get the user's answer on a grant."""
        return typing.cast(Answer, await self._answer(self.user, request))

    def known(self, key: str) -> Answer | None:
        """The earlier answer that holds for a key, if one does."""
        return "allow_in_project" if key in self.project else self._always.get(key)

    def remember(self, key: str, answer: object) -> None:
        if answer == "allow_in_project":
            try:
                self.project.add(key)
            except ConfigError as error:
                self._warn(f"that answer holds only until you leave: {error}")
                self._always[key] = "allow_always"
        elif answer in ("allow_always", "reject_always"):
            self._always[key] = answer

    async def _answer(self, ask: Approver | AskUser | None, request: PermissionRequest) -> object:
        # One question at a time, so that an "always" also answers those that are waiting.
        async with self._turns_to_ask.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            if known := self.known(request.key):
                return known
            answer = await self._ask(ask, request) if ask else "reject_once"
            self.remember(request.key, answer)
            return answer

    def refusal(self, name: str, verdict: Verdict, remedy: str) -> PermissionError:
        """The error for a call that was not allowed. `remedy` is for when nobody can be asked."""
        if isinstance(verdict, Reject):
            return PermissionError(f"the user refused this call of {name}: {verdict.reason}")
        if self.nobody_to_ask:
            return PermissionError(
                f"{name} needs the user's permission, and there is nobody to ask; they can {remedy}"
            )
        return PermissionError(
            f"permission for this call of {name} was refused; do not look for another way to do it"
        )

    async def _ask(self, approver: Approver | AskUser, request: PermissionRequest) -> object:
        """Ask the approver. A fault in it counts as a refusal, with a warning for its author."""
        try:
            answer = await invoke(functools.partial(approver, request))
            if isinstance(answer, Verdict) or answer in (
                *typing.get_args(Approval),
                "allow_in_project",
            ):
                return answer
            fault = f"answered {answer!r:.60}, which is no approval"
        except Exception as error:
            fault = f"raised {type(error).__name__}: {error}"
        self._warn(f"the approve function {fault}")
        return "reject_once"


def is_yes(answer: object) -> bool:
    return answer in (True, "allow_once", "allow_always", "allow_in_project")
