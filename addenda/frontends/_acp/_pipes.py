"""Serving one client on stdin and stdout, until it goes away or a signal comes."""

import asyncio
import os
import signal
import stat
from typing import BinaryIO, cast

import acp

from addenda.errors import ConfigError
from addenda.frontends._acp._server import Server
from addenda.frontends._config.settings import Settings
from addenda.frontends._terminal.stdio import own_stdout

_LAST_REPLY_SECONDS, _LAST_WRITE_SECONDS = 0.1, 0.5


def serve(settings: Settings) -> None:
    if not (_is_pipe(0) and _is_pipe(1)):
        raise ConfigError(
            "addenda acp is for an editor to start, with pipes as stdin and stdout; "
            "addenda alone opens a chat"
        )
    asyncio.run(_serve(Server(settings), _own_stdin(), own_stdout()))


def _is_pipe(descriptor: int) -> bool:
    try:
        return stat.S_IFMT(os.fstat(descriptor).st_mode) in (stat.S_IFIFO, stat.S_IFSOCK)
    except OSError:
        return False


def _own_stdin() -> BinaryIO:
    """So that an extension, or a program that it starts, cannot eat the client's messages."""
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
