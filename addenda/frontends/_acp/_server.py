"""The server of the Agent Client Protocol, for one client on stdin and stdout.

It serves until the client goes away or a signal comes. The SDK calls the methods of `Server` by
name, with more keywords than they use.

Tools and extensions get an empty stdin and print to stderr, so they cannot disturb the protocol.
"""

import asyncio
import contextlib
import os
import signal
import stat
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, cast

import acp
from acp import RequestError, schema

from addenda import __version__
from addenda._util.aio import in_thread
from addenda.context._messages import sendable
from addenda.errors import AddendaError, ConfigError
from addenda.frontends._acp._session import (
    Block,
    EditorSession,
    McpServer,
    prompt_images,
    prompt_text,
    workspace_at,
)
from addenda.frontends._acp._updates import one_line
from addenda.frontends._config.settings import Settings
from addenda.frontends._terminal.output import own_stdout
from addenda.journal._sessions import StoredSession, new_session_id, summaries

_INVALID_PARAMS, _INTERNAL_ERROR, _NOT_FOUND = -32602, -32603, -32002
_LAST_REPLY_SECONDS, _LAST_WRITE_SECONDS = 0.1, 0.5


def serve(settings: Settings) -> None:
    if not (_is_pipe(0) and _is_pipe(1)):
        raise ConfigError(
            "addenda acp is for an editor to start, with pipes as stdin and stdout; "
            "addenda alone opens a chat"
        )
    asyncio.run(_serve(Server(settings), _own_stdin(), own_stdout()))


class Server:
    """The agent's end of the Agent Client Protocol. It holds the editor's open sessions."""

    _client: acp.Client

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sessions: dict[str, EditorSession] = {}  # by the id that the client knows
        self._opening = asyncio.Lock()

    def on_connect(self, client: acp.Client) -> None:
        self._client = client

    async def initialize(self, **_: Any) -> schema.InitializeResponse:
        return schema.InitializeResponse(
            protocol_version=1,
            agent_info=schema.Implementation(name="addenda", version=__version__),
            auth_methods=[],
            agent_capabilities=schema.AgentCapabilities(
                load_session=True,
                prompt_capabilities=schema.PromptCapabilities(embedded_context=True, image=True),
                mcp_capabilities=schema.McpCapabilities(http=True),
                session_capabilities=schema.SessionCapabilities(
                    list=schema.SessionListCapabilities(),
                    resume=schema.SessionResumeCapabilities(),
                    close=schema.SessionCloseCapabilities(),
                ),
            ),
        )

    async def new_session(
        self, cwd: str, mcp_servers: Sequence[McpServer], **_: Any
    ) -> schema.NewSessionResponse:
        with _as_replies():
            session = await self._open(new_session_id(), workspace_at(cwd), mcp_servers)
        session.greet_soon()
        return schema.NewSessionResponse(session_id=session.id)

    async def load_session(
        self, session_id: str, cwd: str, mcp_servers: Sequence[McpServer], **_: Any
    ) -> schema.LoadSessionResponse:
        await self._reopen(session_id, cwd, mcp_servers, replay=True)
        return schema.LoadSessionResponse()

    async def resume_session(
        self, session_id: str, cwd: str, mcp_servers: Sequence[McpServer] | None, **_: Any
    ) -> schema.ResumeSessionResponse:
        await self._reopen(session_id, cwd, mcp_servers or (), replay=False)
        return schema.ResumeSessionResponse()

    async def list_sessions(self, cwd: str | None, **_: Any) -> schema.ListSessionsResponse:
        workspace = cwd and str(Path(cwd).resolve())
        listed = await in_thread(lambda: list(_stored_sessions()))
        return schema.ListSessionsResponse(
            sessions=[each for each in listed if workspace in (None, each.cwd)]
        )

    async def prompt(
        self, session_id: str, prompt: Sequence[Block], **_: Any
    ) -> schema.PromptResponse:
        with _as_replies():
            return await self._session(session_id).prompt(
                prompt_text(prompt), prompt_images(prompt)
            )

    async def cancel(self, session_id: str, **_: Any) -> None:
        if session := self._sessions.get(session_id):
            session.cancel()

    async def close_session(self, session_id: str, **_: Any) -> None:
        async with self._opening:
            await self._close(self._session(session_id))

    async def close_all(self) -> None:
        await asyncio.gather(*map(self._close, list(self._sessions.values())))

    def _session(self, session_id: str) -> EditorSession:
        if session_id not in self._sessions:
            raise RequestError(_NOT_FOUND, f"no open session: {one_line(session_id)}")
        return self._sessions[session_id]

    async def _open(
        self, session_id: str, workspace: Path, servers: Sequence[McpServer]
    ) -> EditorSession:
        session = EditorSession(self._client, session_id)
        await session.open(self._settings, workspace, servers)
        self._sessions[session_id] = session
        return session

    async def _reopen(
        self, session_id: str, cwd: str, servers: Sequence[McpServer], *, replay: bool
    ) -> None:
        async with self._opening:
            with _as_replies():
                workspace = workspace_at(cwd)
                if not (stored := StoredSession.named(session_id)).exists():
                    raise RequestError(_NOT_FOUND, f"unknown session: {session_id}")
                latest = stored.latest()
                for other in [s for s in self._sessions.values() if s.stored == latest]:
                    await self._close(other)  # the folder or the servers may have changed
                session = await self._open(session_id, workspace, servers)
                try:
                    await session.recall(replay=replay)
                except BaseException:
                    await self._close(session)
                    raise
        session.greet_soon()

    async def _close(self, session: EditorSession) -> None:
        await session.close()
        self._sessions.pop(session.id, None)


