"""`Agent`: one session, and the public way to drive and extend it."""

import contextlib
import functools
import inspect
import re
import threading
import weakref
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from pathlib import Path
from typing import Any, Self, TypeVar, Unpack

from addenda._util.aio import Blocking, in_thread
from addenda._util.options import read_options
from addenda.context._data._plain import Data, copy_plain, to_rich
from addenda.context._events import NoteSet, check_room, make_note, not_blank
from addenda.context._goal import DEFAULT_BUDGET, Goal, GoalStatus, moved
from addenda.context._messages import Route, Usage
from addenda.errors import AddendaError, ConfigError, SessionBusyError
from addenda.events import Event, GoalSet, MessageQueued, Said
from addenda.journal._log import Listener
from addenda.journal._snapshots import messages_of
from addenda.loop._advice import AdviceStep
from addenda.loop._children import offer_children
from addenda.loop._limits import TurnState
from addenda.loop._listening import events_of, watch
from addenda.loop._loop import AgentLoop
from addenda.loop._notebook import notebook_progress
from addenda.loop._options import AgentKeywords, Extension, RunKeywords, spelled_out
from addenda.loop._project_instructions import add_project_instructions
from addenda.loop._recipes import DEFAULT_EXTENSIONS
from addenda.loop._session._session import Session
from addenda.loop._turn import Turn
from addenda.loop._undo import Undo, undo
from addenda.models._protocol import Model
from addenda.sandbox._cell import Cell
from addenda.tools._permissions import (
    PermissionRequest,
    Reject,
    ToolCall,
)
from addenda.tools._table import OpTable, invoke

T = TypeVar("T")
Command = Callable[[str], str | Awaitable[str | None] | None]
_Told = GoalSet | NoteSet | MessageQueued  # what an application tells the model


