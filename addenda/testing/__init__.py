"""Help for testing agents, with the pytest fixtures `scripted_agent` and `prompt_snapshot`."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from addenda.models import Prompt

__all__ = ["assert_prefix_stable", "assert_prompts_true"]


def assert_prefix_stable(requests: "Iterable[Mapping[str, Any] | str | bytes | Prompt]") -> None:
    """Fail unless each of one conversation's requests extends the one before it.

    A request is a `Prompt`, or any agent's body for Chat Completions, Responses or Messages.
    """
    __tracebackhide__ = True
    from addenda.lab._audit import first_break

    bodies = [_body(request) for request in requests]
    if len(bodies) < 2:
        raise AssertionError(f"there is nothing to compare in {len(bodies)} requests")
    for number, (earlier, later) in enumerate(itertools.pairwise(bodies), start=2):
        if found := first_break(earlier, later):
            raise AssertionError(f"request {number} does not extend request {number - 1}: {found}")


def assert_prompts_true(
    requests: Iterable[Mapping[str, Any] | str | bytes],
    states: Iterable[Mapping[str, object]],
    *,
    only_grow: bool = True,
) -> None:
    """Fail unless each request tells the model its state, and extends the request before it.

    The requests are the bodies that a loop with a `Tracker` sent in one conversation, and `states`
    has the state at each. For a loop that trims or summarises, pass `only_grow=False`.
    """
    __tracebackhide__ = True
    from addenda.renderers import render_delta
    from addenda.renderers._tracker import known_from_request

    bodies, states = [_body(request) for request in requests], list(states)
    if not bodies or len(bodies) != len(states):
        raise AssertionError(f"there are {len(bodies)} requests and {len(states)} states")
    for number, (body, state) in enumerate(zip(bodies, states, strict=True), start=1):
        if (known := known_from_request(body)) is None:
            raise AssertionError(f"request {number} lacks a tracker's system text, or a section")
        if lacking := render_delta(known, state):
            raise AssertionError(f"request {number} does not give its state; it lacks:\n{lacking}")
    if only_grow and len(bodies) > 1:
        assert_prefix_stable(bodies)


def _body(request: Any) -> Any:
    from addenda.models import Prompt, Route
    from addenda.models._registry import encode_request

    if isinstance(request, Prompt):
        request = encode_request(Route("script", "script", wire="chat/1"), request)
    return json.loads(request) if isinstance(request, str | bytes) else request
