"""The one way to extend an agent: keyed, removable advice around its named operations.

The public interface calls such an operation a `step`. It is not a step of a turn.
"""

import functools
import typing
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

from addenda._util.aio import awaited
from addenda.errors import ConfigError

AdviceStep = Literal["system_prompt", "call_model", "run_cell", "call_tool", "approve", "loop"]
T = TypeVar("T")

_RETURNS = {  # the names of classes, the usual one first
    "system_prompt": ["dict"],
    "call_model": ["Reply"],
    "run_cell": ["Cell"],
    "approve": ["bool", "Defer", "Reject"],
    "loop": ["Turn"],
}


class Advice:
    """The functions that run in place of each operation, each with the next one to call."""

    def __init__(self) -> None:
        self._around: dict[str, dict[str, Callable[..., Any]]] = {
            s: {} for s in typing.get_args(AdviceStep)
        }

    def add(self, step: AdviceStep, key: str, advice: Callable[..., Any]) -> None:
        """Add advice around all earlier advice. The same key replaces, and keeps its place."""
        if not callable(advice):
            raise ConfigError(f"the advice {key!r} is not a function")
        self._for(step)[key] = advice

    def remove(self, step: AdviceStep, key: str) -> None:
        self._for(step).pop(key, None)

    def around(
        self, step: AdviceStep, core: Callable[..., Awaitable[T]]
    ) -> Callable[..., Awaitable[T]]:
        for key, advice in list(self._around[step].items()):
            core = functools.partial(_advised, step, key, advice, core)
        return core

    def for_a_child(self) -> "Advice":
        """Copy the advice for a child agent, except that around a turn, which is the parent's."""
        child = Advice()
        child._around |= {step: dict(each) for step, each in self._around.items() if step != "loop"}
        return child

    def save(self) -> Callable[[], None]:
        """Return a function that puts all advice back as it is now."""
        saved = {step: dict(advice) for step, advice in self._around.items()}
        return lambda: self._around.update(saved)

    def _for(self, step: str) -> dict[str, Callable[..., Any]]:
        if step not in self._around:
            raise ConfigError(f"there is no step {step!r}; they are {', '.join(self._around)}")
        return self._around[step]


async def _advised(step: str, key: str, advice: Callable[..., Any], *arguments: Any) -> Any:
    result = await awaited(advice(*arguments))
    expected, classes = _RETURNS.get(step), {kind.__name__ for kind in type(result).__mro__}
    if expected and classes.isdisjoint(expected):
        raise ConfigError(
            f"the {step} advice {key!r} must return a {expected[0]}, not {result!r:.40}"
        )
    return result
