"""What the adapters share: where the state comes from, its updates, and the sandbox's tool."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from addenda._util.aio import awaited, background_loop
from addenda.context._data._plain import Data, to_plain_dict
from addenda.errors import ConfigError
from addenda.renderers._histories import Reading, texts_for_the_model
from addenda.renderers._tracker import Tracker
from addenda.sandbox import Sandbox

T = TypeVar("T")
C = TypeVar("C")
# A value, or a function, sync or async, from the framework's context to one.
Given: TypeAlias = T | Callable[[C], T | Awaitable[T]]

TOOL_NAME = "run_python"
TOOL_DESCRIPTION = (
    "Run Python code, and get what it printed and the value of its last expression. The code can "
    "read the `session` dict. Variables last between calls, so put steps that depend on each other "
    'in one call, or wait for its result. Any functions in session["access"]["tools"] are defined.'
)


class _AdapterTracker(Tracker):
    """A tracker whose sections are messages of their own, in a history that others also write.

    Its first section states the whole dict, since a provider may hold earlier ones that we cannot
    see. So does the one after a look-alike, which a model cannot tell from ours by its checksum.
    """

    def _can_patch(self, reading: Reading) -> bool:
        return reading.is_whole and reading.number > 0 and not reading.has_look_alike


class Source:
    """A state or a sandbox, for any number of conversations. It keeps nothing that one needs."""

    def __init__(
        self, state: Given[Mapping[str, object], Any] | None, sandbox: Given[Sandbox, Any] | None
    ) -> None:
        if (state is None) == (sandbox is None):
            raise ConfigError(
                "LiveState takes either a state or sandbox=. For both, use Sandbox(context=state)"
            )
        self.has_sandbox = sandbox is not None
        self._given: Any = sandbox if self.has_sandbox else state
        if not callable(self._given):
            self._checked(self._given)
        elif inspect.isfunction(self._given):
            try:
                inspect.signature(self._given).bind(None)
            except TypeError:
                raise ConfigError("LiveState's function must take the run's context") from None
        self._tracker = _AdapterTracker({})
        self.system = self._tracker.system  # the same in every process

    async def aread(self, context: object) -> Data:
        return _state_of(await self._aget(context))

    def read(self, context: object) -> Data:
        return _state_of(self._get(context))

    async def arun(self, context: object, code: str) -> str:
        box: Sandbox = await self._aget(context)
        return (await box.arun(code)).render()

    def run(self, context: object, code: str) -> str:
        box: Sandbox = self._get(context)
        return box.run(code).render()

    def update(self, state: Data, history: Iterable[object]) -> str | None:
        """The text of the message that must follow `history`, or None if nothing is lacking."""
        texts = [text for text in texts_for_the_model(list(history)) if "<context" in text]
        section = self._tracker.update(state, texts)
        return section if section.endswith("</context>") else None

    async def _aget(self, context: object) -> Any:
        return self._checked(await awaited(self._called(context)))

    def _get(self, context: object) -> Any:
        if inspect.isawaitable(found := self._called(context)):
            found = asyncio.run_coroutine_threadsafe(awaited(found), background_loop()).result()
        return self._checked(found)

    def _called(self, context: object) -> object:
        return self._given(context) if callable(self._given) else self._given

    def _checked(self, found: object) -> object:
        name, kind = ("sandbox", Sandbox) if self.has_sandbox else ("state", Mapping)
        if not isinstance(found, kind):
            raise ConfigError(
                f"LiveState's {name} must be a {kind.__name__}, or a function that gives one, "
                f"not {type(found).__name__}"
            )
        return found


def _state_of(found: Sandbox | Mapping[str, object]) -> Data:
    return found.session if isinstance(found, Sandbox) else to_plain_dict(found)
