"""Strategies: the ways of carrying changing state in a prompt.

A strategy rewrites each of addenda's requests into its own. It is given a `StepView`: our prompt,
and the same prompt taken apart into conversation and state. The simulator applies strategies to a
recording, and `with_strategy` applies one to a real session.

The docstrings of the built-in strategies are shown in reports.
"""

import contextlib
import functools
import pkgutil
import types
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Protocol

from attrs import evolve, frozen

from addenda._util.aio import close_if_possible
from addenda._util.text import python_source, read_bytes
from addenda.context._data._plain import Data, copy_plain
from addenda.context._messages import Message, Prompt, Reply, Route, System, sendable
from addenda.errors import ConfigError, JournalError
from addenda.models._protocol import Fragment, Model
from addenda.renderers._dialects._dialects import body_of, dialect_of
from addenda.renderers._literals import literal

OURS = "addenda"
SNAPSHOT = "<state>\n"
_ON_SNAPSHOTS = "The latest <state> shows its value now, so don't print it."
_RESULTS_KEPT = 3

# What a strategy is given.


@frozen
class StepView:
    """What a strategy's `rewrite` is given, for each request."""

    prompt: Prompt  # as addenda sends it
    bare: Prompt  # with no block and no sections
    state: Data  # the dict now
    snapshots: tuple[str, ...]  # the whole dict as text at each message; empty at the model's

    @property
    def snapshot(self) -> str:
        """The dict now, as text."""
        return self.snapshots[-1]


class StepReader:
    """Takes a session's prompts apart in order, reading each message once."""

    def __init__(self) -> None:
        self._last: Prompt | None = None
        self._state: Data = {}
        self._bare: list[Message] = []
        self._snapshots: list[str] = []

    def read(self, prompt: Prompt) -> StepView:
        if not prompt.messages:
            raise JournalError("the journal is damaged: a request has no message")
        dialect = dialect_of(prompt.system)
        if not (self._last and prompt.extends(self._last)):
            self._state = dialect.read_block(prompt.system.block)
            self._bare, self._snapshots = [], []
        for message in prompt.messages[len(self._bare) :]:
            dialect.advance(self._state, message)
            hosts = message.role != "assistant"
            text = body_of(message) or "(no output)" if hosts else message.text
            self._bare.append(evolve(message, text=text))
            self._snapshots.append(_snapshot(self._state) if hosts else "")
        self._last = prompt
        bare = evolve(prompt, system=_bare_system(prompt.system), messages=tuple(self._bare))
        return StepView(prompt, bare, copy_plain(self._state), tuple(self._snapshots))


def _snapshot(state: Data) -> str:
    # The token counter moves at every step, and no rival would choose to break its cache for it.
    shown = {key: value for key, value in state.items() if key != "utilization"}
    return sendable(f"{SNAPSHOT}session = {literal(shown)}\n</state>")


def _bare_system(system: System) -> System:
    # The wires mark a prompt for caching only if it has a block, so this sentence stands there.
    return evolve(
        system, anchor=system.anchor.replace(system.about_sections, ""), block=_ON_SNAPSHOTS
    )


# The strategies.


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
    """Make a built-in strategy by name, or a user's from `FILE.py:CLASS` or `MODULE:CLASS`."""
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
            code = read_bytes(Path(source).expanduser(), "strategy")
            exec(compile(python_source(code), source, "exec"), vars(module))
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
    """Drop the reasoning from all but the last `keep` messages."""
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


# A real session under a strategy.


def with_strategy(model: Model, strategy: str) -> Model:
    """Wrap `model` so that `strategy` rewrites each prompt before it is sent.

    The promises then no longer hold. The journal still holds addenda's own prompts, and its route
    names the strategy.
    """
    return model if strategy == OURS else _Rewriting(model, strategy)


class _Rewriting:
    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name = model, name
        self._strategy, self._reader = make_strategy(name), StepReader()

    async def describe(self) -> Route:
        return evolve(await self._model.describe(), strategy=self._name, wire=None)

    async def stream(self, prompt: Prompt) -> AsyncGenerator[Fragment | Reply, None]:
        async with contextlib.AsyncExitStack() as stack:
            parts = self._model.stream(self._rewritten(prompt))
            if isinstance(parts, AsyncGenerator):
                stack.push_async_callback(parts.aclose)
            async for part in parts:
                yield part

    def close(self) -> None:
        close_if_possible(self._model)

    def _rewritten(self, prompt: Prompt) -> Prompt:
        if not prompt.system.block:  # a call beside the session has no state
            return prompt
        sent = self._strategy.rewrite(self._reader.read(prompt))
        # Providers refuse signed reasoning once what came before it has changed.
        return sent if self._name == "snapshots" else without_reasoning(sent)
