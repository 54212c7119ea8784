"""An agent as the command line makes it: from files, the environment and flags, in rising order."""

import json
import os
import sys
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs

from addenda._util.home import Home, config_folder
from addenda._util.log import ignoring
from addenda._util.text import read_settings
from addenda.context._transcript import Transcript
from addenda.errors import AddendaError, ConfigError
from addenda.frontends._config.answers import KeptAnswers
from addenda.frontends._config.project import (
    EXTENSION,
    MCP_SERVERS,
    SETTINGS,
    Project,
    from_entry_points,
    from_file,
)
from addenda.frontends._config.settings import SETTING_TYPES, Settings
from addenda.frontends._terminal.approval import ask_at_terminal
from addenda.journal._sessions import StoredSession
from addenda.loop import Agent
from addenda.loop._insides import attend
from addenda.loop._options import Extension
from addenda.loop._skills import usual_skills
from addenda.renderers._dialects._dialects import state_of
from addenda.sandbox._access._access import Grant
from addenda.sandbox._access._interpreter import project_python
from addenda.sandbox._host._walled import backend_for
from addenda.tools._mcp._config import parse_servers
from addenda.tools._permissions import AskUser
from addenda.tools._types import Checker

_PATH_LISTS = [name for name, kind in SETTING_TYPES.items() if kind == list[Path] | None]
# The separator of each list's items in an environment variable. A host may hold a colon.
_LISTS = dict.fromkeys(_PATH_LISTS, os.pathsep) | {
    "allow_hosts": ",",
    "allow_models": ",",
    "publish": ",",
    "headers": "\n",
}
# These may hold one provider's key, so they do not follow a model of another kind.
_OF_ONE_KIND = ("headers", "key_command", "extra_body")


def make_agent(
    flags: Settings,
    workspace: Path,
    *,
    extensions: Iterable[Extension] = (),
    use_extensions: bool = True,
    mcp_servers: Mapping[str, Any] | None = None,
    user: AskUser | None = None,
    **keywords: Any,
) -> Agent:
    """Make an agent from the settings, extensions and MCP servers that are configured.

    `extensions` and `mcp_servers` add to the configured ones, and `keywords` overrule the settings.
    Questions go to `user`, or else to the terminal, unless `approve` is among the keywords.
    """
    project, chosen = Project.at(workspace), choose(flags, workspace)
    files = project.files if project.trusted else {}
    named, lists = chosen.pop("extension", ()), chosen.pop("mcp_config", ())
    strategy = chosen.pop("strategy", None)
    if not user and "approve" not in keywords and os.isatty(0) and os.isatty(2):
        user = ask_at_terminal
    chosen |= {"approve": user, "skills": [*chosen.get("skills", ()), *usual_skills(project.root)]}
    chosen.setdefault("approve_commands", False)
    answers = KeptAnswers(project.root, home := keywords.get("home"), _conditions(chosen))
    _add_kept_paths(chosen, answers)
    unfit_environment = _prefer_project_python(
        chosen, project.root, keywords.get("session_id"), home
    )
    chosen.setdefault("python", "auto")
    agent = Agent(
        workspace=workspace,
        extensions=[
            *(_found_extensions(project.root, files) if use_extensions else ()),
            *map(from_file, named),
            *extensions,
        ],
        mcp_servers=configured_servers(project, lists)
        | parse_servers(mcp_servers or {}, "mcp_servers", project.root),
        **chosen | keywords,
    )
    attend(agent, user, answers)
    if strategy:
        from addenda.lab._cache import with_strategy

        agent.set_model(with_strategy(agent.model, strategy))
    if unfit_environment:
        agent.warn(f"the workspace's .venv is not used: {unfit_environment}")
    if project.files and not files:
        agent.warn(f"{', '.join(project.files)} ignored until you read it and run `addenda trust`")
    return agent


def choose(flags: Settings, workspace: Path) -> dict[str, Any]:
    """The settings that are set anywhere, by name."""
    user, project = config_folder(), Project.at(workspace)
    chosen: dict[str, Any] = {"isolation": "kernel"}
    if (path := user / "config.toml").exists():
        chosen |= _from_toml(read_settings(path, "settings"), path, user)
    if text := project.trusted_settings(SETTINGS):
        theirs = _from_toml(text, project.root / SETTINGS, project.root)
        if theirs.get("isolation") == "none":
            raise ConfigError(
                f'{project.root / SETTINGS} may not set isolation = "none"; only you can, by '
                "--isolation, ADDENDA_ISOLATION or your own config.toml"
            )
        chosen = _overruled(chosen, theirs)
    given = attrs.asdict(flags, recurse=False, filter=lambda _, value: value is not None)
    return _overruled(_overruled(chosen, _from_environment()), given)


