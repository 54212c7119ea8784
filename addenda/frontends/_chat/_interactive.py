"""The chat on a terminal. One can type while the agent works, which steers it."""

import asyncio
import signal
import time
from collections.abc import Callable

from rich.text import Text

from addenda import __version__
from addenda.errors import AddendaError
from addenda.events import Event, TurnEnded, TurnStarted
from addenda.frontends._chat._conversation import Conversation
from addenda.frontends._chat._screen import ChatCompleter, Parts, Screen
from addenda.frontends._chat._view import View, status_line
from addenda.frontends._terminal.approval import CHOICES, read_answer
from addenda.frontends._terminal.output import as_diff, python, styled
from addenda.journal._snapshots import standing
from addenda.loop import Agent, PermissionRequest
from addenda.loop._agent import offer_grants
from addenda.tools._permissions import Approval

_RECAPPED_TURNS = 2
_COLOURED: dict[str, Callable[[str], Text]] = {"/session": python, "/diff": as_diff}


class Chat:
    """The interactive chat, which joins the keyboard and the screen to an agent."""

    def __init__(self, open_agent: Callable[..., Agent], session_id: str | None) -> None:
        self.conversation = Conversation(
            lambda id: offer_grants(open_agent(id, approve=self._ask), self._ask), session_id
        )
        self._screen = Screen(
            live=self._live,
            completer=ChatCompleter(self.conversation),
            on_line=self._take,
            on_interrupt=self._interrupt,
        )
        self._view = View(self._screen.show, self._is_fenced)
        self._work: asyncio.Task[None] | None = None
        self._began = 0.0
        self._steerable = False
        self._waiting: list[str] = []  # lines that were typed while it was busy
        self._answer: asyncio.Future[Approval] | None = None

    async def run(self) -> None:
        for ending in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(ending, self._screen.leave)
        try:
            await self._screen.run(self._greet)
        finally:
            if self._interrupt() and self._work:
                await asyncio.wait([self._work])

    def _greet(self) -> None:
        agent, show = self.conversation.agent, self._screen.show
        show("", styled(f"addenda {__version__} · session {agent.session_id}", "bold"))
        show("", styled(f"{agent.workspace}\n/help lists the commands. Ctrl-D leaves.", "dim"))
        if agent.session:
            events = [record.event for record in standing(self.conversation.history().records)]
            starts = [n for n, event in enumerate(events) if isinstance(event, TurnStarted)]
            for event in events[starts[-_RECAPPED_TURNS:][0] :] if starts else ():
                self._view(event)
            self._view = View(show, self._is_fenced)  # the last turn may never have ended
        for warning in agent.warnings:
            show("warning: ", styled(warning, "yellow"))

    def _take(self, line: str) -> bool:
        """Take a typed line as an answer, as steering, or as the next message or command.

        Return whether the line belongs in the input's history.
        """
        if self._answer and not self._answer.done() and (answer := read_answer(line)):
            self._answer.set_result(answer)
            return False
        if self._answer:
            self._screen.show("  ? ", styled("that was no answer; the question is open", "yellow"))
        if self._steerable and not self.conversation.is_command(line):
            self.conversation.agent.append(line)
        else:
            self._waiting.append(line)
            self._start_next()
        return True

    def _start_next(self) -> None:
        if self.conversation.over:
            self._screen.leave()
        elif self._waiting and not (self._work and not self._work.done()):
            self._began, self._view.activity = time.monotonic(), "working"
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
            self._view.activity = "stopping"
            self._work.cancel()
        return True

    async def _ask(self, request: PermissionRequest) -> Approval:
        self._screen.show("  ? ", styled(f"Allow {request.action}?", "bold yellow"))
        self._answer = asyncio.get_running_loop().create_future()
        try:
            answer = await self._answer
        finally:
            self._answer = None
        self._screen.show("    ", styled(answer.replace("_", " "), "yellow"))
        return answer

    def _live(self, width: int) -> tuple[Parts, Text]:
        parts = self._view.live
        parts += [("> ", styled(f"{line[:200]} (waiting)", "dim")) for line in self._waiting]
        if self._answer:
            parts.append(("  ? ", styled(CHOICES, "yellow")))
        elif self._work and not self._work.done():
            seconds = time.monotonic() - self._began
            progress = f"{self._view.activity}, {seconds:.0f} s · Ctrl-C stops"
            parts.append(("", Text(progress, "dim")))
        return parts, Text(status_line(self.conversation.agent, width), "dim")

    def _is_fenced(self) -> bool:
        route = self.conversation.agent.route
        return bool(route and route.actions == "fenced")
