"""What a provider's counts say about its cache, and about whether it read the whole prompt."""

from addenda.context._events import (
    BreakDeclared,
    Completed,
    Event,
    Miss,
    ReplyReceived,
    RequestRetried,
    RequestSent,
)
from addenda.context._messages import Route, Usage

# Caches work in blocks, and a template's last few tokens are never reused.
_SLACK_TOKENS, _SLACK_SHARE = 128, 0.05


def is_a_miss(lost: int, expected: int) -> bool:
    """Whether a cache that served `lost` fewer tokens than `expected` did more than round."""
    return lost > max(_SLACK_TOKENS, expected * _SLACK_SHARE)


class CacheWatch:
    """Compares each reply's counts with those of the request before it."""

    def __init__(self) -> None:
        self._last_input: int | None = None
        self._last_start = self._start = 0.0
        self._broken = self._warned = False
        self._sent: RequestSent | None = None
        self.largest_answered = 0  # the tokens of the largest prompt that this model has taken

    def add(self, event: Event, time: float) -> None:
        match event:
            case RequestSent():
                self._sent, self._start = event, time
            case RequestRetried(place=place, wait=wait) if self._sent and place == self._sent.place:
                self._start = time + wait
            case Completed(seconds=seconds, kept_warm=True):
                self._last_start = time - seconds
            case BreakDeclared(cause):
                self._broken = True
                self.largest_answered = 0 if cause == "model" else self.largest_answered
            case ReplyReceived(reply=reply) if reply.usage.input != 0:  # else advice answered
                # A cache's clock starts with the request, so a long reply or cell uses it up.
                self._last_input, self._last_start = reply.usage.input, self._start
                self._broken = False
                size = self._sent.tokens if self._sent else 0
                self.largest_answered = max(self.largest_answered, size)

    @property
    def last_used(self) -> float:
        """When the last request that was answered began. A cache's lifetime counts from then."""
        return self._last_start

    def miss(self, usage: Usage, route: Route, now: float) -> Miss | None:
        """For a request that has just been answered, and whose last try started at `now`."""
        if usage.cache_read is None or usage.input is None or self._last_input is None:
            return None
        expected = min(self._last_input, usage.input)
        if not is_a_miss(lost := expected - usage.cache_read, expected):
            return None
        if self._broken:
            return Miss("declared break", lost)
        is_last = self._sent and self._sent.constraint.cells == "ruled out"
        if is_last and route.actions == "native":
            return Miss("cells ruled out", lost)  # `tool_choice` is part of some caches' keys
        if expected < route.cache_minimum:
            return Miss("too short to cache", lost)
        expired = route.cache_seconds is not None and now - self._last_start > route.cache_seconds
        return Miss("expired" if expired else "unexplained", lost)

    def truncation(self, usage: Usage) -> str | None:
        sent, counted = self._sent, usage.input
        if sent is None or not counted or self._warned:
            return None
        # At a new turn a template may drop old reasoning, so only within one must the count grow.
        within_turn = sent.place.step > 1 and not self._broken and self._last_input is not None
        stalled = within_turn and counted <= (self._last_input or 0) < sent.tokens - 100
        if stalled or counted < sent.tokens / 2 - 500:
            self._warned = True  # once, since each warning is told to the model too
            return (
                f"the server counted {counted:,} tokens of about {sent.tokens:,}, so it "
                "seems to cut the prompt silently; raise its context size, or set --context-limit"
            )
        return None
