"""The MCP client: each server's tools as ops. The SDK is an extra, and slow, so it loads late."""

import asyncio
import atexit
import concurrent.futures
import functools
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from addenda._util.aio import in_thread
from addenda._util.extras import require
from addenda._util.files import Home
from addenda._util.log import ignoring
from addenda.errors import ConfigError
from addenda.tools._mcp_config import ServerConfig
from addenda.tools._mcp_connection import Connection, McpError
from addenda.tools._mcp_login import tokens_folder
from addenda.tools._mcp_ops import make_op
from addenda.tools._op import Op

_MOST_INSTRUCTIONS = 4000  # characters, of one server
CLOSE_SECONDS = 8.0  # the SDK closes stdin, then sends SIGTERM, then SIGKILL, 2 s apart


class McpServers:
    """`cwd` is where commands start, and what a server's own relative `cwd` is taken from."""

    def __init__(
        self,
        servers: Mapping[str, ServerConfig],
        cwd: Path | None,
        home: Home = None,
        show_login: Callable[[str], object] | None = None,
    ) -> None:
        self._tokens, self._show_login = tokens_folder(home), show_login
        self._listed: dict[str, Connection] = {}  # the last to each server that listed its tools
        self._told: list[object] = []  # the lists, as they were last made into ops
        self._servers = {name: servers[name] for name in sorted(servers)}
        self._cwd = cwd
        self._connections: dict[str, Connection] = {}  # the newest to each server
        self._started: list[Connection] = []  # with older ones that are still ending
        self._closed = False
        self._lock = threading.RLock()

    async def connect(self) -> tuple[list[Op], list[str]]:
        """The ops, and a warning for each server or tool that cannot be used.

        A second call uses the same connections. A cancelled one ends them, and may be repeated.
        """
        wanted = [name for name, config in self._servers.items() if not config.disabled]
        problems = [config.problem for config in self._servers.values() if config.problem]
        if not wanted:
            return [], problems
        await in_thread(_load_sdk)
        connections = [self._connection(name) for name in wanted]
        try:
            for connection in connections:
                await asyncio.wrap_future(connection.ready)
        except BaseException:
            with self._lock:
                self._connections.clear()
            for connection in connections:
                connection.stop()
            raise
        self._listed = {connection.name: connection for connection in connections}
        ops, warnings = self._ops_of(connections)
        return ops, problems + warnings

    async def changed(self) -> tuple[list[Op], list[str]] | None:
        """What `connect` gave, anew, if a server's tools have changed since."""
        with self._lock:
            self._listed |= {name: c for name, c in self._connections.items() if c.tools}
        connections = list(self._listed.values())
        for connection in connections:
            await connection.list_again()
        is_same = [connection.tools for connection in connections] == self._told
        return None if is_same else self._ops_of(connections)

    @property
    def instructions(self) -> dict[str, str]:
        """What each server says of how to use it, by a title."""
        return {
            f"MCP server {name}, in its own words": connection.instructions[:_MOST_INSTRUCTIONS]
            for name, connection in self._listed.items()
        }

    def close(self) -> None:
        """Waits until the children are gone, unless called on the loop that has to end them."""
        with self._lock:
            self._closed = True
            # After a fork, the servers are still the parent's.
            mine = [connection for connection in self._started if connection.pid == os.getpid()]
        for connection in mine:
            connection.stop()
        with ignoring(RuntimeError):
            if mine and asyncio.get_running_loop() is mine[0].loop:
                return
        concurrent.futures.wait([connection.ended for connection in mine], CLOSE_SECONDS)
        atexit.unregister(self.close)

    def _connection(self, name: str) -> Connection:
        """The one that there is, or a new one if that is lost."""
        with self._lock:
            if self._closed:
                raise McpError(f"MCP server {name!r} is not reachable: it was closed")
            known = self._connections.get(name)
            if known and known.pid != os.getpid():
                raise McpError(f"MCP server {name!r} belongs to the process that connected to it")
            if not known or known.is_lost:
                if not self._started:
                    atexit.register(self.close)
                if known:
                    known.stop()
                known = self._connections[name] = Connection(
                    name, self._servers[name], self._cwd, self._tokens, self._show_login
                )
                self._started = [*(old for old in self._started if not old.ended.done()), known]
            return known

    async def _call(self, server: str, tool: str, arguments: dict[str, Any]) -> Any:
        """A call that fails is never repeated, since it may have had its effect."""
        connection = self._connection(server)
        await asyncio.wrap_future(connection.ready)
        return await connection.call(tool, arguments)

    def _ops_of(self, connections: Sequence[Connection]) -> tuple[list[Op], list[str]]:
        self._told = [connection.tools for connection in connections]
        warnings = [connection.warning for connection in connections if connection.warning]
        found = [(f"{c.name}/{tool.name}", c.name, tool) for c in connections for tool in c.tools]
        ops: dict[str, Op] = {}
        for name, server, tool in sorted(found, key=lambda entry: entry[0]):
            try:
                op = make_op(name, tool, functools.partial(self._call, server))
            except ConfigError:
                why = "its name cannot be a Python name"
            except (TypeError, ValueError, AttributeError):
                why = "its schema is malformed"
            else:
                if (first := ops.setdefault(op.python_name, op)) is op:
                    continue
                why = f"{first.name!r:.80} is already {op.python_name:.80}()"
            warnings.append(f"MCP tool {name!r:.80} was left out: {why}")
        return list(ops.values()), warnings


def _load_sdk() -> None:
    require("mcp", "an MCP server")
    # With no handler, logging would print the SDK's tracebacks, and what they quote, on stderr.
    for logger in map(logging.getLogger, ("mcp", "client")):
        if not logger.handlers:
            logger.addHandler(logging.NullHandler())
