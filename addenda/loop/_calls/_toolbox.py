"""An agent's tools. Each call is advised, checked, authorised, made and recorded, in turn."""

import contextvars
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from addenda import events as ev
from addenda._util.aio import in_thread
from addenda._util.log import ignoring
from addenda._util.secrets import Secrets
from addenda.context._data._parcels import Parcel, pack
from addenda.context._data._plain import Data, to_rich
from addenda.context._messages import Place
from addenda.errors import ConfigError, JournalError, StateError
from addenda.events import CallDeferred, PermissionDecided, PromptFrozen
from addenda.journal._log import Log
from addenda.loop._advice import Advice
from addenda.loop._calls._recorder import CallRecorder, Failure
from addenda.loop._limits import Current
from addenda.renderers._literals import literal, render_arguments
from addenda.sandbox._host._bridge import cell_folder, off_the_clock, result_of
from addenda.sandbox._host._writes import WriteQuestion
from addenda.sandbox._protocol import EndCell, describe_exception
from addenda.sandbox._repl import Repl
from addenda.tools._mcp._servers import McpServers
from addenda.tools._op import Op
from addenda.tools._permissions import (
    CheckedCall,
    Defer,
    PermissionRequest,
    Permissions,
    Reject,
    ToolCall,
    Verdict,
)
from addenda.tools._table import OpTable, announcements, invoke, render_tools
from addenda.workspace._workspace import Workspace

# The call that is under way, as it was before any advice.
_ASKED = contextvars.ContextVar[ToolCall]("asked")
# While a call that waited is being made: what the user approved, until that has been used.
_APPROVED = contextvars.ContextVar[list[str] | None]("approved", default=None)

_MOST_HELD_BACK = 10  # calls, after which a cell that will not stop is interrupted
_BARE_EXCEPT = re.compile(r"^\s*except\s*:", re.MULTILINE)
_WAITS = "it waits for the user's decision"
_IF_NOBODY_TO_ASK = "run with --yolo, or give the agent an approve= callback"


