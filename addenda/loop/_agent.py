"""`Agent`: one session, and the public way to drive and extend it."""

import contextlib
import functools
import inspect
import re
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from addenda._util.aio import in_thread
from addenda._util.blocking import Blocking
from addenda._util.files import read_beneath
from addenda.context._api import (
    DEFAULT_BUDGET,
    HOSTS_CALL,
    Data,
    Goal,
    GoalStatus,
    Route,
    Usage,
    check_room,
    copy_plain,
    make_note,
    not_blank,
    parse_spans,
    to_plain,
)
from addenda.errors import AddendaError, ConfigError, SessionBusyError
from addenda.events import Event, MessageQueued, Said
from addenda.loop._advice import AdviceStep
from addenda.loop._assembly import assemble
from addenda.loop._budget import Budget
from addenda.loop._cells import answer_open_cells, run_users_cell
from addenda.loop._extensions import Extension
from addenda.loop._log import Listener
from addenda.loop._options import AgentKeywords, read_options, spelled_out
from addenda.loop._permissions import PermissionRequest, ToolCall
from addenda.loop._recipes import DEFAULT_EXTENSIONS
from addenda.loop._turn import Turn, TurnLoop
from addenda.models._api import Model
from addenda.renderers._api import render_value
from addenda.sandbox._api import Cell
from addenda.tools._api import OpTable, invoke

T = TypeVar("T")
Command = Callable[[str], str | Awaitable[str | None] | None]


