"""Running a real session under a rival strategy."""

import contextlib
from collections.abc import AsyncGenerator

from attrs import evolve

from addenda._util.callbacks import close_if_possible
from addenda.context._api import Prompt, Reply, Route
from addenda.lab._cache._steps import StepReader
from addenda.lab._cache._strategies import OURS, make_strategy, without_reasoning
from addenda.models._api import Fragment, Model


def with_strategy(model: Model, strategy: str) -> Model:
    """Wrap `model` so that `strategy` rewrites each prompt before it is sent.

    The promises then no longer hold.
    The journal still holds addenda's own prompts, and its route names the strategy.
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
