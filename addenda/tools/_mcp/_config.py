"""Parsing the `mcpServers` JSON, which other clients read too.

No error message quotes a value, since any value may be a key.
"""

import base64
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from attrs import field, frozen

from addenda._util.options import HEADER_NAME
from addenda._util.secrets import Secrets
from addenda.errors import ConfigError

CALL_SECONDS = 120.0
CONNECT_SECONDS = 30.0

_HTTP_TYPES = ("http", "streamable-http", "streamable_http", "streamableHttp", "sse")
_VARIABLE = re.compile(r"\$\{(?:env:)?((?:input:[\w-]+)|[A-Za-z_]\w*)(?::-([^}]*))?\}")
_URL_KEYS = ("serverUrl", "httpUrl")  # other clients' names for `url`
_OAUTH_KEYS = ("clientId", "clientSecret", "clientMetadataUrl", "redirectUri")
_HEADER_VALUE = re.compile(r"[\t -~]*")


@frozen
class OAuthClient:
    """How addenda is known to a server's login, where it is not to register itself."""

    client_id: str | None = None
    secret: str | None = field(default=None, repr=False)
    metadata_url: str | None = None
    redirect_uri: str | None = None


@frozen(kw_only=True)
class ServerConfig:
    """The settings of one MCP server, which has either a `command` or a `url`.

    Any of the text may hold a key, so none of it is in the repr.
    """

    command: str | None = field(default=None, repr=False)
    args: tuple[str, ...] = field(default=(), repr=False)
    env: Mapping[str, str] = field(factory=dict, repr=False)
    cwd: str | None = field(default=None, repr=False)
    url: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(factory=dict, repr=False)
    oauth: OAuthClient = OAuthClient()
    timeout: float = CALL_SECONDS
    connect_timeout: float = CONNECT_SECONDS
    disabled: bool = False
    is_sse: bool = False  # the older transport
    problem: str | None = None  # why it is passed over
    expanded: tuple[str, ...] = field(default=(), repr=False)  # what each `${VAR}` gave

    def redact(self, text: str) -> str:
        """Hide this server's secrets in `text`.

        A server or a library may repeat what it was given.
        """
        return Secrets(self._secrets()).hide(text)

    def _secrets(self) -> Iterator[str]:
        for value in (*self.env.values(), *self.headers.values(), *self.expanded):
            yield from (value, *value.splitlines())
        yield self.oauth.secret or ""
        for value in self.headers.values():
            yield value.partition(" ")[2]  # the token without its "Bearer"
        url = urlsplit(self.url or "")
        user, password = url.username or "", url.password or ""
        for part in (user, password, *(p.split("=", 1)[-1] for p in url.query.split("&"))):
            yield from (part, unquote(part))
        if user or password:
            yield base64.b64encode(unquote(f"{user}:{password}").encode(errors="replace")).decode()


def parse_servers(
    config: Mapping[str, Any] | str, source: str, workspace: Path | None = None
) -> dict[str, ServerConfig]:
    """Parse the servers in a mapping or in JSON text, with or without the outer "mcpServers".

    `source` names the config in errors. Disabled servers are kept, so that one source can switch
    off another's. Text comes from a file that other clients may read too, so an entry of it that we
    cannot use does not raise: it is disabled, and its `problem` says why.
    """
    servers: object = config
    if isinstance(config, str):
        try:
            servers = _read_json(config)
        except (ValueError, RecursionError) as error:
            why = re.sub(r"^<string>:(\d+)", r"line \1:", str(error))
            raise ConfigError(f"{source} is not valid JSON: {why}") from None
    if isinstance(servers, Mapping):
        vs_codes = servers.get("servers")  # unless it is itself a server, of that name
        is_list = isinstance(vs_codes, Mapping) and not vs_codes.keys() & {"command", "url"}
        servers = servers.get("mcpServers", vs_codes if is_list else servers)
    if not isinstance(servers, Mapping):
        raise ConfigError(f"{source} must map the names of MCP servers to their settings")
    parsed, folder = {}, Path(workspace or ".").absolute()
    known = {"workspaceFolder": str(folder), "workspaceFolderBasename": folder.name}
    known["userHome"] = os.path.expanduser("~")
    for name, entry in servers.items():
        try:
            if not isinstance(name, str) or not name.strip() or not name.isprintable():
                raise ConfigError("its name must be one line of text")
            parsed[name] = entry if isinstance(entry, ServerConfig) else _parse(entry, known)
        except ConfigError as error:
            problem = f"{source}: MCP server {name!r:.80}: {error}"
            if not isinstance(config, str):
                raise ConfigError(problem) from None
            parsed[name] = ServerConfig(disabled=True, problem=f"{problem}; it was left out")
    return parsed


