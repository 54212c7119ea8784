"""Logs of whole requests: bare bodies, the recorder's lines, HAR and LiteLLM's payloads."""

import json
import re
from typing import Any

from attrs import evolve

from addenda._util.figures import count, dollars, field_at
from addenda._util.log import ignoring
from addenda.context._messages import Usage
from addenda.errors import ConfigError
from addenda.lab._audit._blocks import is_request, is_stateful
from addenda.lab._audit._formats.entry import Entry, details_in, framework_in, seconds_of, usage_in

VERSION = 1  # of the lines that the recorder writes
_WRAPPERS = ("request", "body", "request_body", "proxy_server_request", "postData", "text")
_TIMES = ("time", "startTime", "startedDateTime", "timestamp")
_USAGES = (("usage",), ("response", "usage"), ("metadata", "usage_object"))
_PARTIAL = (
    "Requests whose history is kept by the server are in the bill and the hit rate, but could not "
    "be checked for breaks."
)
# These take a prompt too, but use no cache.
_NOT_A_PROMPT = re.compile(r"/(count_tokens|input_tokens|embeddings|moderations|tokenize)\b")


def wraps_a_request(value: dict[str, Any]) -> bool:
    """Whether a value wraps a request, which its other fields must not make us overlook."""
    return "call_type" in value or any(is_request(value.get(name)) for name in _WRAPPERS)


def request_entry(value: Any, place: str) -> Entry:
    around = value if isinstance(value, dict) else {}
    if around.get("addenda_record", VERSION) != VERSION:
        raise ConfigError(f"{place} was recorded by a newer addenda; upgrade to read it")
    if around.get("cache_hit") in (True, "True") or around.get("status") == "failure":
        return Entry(place, skipped="the gateway failed, or answered from its own cache")
    body, usage = _body(_of_litellm(around) or value), _usage(around)
    time = seconds_of(next(filter(None, map(around.get, _TIMES)), None))
    if (count(around, "status") or count(around, "response", "status") or 0) >= 400:
        return Entry(place, skipped="the request failed")
    is_partial = bool(body and is_stateful(body))
    if is_partial and not usage:
        return Entry(place, skipped="its history is kept by the server")
    is_litellms = "call_type" in around
    if not body and not (usage and is_litellms):  # which may have been told to keep no messages
        return Entry(place, skipped="not a request to a model")
    session = str(around.get("session_id") or "")
    own_id = (around.get("id") or around.get("request_id")) if is_litellms else None
    timing = (time, usage, str(around["seconds"])) if "seconds" in around else None
    headers = field_at(around, "request", "headers")  # of HAR
    return Entry(
        place,
        None if is_partial else body,
        note=_PARTIAL * is_partial,
        is_aside=is_partial,
        model=str((body or around).get("model") or ""),
        usage=usage,
        time=time,
        session=session,
        conversation=None if body else f"litellm {session or place}",
        identity=str(own_id) if own_id else timing,
        framework=framework_in((around.get("framework"), headers, around.get("user_agent"))),
        **details_in(next(filter(None, (field_at(around, *path) for path in _USAGES)), None)),
    )


def _of_litellm(payload: dict[str, Any]) -> dict[str, Any] | None:
    """Rebuild a request's body from LiteLLM's standard payload.

    That keeps the tools and settings apart from the messages.
    """
    match payload:
        case {"messages": [{"content": "redacted-by-litellm"}]}:
            return {"model": payload.get("model")}
        case {"model_parameters": dict(parameters), "messages": list(messages)}:
            return parameters | {"model": payload.get("model"), "messages": messages}
    return None


def _body(value: Any) -> dict[str, Any] | None:
    while isinstance(value, dict) and not is_request(value):
        if _NOT_A_PROMPT.search(str(value.get("url") or value.get("path"))):
            break
        value = next((value[name] for name in _WRAPPERS if value.get(name)), None)
        if isinstance(value, str):
            with ignoring(ValueError):
                value = json.loads(value)
    return value if is_request(value) else None


def _usage(around: dict[str, Any]) -> Usage | None:
    places = (field_at(around, *path) for path in _USAGES)
    usage = next(filter(None, map(usage_in, filter(None, places))), None)
    usage = usage or (usage_in(around) if "call_type" in around else None)
    cost = dollars(around, "response_cost") or dollars(around, "spend")
    return usage and evolve(usage, cost=cost or dollars(around, "usage", "cost"))
