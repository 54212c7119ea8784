"""`Agent`: one session, and the public way to drive it."""

import asyncio
import contextlib
import inspect
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable
from pathlib import Path
from typing import Any, Literal, Self, Unpack

from attrs import evolve, frozen

from addenda import __version__
from addenda.context._events import Event, NoteSet, SessionStarted, StopReason, TurnEnded
from addenda.context._messages import Route, Usage
from addenda.context._plain import Data, copy_plain
from addenda.context._projection import MAX_NOTE_CHARS
from addenda.context._vocabulary import choose_vocabulary
from addenda.errors import ConfigError, SessionBusyError
from addenda.loop._application import Context, check_context
from addenda.loop._blocking import Blocking
from addenda.loop._journal import Home, Journal, journal_path, new_session_id
from addenda.loop._log import Listener, Log
from addenda.loop._records import FORMAT
from addenda.loop._requests import Requester
from addenda.loop._session import Session
from addenda.loop._toolbox import Toolbox
from addenda.loop._turn import TurnLoop
from addenda.models._protocol import Model, ModelSettings
from addenda.models._registry import create_model
from addenda.sandbox._options import SandboxKeywords, SandboxOptions
from addenda.sandbox._threads import in_thread

MAX_NOTES = 64


@frozen
class Turn:
    number: int
    answer: str
    stop_reason: StopReason
    usage: Usage
    steps: int
    error: str | None  # why there is no answer


class Agent:
    """A model, a sandbox and a journal. docs/library.md describes the arguments."""

    def __init__(
        self,
        model: str | Model | None = None,
        *,
        workspace: str | os.PathLike[str] | None = ".",
        tools: Iterable[Callable[..., Any]] = (),
        context: Context | None = None,
        instructions: str | None = None,
        session_id: str | None = None,
        home: Home = None,
        base_url: str | None = None,
        api_key: str | None = None,
        actions: Literal["auto", "native", "fenced"] = "auto",
        context_limit: int | None = None,
        context_tokens: int | None = None,
        max_output_tokens: int | None = None,
        max_steps: int = 100,
        max_retries: int = 4,
        **sandbox: Unpack[SandboxKeywords],
    ) -> None:
        if actions not in ("auto", "native", "fenced"):
            raise ConfigError(f"actions must be auto, native or fenced, not {actions!r}")
        _check_counts(
            max_steps=max_steps, context_limit=context_limit, context_tokens=context_tokens
        )
        check_context(context)
        if not isinstance(instructions, str | None):
            raise ConfigError(f"instructions must be text, not a {type(instructions).__name__}")
        if model is None or isinstance(model, str):
            settings = ModelSettings(
                base_url=base_url or os.environ.get("ADDENDA_BASE_URL"),
                api_key=api_key,
                max_output_tokens=max_output_tokens,
            )
            model = create_model(model or os.environ.get("ADDENDA_MODEL"), settings)
        elif not isinstance(model, Model):
            raise ConfigError("model must be KIND:NAME, or an object with describe and stream")
        repl = SandboxOptions(**sandbox).make_repl(workspace, home)
        self._toolbox = Toolbox(tools)
        self._vocabulary = choose_vocabulary()
        session_id = new_session_id() if session_id is None else session_id
        log = self._log = Log(Journal(journal_path(session_id, home)), self._vocabulary)
        self._blocking = Blocking()
        self._close = weakref.finalize(self, _close, repl.close, self._blocking.close, log.close)
        root = repl.access.workspace
        log.record(SessionStarted(FORMAT, session_id, __version__, str(root) if root else None))
        self._toolbox.connect(repl, log)
        self._session = Session(session_id, log, repl, context, context_tokens)
        self._requester = Requester(model, log, max_retries)
        self._instructions = instructions or ""
        self._actions = actions
        self._context_limit = context_limit
        self._max_steps = max_steps
        self._running = threading.Lock()

    @property
    def session_id(self) -> str:
        return self._session.id

    @property
    def journal_path(self) -> Path:
        return self._log.journal.path

    @property
    def warnings(self) -> list[str]:
        """What the user should know, such as that isolation is weak. The model is told too."""
        return list(self._session.warnings)

    @property
    def session(self) -> Data:
        """A copy of the dict as the model was last told it."""
        return copy_plain(self._session.baseline)

    def run(self, prompt: str, *, on_event: Listener | None = None) -> Turn:
        """Take one turn. After an error or a Ctrl-C, the session can go on with another."""
        self._check_open()
        return self._blocking.run(lambda: self.arun(prompt, on_event=on_event))

    async def arun(self, prompt: str, *, on_event: Listener | None = None) -> Turn:
        """`run` for asyncio. Cancelling it stops the cell or the request that is under way."""
        if on_event is None:
            ended = await self._take_turn(prompt)
        else:
            async with contextlib.aclosing(self.stream(prompt)) as events:
                async for event in events:
                    if inspect.isawaitable(handled := on_event(event)):
                        await handled
                    if isinstance(event, TurnEnded):
                        ended = event
        return Turn(
            ended.turn, ended.answer, ended.stop_reason, ended.usage, ended.steps, ended.error
        )

    async def stream(self, prompt: str) -> AsyncGenerator[Event, None]:
        """Take one turn, and yield its events up to `TurnEnded`. Closing this cancels the turn."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        with self._log.listening(lambda event: loop.call_soon_threadsafe(queue.put_nowait, event)):
            turn = asyncio.create_task(self._take_turn(prompt))
            turn.add_done_callback(lambda _: queue.put_nowait(None))
            try:
                while event := await queue.get():
                    yield event
                await turn
            finally:
                turn.cancel()
                await asyncio.gather(turn, return_exceptions=True)

    def set_note(self, app: str, text: str) -> None:
        """Set the newest note of `app`, from any thread, at any time. Blank text removes it."""
        notes = self._log.transcript.notes
        if not app.strip() or len(app) > 200:
            raise ConfigError("a note's app needs a name of 1 to 200 characters")
        if len(text) > MAX_NOTE_CHARS:
            raise ConfigError(
                f"a note has at most {MAX_NOTE_CHARS:,} characters, not {len(text):,}"
            )
        if text.strip() and app not in notes and len(notes) >= MAX_NOTES:
            raise ConfigError(f"at most {MAX_NOTES} apps can have a note; remove one first")
        self._check_open()
        self._log.record(NoteSet(app, text if text.strip() else ""))

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.close)

    async def _take_turn(self, prompt: str) -> TurnEnded:
        self._check_open()
        if not isinstance(prompt, str) or not prompt.strip():
            raise ConfigError("the prompt must be text that is not blank")
        if not self._running.acquire(blocking=False):
            raise SessionBusyError(f"the session {self.session_id} is in the middle of a turn")
        try:
            session, transcript = self._session, self._log.transcript
            if transcript.system is None:
                session.set_route(route := await self._route())
                self._vocabulary.load(download=route.provider != "script")
            await session.refresh()
            if transcript.system is None:
                session.freeze([self._toolbox.render(), self._instructions])
            return await TurnLoop(session, self._requester, self._max_steps).run(prompt)
        finally:
            self._running.release()

    async def _route(self) -> Route:
        route = await self._requester.describe()
        actions = route.actions if self._actions == "auto" else self._actions
        return evolve(
            route, actions=actions, context_limit=self._context_limit or route.context_limit
        )

    def _check_open(self) -> None:
        if not self._close.alive:
            raise ConfigError("the agent is closed")


def _check_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise ConfigError(f"{name} must be a whole number from 1, not {count!r}")


def _close(*closers: Callable[[], None]) -> None:
    for close in closers:
        close()
