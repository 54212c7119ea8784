"""Putting an agent's parts together."""

import contextlib
import os
from pathlib import Path

from attrs import evolve

from addenda import __version__
from addenda._util.aio import in_thread
from addenda._util.files import private
from addenda._util.text import read_text
from addenda.context._api import choose_vocabulary
from addenda.errors import ConfigError, JournalError, StateError
from addenda.events import SessionStarted
from addenda.loop import _own_tools, _store
from addenda.loop._journal import Journal
from addenda.loop._log import Log
from addenda.loop._options import AgentOptions
from addenda.loop._records import JOURNAL
from addenda.loop._resume import resume_dict, resume_variables
from addenda.loop._routing import Routing
from addenda.loop._runtime import Runtime
from addenda.loop._snapshot import keep_workspace
from addenda.models._api import Model
from addenda.tools._api import McpServers, OpTable, parse_servers


def assemble(
    model: str | Model | None, options: AgentOptions, parts: contextlib.ExitStack
) -> Runtime:
    """`parts` gets all that must be closed."""
    sandbox = evolve(options.sandbox, read_only=True) if options.approve_writes else options.sandbox
    repl = sandbox.make_repl(options.workspace, options.home)
    tools, vocabulary, root = OpTable(options.tools), choose_vocabulary(), repl.access.workspace
    session_id = _store.new_session_id() if options.session_id is None else options.session_id
    path = _store.follow(_store.journal_path(session_id, options.home))
    log = Log(Journal(path), vocabulary)
    parts.callback(log.close)
    if log.is_new:
        log.record(
            SessionStarted(JOURNAL.version, session_id, __version__, str(root) if root else None)
        )
    repl.slots = [_open_slot(path.with_name(name), parts) for name in _store.SLOTS]
    parts.callback(repl.close)

    routing = Routing(model, options, log)
    parts.callback(routing.close)
    runtime = Runtime(options, log, repl, routing)
    _add_tools(runtime, tools, options, parts)
    if options.mcp_servers:
        _add_mcp_servers(runtime, options, parts)
    if log.transcript.frozen:
        _resume(runtime)
    elif root and options.keep_workspace:
        runtime.before_first_step.append(
            lambda: in_thread(lambda: keep_workspace(root, path.parent))
        )
    return runtime


def _open_slot(path: Path, parts: contextlib.ExitStack) -> int:
    try:
        parts.callback(os.close, fd := private(str(path), os.O_RDWR))
    except OSError as error:
        raise JournalError(f"cannot open {path}: {error.strerror}") from None
    return fd


def _resume(runtime: Runtime) -> None:
    async def variables() -> None:
        runtime.toolbox.connect()  # a variable may be a tool
        runtime.session.news = await resume_variables(runtime.session)

    try:
        resume_dict(runtime.session)
    except StateError as error:
        raise JournalError(f"{runtime.log.journal.path} is damaged: {error}") from None
    runtime.before_first_step.append(variables)


def _add_tools(
    runtime: Runtime, tools: OpTable, options: AgentOptions, parts: contextlib.ExitStack
) -> None:
    toolbox = runtime.toolbox
    toolbox.add(
        [
            runtime.goals,
            runtime.folder,
            _own_tools.Guide(runtime),
            _own_tools.finish_tool(runtime, options.output_type),
        ],
        built_in=True,
    )
    if options.builtins:
        toolbox.add([_own_tools.ask_tool(runtime)], built_in=True)
    if options.builtins and options.workspace is not None:
        close = _own_tools.add_workspace_tools(
            runtime,
            approve_writes=options.approve_writes,
            unconfined_shell=options.unconfined_shell,
        )
        parts.callback(close)
    if taken := [op.python_name for op in tools if op.name in toolbox.table]:
        raise ConfigError(f"{taken[0]} is a built-in tool; rename yours, or pass builtins=False")
    toolbox.add(tools)


def _add_mcp_servers(runtime: Runtime, options: AgentOptions, parts: contextlib.ExitStack) -> None:
    given = options.mcp_servers or {}
    if isinstance(given, str | os.PathLike):
        configured = parse_servers(read_text(Path(given), "list of MCP servers"), os.fspath(given))
    else:
        configured = parse_servers(given, "mcp_servers")
    servers = McpServers(configured, runtime.session.repl.access.workspace)
    parts.callback(servers.close)

    async def connect() -> None:
        ops, problems = await servers.connect()
        taken = [op for op in ops if op.name in runtime.toolbox.table]
        runtime.toolbox.add(op for op in ops if op not in taken)
        for problem in (*problems, *(f"the MCP tool {op.name}'s name is taken" for op in taken)):
            runtime.session.warn(problem)

    runtime.before_first_step.append(connect)
