"""An agent as the command line makes it: from files, the environment and flags, in rising order."""

import os
import sys
import tomllib
import typing
from pathlib import Path
from typing import Any

import attrs

from addenda.context._home import config_folder
from addenda.context._text import read_text
from addenda.errors import ConfigError
from addenda.frontends import _project
from addenda.frontends._settings import Settings
from addenda.frontends._terminal import inert
from addenda.loop import Agent, PermissionRequest, _extensions
from addenda.loop._permissions import Approval
from addenda.tools._mcp import parse_servers
from addenda.tools._types import Checker

_TYPES = {field.name: typing.get_args(field.type)[0] for field in attrs.fields(Settings)}
_LISTS = [name for name, kind in _TYPES.items() if kind == list[Path] | None]
_ANSWERS: dict[str, Approval] = {"y": "allow_once", "a": "allow_always", "v": "reject_always"}


def make_agent(flags: Settings, workspace: Path, **keywords: Any) -> Agent:
    user, project = config_folder(), _project.Project.at(workspace)
    files = project.files if project.trusted else {}
    chosen: dict[str, Any] = {"isolation": "auto"}
    if (path := user / "config.toml").exists():
        chosen |= _from_toml(read_text(path, "settings"), path, user)
    if text := files.get(_project.SETTINGS):
        chosen |= _from_toml(text, project.root / _project.SETTINGS, project.root)
    chosen |= _from_environment()
    chosen |= attrs.asdict(flags, recurse=False, filter=lambda _, value: value is not None)

    extensions = _extensions.from_entry_points()
    if (path := user / "init.py").exists():
        extensions.append(_extensions.from_file(path))
    if text := files.get(_project.EXTENSION):
        extensions.append(_extensions.from_file(project.root / _project.EXTENSION, text))
    extensions += map(_extensions.from_file, chosen.pop("extension", ()))

    lists = [path] if (path := user / "mcp.json").exists() else []
    servers: dict[str, Any] = {}
    for path in [*lists, *chosen.pop("mcp_config", ())]:
        servers |= parse_servers(read_text(path, "list of MCP servers"), str(path))
    if text := files.get(_project.MCP_SERVERS):
        servers = parse_servers(text, _project.MCP_SERVERS) | servers

    strategy = chosen.pop("strategy", None)
    can_ask = sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()
    keywords = {"approve": ask_at_terminal if can_ask else None, **keywords}
    agent = Agent(
        workspace=workspace, extensions=extensions, mcp_servers=servers, **chosen | keywords
    )
    if strategy:
        from addenda.lab._cache import with_strategy

        agent.set_model(with_strategy(agent.model, strategy))
    if project.files and not files:
        agent.warn(f"{', '.join(project.files)} ignored until you read it and run `addenda trust`")
    return agent


def ask_at_terminal(request: PermissionRequest) -> Approval:
    question = f"\nAllow {request.action}?\n[y] once  [a] always  [n] no  [v] never, this session: "
    print(inert(question), end="", file=sys.stderr, flush=True)
    # Not input(): a thread left inside it would hold stdin's lock when Python exits.
    typed = os.read(0, 1024).decode(errors="replace").strip().lower()
    return _ANSWERS.get({"yes": "y", "always": "a", "never": "v"}.get(typed, typed), "reject_once")


def _from_toml(text: str, path: Path, base: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    found = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in _TYPES:
            raise ConfigError(
                f"{path} has {key!r:.60}, which is no setting; see addenda run --help"
            )
        value = _checked(
            name, [value] if name in _LISTS and isinstance(value, str) else value, path
        )
        found[name] = [base / item.expanduser() for item in value] if name in _LISTS else value
    return found


def _from_environment() -> dict[str, Any]:
    found = {}
    for name in _TYPES:
        if text := os.environ.get(variable := f"ADDENDA_{name.upper()}"):
            value = list(filter(None, text.split(os.pathsep))) if name in _LISTS else text
            found[name] = _checked(name, value, variable)
    return found


def _checked(name: str, value: object, source: object) -> Any:
    try:
        return Checker(_TYPES[name]).check(value, name)
    except TypeError as error:
        raise ConfigError(f"{source}: {error}") from None
