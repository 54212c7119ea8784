"""An agent's parts, and putting them together."""

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from attrs import frozen

from addenda import __version__
from addenda._util.aio import in_thread
from addenda._util.extras import require
from addenda._util.files import PathLike, several
from addenda._util.log import ignoring
from addenda._util.secrets import Secrets
from addenda._util.text import read_text
from addenda.context._messages import Place
from addenda.context._window import choose_vocabulary
from addenda.errors import ConfigError
from addenda.events import FilesFound, SessionStarted
from addenda.journal._folder import SessionFolder, new_session_id
from addenda.journal._lines import JOURNAL
from addenda.journal._log import Log
from addenda.loop._advice import Advice
from addenda.loop._calls._built_ins import Guide, Terms, ask_tool, finish_tool
from addenda.loop._calls._decisions import Decisions, Grants
from addenda.loop._calls._permissions import Permissions
from addenda.loop._calls._toolbox import CallRecorder, Toolbox
from addenda.loop._coaching import Coach
from addenda.loop._goals import Goals
from addenda.loop._limits import Current, Limits
from addenda.loop._options import AgentKeywords
from addenda.loop._requests import Requester, Routing
from addenda.loop._session._history import Earlier, read_history, tell_history
from addenda.loop._session._state import SessionDict
from addenda.loop._skills import Skills, skill_folders
from addenda.loop._window._folding import Folds
from addenda.loop._window._mending import Mender
from addenda.loop._window._window import Window
from addenda.models._presets import PRESETS, configured_headers, parse_headers
from addenda.models._protocol import Model
from addenda.renderers._instructions import STYLE
from addenda.sandbox._host._backends import Backend
from addenda.sandbox._options import make_backend, make_repl
from addenda.sandbox._repl import Repl
from addenda.tools._mcp._config import ServerConfig, parse_servers
from addenda.tools._mcp._servers import McpServers
from addenda.tools._table import OpTable
from addenda.workspace._record import FileHistory
from addenda.workspace._workspace import Workspace


@frozen(kw_only=True)
class Parts:
    """The parts that last as long as the agent. Each got those that it needs when it was made."""

    options: AgentKeywords
    log: Log
    repl: Repl
    workspace: Workspace | None
    advice: Advice
    current: Current
    routing: Routing
    requester: Requester
    calls: CallRecorder
    toolbox: Toolbox
    grants: Grants
    goals: Goals
    state: SessionDict
    folds: Folds
    window: Window
    mender: Mender
    coach: Coach
    decisions: Decisions
    files: FileHistory
    permissions: Permissions
    other_model: Callable[[str], Model]  # by its name, if the user has allowed it
    terms: Terms
    history: list[Earlier]  # that the session is to start from, until it has been told

    async def prepare(self) -> None:
        """Read all that may have changed outside the cells, for the next message to state.

        That is the inbox, the chosen model, the instructions and the host's part of the dict.
        """

        async def own_instructions() -> dict[str, str]:
            own = {"instructions": self.options["instructions"] or ""}
            return {"style": STYLE, **self.toolbox.instructions, **own, **self.terms.instructions}

        self.state.watch_git()
        self.log.read_inbox()
        await self.routing.apply_choice(self.requester.describe)
        await self.toolbox.connect()
        instructions = await self.advice.around("system_prompt", own_instructions)()
        if not all(isinstance(text, str | None) for text in instructions.values()):
            raise ConfigError("system_prompt advice must return a dict of named texts")
        await self.state.refresh(instructions)
        history, self.history[:] = list(self.history), []
        tell_history(history, self.log, self.state)

    async def look_at_files(self) -> None:
        """Between turns, before all else: finish an undo, and record what the user has changed."""

        def look() -> None:
            if self.log.transcript.unfinished_undo:  # a crash or a full disk interrupted it
                self.finish_undo()
                self.state.follow_undo()
            self.files.before_turn(Place(self.log.transcript.turn + 1))

        if self.workspace or self.log.transcript.unfinished_undo:
            await in_thread(look)

    def finish_undo(self) -> dict[str, str]:
        """Put back the variables and files of the journal's undo. Gives the paths that failed."""
        if not (undone := self.log.transcript.unfinished_undo):
            return {}
        saved = self.log.folder.saved_variables(undone.step).newest_line()
        self.log.variables.go_on_from(saved, undone.place)
        return self.files.finish_undo(undone.place, undone.files)


@frozen
class FromParent:
    """What a child shares with its parent. `seed` writes the first events of its journal."""

    id: str
    backend: Backend
    advice: Advice
    permissions: Permissions
    other_model: Callable[[str], Model]
    seed: Callable[[Log], None]