class Agent:
    """A model, a sandbox and a journal: one session. Close it, or use it in a `with`.

    `model` is "KIND:NAME" or a `Model`. Cells may read and write `workspace`, which is the current
    folder unless it is another or None. They call `tools`, and see `context` (a mapping, or a
    function that gives one) as keys of `session`. An existing `session_id` is resumed.
    The manual's page on the library has the other keywords.
    """

    def __init__(self, model: str | Model | None = None, **keywords: Unpack[AgentKeywords]) -> None:
        self._options = read_options(keywords)
        self._blocking = Blocking()
        with contextlib.ExitStack() as parts:
            self._runtime = assemble(model, self._options, parts)
            parts.callback(self._blocking.close)
            self._close = weakref.finalize(self, parts.pop_all().close)
        self._log, self._routing = self._runtime.log, self._runtime.routing
        self._commands: dict[str, Command] = {}
        self._running = threading.Lock()
        for setup in DEFAULT_EXTENSIONS:
            setup(weakref.proxy(self))  # so that an agent that is dropped unclosed is still freed
        self.extend(*self._options.extensions)

    vars(__init__)["__signature__"] = spelled_out(inspect.signature(__init__))

    # What it is

    @property
    def session_id(self) -> str:
        """It changes at a handoff, and the old one leads to the new."""
        return self._runtime.session.id

    @property
    def journal_path(self) -> Path:
        """The file that the session is written to."""
        return self._log.journal.path

    @property
    def model(self) -> Model:
        """The one that answers the next request."""
        return self._routing.chosen

    @property
    def route(self) -> Route | None:
        """Which model was last asked, how, and with what window."""
        return self._log.transcript.route

    @property
    def tokens(self) -> int:
        """The prompt's size now."""
        return self._log.meter.tokens

    @property
    def workspace(self) -> Path | None:
        """The folder that cells work in."""
        return self._runtime.session.repl.access.workspace

    @property
    def session(self) -> Data:
        """A copy of the dict as the model was last told it."""
        return copy_plain(self._runtime.session.baseline)

    @property
    def usage(self) -> Usage:
        """Of the whole session, with every side call."""
        return self._log.transcript.usage

    @property
    def goal(self) -> Goal | None:
        """The newest, whatever its status."""
        return self._log.transcript.goal

    @property
    def warnings(self) -> list[str]:
        """What the user should know, such as that isolation is weak. The model is told too."""
        return list(self._runtime.session.warnings)

    @property
    def tools(self) -> OpTable:
        """All that cells can call, with the built-in ones."""
        return self._runtime.toolbox.table

    @property
    def commands(self) -> dict[str, Command]:
        """The slash commands, by name."""
        return dict(sorted(self._commands.items()))

    # Taking turns

    def run(self, prompt: str, *, on_event: Listener | None = None) -> Turn:
        """Take one turn. After an error or a Ctrl-C, the session can go on with another."""
        self._check_open()
        return self._blocking.run(lambda: self.arun(prompt, on_event=on_event))

    async def arun(self, prompt: str, *, on_event: Listener | None = None) -> Turn:
        """`run` for asyncio. Cancelling it stops the cell or the request that is under way."""
        return await self._log.watch(lambda: self._take_turn(prompt), on_event)

    def stream(self, prompt: str) -> AsyncGenerator[Event, None]:
        """Take one turn, and yield its events up to `TurnEnded`. Closing this cancels the turn."""
        return self._log.events_of(lambda: self._take_turn(prompt))

    def command(self, line: str, *, on_event: Listener | None = None) -> str | None:
        """Run a slash command, such as "/usage". `run` never takes its prompt for one."""
        self._check_open()
        return self._blocking.run(lambda: self.acommand(line, on_event=on_event))

    async def acommand(self, line: str, *, on_event: Listener | None = None) -> str | None:
        """`command` for asyncio."""
        name, argument = [*line.strip().removeprefix("/").split(None, 1), "", ""][:2]
        if name not in self._commands:
            raise ConfigError(f"there is no command /{name:.40}; /help lists them")
        call = functools.partial(self._commands[name], argument)
        try:
            said: str | None = await self._log.watch(lambda: invoke(call), on_event)
        except AddendaError:
            raise
        except Exception as error:
            raise AddendaError(f"/{name} failed: {type(error).__name__}: {error}") from error
        return said

    async def fold(self, steps: str | Iterable[str] | None = None, gist: str = "") -> int:
        """Between turns: fold `steps`, else all but the last. Gives the tokens freed."""
        runtime = self._runtime
        if not self._log.transcript.messages:
            raise ConfigError("there is nothing to fold yet")
        with self._exclusively():
            await runtime.prepare()
            answer_open_cells(runtime.session)
            before = self._log.meter.tokens
            if steps is None:
                await runtime.control.compact()
            else:
                runtime.folder.apply(parse_spans(steps), gist)
        return before - self._log.meter.tokens

    async def run_cell(self, code: str) -> Cell:
        """Between turns: run the user's own code in the sandbox. The model is shown it."""
        not_blank(code, "code")
        with self._exclusively():
            await self._runtime.prepare()
            answer_open_cells(self._runtime.session)
            return await run_users_cell(self._runtime, code)

    # Telling the model, from any thread and at any time

    def set_note(self, app: str, text: str) -> None:
        """Set the newest note of `app`. Blank text removes it."""
        self._log.record(check_room(make_note(app, text), self._log.transcript.notes))

    def set_goal(
        self, objective: str, *, budget: int = DEFAULT_BUDGET, check: str | None = None
    ) -> None:
        """While it is active, prose does not end a turn. `check` must pass to complete it."""
        self._runtime.goals.set(Goal(objective.strip(), "active", budget, check))

    def update_goal(self, status: GoalStatus, reason: str = "") -> None:
        """Pause, resume or end the goal."""
        self._runtime.goals.move(status, reason)

    def append(self, text: str) -> None:
        """Add a message to the prompt, between steps. This steers a turn that is running."""
        self._log.record(MessageQueued(not_blank(text, "message")))

    def add_tools(self, *tools: object) -> None:
        """Once the prompt is frozen, they are announced by a delta."""
        self._runtime.toolbox.add(tools)

    def set_model(self, model: str | Model) -> None:
        """Change the model from the next step on. It is a declared break."""
        self._routing.chosen = self._routing.make(model)

    def set_effort(self, effort: str | None) -> None:
        """Change the reasoning effort from the next step on. It is a declared break."""
        self._routing.effort = effort

    # Extending

    def extend(self, *extensions: Extension) -> None:
        """Call each with this agent. One that raises is undone, and becomes a warning."""
        advice, toolbox = self._runtime.advice, self._runtime.toolbox
        for extension in extensions:
            before = advice.snapshot(), toolbox.table, dict(self._commands), self._routing.chosen
            try:
                if inspect.iscoroutine(unrun := getattr(extension, "setup", extension)(self)):
                    unrun.close()
                    raise TypeError("setup must be an ordinary function, not async")
            except (Exception, SystemExit) as error:
                advice.restore(before[0])
                toolbox.table, self._commands, self._routing.chosen = before[1:]
                name = getattr(extension, "__qualname__", None) or repr(extension)
                self.warn(f"the extension {name} was left out: {type(error).__name__}: {error}")

    def advise(self, step: AdviceStep, key: str, advice: Callable[..., Any]) -> None:
        """Have `advice(proceed, ...)` run in place of a step. The same key replaces."""
        self._runtime.advice.add(step, key, advice)

    def unadvise(self, step: AdviceStep, key: str) -> None:
        """Remove that advice, if it is there."""
        self._runtime.advice.remove(step, key)

    def add_command(self, name: str, command: Command) -> None:
        """`command` gets the rest of the line and returns what to show. Its docstring is help."""
        if not re.fullmatch(r"/?[\w-]+", name):
            raise ConfigError(f"{name!r} cannot be the name of a command")
        self._commands[name.removeprefix("/")] = command

    def say(self, text: str) -> None:
        """Show the user something. The model does not see it."""
        self._log.record(Said(text))

    def warn(self, text: str) -> None:
        """Tell the user now, and the model with its next delta."""
        self._runtime.session.warn(text)

    async def complete(self, prompt: str, *, system: str = "") -> str:
        """One model call without tools or transcript. It is journaled, and counted in usage."""
        return await self._runtime.requester.complete(prompt, system)

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, *, tell: bool = True
    ) -> Any:
        """Call a tool as a cell would. With `tell`, the model is shown the call and its result."""
        call = ToolCall(self.tools[name], (), to_plain(arguments or {}, "arguments"))
        result = await self._runtime.toolbox.call(name, **call.kwargs)
        if tell:
            shown = render_value(result, self._runtime.session.repl.bounds.result_chars)
            self.append(f"{HOSTS_CALL} {call.name}({call.written}) for you.]\n{shown}")
        return result

    async def request_permission(self, key: str, action: str) -> bool:
        """Ask the user whether `action` may be done. An "always" answer is kept under `key`."""
        return await self._runtime.toolbox.request_permission(PermissionRequest(key, action))

    def read_file(self, name: str, *, limit: int = 1_000_000) -> str | None:
        """Up to `limit` characters of a workspace file, or None. No link leads it outside."""
        return read_beneath(self.workspace, name, limit) if self.workspace else None

    # Ending

    def close(self) -> None:
        """Save the variables, and end the sandbox. What the session was stays readable."""
        self._close()

    async def aclose(self) -> None:
        """`close` for asyncio."""
        await in_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _take_turn(self, prompt: str) -> Turn:
        not_blank(prompt, "prompt")
        with self._exclusively():
            return await self._runtime.advice.around("loop", self._loop)(prompt)

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[None]:
        self._check_open()
        if not self._running.acquire(blocking=False):
            raise SessionBusyError(f"the session {self.session_id} is in the middle of a turn")
        try:
            self._runtime.requester.budget = Budget(self._options.max_cost, self._options.max_time)
            yield
        finally:
            self._running.release()

    async def _loop(self, prompt: str) -> Turn:
        return await TurnLoop(self._runtime).run(prompt)

    def _check_open(self) -> None:
        if not self._close.alive:
            raise ConfigError("the agent is closed")