def _read_json(text: str) -> object:
    """Parse JSON that may have comments and trailing commas, as VS Code allows."""
    try:
        return json.loads(text)
    except ValueError:
        import json5  # hundreds of times slower, and some clients' files have megabytes

        return json5.loads(text)


def _parse(entry: object, known: Mapping[str, str]) -> ServerConfig:
    """Check one server's entry, and expand each `${VAR}` from the environment or from `known`.

    Unknown keys pass, since the same file often serves other clients.
    """
    if not isinstance(entry, Mapping):
        raise ConfigError("its settings must be an object")
    given = {"url" if k in _URL_KEYS else k: v for k, v in entry.items() if v is not None}
    if not isinstance(given.get("disabled", False), bool):
        raise ConfigError("disabled must be true or false")
    if given.get("disabled"):  # unread, as its variables may well be unset
        return ServerConfig(disabled=True)
    if ("command" in given) == ("url" in given):
        raise ConfigError("it needs either a command or a url")
    way, types = ("command", ("stdio",)) if "command" in given else ("url", _HTTP_TYPES)
    if given.get("type", types[0]) not in types:
        raise ConfigError(f'with a {way}, type must be "{types[0]}"')
    expanded: list[str] = []

    def text(value: object, what: str) -> str:
        def fill(match: re.Match[str]) -> str:
            name, default = match.groups()
            if name in known and name not in os.environ:
                return known[name]
            if found := os.environ.get(name):
                expanded.append(found)
            elif found is None and default is None:
                raise ConfigError(f"{what} needs the variable {name}, which is not set")
            return found or default or ""

        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(value, str) or "\0" in value:
            raise ConfigError(f"{what} must be a string")
        return _VARIABLE.sub(fill, value)

    def table(key: str) -> dict[str, str]:
        pairs = given.get(key, {})
        if not isinstance(pairs, Mapping) or not all(isinstance(name, str) for name in pairs):
            raise ConfigError(f"{key} must be an object of strings")
        return {
            name: str(value) if type(value) in (int, float) else text(value, f"{key}[{name!r:.40}]")
            for name, value in pairs.items()
        }

    settings: dict[str, Any] = {way: text(given[way], way)}
    if way == "command":
        if not settings["command"].strip():
            raise ConfigError("command is empty")
        if not isinstance(args := given.get("args", ()), list | tuple):
            raise ConfigError("args must be a list of strings")
        settings["args"] = tuple(text(arg, f"args[{at}]") for at, arg in enumerate(args))
        settings["env"] = table("env")
        settings["cwd"] = text(given["cwd"], "cwd") if "cwd" in given else None
    else:
        if not _is_web_address(settings["url"]):
            raise ConfigError("url must be an http:// or https:// address")
        settings["headers"] = {name: value.strip() for name, value in table("headers").items()}
        for name, value in settings["headers"].items():
            if not HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
                raise ConfigError("a header has a character that HTTP does not allow")
        if isinstance(oauth := given.get("oauth"), Mapping):
            texts = [
                text(oauth[key], f"oauth.{key}") if key in oauth else None for key in _OAUTH_KEYS
            ]
            if (port := oauth.get("callbackPort")) and not texts[-1]:
                texts[-1] = f"http://localhost:{port}/callback"
            settings["oauth"] = OAuthClient(*texts)
    for key in ("timeout", "connect_timeout"):
        if key in given:
            if type(given[key]) not in (int, float) or not 0 < given[key] < sys.float_info.max:
                raise ConfigError(f"{key} must be a number of seconds above 0")
            settings[key] = float(given[key])
    return ServerConfig(**settings, is_sse=given.get("type") == "sse", expanded=tuple(expanded))


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
