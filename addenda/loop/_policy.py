"""What to do about a filling context: a pure function of the situation, which users can replace."""

from collections.abc import Callable
from typing import Literal

from attrs import frozen

COMPACT_ABOVE = 0.88  # the model is asked to fold first, at a lower mark


@frozen
class Situation:
    tokens: int
    limit: int | None
    overflowed: bool  # the provider has just refused the prompt as too long
    compactions: int  # since this agent opened the session, or last handed it off
    steps_since_compaction: int | None


@frozen
class Decision:
    action: Literal["continue", "compact", "hand off"]
    reason: str


Policy = Callable[[Situation], Decision]


def default_policy(situation: Situation) -> Decision:
    if situation.overflowed and situation.steps_since_compaction == 0:
        return Decision("hand off", "the provider refused even the compacted prompt")
    if situation.overflowed:
        return Decision("compact", "the provider refused the prompt as too long")
    if situation.limit and situation.tokens > situation.limit * COMPACT_ABOVE:
        return Decision("compact", f"{situation.tokens:,} of {situation.limit:,} tokens are used")
    return Decision("continue", "there is room")
