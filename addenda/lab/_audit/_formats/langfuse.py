"""The observations that Langfuse exports: those of one trace, a page of its API, or a list."""

import json
import re
from collections.abc import Iterable
from typing import Any

from addenda._util.figures import count, dollars, field_at
from addenda._util.log import ignoring
from addenda.context._messages import Usage
from addenda.lab._audit._blocks import is_request
from addenda.lab._audit._formats.entry import Entry, framework_in, seconds_of


class Observations:
    """Turns each generation into an entry. Exports have them in any order."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []

    def owns(self, value: dict[str, Any]) -> bool:
        return any("traceId" in each and "startTime" in each for each in _observations(value))

    def read(self, value: dict[str, Any], place: str) -> Iterable[Entry]:
        session = field_at(value, "trace", "sessionId") or value.get("sessionId")
        for number, each in enumerate(listed := _observations(value), start=1):
            # One without a model only groups others.
            if each.get("type") == "GENERATION" and (model := each.get("model")):
                where = f"{place}, observation {number}" if len(listed) > 1 else place
                self._entries.append(_entry(each, where, str(model), session))
        return ()

    def finish(self) -> Iterable[Entry]:
        return sorted(self._entries, key=lambda entry: entry.time or 0)


def _observations(value: dict[str, Any]) -> list[dict[str, Any]]:
    listed = value.get("observations") or value.get("data")
    return [
        each for each in (listed if isinstance(listed, list) else [value]) if type(each) is dict
    ]


def _entry(generation: dict[str, Any], place: str, model: str, session: object) -> Entry:
    counts = generation.get("usageDetails")

    def tokens(pattern: str) -> int | None:
        """Langfuse counts each token under one name, but leaves the names to the integration."""
        names = [
            name for name in (counts if type(counts) is dict else ()) if re.search(pattern, name)
        ]
        return sum(count(counts, name) or 0 for name in names) if names else None

    costs = ("totalCost", "calculatedTotalCost")
    cost = dollars(generation, "costDetails", "total")
    cost = cost or next(filter(None, (dollars(generation, name) for name in costs)), None)
    written, read = tokens("cache_(creation|write)"), tokens("cached|cache_read")
    usage = Usage(tokens("input|cache"), read, written, tokens("output"), cost)
    body, session = _body(generation.get("input"), model), str(session or generation.get("traceId"))
    return Entry(
        place,
        body,
        model=model,
        usage=usage,
        time=seconds_of(generation.get("startTime")),
        session=session,
        conversation=None if body else f"langfuse {session} {generation.get('name')}",
        identity=str(generation.get("id") or place),
        reasoning=tokens("reasoning") or 0,
        framework=framework_in(generation.get("metadata")),
    )


def _body(given: Any, model: str) -> dict[str, Any] | None:
    with ignoring(TypeError, ValueError):
        given = json.loads(given)
    body = {"messages": given} if isinstance(given, list) else given
    return {**body, "model": model} if is_request(body) else None
