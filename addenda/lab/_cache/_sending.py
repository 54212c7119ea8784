"""Sending prompts to a real model, outside any session."""

import contextlib
import time
from collections.abc import Callable, Iterator

from attrs import evolve

from addenda._util.aio import Blocking, close_if_possible, do_nothing
from addenda.context._messages import Prompt, Reply, Route
from addenda.models._protocol import Fragment, Model, ModelSettings, read_stream, with_retries
from addenda.models._registry import create_model

_MAX_RETRIES = 3


class Sender:
    """A blocking wrapper around a model, for a caller that is not async."""

    def __init__(self, model: Model, blocking: Blocking) -> None:
        self._model, self.blocking = model, blocking
        self.route = self.describe()

    def describe(self) -> Route:
        return self.blocking.run(self._model.describe)

    def send(
        self, prompt: Prompt, on_fragment: Callable[[Fragment], object] = do_nothing
    ) -> tuple[Reply, float]:
        """Send a prompt, and return the reply and the seconds to its first token."""

        async def ask() -> tuple[Reply, float]:
            started, arrivals = time.monotonic(), list[float]()

            def note(fragment: Fragment) -> None:
                arrivals.append(time.monotonic())
                on_fragment(fragment)

            reply = await read_stream(self._model, prompt, note)
            return reply, min(arrivals, default=time.monotonic()) - started

        return self.blocking.run(lambda: with_retries(ask, _MAX_RETRIES))

    def fitted(self, prompt: Prompt) -> Prompt:
        """Remove from a prompt what was meant only for the model that the session had."""
        tool = prompt.system.tool_description if self.route.actions == "native" else None
        return evolve(prompt, system=evolve(prompt.system, tool_description=tool), effort=None)


@contextlib.contextmanager
def sender_to(model: str | Model, settings: ModelSettings) -> Iterator[Sender]:
    with contextlib.ExitStack() as stack:
        if isinstance(model, str):
            model = create_model(model, settings)
            stack.callback(close_if_possible, model)
        yield Sender(model, stack.enter_context(contextlib.closing(Blocking())))
