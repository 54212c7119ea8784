"""Noticing a server that cuts a long prompt and answers what is left, as Ollama does.

It drops the oldest messages, so the model may not even have seen its task. The only sign is the
server's count of the prompt's tokens, and a low count may also be only its way of counting. So
where the window is in doubt, a low count leads to probes, which measure the window with a filler.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from addenda.context._messages import Message, Prompt, Reply, System, Usage
from addenda.context._window import COMPACT_ABOVE
from addenda.errors import ModelError
from addenda.events import Said
from addenda.journal._log import Log

if TYPE_CHECKING:
    from addenda.loop._requests import Routing


class CutFinder:
    """Checks the count of each reply. `probe` sends a prompt for a reply of a few tokens."""

    def __init__(
        self, routing: "Routing", log: Log, probe: Callable[[Prompt], Awaitable[Reply]]
    ) -> None:
        self._routing, self._log, self._probe = routing, log, probe
        self._model, self._probed_up_to = routing.in_force, 0  # tokens

    async def check(self, usage: Usage, window_before: int | None) -> None:
        """Raise `ModelError` if a reply's prompt was cut, or may have been and a probe fails."""
        if not self._routing.route.wire:  # a scripted model, or one of the user's own
            return
        if self._model is not self._routing.in_force:
            self._model, self._probed_up_to = self._routing.in_force, 0
        messages = len(self._log.transcript.messages)
        counted, is_suspect = usage.input or 0, self._log.cache.suggests_a_cut(usage, messages)
        tokens = max(self._log.meter.tokens, counted)
        if is_suspect and self._routing.window_in_doubt and tokens > self._probed_up_to:
            await self._probe_up_to(2 * tokens)
        window = self._routing.route.context_limit
        if not window or window == window_before:
            return
        if counted >= window or (is_suspect and tokens > window * COMPACT_ABOVE):
            why = (
                f"the server reads only {window:,} tokens of a prompt, and silently cuts the rest, "
                "so its reply is dropped; raise its context size (in Ollama, OLLAMA_CONTEXT_LENGTH)"
            )
            self._log.record(Said(why))
            raise ModelError(why, "overflow")

    async def _probe_up_to(self, tokens: int) -> None:
        try:
            if window := await self._window_below(tokens):
                self._routing.lower_window(window)
        except ModelError as error:
            if error.fault not in ("overflow", "refused"):  # a server that cuts takes any length
                raise ModelError(
                    "the server's count suggests that it cut the prompt, and a request to check "
                    f"that failed, so its reply is dropped: {error}",
                    error.fault,
                ) from error
        self._probed_up_to = tokens

    async def _window_below(self, tokens: int) -> int | None:
        """The server's window, if it cuts a prompt of this many tokens."""
        most = await self._count(tokens)
        if most >= tokens or await self._count(2 * tokens) > most:  # or it counts in larger units
            return None
        if await self._count(1) >= most:  # it always states the same count, or none
            return None
        return max(most, await self._count(most * 19 // 10))  # some cut to half of their window

    async def _count(self, tokens: int) -> int:
        """What the server counts of a filler that any tokenizer makes this many tokens of."""
        place = self._log.transcript.last_place
        # Each starts in its own way, since some servers do not count what their cache serves.
        filler = Message("user", place, f"{tokens} {self._log.id}" + " a" * tokens)
        return (await self._probe(Prompt(System(None, "", "", ""), (filler,)))).usage.input or 0
