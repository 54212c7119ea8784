"""Sending a request to a model's server, and streaming the events of its response.

Whatever goes wrong comes out as a `ModelError`. No more of a body is read than a reply can
plausibly take, and only valid JSON is passed on.
"""

import asyncio
import contextlib
import itertools
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any

import httpx
from attrs import field, frozen
from httpx_sse import EventSource
from socksio import SOCKSError

from addenda._util.log import ignoring
from addenda._util.network import client_options, proxy_for, tls
from addenda._util.secrets import Secrets
from addenda.errors import ConfigError, ModelError, ModelFault
from addenda.models._refusals import fault_in

MAX_EVENT_BYTES = 16 << 20  # also of a body that is not streamed
MAX_STREAM_BYTES = 256 << 20  # a token takes about 300 bytes of a stream
_ERROR_FIELDS = ("error", "error_type", "error_message")
_EVENT_ENDS = (b"\n\n", b"\n\r", b"\r\r")

_CONNECT_SECONDS = 10
_SHORTEST_KEY = 6
_PROBE_SECONDS = 15

_Clients = dict[str | None, list[httpx.AsyncClient]]  # by their proxy
_idle: dict[asyncio.AbstractEventLoop, tuple[_Clients, object]] = {}


@frozen
class Endpoint:
    """A model's server, with the headers for it and the keys to keep out of its errors."""

    base_url: str
    headers: dict[str, str] = field(repr=False)
    secrets: tuple[str, ...] = field(repr=False)
    idle_timeout: float
    how_to_add_key: str | None = None  # set when it has none

    def __attrs_post_init__(self) -> None:
        try:
            url = httpx.URL(self.base_url)
            usable = url.scheme in ("http", "https") and url.host and (url.port or 0) < 1 << 16
        except (httpx.InvalidURL, ValueError):
            usable = False
        if not usable:
            raise ConfigError("the base URL must look like http://localhost:8080/v1")
        if not all(
            text.isascii() and text.isprintable() for pair in self.headers.items() for text in pair
        ):
            raise ConfigError("the API key or a header holds a character that cannot be sent")

    @property
    def name(self) -> str:
        """The address without any credentials in it."""
        url = httpx.URL(self.base_url)
        return f"{url.scheme}://{url.netloc.decode()}{url.path.rstrip('/')}"

    async def post(
        self,
        path: str,
        body: bytes,
        *,
        first_wait: float | None = None,
        headers: dict[str, str] | None = None,
    ) -> AsyncGenerator[dict[str, Any], None]:
        """Send `body`, and yield the reply's events. The first may take `first_wait` seconds."""
        patience = first_wait or self.idle_timeout
        with self.as_model_errors():
            async with (
                _client(proxy_for(self.base_url)) as client,
                contextlib.aclosing(self._exchange(client, path, body, headers or {})) as events,
            ):
                while True:
                    # Pings and comments do not count: a server can send those for ever.
                    try:
                        async with asyncio.timeout(patience):
                            event = await anext(events, None)
                    except TimeoutError:
                        raise ModelError(f"sent nothing for {patience:g} s", "transient") from None
                    if event is None:
                        return
                    patience = (
                        first_wait
                        if first_wait and "prompt_progress" in event
                        else self.idle_timeout
                    )
                    yield event

    async def get(
        self, path: str, *, body: object = None, offered: bool = False, **query: str
    ) -> Any:
        """Fetch the JSON of an optional page, or None if the server has no such page.

        A server that is busy or starting raises, since going on without its answer would be
        guessing. If the page is known to be `offered`, any error of the server's own raises too.
        Otherwise it does not, because some servers answer 500 for a page that they lack.
        """
        url = self._url(path)
        method = "GET" if body is None else "POST"
        url = url.copy_merge_params(query) if query else url
        with self.as_model_errors(_PROBE_SECONDS):
            async with (
                asyncio.timeout(_PROBE_SECONDS),
                _client(proxy_for(self.base_url)) as client,
                client.stream(method, url, json=body, headers=self.headers) as response,
            ):
                text = await text_of(response)
            status = response.status_code
            busy = status in (429, 529) or (status == 503 and "loading" in text.lower())
            if busy or (offered and status >= 500 and status != 501):
                raise fault_in(text, status, response.headers)
        with ignoring(ValueError, RecursionError):
            return json.loads(text) if response.is_success else None
        return None

    @contextlib.contextmanager
    def as_model_errors(self, patience: float | None = None) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise self._failure(f"sent nothing for {patience or self.idle_timeout:g} s") from None
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, SOCKSError) as error:
            raise self._unreachable(_reason(error)) from None
        except httpx.HTTPError as error:
            raise self._failure(f"broke off its reply ({_reason(error)})") from None
        except ModelError as error:
            error.args = (self._redacted(f"{self.name} {error}")[:600],)
            raise error from None

    def _unreachable(self, reason: str) -> ModelError:
        if "certificate" in reason.lower():
            advice = "add its authority to the system's trust store, or name it in SSL_CERT_FILE"
            return self._failure(f"is not trusted ({reason}); {advice}", "refused")
        way = " through the proxy that the environment names" if proxy_for(self.base_url) else ""
        return self._failure(f"cannot be reached{way} ({reason})")

    async def _exchange(
        self, client: httpx.AsyncClient, path: str, body: bytes, headers: dict[str, str]
    ) -> AsyncGenerator[dict[str, Any], None]:
        headers = {**headers, **self.headers, "content-type": "application/json"}
        request = client.build_request("POST", self._url(path), content=body, headers=headers)
        try:
            response = await client.send(request, stream=True)
        except (httpx.RemoteProtocolError, httpx.ReadError):
            # A server may close a kept connection just as it is reused, which is no failure.
            response = await client.send(request, stream=True)
        async with contextlib.aclosing(response):
            if not response.is_success:
                raise self._refusal(await text_of(response), response)
            async for event in events_of(response):
                yield event

    def _refusal(self, body: str, response: httpx.Response) -> ModelError:
        error = fault_in(body, response.status_code, response.headers)
        if error.fault == "auth" and self.how_to_add_key:
            return ModelError(f"{error!s:.300} (no key was sent; {self.how_to_add_key})", "auth")
        return error

    def _url(self, path: str) -> httpx.URL:
        """The URL of `path`, which is relative to the base unless it starts with a slash.

        The base's query is kept.
        """
        base = httpx.URL(self.base_url)
        return base.copy_with(path=path if path[0] == "/" else f"{base.path.rstrip('/')}/{path}")

    def _failure(self, what: str, fault: ModelFault = "transient") -> ModelError:
        return ModelError(self._redacted(f"{self.name} {what}"), fault)

    def _redacted(self, text: str) -> str:
        url = httpx.URL(self.base_url)
        values = (*self.secrets, url.password, *url.params.values())
        secrets = Secrets(value for value in values if len(value) >= _SHORTEST_KEY)
        return " ".join(secrets.hide(text).split())