def assemble(
    model: str | Model | None,
    options: AgentKeywords,
    closing: contextlib.ExitStack,
    parent: FromParent | None = None,
) -> Parts:
    """Open or create the session. `closing` gets all that must be closed."""
    cells_options = options.copy()
    cells_options["read_only"] = options["read_only"] or options["approve_writes"]
    skills, history = skill_folders(options["skills"]), read_history(options["history"] or ())
    cells_options["allow_read"] = [*several(options["allow_read"]), *skills]
    backend = (
        parent.backend
        if parent
        else make_backend(options["workspace"], cells_options, options["home"])
    )
    own_tools = OpTable(options["tools"])
    log = _open_log(options, backend, closing, parent)
    if history and log.transcript.messages:
        raise ConfigError(f"the session {log.folder.id} has begun, so it cannot start from history")
    repl = make_repl(backend, options, log.variables)
    repl.is_child = parent is not None
    closing.callback(repl.close)
    workspace = _open_workspace(options, repl, closing)
    recorded = workspace if options["keep_workspace"] else None
    if workspace and not recorded and log.transcript.files:  # so that an undo knows of the gap
        log.record(FilesFound(str(workspace.root)))
    files = FileHistory(log, repl, recorded, read_only=options["read_only"])
    closing.callback(files.close)
    routing = Routing(model, options, log)
    closing.callback(routing.close)
    other_model = parent.other_model if parent else routing.other_model

    advice = parent.advice.for_a_child() if parent else Advice()
    current = Current(limits_of_a_call(options))
    requester = Requester(routing, log, advice, current, options["max_retries"])
    calls = CallRecorder(log, secrets := _secrets(options, workspace))
    if options["tracing"] != "off":
        require("otel", "tracing")
        from addenda.loop._tracing import Tracing

        spans = Tracing(log, secrets if options["tracing"] == "content" else None)
        log.subscribe(spans.add)
    permissions = (
        parent.permissions if parent else Permissions(options["approve"], options["yolo"], log.warn)
    )
    toolbox = Toolbox(
        repl,
        log,
        advice,
        current,
        permissions,
        calls,
        workspace=workspace,
        files=files,
        read_only=options["read_only"],
    )
    goals = Goals(log, workspace.shell if workspace and options["builtins"] else None)
    listed = Skills(
        skills, None if options["skills"] is None else backend.access.workspace, log.warn
    )
    coach = Coach(options["coaching"], log, toolbox)
    state = SessionDict(log, repl, workspace, toolbox, routing, options, listed, files, coach)
    folds = Folds(log, state, repl, current)
    window = Window(log, state, routing, requester, folds, options)

    finish = finish_tool(current, goals, options["output_type"])
    toolbox.add([goals, folds, Guide(toolbox), finish], built_in=True)
    if options["builtins"]:
        toolbox.add(
            [ask_tool(requester, other_model), *(workspace.tools() if workspace else ())],
            built_in=True,
        )
    toolbox.add(own_tools)
    if options["mcp_servers"]:
        root = backend.access.workspace
        servers = McpServers(_read_servers(options["mcp_servers"], root), root, options["home"])
        closing.callback(servers.close)
        toolbox.add_servers(servers)
    return Parts(
        options=options, log=log, repl=repl, workspace=workspace, advice=advice, current=current,
        routing=routing, requester=requester, calls=calls, toolbox=toolbox, goals=goals,
        state=state, folds=folds, window=window, grants=Grants(repl, log), history=history,
        decisions=Decisions(log, toolbox, repl, files), files=files, permissions=permissions,
        other_model=other_model, coach=coach,
        mender=Mender(log, state, requester, folds, window.images),
        terms=Terms(toolbox, current, goals, options["output_type"]),
    )  # fmt: skip


def limits_of_a_call(options: AgentKeywords) -> Limits:
    """What one call of `run`, `fold`, `run_cell` or `complete` may spend."""
    return Limits(cost=options["max_cost"], seconds=options["max_time"])


def _open_log(
    options: AgentKeywords,
    backend: Backend,
    closing: contextlib.ExitStack,
    parent: FromParent | None,
) -> Log:
    session_id = new_session_id() if options["session_id"] is None else options["session_id"]
    folder = SessionFolder.named(session_id, options["home"]).latest()
    log = Log(folder, choose_vocabulary(), backend.warnings)
    closing.callback(log.close)
    if log.is_new:
        root = str(backend.access.workspace) if backend.access.workspace else None
        log.record(
            SessionStarted(
                JOURNAL.version, session_id, __version__, root, None, parent.id if parent else None
            )
        )
    if parent:
        folder.mark_as_child_of(parent.id)
        parent.seed(log)
    return log


def _open_workspace(
    options: AgentKeywords, repl: Repl, closing: contextlib.ExitStack
) -> Workspace | None:
    if options["workspace"] is None:
        return None
    workspace = Workspace(
        repl,
        approved_writes=options["approve_writes"],
        unconfined_shell=options["unconfined_shell"],
    )
    closing.callback(workspace.close)
    return workspace


def _secrets(options: AgentKeywords, workspace: Workspace | None) -> Secrets:
    """The keys that a tool's arguments or result could carry into the journal."""
    settings = dict(workspace.env_settings() if workspace else {})
    for kind in PRESETS:
        with ignoring(ConfigError):  # which is said when that kind is used
            settings |= configured_headers(kind)
    settings |= parse_headers(options["headers"]) | {"command": options["key_command"] or ""}
    return Secrets.around(settings | {"api_key": options["api_key"] or ""})


def _read_servers(
    given: Mapping[str, Any] | PathLike, root: Path | None
) -> dict[str, ServerConfig]:
    if isinstance(given, str | os.PathLike):
        return parse_servers(read_text(Path(given), "list of MCP servers"), os.fspath(given), root)
    return parse_servers(given, "mcp_servers", root)
