"""Reading a response's body: never more than a reply can be, and only as valid JSON."""

import json
import math
from collections.abc import AsyncIterator
from typing import Any

import httpx
from httpx_sse import EventSource

from addenda.errors import ModelError
from addenda.models._refusals import fault_in

MAX_EVENT_BYTES = 16 << 20  # also of a body that is not streamed
MAX_STREAM_BYTES = 256 << 20  # a token takes about 300 bytes of a stream
_ERROR_FIELDS = ("error", "error_type", "error_message")
_EVENT_ENDS = (b"\n\n", b"\n\r", b"\r\r")


async def text_of(response: httpx.Response) -> str:
    data = bytearray()
    async for part in response.aiter_bytes():
        data += part
        _check_size("a body", len(data), MAX_EVENT_BYTES)
    return data.decode("utf-8-sig", "replace")


async def events_of(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    """All but pings. `[DONE]` comes as `{"type": "done"}`."""
    if "text/event-stream" not in response.headers.get("content-type", ""):
        yield _event(await text_of(response))  # it ignored the request to stream
        return
    # Events are UTF-8 whatever the header says, and may start with a byte order mark.
    headers = {"content-type": "text/event-stream; charset=utf-8-sig"}
    bounded = httpx.Response(200, headers=headers, content=_bounded(response))
    async for sent in EventSource(bounded).aiter_sse():
        if sent.event != "ping" and sent.data.strip() and not _is_ping(event := _event(sent.data)):
            yield event


async def _bounded(response: httpx.Response) -> AsyncIterator[bytes]:
    total, in_event, last = 0, 0, b""
    async for part in response.aiter_bytes():
        joined, last = last + part, part[-1:]
        total += len(part)
        in_event = 0 if any(end in joined for end in _EVENT_ENDS) else in_event + len(part)
        _check_size("an event", in_event, MAX_EVENT_BYTES)
        _check_size("a stream", total, MAX_STREAM_BYTES)
        yield part


def _check_size(what: str, size: int, most: int) -> None:
    if size > most:
        raise ModelError(f"sent {what} of more than {most >> 20} MB")


def _event(data: str) -> dict[str, Any]:
    if data.strip() == "[DONE]":
        return {"type": "done"}
    try:
        event = _DECODER.decode(data)
    except (ValueError, RecursionError):
        event = None
    if not isinstance(event, dict):
        raise ModelError(f"sent something that is not a JSON object: {data[:2000]}", "transient")
    if any(map(event.get, _ERROR_FIELDS)) or "error" in (event.get("type"), event.get("object")):
        raise fault_in(data, None, {})
    match event:
        case {"choices": [{"error": error}, *_]} | {"x_groq": {"error": error}} if error:
            raise fault_in(json.dumps({"error": error}), None, {})
    return event


def _is_ping(event: dict[str, Any]) -> bool:
    match event:
        case {"choices": [{"delta": dict(delta)} as choice]}:  # a chunk that says nothing
            said = (value for name, value in delta.items() if name != "role")
            counts = event.get("usage") or event.get("prompt_progress")
            return not (any(said) or choice.get("finish_reason") or counts)
    return event.get("type") in ("ping", "keepalive")


def _finite(text: str) -> float | None:
    """Parts of a reply are sent back, and a NaN there would fail every later request."""
    return number if math.isfinite(number := float(text)) else None


_DECODER = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite)