class Toolbox:
    """The table of all that cells can call, and the one way in which a call is made."""

    def __init__(
        self,
        repl: Repl,
        log: Log,
        advice: Advice,
        current: Current,
        permissions: Permissions,
        secrets: Secrets,
        *,
        workspace: Workspace | None,
        read_only: bool,
        is_child: bool,
    ) -> None:
        self._repl = repl
        self._log = log
        self._advice = advice
        self._current = current
        self._permissions = permissions
        self._calls = CallRecorder(log, secrets, repl.secrets)
        self._workspace = workspace
        self._read_only = read_only
        self._is_child = is_child
        self._built_in: set[str] = set()
        self._servers: McpServers | None = None
        self._of_servers: OpTable | None = None  # once they are connected
        self._in_worker: OpTable | None = None
        self._announced: tuple[OpTable, PromptFrozen, dict[str, str | None]] | None = None
        self._set_table(OpTable())

    def add(self, sources: Iterable[object], *, built_in: bool = False) -> OpTable:
        """Add tools, and return those that were added: a read-only agent takes only safe reads."""
        added = OpTable(sources)
        added = added.safe_reads() if self._read_only else added
        for op in added:
            if op.name in self.table and (built_in or op.python_name in self._built_in):
                advice = "rename yours, or pass builtins=False"
                raise ConfigError(f"{op.python_name} is a built-in tool; {advice}")
        table = OpTable([self.table, added])
        if built_in:
            self._built_in |= {op.python_name for op in added}
        self._set_table(table)
        return added

    def replace(self, op: Op) -> None:
        self._set_table(OpTable(op if old.name == op.name else old for old in self.table))

    def remove(self, ops: OpTable) -> None:
        self._set_table(OpTable(op for op in self.table if op.name not in ops))

    def add_servers(self, servers: McpServers) -> None:
        """Add MCP servers. They are slow to start, so their tools come with the next `connect`."""
        self._servers = servers

    @property
    def instructions(self) -> dict[str, str]:
        """The instructions that came with the MCP servers' tools, by title."""
        return self._servers.instructions if self._servers else {}

    def save(self) -> Callable[[], None]:
        """Return a function that puts the table back as it is now."""
        table, built_in = self.table, set(self._built_in)

        def restore() -> None:
            self._built_in = built_in
            self._set_table(table)

        return restore

    async def connect(self) -> None:
        """Give cells the table as it is now. Tools change between steps, like the dict."""
        servers, old = self._servers, self._of_servers
        if servers and (news := await (servers.connect() if old is None else servers.changed())):
            ops, problems = news
            self.remove(old or OpTable())
            taken = [op for op in ops if op.name in self.table]
            self._of_servers = self.add(op for op in ops if op not in taken)
            for problem in (
                *problems,
                *(f"the MCP tool {op.name}'s name is taken" for op in taken),
            ):
                self._log.warn(problem)
        if (table := self.table) is not self._in_worker:
            self._in_worker = table
            calls = {op.python_name: functools.partial(self.call, op.name) for op in table}
            self._repl.set_tools(calls, {op.python_name: op.stub() for op in table})

    def _set_table(self, table: OpTable) -> None:
        """Take a new table, and sort its tools' names, as cells write them."""
        self.table = table
        self.names = {op.python_name for op in table}
        self.built_in = self.names & self._built_in
        self.given = [op.python_name for op in table if op.python_name not in self._built_in]

    @property
    def guarded(self) -> list[str]:
        """The tools whose calls the user is asked about."""
        names = (op.python_name for op in self.table if self._needs_permission(op))
        return [name for name in names if not self._is_agreed_ahead(name)]

    @property
    def can_ask(self) -> bool:
        return not self._permissions.nobody_to_ask

    @property
    def asks_at_walls(self) -> bool:
        """Whether there is a user who can let a cell reach one more host or path."""
        return self._permissions.user is not None and self._repl.backend.confined

    def _is_agreed_ahead(self, key: str) -> bool:
        workspace = self._workspace if key == "shell" and key in self._built_in else None
        return workspace is not None and workspace.runs_commands_unasked

    def _needs_permission(self, op: Op) -> bool:
        workspace = self._workspace if op.python_name in self._built_in else None
        return op.tag != "read" and not (
            workspace and workspace.needs_no_permission(op.python_name)
        )

    def render(self) -> str:
        return render_tools(self.table, self._built_in)

    def announcements(self, frozen: PromptFrozen) -> dict[str, str | None]:
        """The value of `session["tools"]`, cached until the table or the prompt changes."""
        last = self._announced
        if not last or last[0] is not self.table or last[1] is not frozen:
            changed = announcements(self.table, frozen.tools, frozen.system.instructions)
            last = self._announced = self.table, frozen, changed
        return last[2]

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name in self._built_in and not (self._workspace and self._workspace.has_tool(name)):
            # Their arguments go to a prompt or to the user, except for a child's variables.
            args = tuple(self._repl.secrets.hide_in(list(args)))
            kwargs = {
                k: v if k == "variables" else self._repl.secrets.hide_in(v)
                for k, v in kwargs.items()
            }
        call, ran = ToolCall(self.table[name], args, kwargs), False
        workspace = self._workspace_of(call)
        reads = workspace is not None and workspace.reads(call.name)
        recorded = self._calls.start(
            self._place,
            call.name,
            args,
            kwargs,
            reads_workspace=reads,
            may_go_unstored=reads and call.op.tag == "read" and bool(self._current.cell.get()),
        )

        async def make(advised: ToolCall) -> Any:
            nonlocal ran
            ready = await self._checked_and_allowed(advised, recorded.number)
            ran = True
            return await invoke(ready)

        outer = _ASKED.set(call)
        try:
            result = await self._advice.around("call_tool", make)(call)
            result = to_rich(result, result_of(call.name))
        except EndCell:
            self._calls.ended_cell(recorded, ran=ran)
            raise
        except BaseException as error:
            kind, bases, arguments = describe_exception(error)
            failure = Failure(f"{type(error).__name__}: {error}", (kind, *bases), arguments)
            with ignoring(JournalError):  # an abandoned call may end after its session
                self._calls.failed(recorded, failure, ran=ran)
            raise
        finally:
            _ASKED.reset(outer)
        self._calls.returned(recorded, result, ran=ran)
        return result

    def end_cell(self) -> int:
        """Note that a cell has ended. Returns how many of its calls were not stored."""
        return self._calls.end_cell()

    def call_of(self, deferred: CallDeferred) -> ToolCall:
        """A waiting call, as its cell wrote it."""
        if deferred.name not in self.table:
            raise ConfigError(f"the call {deferred.id} needs the tool {deferred.name}")
        data = self._log.store.get(deferred.blob)
        match data and Parcel.from_bytes(data).open():
            case [list(args), dict(kwargs)]:
                return ToolCall(self.table[deferred.name], tuple(args), kwargs)
        raise StateError(
            f"the arguments of the call {deferred.id} are lost; it can only be refused"
        )

    async def call_approved(self, call: ToolCall, action: str) -> Any:
        """Make a call that waited. It is advised again, and must come out as what was shown."""
        outer = _APPROVED.set([action])
        try:
            return await self.call(call.op.name, *call.args, **call.kwargs)
        finally:
            _APPROVED.reset(outer)

    async def agree_to_write(self, question: WriteQuestion) -> bool:
        request = PermissionRequest(
            question.key, self._repl.secrets.hide(question.action), once="for this cell"
        )
        verdict = await self.request_permission(request, is_at_a_wall=True)
        if isinstance(verdict, Reject):  # the write can give only an error's number
            self._log.record(ev.MessageQueued(verdict.reason, "user"))
        return bool(verdict)

    async def request_permission(
        self, request: PermissionRequest, *, is_at_a_wall: bool = False
    ) -> Verdict:
        async def decide(advised: PermissionRequest) -> Verdict:
            if advised.call and self._is_agreed_ahead(advised.key):
                return True
            with self._repl.waiting_for_user():
                return await self._permissions.decide(advised, is_at_a_wall=is_at_a_wall)

        with off_the_clock():
            verdict = await self._advice.around("approve", decide)(request)
        if not isinstance(verdict, Defer):
            self._log.record(PermissionDecided(self._place, request.key, bool(verdict)))
        return verdict

    @property
    def _place(self) -> Place:
        return self._current.cell.get() or Place(self._log.transcript.turn)

    def _workspace_of(self, call: ToolCall) -> Workspace | None:
        """The workspace, if the tool is built in. A user's tool gets None, whatever its name."""
        return self._workspace if call.name in self._built_in else None

    async def _checked_and_allowed(self, call: ToolCall, number: int) -> Callable[[], Any]:
        # Checking may import pydantic, or take long, which would hold up the event loop.
        if not self._needs_permission(call.op) and not self._sends_out_a_secret(call):
            return await in_thread(functools.partial(call.op.bind, call.args, call.kwargs))
        await self._hold_back_a_retry(_ASKED.get(call))
        checked = await in_thread(functools.partial(CheckedCall.of, call))
        await self._require_permission(call, checked, number)
        await self._log.flushed()  # which is refused if another host has taken the session over
        return checked.make

    def _sends_out_a_secret(self, call: ToolCall) -> bool:
        """Whether a call would give one of the workspace's secrets to an MCP server."""
        masks = self._repl.secrets
        if not masks or call.op.name not in (self._of_servers or ()):
            return False
        return masks.hide(text := render_arguments(call.args, call.kwargs)) != text

    async def _hold_back_a_retry(self, call: ToolCall) -> None:
        """End the cell if it repeats a call that waits, since a user might approve both.

        A bare `except:` that raises again still runs, and takes the end for a failure. In any other
        cell only the same call is a retry, since threads may each have a call of their own.
        """
        turn, cell = self._current.turn, self._log.transcript.last_cell
        if not turn or not self._log.transcript.pending or not self._current.cell.get():
            return
        same = await in_thread(lambda: self._waiting_call_like(call))
        if same and same.action not in turn.deferred:
            turn.deferred.append(same.action)
        catches_all = isinstance(cell, ev.CellStarted) and _BARE_EXCEPT.search(cell.code)
        if same or (turn.deferred and catches_all):
            turn.held_back += 1
            if turn.held_back > _MOST_HELD_BACK:
                self._repl.interrupt()
            raise EndCell(_WAITS)

    def _waiting_call_like(self, call: ToolCall) -> CallDeferred | None:
        for deferred in list(self._log.transcript.pending.values()):
            if (deferred.name, deferred.folder) == (call.op.name, cell_folder()):
                with ignoring(StateError, TypeError, ValueError):
                    if _are_alike(_arguments_of(call), _arguments_of(self.call_of(deferred))):
                        return deferred
        return None

    async def _require_permission(
        self, given: ToolCall, call: CheckedCall, number: int | None
    ) -> None:
        # A built-in tool's defaults, such as `cwd="."`, would only be noise.
        shown = call.written if call.name in self._built_in else call.written_in_full
        action, as_given = (
            f"{call.name}({text}){self._where()}" for text in (shown, given.written)
        )
        if approved := _APPROVED.get():
            if approved.pop() not in (action, as_given):  # which is what older journals hold
                raise PermissionError(f"this is not the call that was approved: {action:.300}")
            return
        key, action, diff = call.name, self._repl.secrets.hide(action), None
        if self._sends_out_a_secret(given):
            key, action = f"{key} with a secret", f"{action}  # the server gets the secret itself"
        if call.name in ("write", "edit") and (workspace := self._workspace_of(call)):
            diff = await in_thread(lambda: workspace.preview(call.name, call.arguments))
        request = PermissionRequest(
            key, action, call, None if self._is_child else number, diff=diff
        )
        match verdict := await self.request_permission(request):
            case Defer() if number is None:  # its input, environment and pipes cannot be stored
                raise PermissionError(
                    "this needs permission, which only shell(command) can wait for"
                )
            case Defer():
                await self._defer(request, _ASKED.get(given))
            case Reject() | False:
                raise self._permissions.refusal(call.name, verdict, _IF_NOBODY_TO_ASK)

    async def _defer(self, request: PermissionRequest, call: ToolCall) -> NoReturn:
        """Store the call, and end its cell."""
        turn, place = self._current.turn, self._current.cell.get()
        try:
            if not turn or not place or self._is_child:
                raise StateError("only a cell's call can, and not a child's")
            blob = await in_thread(lambda: self._calls.keep_arguments(call.args, call.kwargs))
        except StateError as error:
            self._log.warn(why := f"{call.name} was refused, since it cannot wait: {error}")
            raise PermissionError(why) from None
        name, action, root = call.op.name, request.action, self._repl.backend.access.workspace
        where = str(root) if root else None, cell_folder()
        self._log.record(CallDeferred(request.id, place, name, action, blob, *where))
        turn.deferred.append(action)
        raise EndCell(_WAITS)

    async def approve_command(self, command: str) -> None:
        """Allow or refuse a program of `subprocess` or `start`, as if it were a call of `shell`."""
        if "shell" not in self._built_in:
            raise PermissionError("programs need the built-in shell, which this session lacks")
        call, approved = ToolCall(self.table["shell"], (command,)), False

        async def approve(advised: ToolCall) -> Data:
            nonlocal approved
            if advised.arguments.get("command") == command:
                await self._require_permission(advised, CheckedCall.of(advised), None)
                approved = True
            return {"exit_code": None, "stdout": "", "stderr": ""}

        await self._advice.around("call_tool", approve)(call)
        if not approved:
            raise PermissionError("an extension handles this command itself; give it to shell")

    def _where(self) -> str:
        """A comment that names the cell's folder, for whoever approves a path or a command."""
        folder, root = cell_folder(), self._repl.backend.access.workspace
        return f"  # in {literal(folder)}" if folder and root and folder != str(root) else ""


def _arguments_of(call: ToolCall) -> Data:
    """A call's arguments as its tool would get them, so that their spelling does not count."""
    with ignoring(TypeError, ValueError):  # advice may yet make them fit
        call = CheckedCall.of(call)
    return dict(sorted(call.arguments.items()))


def _are_alike(one: Data, other: Data) -> bool:
    with ignoring(TypeError, ValueError):  # frames and arrays have no plain `==`
        if one == other:
            return True
    return pack(one, "the call").as_bytes() == pack(other, "the call").as_bytes()