def _reason(error: BaseException) -> str:
    while isinstance(cause := error.__cause__ or error.__context__, Exception):
        error = cause
    refused = isinstance(error, ConnectionRefusedError)
    return "connection refused" if refused else str(error) or type(error).__name__


# Clients, kept between requests


@contextlib.asynccontextmanager
async def _client(proxy: str | None) -> AsyncIterator[httpx.AsyncClient]:
    """Lend a client for one request. It is kept for another only if that request ended well.

    A connection pool that is cancelled at the wrong moment holds the request, or its socket, for
    good.
    """
    loop = asyncio.get_running_loop()
    if not tls.cache_info().currsize:  # loading the certificates would hold up the loop
        with ignoring(OSError):
            await asyncio.to_thread(tls)
    if loop not in _idle:
        lifetime = _lifetime(loop)  # a loop finishes its async generators as it shuts down
        _idle[loop] = await anext(lifetime), lifetime
    idle = _idle[loop][0].setdefault(proxy, [])
    client = idle.pop() if idle else _new_client(proxy)
    try:
        yield client
    except BaseException:
        await client.aclose()
        raise
    idle.append(client)


async def _lifetime(loop: asyncio.AbstractEventLoop) -> AsyncIterator[_Clients]:
    idle: _Clients = {}
    try:
        yield idle
    finally:
        _idle.pop(loop, None)
        for client in itertools.chain(*idle.values()):
            await client.aclose()


def _new_client(proxy: str | None) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
        limits=httpx.Limits(max_connections=None, keepalive_expiry=60),
        **client_options(proxy),
    )


# Reading a response's body


async def text_of(response: httpx.Response) -> str:
    data = bytearray()
    async for part in response.aiter_bytes():
        data += part
        _check_size("a body", len(data), MAX_EVENT_BYTES)
    return data.decode("utf-8-sig", "replace")


async def events_of(response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
    """Yield a response's JSON events, except pings. `[DONE]` comes as `{"type": "done"}`."""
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
    """Parse a JSON number, with None for a NaN or an infinity.

    Parts of a reply are sent back, and a NaN there would fail every later request.
    """
    return number if math.isfinite(number := float(text)) else None


_DECODER = json.JSONDecoder(strict=False, parse_float=_finite, parse_constant=_finite)
