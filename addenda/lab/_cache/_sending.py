"""Sending prompts to a real model, outside any session."""

import contextlib
import time
from collections.abc import Iterator

from attrs import evolve

from addenda._util.blocking import Blocking
from addenda._util.callbacks import close_if_possible
from addenda.context._api import Prompt, Reply
from addenda.errors import ModelError
from addenda.models._api import Model, ModelSettings, create_model

_WAITS = (0, 0.5, 2)  # the first failure is mostly a kept connection that the server had closed


class Sender:
    def __init__(self, model: Model, blocking: Blocking) -> None:
        self._model, self.blocking = model, blocking
        self.route = blocking.run(model.describe)

    def send(self, prompt: Prompt) -> tuple[Reply, float]:
        """The reply, and the seconds to its first token."""

        async def ask() -> tuple[Reply, float]:
            started = time.monotonic()
            parts = [(part, time.monotonic()) async for part in self._model.stream(prompt)]
            if not parts or not isinstance(reply := parts[-1][0], Reply):
                raise ModelError("the model's stream ended without a reply", "transient")
            return reply, parts[0][1] - started

        for wait in _WAITS:
            try:
                return self.blocking.run(ask)
            except ModelError as error:
                if error.fault != "transient":
                    raise
                time.sleep(min(error.retry_after or wait, 120))
        return self.blocking.run(ask)

    def fitted(self, prompt: Prompt) -> Prompt:
        """Without what was meant for the model that the session had."""
        tool = prompt.system.tool_description if self.route.actions == "native" else None
        return evolve(prompt, system=evolve(prompt.system, tool_description=tool), effort=None)


@contextlib.contextmanager
def sender_to(model: str | Model, settings: ModelSettings) -> Iterator[Sender]:
    with contextlib.ExitStack() as stack:
        if isinstance(model, str):
            model = create_model(model, settings)
            stack.callback(close_if_possible, model)
        yield Sender(model, stack.enter_context(contextlib.closing(Blocking())))
