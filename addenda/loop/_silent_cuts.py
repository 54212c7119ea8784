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
from addenda.journal._log import Log

if TYPE_CHECKING:
    from addenda.loop._requests import Routing

_MOST_PAID_TOKENS = 10_000  # a longer prompt is not worth probes that cost money


class CutFinder:
    """Checks the count of each reply. `probe` sends a prompt for a reply of a few tokens."""

    def __init__(
        self, routing: "Routing", log: Log, probe: Callable[[Prompt], Awaitable[Reply]]
    ) -> None:
        self._routing, self._log, self._probe = routing, log, probe
        self._probed_up_to = 0  # tokens

    async def why_cut(self, usage: Usage, window_before: int | None) -> str | None:
        """Why a reply must be dropped, if the window has turned out too small for its prompt."""
        if not self._routing.route.wire:  # a scripted model, or one of the user's own
            return None
        counted, is_suspect = usage.input or 0, self._log.cache.suggests_a_cut(usage)
        tokens = max(self._log.meter.tokens, counted)
        is_unproven = self._routing.window_in_doubt and tokens > self._probed_up_to
        if is_suspect and is_unproven and (not usage.cost or tokens <= _MOST_PAID_TOKENS):
            await self._probe_up_to(2 * tokens)
        window = self._routing.route.context_limit
        if not window or window == window_before:
            return None
        if counted < window and not (is_suspect and tokens > window * COMPACT_ABOVE):
            return None
        return (
            f"the server reads only {window:,} tokens of a prompt, and silently cuts the rest, so "
            "its reply is dropped; raise its context size (in Ollama, OLLAMA_CONTEXT_LENGTH)"
        )

    async def _probe_up_to(self, tokens: int) -> None:
        try:
            if window := await self._window_below(tokens):
                self._routing.lower_window(window)
        except ModelError as error:
            if error.fault != "overflow":  # which would show that it refuses, and does not cut
                return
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
