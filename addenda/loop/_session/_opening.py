"""Opening what a session is made of, from an agent's options: its walls, journal and servers."""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from attrs import frozen

from addenda import __version__
from addenda._util.extras import require
from addenda._util.files import opened_folder, read_beneath, several
from addenda._util.log import ignoring
from addenda._util.secrets import Secrets
from addenda._util.text import read_settings
from addenda.context._messages import Route
from addenda.context._window import choose_vocabulary
from addenda.errors import ConfigError
from addenda.events import Routed, SessionStarted
from addenda.journal._format import JOURNAL
from addenda.journal._log import Log
from addenda.journal._sessions import StoredSession, new_session_id, open_store
from addenda.loop._advice import Advice
from addenda.loop._options import AgentKeywords, store_url
from addenda.models._presets import PRESETS, configured_headers, parse_headers
from addenda.models._protocol import Model
from addenda.sandbox._host._backends import Backend
from addenda.sandbox._host._writes import Ledgers
from addenda.sandbox._options import make_backend
from addenda.sandbox._secrets._masks import Masks
from addenda.tools._mcp._config import parse_servers
from addenda.tools._mcp._servers import McpServers
from addenda.tools._permissions import Permissions


@frozen
class Parent:
    """What a child agent's session shares with that of its parent."""

    id: str
    backend: Backend
    advice: Advice
    permissions: Permissions
    other_model: Callable[[str], Model]
    secrets: Masks
    ledgers: Ledgers | None  # unless the child works in a copy
    route: Route | None  # if the child has the same model, and so need not find it out again


def open_backend(options: AgentKeywords, skills: Sequence[Path]) -> Backend:
    """Make the cells' back end. Cells may read the skills, and under `approve_writes` not write."""
    walls = options.copy()
    walls["read_only"] = options["read_only"] or options["approve_writes"]
    walls["allow_read"] = [*several(options["allow_read"]), *skills]
    return make_backend(options["workspace"], walls, options["home"])


def first_event(
    session_id: str,
    workspace: Path | str | None,
    *,
    handed_off_by: str | None = None,
    spawned_by: str | None = None,
) -> SessionStarted:
    """The event with which a new journal starts."""
    root = str(workspace) if workspace else None
    return SessionStarted(JOURNAL.version, session_id, __version__, root, handed_off_by, spawned_by)


def open_log(
    options: AgentKeywords, backend: Backend, parent: Parent | None, closing: contextlib.ExitStack
) -> Log:
    """Become the writer of the session that the options name, and start it if it is new."""
    session_id = new_session_id() if options["session_id"] is None else options["session_id"]
    store = open_store(options["home"], store_url(options), options["owner"])
    log = Log(
        StoredSession.named(session_id, store).latest(), choose_vocabulary(), backend.warnings
    )
    closing.callback(log.close)
    if store.is_remote and not parent:
        _keep_to_one_workspace(log, backend.access.workspace)
    if log.is_new:
        log.record(
            first_event(
                session_id, backend.access.workspace, spawned_by=parent.id if parent else None
            )
        )
        log.flush()  # so that it can be read as soon as it exists
    if log.is_new and parent:
        log.stored.mark_as_child_of(parent.id)
        if parent.route:
            log.record(Routed(parent.route))
    return log


def _keep_to_one_workspace(log: Log, root: Path | None) -> None:
    """Refuse a workspace that is not the session's. A session that has none yet takes this one.

    On another machine the same path may be another folder, so a workspace is given an id.
    """
    here = f"{root} ({_id_of_workspace(root)})" if root else "none"
    for session in (log.id, *log.stored.former_ids()):
        if stated := log.store.attachment(session, "workspace-id.1"):
            if (its_own := os.fsdecode(stated.read())) != here and log.transcript.frozen:
                raise ConfigError(
                    f"the workspace of the session {log.id} is {its_own}, and this one is {here}; "
                    "mount that one at the same path, or fork the session to go on elsewhere"
                )
            if its_own == here:
                return
    log.store.attach(log.id, "workspace-id.1", io.BytesIO(os.fsencode(here)))


def _id_of_workspace(root: Path) -> str:
    """Read a workspace's id, or give it one. Its folder is guarded against cells."""
    new = {"workspace-id": new_session_id(), ".gitignore": "/workspace-id\n/.gitignore\n"}
    with ignoring(OSError):
        (root / ".addenda").mkdir(exist_ok=True)
        with opened_folder(str(root), ".addenda") as folder:
            for name, text in new.items():
                with open(
                    name, "x", opener=functools.partial(os.open, mode=0o644, dir_fd=folder)
                ) as file:
                    file.write(text)
    return (read_beneath(root, ".addenda/workspace-id", 100) or "with no id").strip()


def open_servers(options: AgentKeywords, root: Path | None) -> McpServers | None:
    """The MCP servers that the options name, if any. None is started yet."""
    if not (given := options["mcp_servers"]):
        return None
    if isinstance(given, str | os.PathLike):
        servers = parse_servers(
            read_settings(Path(given), "list of MCP servers"), os.fspath(given), root
        )
    else:
        servers = parse_servers(given, "mcp_servers", root)
    return McpServers(servers, root, options["home"])


def find_secrets(options: AgentKeywords) -> Secrets:
    """The host's own keys, which a tool's arguments or result could carry into the journal."""
    settings: dict[str, str] = {}
    for kind in PRESETS:
        with ignoring(ConfigError):  # it is reported when that kind is used
            settings |= configured_headers(kind)
    settings |= parse_headers(options["headers"]) | {"command": options["key_command"] or ""}
    with ignoring(ValueError):
        url = store_url(options) or os.environ.get("ADDENDA_STORE", "")
        settings |= {"store": url, "store_password": unquote(urlsplit(url).password or "")}
    return Secrets.around(settings | {"api_key": options["api_key"] or ""})


def start_tracing(options: AgentKeywords, log: Log, secrets: Secrets) -> None:
    """Have the session's events become OpenTelemetry spans, if the options ask for that."""
    if options["tracing"] != "off":
        require("otel", "tracing")
        from addenda.loop._tracing import Tracing

        log.subscribe(Tracing(log, secrets if options["tracing"] == "content" else None).add)
