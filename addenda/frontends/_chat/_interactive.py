"""The chat on a terminal. One can type while the agent works, which steers it."""

import asyncio
import signal
from collections.abc import Callable
from pathlib import Path

from rich.text import Text

from addenda import __version__
from addenda._util.aio import in_thread
from addenda.errors import AddendaError
from addenda.events import Event, TurnEnded, TurnStarted
from addenda.frontends._chat._completer import ChatCompleter
from addenda.frontends._chat._conversation import Conversation
from addenda.frontends._chat._mentions import dropped_files, mention_of
from addenda.frontends._chat._screen import Parts, Screen
from addenda.frontends._chat._view import View, status_line
from addenda.frontends._terminal.approval import choices_for, labels_for, question_for, read_answer
from addenda.frontends._terminal.output import as_diff, python, styled
from addenda.journal._snapshots import standing
from addenda.loop import Agent, PermissionRequest, Reject
from addenda.loop._insides import repl_of, stored_of
from addenda.tools._permissions import Answer

_RECAPPED_TURNS = 2
_PORTS_SECONDS, _SECONDS_TO_SETTLE = 0.5, 0.05
_COLOURED: dict[str, Callable[[str], Text]] = {"/session": python, "/diff": as_diff}


class Chat:
    """The interactive chat, which joins the keyboard and the screen to an agent."""

    def __init__(self, open_agent: Callable[..., Agent], session_id: str | None) -> None:
        self.conversation = Conversation(lambda id: open_agent(id, user=self._ask), session_id)
        self._screen = Screen(
            live=self._live,
            completer=ChatCompleter(self.conversation),
            on_line=self._take,
            on_paste=self._paste,
            on_interrupt=self._interrupt,
            is_busy=self._is_busy,
        )
        self._view = self._new_view()
        self._work: asyncio.Task[None] | None = None
        self._steerable = False
        self._waiting: list[str] = []  # lines that were typed while it was busy
        self._question: tuple[PermissionRequest, asyncio.Future[Answer]] | None = None

    async def run(self, first_line: str = "") -> None:
        """Chat until the user leaves. `first_line` is taken as if they had typed it."""

        def start() -> None:
            self._greet()
            if first_line:
                self._take(first_line)

        for ending in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(ending, self._screen.leave)
        watching = asyncio.create_task(self._offer_ports())
        try:
            await self._screen.run(start)
        finally:
            watching.cancel()
            if self._interrupt() and self._work:
                await asyncio.wait([self._work])

    def _new_view(self) -> View:
        store = stored_of(self.conversation.agent).store
        return View(self._screen.show, self._screen.show_picture, store, self._is_fenced)

    def _greet(self) -> None:
        agent, show = self.conversation.agent, self._screen.show
        show("", styled(f"addenda {__version__} · session {agent.session_id}", "bold"))
        show("", styled(f"{agent.workspace}\n/help lists the commands. Ctrl-D leaves.", "dim"))
        if agent.session:
            events = [record.event for record in standing(self.conversation.history().records)]
            starts = [n for n, event in enumerate(events) if isinstance(event, TurnStarted)]
            for event in events[starts[-_RECAPPED_TURNS:][0] :] if starts else ():
                self._view(event)
            self._view = self._new_view()  # the last turn may never have ended
        for warning in agent.warnings:
            show("warning: ", styled(warning, "yellow"))

    def _take(self, line: str) -> bool:
        """Take a typed line as an answer, as steering, or as the next message or command.

        Return whether the line belongs in the input's history.
        """
        if self._question and not self._question[1].done() and (answer := read_answer(line)):
            self._question[1].set_result(answer)
            return False
        if self._question:
            self._screen.show("  ? ", styled("that was no answer; the question is open", "yellow"))
        if line == "/resume" and self.conversation.earlier_sessions():
            asyncio.get_running_loop().call_soon(self._screen.choose, "/resume ")
            return False
        if self._steerable and not self.conversation.is_command(line):
            self.conversation.agent.append(line)
        else:
            self._waiting.append(line)
            self._start_next()
        return True

    def _paste(self, text: str) -> str:
        """What to put on the line for pasted text. Files that were dropped become mentions."""
        paths, workspace = dropped_files(text), self.conversation.agent.workspace or Path()
        self.conversation.dropped.update(filter(Path.is_file, paths))
        names = (p.relative_to(workspace) if p.is_relative_to(workspace) else p for p in paths)
        return "".join(f"{mention_of(str(name))} " for name in names) or text

    def _is_busy(self) -> bool:
        return bool(self._work and not self._work.done())

    async def _offer_ports(self) -> None:
        """Say how to open each port on which a job has begun to listen."""
        offered: set[int] = set()
        while True:
            await asyncio.sleep(_PORTS_SECONDS)
            repl = repl_of(self.conversation.agent)
            if repl.jobs.running() and not self._question:
                ports = set(await in_thread(repl.ports.listening)) - repl.ports.published.keys()
                # While the agent works, a port may be that of a test, and soon gone.
                for port in sorted(ports - offered)[:3] if not self._is_busy() else ():
                    said = f"a job listens on port {port}; /publish {port} opens it to your browser"
                    self._screen.show("  ", styled(said, "cyan"))
                offered |= set() if self._is_busy() else ports

    def _start_next(self) -> None:
        if self.conversation.over:
            self._screen.leave()
        elif self._waiting and not self._is_busy():
            self._view.begin("working")
            self._work = asyncio.ensure_future(self._do(self._waiting.pop(0)))
            self._work.add_done_callback(lambda _: self._start_next())
        self._screen.redraw()

    async def _do(self, line: str) -> None:
        agent = self.conversation.agent
        try:
            if self.conversation.is_command(line):
                self._view.show_typed(line)
                if said := await self.conversation.command(line, self._on_event):
                    self._screen.show("  ", _COLOURED.get(line.split()[0], styled)(said))
                self._screen.offer(self.conversation.undone_message)
                if line.startswith("/resume") and self.conversation.agent is not agent:
                    self._greet()
            else:
                await self.conversation.say(line, self._on_event)
        except asyncio.CancelledError:
            if (now := self.conversation.agent) is not agent:  # too late to stop a fork
                self._screen.show("  ", styled(f"this is now {now.session_id}"))
        except AddendaError as error:
            self._screen.show("  ! ", styled(str(error), "red"))
        except Exception as error:  # an extension's, which must not end the session
            self._screen.show("  ! ", styled(f"{type(error).__name__}: {error}", "red"))
        finally:
            self._steerable = False

    def _on_event(self, event: Event) -> None:
        if isinstance(event, TurnStarted | TurnEnded):
            self._steerable = isinstance(event, TurnStarted)
        self._view(event)
        self._screen.redraw()

    def _interrupt(self) -> bool:
        while self._waiting:
            self._screen.show("  ! ", styled(f"not sent: {self._waiting.pop(0)}", "yellow"))
        if not self._work or self._work.done():
            return False
        if not self._work.cancelling():
            self._view.begin("stopping")
            self._work.cancel()
        return True

    async def _ask(self, request: PermissionRequest) -> Answer:
        typed = self.conversation.typed_command
        if request.key == "shell" and request.call and request.call.arguments["command"] == typed:
            return "allow_once"
        await asyncio.sleep(_SECONDS_TO_SETTLE)  # for the events that led to it to be shown
        self._screen.show("  ? ", question_for(request))
        self._question = request, asyncio.get_running_loop().create_future()
        try:
            with self._view.clock.paused():
                answer = await self._question[1]
        finally:
            self._question = None
        said = answer.reason if isinstance(answer, Reject) else labels_for(request)[answer]
        self._screen.show("    ", styled(said, "yellow"))
        return answer

    def _live(self, width: int) -> tuple[Parts, Text]:
        parts = [] if self._question else self._view.live  # or it would part them from the choices
        parts += [("> ", styled(f"{line[:200]} (waiting)", "dim")) for line in self._waiting]
        if self._question:
            parts.append(("  ? ", styled(choices_for(self._question[0]), "yellow")))
        elif self._is_busy():
            progress = f"{self._view.activity}, {self._view.clock.elapsed:.0f} s · Esc stops"
            parts.append(("", Text(progress, "dim")))
        return parts, Text(status_line(self.conversation.agent, width), "dim")

    def _is_fenced(self) -> bool:
        route = self.conversation.agent.route
        return bool(route and route.actions == "fenced")