class Agent:
    """A model, a sandbox and a journal: one session. Close it, or use it in a `with`.

    `model` is "KIND:NAME" or a `Model`. Cells may read and write `workspace`, which is the current
    folder unless it is another or None. They call `tools`, and see `context` (a mapping, or a
    function that gives one) as keys of `session`. An existing `session_id` is resumed.
    The manual's page on the library has the other keywords.
    """

    def __init__(self, model: str | Model | None = None, **keywords: Unpack[AgentKeywords]) -> None:
        options = read_options(AgentKeywords, keywords, "Agent")
        self._blocking = Blocking()
        with contextlib.ExitStack() as closing:
            self._session = Session(model, options, closing)
            self._loop = AgentLoop(self._session)
            offer_children(self._session, closing)
            closing.callback(self._blocking.close)
            self._close = weakref.finalize(self, closing.pop_all().close)
        self._log, self._routing = self._session.log, self._session.routing
        self._commands: dict[str, Command] = {}
        self._running = threading.Lock()
        self._held_back: dict[int, list[_Told]] = {}  # by the thread that is loading an extension
        for setup in (add_project_instructions, *DEFAULT_EXTENSIONS):
            setup(weakref.proxy(self))  # so that an agent that is dropped unclosed is still freed
        self.extend(*options["extensions"])

    vars(__init__)["__signature__"] = spelled_out(inspect.signature(__init__))

    # What it is

    @property
    def session_id(self) -> str:
        """The session's id. It changes at a handoff, and the old one leads to the new."""
        return self._log.id

    @property
    def journal_path(self) -> Path:
        """The file that the session is written to. One in a database has none."""
        if self._log.store.is_remote:
            raise ConfigError("this session is in a database; open_store(...).load(id) reads it")
        return self._log.stored.journal_path

    @property
    def model(self) -> Model:
        """The model that answers the next request."""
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
        return self._session.repl.backend.access.workspace

    @property
    def session(self) -> Data:
        """A copy of the dict as the model was last told it."""
        return copy_plain(self._session.state.baseline)

    @property
    def usage(self) -> Usage:
        """What the whole session has used, with every call beside it."""
        return self._log.transcript.usage

    @property
    def goal(self) -> Goal | None:
        """The newest goal, whatever its status."""
        held = self._held_back.get(threading.get_ident(), [])
        goals = [event.goal for event in held if isinstance(event, GoalSet)]
        return goals[-1] if goals else self._log.transcript.goal

    @property
    def warnings(self) -> list[str]:
        """What the user should know, such as that isolation is weak. The model is told too."""
        return list(self._log.warnings)

    @property
    def pending(self) -> tuple[PermissionRequest, ...]:
        """The calls that wait for `decide`."""
        return self._session.decisions.pending

    @property
    def messages(self) -> list[dict[str, str]]:
        """The conversation as roles and contents: the user's words, and each turn's answer."""
        untold = (each for each in self._session.untold_history if each.by != "host")
        earlier = [{"role": each.by, "content": each.text} for each in untold]
        return [*earlier, *messages_of(self._log.stored_records())]

    @property
    def tools(self) -> OpTable:
        """All that cells can call, with the built-in ones."""
        return self._session.toolbox.table

    @property
    def commands(self) -> dict[str, Command]:
        """The slash commands, by name."""
        return dict(sorted(self._commands.items()))

    # Taking turns

    def run(
        self, prompt: str, *, on_event: Listener | None = None, **keywords: Unpack[RunKeywords]
    ) -> Turn:
        """Take one turn. After an error or a Ctrl-C, the session can go on with another.

        Copies of `variables` are set for the cells, and `images` go with the prompt. `output_type`,
        `tools` and `instructions` hold for this turn alone.

        A limit, a refusal or unusable replies end the turn, and `stop_reason` says which. A failure
        of the provider, the sandbox, the journal or the `context` function is raised.
        """
        return self._block(lambda: self.arun(prompt, on_event=on_event, **keywords))

    async def arun(
        self, prompt: str, *, on_event: Listener | None = None, **keywords: Unpack[RunKeywords]
    ) -> Turn:
        """`run` for asyncio. Cancelling it stops the cell or the request that is under way."""
        given = read_options(RunKeywords, keywords, "run")
        listener = on_event or notebook_progress()
        return await watch(self._log, lambda: self._take_turn(prompt, given), listener)

    def stream(self, prompt: str, **keywords: Unpack[RunKeywords]) -> AsyncGenerator[Event, None]:
        """Take one turn, and yield its events up to `TurnEnded`. Closing this cancels the turn."""
        given = read_options(RunKeywords, keywords, "stream")
        return events_of(self._log, lambda: self._take_turn(prompt, given))

    def decide(
        self,
        request_id: str | Mapping[str, bool | Reject],
        answer: bool | Reject | None = None,
        *,
        on_event: Listener | None = None,
        **keywords: Unpack[RunKeywords],
    ) -> Turn:
        """Allow or refuse a call that waits, in any process. Gives the turn that follows.

        To decide several together, give a mapping from their ids to the answers. The model goes on
        once no other call of that turn waits. The same decision again changes nothing.
        """
        return self._block(lambda: self.adecide(request_id, answer, on_event=on_event, **keywords))

    async def adecide(
        self,
        request_id: str | Mapping[str, bool | Reject],
        answer: bool | Reject | None = None,
        *,
        on_event: Listener | None = None,
        **keywords: Unpack[RunKeywords],
    ) -> Turn:
        """`decide` for asyncio."""
        answers = dict(request_id) if isinstance(request_id, Mapping) else {request_id: answer}
        if not answers or (isinstance(request_id, Mapping) and answer is not None):
            raise ConfigError("give a call's id and its answer, or a mapping of several")
        checked = {id: each for id, each in answers.items() if isinstance(each, bool | Reject)}
        for each in (answers[id] for id in answers.keys() - checked.keys()):
            raise ConfigError(f"the answer must be True, False or a Reject, not {each!r:.40}")
        given = read_options(RunKeywords, keywords, "decide")
        listener = on_event or notebook_progress()
        return await watch(self._log, lambda: self._decide(checked, given), listener)

    def get(self, name: str) -> Any:
        """Between turns: a copy of a variable. Frames, arrays, bytes and dates keep their types."""
        return self._block(lambda: self.aget(name))

    async def aget(self, name: str) -> Any:
        """`get` for asyncio."""
        with self._exclusively():
            await self._session.catch_up_with_files()
            await self._session.load_variables()
            return await in_thread(lambda: self._session.repl.variables.get(name))

    def undo(self, step: str | None = None, *, force: bool = False) -> Undo:
        """Put the prompt, `memory`, the variables and the files back to before the last turn.

        Or to before `step`, such as "t2/i3". A file that the user has changed too is left alone,
        unless `force`. Nothing leaves the journal.
        """
        return self._block(lambda: self.aundo(step, force=force))

    async def aundo(self, step: str | None = None, *, force: bool = False) -> Undo:
        """`undo` for asyncio."""
        with self._exclusively():
            return await undo(self._session, step, force=force, is_redo=False)

    def redo(self, *, force: bool = False) -> Undo:
        """Take back the last undo, if no turn has followed it."""
        return self._block(lambda: self.aredo(force=force))

    async def aredo(self, *, force: bool = False) -> Undo:
        """`redo` for asyncio."""
        with self._exclusively():
            return await undo(self._session, None, force=force, is_redo=True)

    def command(self, line: str, *, on_event: Listener | None = None) -> str | None:
        """Run a slash command, such as "/usage". `run` never takes its prompt for one."""
        return self._block(lambda: self.acommand(line, on_event=on_event))

    async def acommand(self, line: str, *, on_event: Listener | None = None) -> str | None:
        """`command` for asyncio."""
        name, argument = [*line.strip().removeprefix("/").split(None, 1), "", ""][:2]
        if name not in self._commands:
            raise ConfigError(f"there is no command /{name:.40}; /help lists them")
        call = functools.partial(self._commands[name], argument)
        try:
            said: str | None = await watch(self._log, lambda: invoke(call), on_event)
        except AddendaError:
            raise
        except Exception as error:
            raise AddendaError(f"/{name} failed: {type(error).__name__}: {error}") from error
        return said

    async def fold(self, steps: str | Iterable[str] | None = None, gist: str = "") -> int:
        """Between turns: fold `steps`, else all but the last. Gives the tokens freed."""
        if not self._log.transcript.messages:
            raise ConfigError("there is nothing to fold yet")
        with self._exclusively():
            return await self._loop.fold(steps, gist)

    async def run_cell(self, code: str) -> Cell:
        """Between turns: run the user's own code in the sandbox. The model is shown it."""
        not_blank(code, "code")
        with self._exclusively() as call:
            return await self._loop.run_users_cell(call, code)

    def subscribe(self, listener: Callable[[Event], object]) -> Callable[[], None]:
        """Give `listener` every event from now on, in any turn or none. Returns what stops that.

        It is called as the event happens, on the thread that caused it, so it should be quick.
        If it raises, it is dropped with a warning.
        """
        if not callable(listener) or inspect.iscoroutinefunction(listener):
            raise ConfigError("a listener must be an ordinary function; on_event takes async ones")
        return self._log.subscribe(listener)

    # Telling the model, from any thread and at any time

    def set_note(self, app: str, text: str) -> None:
        """Set the newest note of `app`. Blank text removes it."""
        held = self._held_back.get(threading.get_ident(), [])
        notes = self._log.transcript.notes | {e.app: e.text for e in held if isinstance(e, NoteSet)}
        self._tell(check_room(make_note(app, text), {a: t for a, t in notes.items() if t}))

    def set_goal(
        self, objective: str, *, budget: int = DEFAULT_BUDGET, check: str | None = None
    ) -> None:
        """Set a goal, under which prose does not end a turn. `check` must pass to complete it."""
        self._session.repl.secrets.refresh()
        goal = Goal(objective.strip(), "active", budget, check)
        self._tell(GoalSet(self._loop.goals.checked(goal)))

    def update_goal(self, status: GoalStatus, reason: str = "") -> None:
        """Pause, resume or end the goal."""
        if not (goal := self.goal):
            raise ConfigError("there is no goal")
        self._tell(GoalSet(moved(goal, status, reason)))

    def append(self, text: str) -> None:
        """Add a message to the prompt, between steps. This steers a turn that is running."""
        self._tell(MessageQueued(not_blank(text, "message")))

    def add_tools(self, *tools: object) -> None:
        """Give cells more tools. Once the prompt is frozen, they are announced by a delta."""
        self._session.toolbox.add(tools)

    def set_model(self, model: str | Model) -> None:
        """Change the model from the next step on. It is a declared break."""
        self._routing.choose_model(model)

    def set_effort(self, effort: str | None) -> None:
        """Change the reasoning effort from the next step on. It is a declared break."""
        self._routing.choose_effort(effort)

    # Extending

    def extend(self, *extensions: Extension) -> None:
        """Call each with this agent. One that raises is undone, and becomes a warning."""
        for extension in extensions:
            try:
                with self._undone_on_failure():
                    if inspect.iscoroutine(unrun := getattr(extension, "setup", extension)(self)):
                        unrun.close()
                        raise TypeError("setup must be an ordinary function, not async")
            except (Exception, SystemExit) as error:
                name = getattr(extension, "__qualname__", None) or repr(extension)
                self.warn(f"the extension {name} was left out: {type(error).__name__}: {error}")

    def advise(self, step: AdviceStep, key: str, advice: Callable[..., Any]) -> None:
        """Have `advice(proceed, ...)` run in place of a step. The same key replaces."""
        self._session.advice.add(step, key, advice)

    def unadvise(self, step: AdviceStep, key: str) -> None:
        """Remove that advice, if it is there."""
        self._session.advice.remove(step, key)

    def add_command(self, name: str, command: Command) -> None:
        """Add /name. `command` gets the rest of the line, and returns what to show."""
        if not re.fullmatch(r"/?[\w-]+", name):
            raise ConfigError(f"{name!r} cannot be the name of a command")
        self._commands[name.removeprefix("/")] = command

    def say(self, text: str) -> None:
        """Show the user something. The model does not see it."""
        self._log.record(Said(text))

    def warn(self, text: str) -> None:
        """Tell the user now, and the model with its next delta."""
        self._log.warn(text)

    async def complete(self, prompt: str, *, system: str = "") -> str:
        """One model call without tools or transcript. It is journaled, and counted in usage."""
        self._session.repl.secrets.refresh()
        return await self._session.requester.complete(prompt, system)

    async def call_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, *, tell: bool = True
    ) -> Any:
        """Call a tool as a cell would. With `tell`, the model is shown the call and its result."""
        call = ToolCall(self.tools[name], (), to_rich(arguments or {}, "arguments"))
        return await self._loop.call_tool(call, tell=tell)

    async def request_permission(self, key: str, action: str) -> bool:
        """Ask the user whether `action` may be done. An "always" answer is kept under `key`."""
        return bool(await self._session.toolbox.request_permission(PermissionRequest(key, action)))

    def read_file(self, name: str, *, limit: int = 1_000_000) -> str | None:
        """Up to `limit` characters of a workspace file, or None. No link leads it outside."""
        workspace = self._session.workspace
        return workspace.read_file(name, limit) if workspace else None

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

    def _block(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        self._check_open()
        with self._holding_nothing_back():
            return self._blocking.run(work)

    @contextlib.contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """Take back all that the body changes in this agent, if it raises.

        A journal cannot take a record back, so what the body tells the model waits for its end.
        """
        session, thread = self._session, threading.get_ident()
        is_outermost = thread not in self._held_back  # else an extension is loading another
        held = self._held_back.setdefault(thread, [])
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(setattr, self, "_commands", dict(self._commands))
            on_failure.callback(held.__delitem__, slice(len(held), None))
            for part in (session.advice, session.toolbox, session.routing):
                on_failure.callback(part.save())
            on_failure.callback(session.log.save_listeners())
            try:
                yield
                if is_outermost:
                    self._record_held_back()
            finally:
                if is_outermost:
                    del self._held_back[thread]
            on_failure.pop_all()

    @contextlib.contextmanager
    def _holding_nothing_back(self) -> Iterator[None]:
        """Stop holding back what a loading extension tells the model, while it takes a turn."""
        self._record_held_back()
        held = self._held_back.pop(thread := threading.get_ident(), None)
        try:
            yield
        finally:
            if held is not None:
                self._held_back[thread] = held

    def _tell(self, event: _Told) -> None:
        self._session.repl.secrets.refresh()
        held = self._held_back.get(threading.get_ident())
        if held is None:
            self._log.record(event)
            self._log.flush()
        else:
            held.append(event)

    def _record_held_back(self) -> None:
        held = self._held_back.get(threading.get_ident(), [])
        while held:
            self._log.record(held.pop(0))

    async def _take_turn(self, prompt: str, given: RunKeywords) -> Turn:
        if not (given["images"] and isinstance(prompt, str)):  # an image needs no words
            not_blank(prompt, "prompt")
        with self._exclusively() as call:
            return await self._loop.take_turn(call, prompt, given)

    async def _decide(self, answers: Mapping[str, bool | Reject], given: RunKeywords) -> Turn:
        with self._exclusively() as call:
            return await self._loop.decide(call, answers, given)

    @contextlib.contextmanager
    def _exclusively(self) -> Iterator[TurnState]:
        """Reserve the session for one call, and give that call a whole budget."""
        self._check_open()
        if not self._running.acquire(blocking=False):
            raise SessionBusyError(f"the session {self.session_id} is in the middle of a turn")
        try:
            with self._holding_nothing_back(), self._session.current.running() as state:
                yield state
        finally:
            self._running.release()

    def _check_open(self) -> None:
        if not self._close.alive:
            raise ConfigError("the agent is closed")