@contextlib.contextmanager
def _as_replies() -> Iterator[None]:
    """Turn an `AddendaError` into the protocol's error, with its text on one line.

    The text goes in the error's message, since that is what editors show.
    """
    try:
        yield
    except AddendaError as error:
        code = _INVALID_PARAMS if isinstance(error, ConfigError) else _INTERNAL_ERROR
        raise RequestError(code, one_line(str(error), 2000)) from None


def _stored_sessions() -> Iterator[schema.SessionInfo]:
    """List the stored sessions. A chain of handoffs is one session, under its first id."""
    stored = list(summaries())
    before = {each.continued_in: each for each in stored if each.continued_in}
    for last in stored:
        if last.continued_in or not last.workspace:
            continue
        first = last
        while first.id in before:
            first = before.pop(first.id)
        yield schema.SessionInfo(
            session_id=first.id,
            cwd=sendable(last.workspace),
            title=one_line(first.first_prompt) or None,
            updated_at=datetime.fromtimestamp(last.updated, UTC).isoformat(timespec="seconds"),
        )


# The pipes


def _is_pipe(descriptor: int) -> bool:
    try:
        return stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
    except OSError:
        return False


def _own_stdin() -> BinaryIO:
    """Return the real stdin, and point descriptor 0 at the null device.

    Then neither an extension nor a program that it starts can read the client's messages.
    """
    real = os.fdopen(os.dup(0), "rb", 0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return real


class _Incoming(asyncio.Protocol):
    def __init__(self, reader: asyncio.StreamReader, lost: asyncio.Event) -> None:
        self._reader, self._lost = reader, lost

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._reader.set_transport(transport)

    def data_received(self, data: bytes) -> None:
        self._reader.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set()


class _Outgoing(asyncio.StreamReaderProtocol):
    def __init__(self, lost: asyncio.Event) -> None:
        super().__init__(asyncio.StreamReader())
        self._lost = lost

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._lost.set()


async def _serve(server: Server, stdin: BinaryIO, stdout: BinaryIO) -> None:
    loop, reader, over = asyncio.get_running_loop(), asyncio.StreamReader(), asyncio.Event()
    incoming, _ = await loop.connect_read_pipe(lambda: _Incoming(reader, over), stdin)
    outgoing, protocol = await loop.connect_write_pipe(lambda: _Outgoing(over), stdout)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        loop.add_signal_handler(number, over.set)

    async def hang_up() -> None:
        await over.wait()
        incoming.close()
        await asyncio.sleep(_LAST_REPLY_SECONDS)  # the SDK drops the open requests at the end
        reader.feed_eof()
        await asyncio.sleep(_LAST_WRITE_SECONDS)
        if not outgoing.is_closing():  # a client that has stopped reading must not hold us
            outgoing.abort()

    watch = asyncio.create_task(hang_up())
    try:
        writer = asyncio.StreamWriter(outgoing, protocol, None, loop)
        await acp.run_agent(cast(acp.Agent, server), writer, reader)
    finally:
        await server.close_all()
        watch.cancel()
