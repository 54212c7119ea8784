"""The MCP client, which connects to the servers and makes each of their tools into an op.

An op's Python signature is made from the tool's JSON schema. The SDK is an extra, and slow to
import, so it is loaded only when a server is used.
"""

import asyncio
import atexit
import concurrent.futures
import functools
import inspect
import keyword
import logging
import os
import re
import threading
import unicodedata
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attrs import field, frozen

from addenda._util.aio import in_thread
from addenda._util.extras import require
from addenda._util.home import Home
from addenda._util.log import ignoring
from addenda.context._data._plain import to_plain
from addenda.errors import ConfigError
from addenda.tools._mcp._config import ServerConfig
from addenda.tools._mcp._connection import Connection, McpError, tokens_folder
from addenda.tools._op import Op, Shape

if TYPE_CHECKING:
    from mcp_types import Tool

_MOST_INSTRUCTIONS = 4000  # characters, of one server
CLOSE_SECONDS = 8.0  # the SDK closes stdin, then sends SIGTERM, then SIGKILL, 2 s apart

_P = inspect.Parameter
_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_BOUNDS = {
    "exclusiveMinimum": "> {}",
    "minimum": ">= {}",
    "exclusiveMaximum": "< {}",
    "maximum": "<= {}",
}


class McpServers:
    """The configured MCP servers, and the connections to them.

    `cwd` is where commands start, and what a server's own relative `cwd` is taken from.
    """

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
        """Connect, and return the ops and a warning for each server or tool that cannot be used.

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
        """Return the ops and warnings anew if a server's tools have changed, else None."""
        with self._lock:
            self._listed |= {name: c for name, c in self._connections.items() if c.tools}
        connections = list(self._listed.values())
        for connection in connections:
            await connection.list_again()
        is_same = [connection.tools for connection in connections] == self._told
        return None if is_same else self._ops_of(connections)

    @property
    def instructions(self) -> dict[str, str]:
        """Each server's instructions on how to use it, keyed by a title."""
        return {
            f"MCP server {name}, in its own words": connection.instructions[:_MOST_INSTRUCTIONS]
            for name, connection in self._listed.items()
        }

    def close(self) -> None:
        """Stop every connection, and wait until the servers' processes are gone.

        It does not wait when it is called on the event loop that has to end them.
        """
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
        """Return the connection to a server. A new one is made if there is none, or it is lost."""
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
        """Call a server's tool. A failed call is never repeated: it may have had its effect."""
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


# An MCP tool as an op


@frozen
class _Shape(Shape):
    """An MCP tool's signature, which also takes arguments by their names in the schema.

    A caller that has only the schema uses those names.
    """

    spellings: Mapping[str, str] = field(factory=dict)  # the schema's name to the parameter's

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], ceilings: Mapping[str, int]
    ) -> inspect.BoundArguments:
        respelled = {self.spellings.get(name, name): value for name, value in kwargs.items()}
        if len(respelled) < len(kwargs):
            raise TypeError("an argument is given twice, under two spellings")
        return super().bind(args, respelled, ceilings)


def make_op(name: str, tool: "Tool", call: Callable[[str, dict[str, Any]], Awaitable[Any]]) -> Op:
    schema = tool.input_schema
    required = dict.fromkeys(schema.get("required") or ())
    properties = dict(schema.get("properties") or {})
    properties |= {key: {} for key in required if key not in properties}
    spellings = _spellings(sorted(properties, key=lambda key: key not in required))
    parameters, notes, not_null = [], [], set()
    for key, spelling in spellings.items():
        about = properties[key] if isinstance(properties[key], dict) else {}
        types = _types(about, schema)
        default = _P.empty if key in required else about.get("default")
        parameters.append(
            _P(spelling, _P.POSITIONAL_OR_KEYWORD, default=default, annotation=" | ".join(types))
        )
        if key not in required and "None" not in types:
            not_null.add(key)
        bounds = (form.format(about[name]) for name, form in _BOUNDS.items() if name in about)
        if note := "; ".join(map(str, filter(None, [about.get("description"), *bounds]))):
            notes.append(f"{spelling}: {note}")
    rest = _unused("extra", [*properties, *spellings.values()])
    elsewhere = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
    if elsewhere or schema.get("additionalProperties", "properties" not in schema) is not False:
        parameters.append(_P(rest, _P.VAR_KEYWORD))
    signature = inspect.Signature(parameters)

    async def function(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        sent = {key: given[spelling] for key, spelling in spellings.items() if spelling in given}
        # The signature shows None as the default, so passing None must mean the same.
        sent = {k: value for k, value in sent.items() if value is not None or k not in not_null}
        return await call(tool.name, to_plain(sent | given.get(rest, {}), "arguments"))

    summary = inspect.cleandoc(tool.description or tool.title or "")
    return Op(
        name=name,
        shapes=(_Shape(function, signature, schema, spellings),),
        doc="\n\n".join(filter(None, [summary, "\n".join(notes)])),
        tag="read" if tool.annotations and tool.annotations.read_only_hint else "write",
    )


def _spellings(keys: Sequence[str]) -> dict[str, str]:
    """Map each key of a schema to a parameter's name.

    `max-results` is `max_results` and `from` is `from_`. A usable name never changes.
    """
    spellings: dict[str, str] = {}
    for key in keys:
        text = unicodedata.normalize("NFKC", key)
        text = "".join(c if f"_{c}".isidentifier() else "_" for c in text)
        text = re.sub(r"^__+", "_", text if text.isidentifier() else f"_{text}")
        text = f"{text}_" if keyword.iskeyword(text) else text
        spellings[key] = key if text == key else _unused(text, [*keys, *spellings.values()])
    return spellings


def _unused(name: str, taken: Sequence[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _types(schema: object, root: Mapping[str, Any], depth: int = 0) -> list[str]:
    """The members of the union that `schema` allows, as Python. The server does the checking."""
    if not isinstance(schema, dict) or depth > 4:
        return ["Any"]
    if isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return _types(target if reference.startswith("#") else None, root, depth + 1)
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values and len(repr(values)) <= 400:
        shown = ", ".join(repr(value) for value in values if value is not None)
        return [f"Literal[{shown}]"] * bool(shown) + ["None"] * (None in values)
    kind = schema.get("type")
    choices = schema.get("anyOf") or schema.get("oneOf") or (schema.get("allOf") or [])[:1]
    if isinstance(kind, list):
        choices = [schema | {"type": one} for one in kind]
    if choices and not isinstance(kind, str):
        return [*dict.fromkeys(t for one in choices[:8] for t in _types(one, root, depth + 1))]
    if kind == "array":
        items = " | ".join(_types(schema.get("items"), root, depth + 1))
        return ["list" if items == "Any" else f"list[{items}]"]
    if kind == "object":
        # Its keys are told, as the model has no other way to learn them.
        needed = schema.get("required") or ()
        keys = []
        for key, about in [*(schema.get("properties") or {}).items()][:20]:
            text = " | ".join(_types(about, root, depth + 2))
            keys.append(f"{key!r}: {text if key in needed else f'NotRequired[{text}]'}")
        text = f"TypedDict[{{{', '.join(keys)}}}]"
        return [text if keys and len(text) <= 600 else "dict"]
    return [_TYPES.get(str(kind), "Any")]