def _overruled(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    kinds = {each["model"].partition(":")[0] for each in (earlier, later) if "model" in each}
    dropped = _OF_ONE_KIND if len(kinds) > 1 else ()
    return {name: value for name, value in earlier.items() if name not in dropped} | later


def _conditions(chosen: dict[str, Any]) -> dict[str, str]:
    """The settings under which a kept answer would mean more than it did when it was given."""
    conditions = {"shell": "with the network open"} if chosen.get("allow_net") else {}
    if not backend_for(chosen["isolation"]).confined:
        conditions["shell"] = "with no walls"
    if chosen.get("read_only") or chosen.get("approve_writes"):
        conditions["--allow-write"] = "where the workspace is protected"
    return conditions


def _add_kept_paths(chosen: dict[str, Any], answers: KeptAnswers) -> None:
    """Add the paths that were allowed for good. A host is added at its first connection."""
    for grant in filter(None, map(Grant.of_flag, answers)):
        # If it has become a link since, it leads to something that was never allowed.
        is_as_it_was = os.path.exists(path := grant.target) and os.path.realpath(path) == path
        if grant.kind != "host" and is_as_it_was and grant.flag in answers:
            name = f"allow_{grant.kind}"
            chosen[name] = [*chosen.get(name, ()), Path(path)]


def _prefer_project_python(
    chosen: dict[str, Any], workspace: Path, session_id: str | None, home: Home
) -> str | None:
    """Choose the workspace's `.venv` for cells, unless a Python is named.

    Return the reason if it cannot be used. Its files are the model's or a stranger's, so it runs
    only where cells are real Python anyway.
    """
    if chosen.get("python", "auto") != "auto" or Path(sys.prefix) == workspace / ".venv":
        return None
    if backend_for(chosen["isolation"]).guarded:
        return None
    try:
        if (python := project_python(workspace)) and not _ran_in_another_python(session_id, home):
            chosen["python"] = python
    except (ConfigError, OSError) as error:
        return str(error)
    return None


def _ran_in_another_python(session_id: str | None, home: Home) -> bool:
    """Whether this is a stored session whose cells did not run in its workspace's `.venv`.

    It keeps its Python, which its saved variables may need.
    """
    if session_id is None or not (stored := StoredSession.named(session_id, home)).exists():
        return False
    with ignoring(AddendaError, LookupError, TypeError):  # opening it reports any damage
        transcript = Transcript.of(record.event for record in stored.latest().records())
        if transcript.frozen:
            state = state_of(transcript.prompt)
            own = f"{state['workspace']['root']}/.venv/bin/python"
            return bool(state["env"].get("interpreter") != own)
    return False


def _found_extensions(root: Path, files: Mapping[str, bytes]) -> list[Extension]:
    extensions = from_entry_points()
    if (path := config_folder() / "init.py").exists():
        extensions.append(from_file(path))
    if text := files.get(EXTENSION):
        extensions.append(from_file(root / EXTENSION, text))
    return extensions


def configured_servers(project: Project, lists: Iterable[Path]) -> dict[str, Any]:
    servers: dict[str, Any] = {}
    if text := project.trusted_settings(MCP_SERVERS):
        servers |= parse_servers(text, MCP_SERVERS, project.root)
    own = [path] if (path := config_folder() / "mcp.json").exists() else []
    for path in [*own, *lists]:
        if (text := read_settings(path, "list of MCP servers")).strip():
            servers |= parse_servers(text, str(path), project.root)
    return servers


def _from_toml(text: str, path: Path, base: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    found = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in SETTING_TYPES:
            raise ConfigError(
                f"{path} has {key!r:.60}, which is no setting; see addenda run --help"
            )
        if isinstance(value, dict) and name == "headers":
            value = [f"{header}: {text}" for header, text in value.items()]
        elif isinstance(value, dict) and name == "extra_body":
            value = json.dumps(value, default=str)
        value = _checked(
            name, [value] if name in _LISTS and isinstance(value, str | int) else value, path
        )
        found[name] = [base / item.expanduser() for item in value] if name in _PATH_LISTS else value
    return found


def _from_environment() -> dict[str, Any]:
    found = {}
    for name in SETTING_TYPES:
        if text := os.environ.get(variable := f"ADDENDA_{name.upper()}"):
            value = list(filter(None, text.split(_LISTS[name]))) if name in _LISTS else text
            found[name] = _checked(name, value, variable)
    return found


def _checked(name: str, value: object, source: object) -> Any:
    try:
        return Checker(SETTING_TYPES[name]).check(value, name)
    except TypeError as error:
        raise ConfigError(f"{source}: {error}") from None
