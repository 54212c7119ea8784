"""Help for testing agents, with the pytest fixtures `scripted_agent` and `prompt_snapshot`."""

import itertools
import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from addenda.models import Prompt

__all__ = ["assert_prefix_stable"]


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


def _body(request: Any) -> Any:
    from addenda.models import Prompt, Route
    from addenda.models._registry import encode_request

    if isinstance(request, Prompt):
        request = encode_request(Route("script", "script", wire="chat/1"), request)
    return json.loads(request) if isinstance(request, str | bytes) else request
