"""What to do about a filling context: a pure function of the situation, which users can replace."""

from collections.abc import Callable
from typing import Literal, get_args

from attrs import frozen

from addenda.errors import ConfigError

COMPACT_ABOVE = 0.88  # the model is asked to fold first, at a lower mark
MAX_TRIES = 3  # at getting a gist, or at making a prompt fit that the provider refuses
# After a compaction, as shares of the window: the gist, and the recent steps that are kept.
GIST_SHARE, KEPT_SHARE = 0.08, 0.15
MOST_GIST_TOKENS = 4000
_PAST_THRESHOLD = 1.1
_LEAST_STEPS_APART = 5  # or a threshold that no prompt can meet would cost a gist at every step


@frozen
class Situation:
    """What a policy knows, before each request."""

    tokens: int
    limit: int | None
    overflowed: bool  # the provider has just refused the prompt as too long
    compactions: int  # since this agent opened the session, or last handed it off
    steps_since_compaction: int | None
    fold_above: int | None = None  # the user's own threshold, in tokens


@frozen
class Decision:
    """A policy's answer. It is journaled, with its reason."""

    action: Literal["continue", "compact", "hand off"]
    reason: str


_ACTIONS = get_args(Decision.__annotations__["action"])
Policy = Callable[[Situation], Decision]


def default_policy(situation: Situation) -> Decision:
    """Compact a prompt that is nearly full, and hand off one that is refused even then."""
    if situation.overflowed and situation.steps_since_compaction == 0:
        return Decision("hand off", "the provider refused even the compacted prompt")
    if situation.overflowed:
        return Decision("compact", "the provider refused the prompt as too long")
    if situation.limit and situation.tokens > situation.limit * COMPACT_ABOVE:
        return Decision("compact", f"{situation.tokens:,} of {situation.limit:,} tokens are used")
    since, threshold = situation.steps_since_compaction, situation.fold_above
    rested = since is None or since >= _LEAST_STEPS_APART
    if threshold and rested and situation.tokens > threshold * _PAST_THRESHOLD:
        return Decision("compact", f"{situation.tokens:,} tokens are past {threshold:,}")
    return Decision("continue", "there is room")


def decide(policy: Policy, situation: Situation) -> Decision:
    """Ask `policy`, which may be a user's own, and check its answer."""
    decision = policy(situation)
    if not isinstance(decision, Decision):
        raise ConfigError(f"the policy must return a Decision, not {decision!r:.40}")
    if decision.action not in _ACTIONS or not isinstance(decision.reason, str):
        actions = ", ".join(map(repr, _ACTIONS))
        raise ConfigError(f"a Decision needs one of {actions} and a reason, not {decision!r:.80}")
    return decision
