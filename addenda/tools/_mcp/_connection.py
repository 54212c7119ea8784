"""One connection to an MCP server: logging in, calling its tools, and reading their results.

The SDK does the OAuth. Only `addenda login` opens a browser, so a run never waits for a login.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import json
import os
import re
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from addenda._util.aio import background_loop
from addenda._util.home import Home, state_folder
from addenda._util.log import ignoring
from addenda.errors import AddendaError
from addenda.tools._mcp._config import ServerConfig

if TYPE_CHECKING:
    from anyio import CancelScope
    from mcp import Client
    from mcp.client.oauth import UserAuth
    from mcp_types import CallToolResult, Tool

MAX_PAGES = 100
MAX_TOOLS = 2000
MAX_EVENT_BYTES = 64 << 20  # the SDK's 1 MB is less than a screenshot
STDERR_BYTES = 16 << 10


class McpError(AddendaError):
    """A server's tool failed, or the server cannot be reached."""


class Connection:
    """A connection to one server, from its start to its end.

    One task holds it, since the SDK's contexts must end in the task that they began in.
    """

    def __init__(
        self,
        name: str,
        config: ServerConfig,
        cwd: Path | None,
        tokens: Path,
        show_login: Callable[[str], object] | None = None,
    ) -> None:
        """Start to connect, on the background loop.

        `tokens` is the folder of logins. With `show_login`, a new one may be asked for.
        """
        self.name, self.config, self._cwd = name, config, cwd
        self._tokens, self._show_login = tokens, show_login
        self.instructions = ""
        self._is_list_stale = self._wants_login = False
        self.pid, self.loop = os.getpid(), background_loop()
        self.tools: list[Tool] = []
        self.warning: str | None = None
        self.ready: concurrent.futures.Future[None] = concurrent.futures.Future()
        self.ready.set_running_or_notify_cancel()  # so that no waiter can cancel it
        self._client: Client | None = None
        self._scopes: set[CancelScope] = set()
        self._why_ended: str | None = None
        self._stdout: Any = None  # the SDK's stream of a command's messages
        self._stderr = b""
        self._stderr_fd: int | None = None
        self._status: int | None = None
        self.ended = asyncio.run_coroutine_threadsafe(self._hold(), self.loop)

    @property
    def is_lost(self) -> bool:
        """Whether the connection has ended, or the server's command has.

        The SDK reports that only when a call is made.
        """
        hung_up = self._stdout is not None and not self._stdout.statistics().open_send_streams
        return self.ready.done() and (hung_up or self._why_ended is not None)

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self._end, "it was closed")

    async def list_again(self) -> None:
        """List the tools again, if the server has said that they have changed.

        A failure leaves them as they are.
        """
        if self._is_list_stale and (client := self._client) and not self.is_lost:
            self._is_list_stale = False
            listing = asyncio.wait_for(self._list(client), self.config.connect_timeout)
            with ignoring(Exception):
                work = asyncio.run_coroutine_threadsafe(listing, self.loop)
                self.tools = await asyncio.wrap_future(work)

    async def call(self, tool: str, arguments: dict[str, Any]) -> Any:
        try:  # what cannot be encoded would end the SDK's writer, and the connection with it
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise TypeError(f"the arguments must be JSON data: {error}") from None
        work = asyncio.run_coroutine_threadsafe(self._call(tool, arguments), self.loop)
        result = await asyncio.wrap_future(work)
        if result.is_error:
            said = "\n".join(block.text for block in result.content if block.type == "text")
            said = said or str(result.structured_content or f"{self.name}/{tool} failed")
            raise McpError(self.config.redact(said))
        return plain_result(result)

    async def _call(self, tool: str, arguments: dict[str, Any]) -> "CallToolResult":
        import anyio
        from mcp.shared.exceptions import ConnectionClosedError

        gone = f"MCP server {self.name!r} is not reachable: "
        if self._client is None or self._why_ended:
            raise McpError(f"{gone}{self._why_ended}")
        with anyio.move_on_after(self.config.timeout) as scope:
            self._scopes.add(scope)
            try:
                return await self._client.call_tool(tool, arguments)
            except ConnectionClosedError as error:
                self._end(self._explain(error) + self._last_words())
            except Exception as error:
                raise McpError(self._explain(error)) from None
            finally:
                self._scopes.discard(scope)
        if self._why_ended:
            raise McpError(f"{gone}{self._why_ended}. This call may have had its effect")
        raise TimeoutError(f"{self.name}/{tool} gave no answer in {self.config.timeout:g} s")

    async def _hold(self) -> None:
        import anyio
        from mcp import Client

        seconds = self.config.connect_timeout
        timer = self.loop.call_later(seconds, self._end, f"no answer in {seconds:g} s")
        transport = self._http() if self.config.url else self._stdio()
        try:
            # The SDK ends its child even when a scope is cancelled, but not when the task is.
            with anyio.CancelScope() as scope:
                self._scopes.add(scope)
                if self._why_ended:
                    return
                # Validating a result could list the tools again, with none of our bounds.
                async with Client(
                    transport,
                    cache=None,
                    validate_tool_results=False,
                    message_handler=self._hear,
                    middleware=[_with_object_schemas],
                ) as client:
                    tools = await self._list(client)
                    timer.cancel()
                    if not self.ready.done():
                        self._client, self.tools = client, tools
                        self.instructions = self.config.redact(client.instructions or "")
                        self.ready.set_result(None)
                    # The protocol's newer revision reports changes only to clients that ask.
                    with ignoring(Exception):
                        async with client.listen(tools_list_changed=True) as changes:
                            async for _ in changes:
                                self._is_list_stale = True
                    await anyio.sleep_forever()
        except Exception as error:
            self._end(self._explain(error))
        finally:
            timer.cancel()
            self._end("the connection closed")

    async def _hear(self, message: object) -> None:
        if getattr(message, "method", None) == "notifications/tools/list_changed":
            self._is_list_stale = True

    def _end(self, why: str) -> None:
        if not self.ready.done():
            self._why_ended = why + self._last_words()
            self.warning = f"MCP server {self.name!r} was left out: {self._why_ended}"
            self.ready.set_result(None)
        self._why_ended = self._why_ended or why
        for scope in self._scopes:
            scope.cancel()

    async def _list(self, client: "Client") -> "list[Tool]":
        tools: list[Tool] = []
        cursors: list[str | None] = [None]
        while client.server_capabilities.tools is not None:
            page = await client.list_tools(cursor=cursors[-1])
            known = {tool.name for tool in tools}
            tools += [tool for tool in page.tools if tool.name not in known]
            if not page.next_cursor and len(tools) <= MAX_TOOLS:
                break
            if page.next_cursor in cursors or len(cursors) >= MAX_PAGES or len(tools) > MAX_TOOLS:
                del tools[MAX_TOOLS:]
                self.warning = (
                    f"MCP server {self.name!r} lists tools without end; kept the first {len(tools)}"
                )
                break
            cursors.append(page.next_cursor)
        return tools

    @contextlib.asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        from mcp.client.stdio import StdioServerParameters, stdio_client

        config = self.config
        server = StdioServerParameters(
            command=os.path.expanduser(config.command or ""),
            args=list(config.args),
            env=dict(config.env),
            cwd=Path(self._cwd or ".", os.path.expanduser(config.cwd or ".")),
        )
        # A pipe, not a file: a talkative server would fill the disk.
        self._stderr_fd, writing = os.pipe()
        reading = self._stderr_fd
        os.set_blocking(reading, False)
        self.loop.add_reader(reading, self._read_stderr)
        try:
            with open(writing, "w") as errlog:
                async with stdio_client(server, errlog) as streams:
                    self._stdout = streams[0]
                    yield streams
        finally:
            self.loop.remove_reader(reading)
            self._read_stderr()
            self._stderr_fd = None
            os.close(reading)

    @contextlib.asynccontextmanager
    async def _http(self) -> AsyncIterator[Any]:
        import httpx2
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        async def note_status(response: httpx2.Response) -> None:  # the SDK's errors omit it
            if response.request.method == "POST" or self.config.is_sse:
                self._status = response.status_code if response.is_error else None
                challenge = response.headers.get("www-authenticate", "").lower()
                self._wants_login = self._status == 401 and challenge.startswith("bearer")

        url, headers = self.config.url or "", dict(self.config.headers)
        may_log_in = "authorization" not in map(str.lower, headers)
        has_logins = may_log_in and (self._show_login or self._tokens.exists())

        def new_client(*_: object, **__: object) -> httpx2.AsyncClient:
            return httpx2.AsyncClient(
                headers=headers,
                auth=stored_login(self.config, self._tokens, self._show_login)
                if has_logins
                else None,
                timeout=httpx2.Timeout(None, connect=self.config.connect_timeout),
                event_hooks={"response": [note_status]},
            )

        if self.config.is_sse:
            async with sse_client(
                url, httpx_client_factory=new_client, max_sse_event_size=MAX_EVENT_BYTES
            ) as streams:
                yield streams
            return
        async with (
            new_client() as http,
            streamable_http_client(
                url,
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def _read_stderr(self) -> None:
        if self._stderr_fd is not None:
            with ignoring(BlockingIOError):
                self._stderr = (self._stderr + os.read(self._stderr_fd, 1 << 20))[-STDERR_BYTES:]

    def _last_words(self) -> str:
        self._read_stderr()
        lines = self.config.redact(self._stderr.decode(errors="replace")).strip().splitlines()
        return f"; its stderr ended with: {_line(lines[-1])}" if lines else ""

    def _explain(self, error: BaseException) -> str:
        from mcp.client.oauth import AuthorizationRequiredError
        from mcp.shared.exceptions import ConnectionClosedError, MCPError

        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        causes = (error, error.__cause__)
        needs_login = any(isinstance(cause, AuthorizationRequiredError) for cause in causes)
        if (needs_login or self._wants_login) and not self._show_login:
            return f"it wants a login (HTTP 401); run `addenda login {self.name}`"
        status = f" (HTTP {self._status})" if self._status else ""
        if isinstance(error, ConnectionClosedError):
            error, status = error.__cause__ or error, ""
        text = error.message if isinstance(error, MCPError) else str(error)
        return _line(self.config.redact(text or type(error).__name__), 1000) + status


async def _with_object_schemas(message: Any, call_next: Any) -> Any:
    """Middleware that marks each listed tool's input schema as an object's.

    The SDK refuses a whole list if one tool's schema does not say so.
    """
    result = await call_next(message)
    if message.method == "tools/list" and isinstance(tools := result.get("tools"), list):
        for tool in tools:
            match tool:
                case {"inputSchema": dict(schema)}:
                    schema["type"] = "object"
                case dict():
                    tool["inputSchema"] = {"type": "object"}
            if isinstance(tool, dict):
                tool.pop("outputSchema", None)  # which is never used
    return result


def _line(text: str, limit: int = 300) -> str:
    """A server's text as one short line, with nothing in it that a terminal would act on."""
    text = " ".join(re.sub(r"\x1b\[[\d;]*m", "", text).split())[:limit]
    return "".join(filter(str.isprintable, text))


# Logging in


def tokens_folder(home: Home = None) -> Path:
    return state_folder(home).mcp_tokens


def stored_login(
    config: ServerConfig, folder: Path, show: Callable[[str], object] | None = None
) -> "UserAuth":
    """Make the authentication that sends a server's stored token, and renews it.

    `show`, if given, gets the address at which the user can log in anew.
    """
    from mcp.client import oauth

    client = config.oauth

    class Steps(oauth.OAuthSteps):
        async def get_client(self, ctx: Any, discovery: Any, scopes: Any, /) -> Any:
            if not client.client_id:
                return await super().get_client(ctx, discovery, scopes)
            issuer = discovery.authorization_server.issuer  # which the shared format does not name
            return oauth.RegisteredClient(
                issuer=issuer, client_id=client.client_id, client_secret=client.secret
            )

    async def open_url(address: str) -> None:
        assert show
        show(address)

    folder.mkdir(0o700, parents=True, exist_ok=True)
    assert config.url
    fixed = oauth.ServerSettings(redirect_uri=client.redirect_uri, allow_fixed_redirect_uri=True)
    app = oauth.OAuthApp(
        "addenda",
        store=oauth.FileOAuthStore(folder, encryption_key=None),
        authorization_handler=show
        and functools.partial(oauth.authorize_in_browser, open_url=open_url),
        client_metadata_url=client.metadata_url,
        server_settings={config.url: fixed} if client.redirect_uri else None,
        steps=Steps(),
    )
    return app.auth(config.url, user_id="local")


# A tool's result as plain data


def plain_result(result: "CallToolResult") -> Any:
    parts: list[Any] = []
    for block in result.content:
        part = block.model_dump(mode="json", exclude_none=True, exclude={"meta", "annotations"})
        part |= part.pop("resource", {})
        parts.append(block.text if block.type == "text" else part)
    if result.structured_content is not None:
        return _structured(result.structured_content, parts)
    if parts and all(isinstance(part, str) for part in parts):
        return "\n".join(parts)
    return parts[0] if len(parts) == 1 else parts or None


def _structured(sent: Any, parts: list[Any]) -> Any:
    """A result's structured data, with any parts that are not copies of it under `_content`."""
    # Older revisions allow only objects here, so the SDK wraps all else.
    is_wrapped = isinstance(sent, dict) and [*sent] == ["result"]
    inner = sent["result"] if is_wrapped else sent
    data = sent if type(inner) is dict else inner
    is_itemised = isinstance(inner, list) and len(inner) == len(parts)
    if is_itemised and all(map(_is_copy, parts, inner)):
        return data
    more = [part for part in parts if not (_is_copy(part, sent) or _is_copy(part, inner))]
    if not more:
        return data
    return (data if isinstance(data, dict) else {"result": data}) | {"_content": more}


def _is_copy(part: Any, value: Any) -> bool:
    with ignoring(ValueError, TypeError, RecursionError):
        return bool(part in (value, str(value)) or json.loads(part) == value)
    return False
