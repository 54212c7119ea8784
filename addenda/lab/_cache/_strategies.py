"""Ways of carrying changing state in a prompt."""

import functools
import pkgutil
import types
from pathlib import Path
from typing import Protocol

from attrs import evolve

from addenda._util.text import read_text
from addenda.context._api import Message, Prompt
from addenda.errors import ConfigError
from addenda.lab._cache._steps import StepView
from addenda.renderers._api import body_of

OURS = "addenda"
_RESULTS_KEPT = 3


class Strategy(Protocol):
    """A way of carrying state. It turns each of our requests into its own."""

    def rewrite(self, step: StepView) -> Prompt:
        """What to send in place of `step.prompt`."""


class Addenda:
    """A frozen block, then deltas."""

    def rewrite(self, step: StepView) -> Prompt:
        return step.prompt


class Rerender:
    """The state re-rendered at the end of the system prompt."""

    def rewrite(self, step: StepView) -> Prompt:
        system = step.bare.system
        return evolve(step.bare, system=evolve(system, block=f"{system.block}\n\n{step.snapshot}"))


class Snapshots:
    """A full snapshot appended at each step."""

    def rewrite(self, step: StepView) -> Prompt:
        return evolve(
            step.bare, messages=tuple(map(_followed_by, step.bare.messages, step.snapshots))
        )


class LastMessage:
    """A snapshot after the last message only."""

    def rewrite(self, step: StepView) -> Prompt:
        *earlier, last = step.bare.messages
        if step.bare.system.actions == "fenced":  # where roles must take turns
            ending = [_followed_by(last, step.snapshot)]
        else:
            ending = [last, Message("user", last.place, step.snapshot)]
        messages = (*earlier, *ending)
        return evolve(step.bare, messages=messages, cached_messages=len(messages) - 1)


class Pruned:
    """Deltas, with all but the last three results pruned."""

    def rewrite(self, step: StepView) -> Prompt:
        messages = list(step.prompt.messages)
        old = [i for i, message in enumerate(messages) if message.kind == "result"][:-_RESULTS_KEPT]
        for index in old:
            messages[index] = _pruned(messages[index])
        stable = old[-1] + 1 if old else step.prompt.cached_messages
        return evolve(step.prompt, messages=tuple(messages), cached_messages=stable)


STRATEGIES: dict[str, type[Strategy]] = {
    OURS: Addenda,
    "rerender": Rerender,
    "snapshots": Snapshots,
    "last-message": LastMessage,
    "pruned": Pruned,
}


def make_strategy(name: str) -> Strategy:
    """A built-in one, or a user's class as `FILE.py:CLASS` or `MODULE:CLASS`."""
    if name in STRATEGIES:
        return STRATEGIES[name]()
    source, _, attribute = name.rpartition(":")
    if not source:
        raise ConfigError(
            f"there is no strategy {name!r:.60}; choose {', '.join(STRATEGIES)} or FILE.py:CLASS"
        )
    try:
        if source.lower().endswith(".py"):
            module = types.ModuleType(__name__)
            text = read_text(Path(source).expanduser(), "strategy")
            exec(compile(text, source, "exec"), vars(module))
            if not hasattr(module, attribute):
                raise ConfigError(f"{source} defines no {attribute!r:.60}")
            return _Checked(name, getattr(module, attribute)())
        return _Checked(name, pkgutil.resolve_name(name)())
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"the strategy {name} cannot be loaded: {error!r:.200}") from None


class _Checked:
    def __init__(self, name: str, strategy: Strategy) -> None:
        self._name, self._rewrite = name, strategy.rewrite

    def rewrite(self, step: StepView) -> Prompt:
        try:
            prompt: object = self._rewrite(step)
        except Exception as error:
            raise ConfigError(f"the strategy {self._name} failed: {error!r:.200}") from error
        if not isinstance(prompt, Prompt) or not all(
            isinstance(message, Message) and isinstance(message.text, str)
            for message in prompt.messages
        ):
            raise ConfigError(f"the strategy {self._name} must return a Prompt of Messages")
        return prompt


def without_reasoning(prompt: Prompt, keep: int = 0) -> Prompt:
    """With reasoning dropped from all but the last `keep` messages."""
    cut = len(prompt.messages) - keep
    messages = (
        evolve(message, opaque=None) if message.opaque and index < cut else message
        for index, message in enumerate(prompt.messages)
    )
    return evolve(prompt, messages=tuple(messages))


@functools.lru_cache(maxsize=4096)
def _followed_by(message: Message, snapshot: str) -> Message:
    return evolve(message, text=f"{message.text}\n{snapshot}") if snapshot else message


@functools.lru_cache(maxsize=4096)
def _pruned(message: Message) -> Message:
    body = body_of(message)
    return evolve(message, text=message.text.removesuffix(body) + min(body, "[pruned]", key=len))
