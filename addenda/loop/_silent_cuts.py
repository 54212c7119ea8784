"""Noticing a server that cuts a long prompt and answers what is left, as Ollama does.

It drops the oldest messages, so the model may not even have seen its task. The only sign is the
server's count of the prompt's tokens, and a low count may also be only its way of counting. So
where the window is in doubt, a low count leads to probes, which measure the window with a filler.
So does a first count, which has no earlier one to be compared with, if the probes cost nothing.
"""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from addenda.context._messages import Message, Prompt, Reply, System, Usage
from addenda.context._window import COMPACT_ABOVE, SMALLEST_WINDOW
from addenda.errors import ModelError
from addenda.events import Said
from addenda.journal._log import Log
from addenda.models._presets import is_self_hosted
from addenda.models._refusals import Refusal

if TYPE_CHECKING:
    from addenda.loop._requests import Routing


class CutFinder:
    """Checks the count of each reply. `probe` sends a prompt for a reply of a few tokens."""

    def __init__(
        self, routing: "Routing", log: Log, probe: Callable[[Prompt], Awaitable[Reply]]
    ) -> None:
        self._routing, self._log, self._probe = routing, log, probe

    async def check(self, usage: Usage, window_before: int | None) -> None:
        """Raise `ModelError` if a reply's prompt was cut, or if it seems so and a probe fails."""
        routing, counted = self._routing, usage.input or 0
        if not routing.route.wire:  # a scripted model, or one of the user's own
            return
        is_low, unnoticed = self._log.cache.suggests_a_cut(usage), self._most_unnoticed(usage)
        tokens = max(self._log.meter.tokens, counted)
        is_unproven = routing.window_in_doubt and tokens > routing.route.probed_tokens
        if (is_low or unnoticed) and is_unproven:
            await self._probe_up_to(2 * tokens, must_succeed=is_low)
        window = routing.route.context_limit
        if not window or window == window_before:
            return
        is_suspect = is_low or counted + unnoticed > window
        if counted >= window or (is_suspect and tokens > window * COMPACT_ABOVE):
            why = (
                f"the server reads only {window:,} tokens of a prompt, and silently cuts the rest, "
                "so its reply is dropped; raise its context size (in Ollama, OLLAMA_CONTEXT_LENGTH)"
            )
            self._log.record(Said(why))
            raise ModelError(why, "overflow")

    def _most_unnoticed(self, usage: Usage) -> int:
        """A bound on the tokens of one message that a free server's first count may lack."""
        log, counted, cached = self._log, usage.input or 0, usage.cache_read or 0
        is_free = not usage.cost and is_self_hosted(self._routing.route.provider)
        if not is_free or log.cache.largest_answered or counted < SMALLEST_WINDOW:
            return 0
        # As for a fork: after a cut, the cache could not have had all but the newest message.
        if cached and counted - cached <= 2 * log.meter.sizes()[-1]:
            return 0
        return max((len(each.text) for each in log.transcript.messages[:-1]), default=0)

    async def _probe_up_to(self, tokens: int, *, must_succeed: bool) -> None:
        try:
            if window := await self._window_unless_refused(tokens):
                self._routing.lower_window(window)
            self._routing.note_probe(tokens)
        except ModelError as error:
            if must_succeed:
                raise ModelError(
                    "the server's count suggests that it cut the prompt, and a request to check "
                    f"that failed, so its reply is dropped: {error}",
                    error.fault,
                ) from error

    async def _window_unless_refused(self, tokens: int) -> int | None:
        """A server that cuts takes any length. So one that takes only a short filler cuts none."""
        try:
            return await self._window_below(tokens)
        except Refusal as refusal:
            if refusal.fault != "overflow":
                if (refusal.status or 500) >= 500:
                    raise
                await self._count(1)
            return None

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
