"""A chat's conversation with an agent, and the plain chat that needs no screen.

A conversation adds the commands that only a chat has, and attaches the files that a message names.
The plain chat reads a message a line, and writes answers to stdout and progress to stderr.
"""

import asyncio
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from addenda import lab
from addenda.context._data._images import Image
from addenda.errors import AddendaError, ConfigError
from addenda.events import Event, Place, TurnStarted, Undone
from addenda.frontends._chat._mentions import PICTURE_ENDINGS, named_files
from addenda.frontends._config.answers import KeptAnswers
from addenda.frontends._terminal.output import make_console, print_warnings, styled, write_out
from addenda.frontends._terminal.piped import input_lines
from addenda.frontends._terminal.progress import Progress
from addenda.journal._log import Listener
from addenda.journal._sessions import StoredSession, Summary, summaries
from addenda.lab._sessions import history_of
from addenda.loop import Agent, Turn
from addenda.loop._insides import let_read, repl_of, stored_of
from addenda.loop._recipes.commands import is_command
from addenda.loop._window._images import MOST_GIVEN, read_images
from addenda.renderers._literals import laid_out
from addenda.sandbox._access._access import checked_port

_NO_OTHER = "this folder has no other session"
_MOST_ATTACHED = 10  # files in one message, besides pictures
_COMMAND_SECONDS = 3600  # for one that the user typed, and can stop


class Conversation:
    """The agent that a chat is talking to, with the commands that only a chat has.

    `open_agent(session_id)` gives the agent, and another after `/fork` or `/resume`.
    """

    def __init__(self, open_agent: Callable[[str | None], Agent], session_id: str | None) -> None:
        self.over = False
        self.undone_message = ""  # the user's message in the turn that the last command undid
        self.dropped: set[Path] = set()  # on the terminal, which lets the agent read them
        self.typed_command: str | None = None  # while one from `!` runs, which needs no question
        self._open_agent = open_agent
        self._model_choice: str | None = None
        self.agent = self._open(session_id)

    def is_command(self, line: str) -> bool:
        return line.startswith("!") or is_command(line, self.agent.commands, or_mistyped=True)

    async def say(self, message: str, on_event: Listener) -> Turn:
        stop_listening = self.agent.subscribe(on_event)  # for a warning about a file
        try:
            images = await self._attach(message)
        finally:
            stop_listening()
        return await self.agent.arun(message, images=images, on_event=on_event)

    async def command(self, line: str, on_event: Listener) -> str | None:
        self.undone_message = ""

        def listen(event: Event) -> object:
            if isinstance(event, Undone):
                turns = (e for e in self.history().events if isinstance(e, TurnStarted))
                asked = (e.text for e in turns if Place(e.turn) == event.step and e.by == "user")
                self.undone_message = next(asked, "")
            return on_event(event)

        line = f"/sh {line[1:]}" if line.startswith("!") else line
        said = await self.agent.acommand(line, on_event=listen)
        if chosen := re.fullmatch(r"/model\s+(.+)", line):
            self._model_choice = chosen[1]
        return None if said is None else str(said)

    def history(self) -> lab.History:
        return history_of(stored_of(self.agent))

    def close(self) -> None:
        self.agent.close()

    def earlier_sessions(self) -> list[Summary]:
        """This folder's other sessions, newest first."""
        here, own = str(self.agent.workspace), self.agent.session_id
        return [
            s for s in summaries() if s.workspace == here and s.id != own and not s.continued_in
        ]

    async def _attach(self, message: str) -> list[Image]:
        """Show the model the files that a message names. Returns the pictures among them.

        A file that cannot be read gives only a warning, since the message may be about just that.
        """
        agent, images, attached = self.agent, list[Image](), 0
        for path, has_at in dict(named_files(message, agent.workspace or Path())).items():
            try:
                if path.name.lower().endswith(PICTURE_ENDINGS) and path.is_file():
                    images += read_images([path]) if len(images) < MOST_GIVEN else ()
                elif has_at and (attached := attached + 1) <= _MOST_ATTACHED:
                    await let_read(agent, path, asks=path not in self.dropped)
                    await agent.call_tool("ls" if path.is_dir() else "read", {"path": str(path)})
            except (AddendaError, OSError, ValueError, LookupError, RuntimeError) as error:
                agent.warn(f"not attached: {error}")
        return images

    def _open(self, session_id: str | None) -> Agent:
        agent = self._open_agent(session_id)
        own = self.session, self.diff, self.fork, self.resume, self.py, self.sh
        for command in (*own, self.publish, self.allowed, self.quit):
            if command.__name__ not in agent.commands:  # the user's own come first
                agent.add_command(command.__name__, command)
        return agent

    def session(self, _: str) -> str:
        """Show the session's id, and its dict as the model knows it."""
        agent = self.agent
        state = f"session = {laid_out(agent.session)}" if agent.session else "# no dict yet"
        return f"# {agent.session_id}, in {stored_of(agent).journal_path}\n{state}"

    def diff(self, steps: str) -> str:
        """Show what the last turn changed in the files and the dict; or /diff t1 t2/i3."""
        if not (state := self.agent.session):
            return "nothing has happened yet"
        if len(named := steps.split() or [f"t{n}" if (n := state.get("turn")) else "start"]) > 2:
            raise ConfigError("/diff takes at most two steps")
        history, (before, after) = self.history(), [*named, "end"][:2]
        found = lab.differences(history.state(before), history.state(after))
        moved = [d.statement for d in found if not d.path.startswith('session["utilization"]')]
        return (
            "\n".join(filter(None, [*moved, history.file_diff(before, after)])) or "no differences"
        )

    async def fork(self, step: str) -> str:
        """Go on in a copy of this session; or from before a step, /fork t2."""
        if not self.agent.session:
            raise ConfigError("there is nothing to fork yet")
        step, old = step or "end", self.agent
        self.history().prompt(step)  # refuses a step that there is not
        self._go_on_in(lambda: self.history().fork(step))
        lost = "" if step == "end" else "; files are not rewound, as /undo would"
        return f"this is now {self.agent.session_id}, and {old.session_id} stays as it was{lost}"

    async def resume(self, session_id: str) -> str:
        """Go on with another session of this folder: /resume, and then choose."""
        if not session_id:
            return (
                "\n".join(f"{s.id}  {about(s)}" for s in self.earlier_sessions()[:20]) or _NO_OTHER
            )
        chosen = StoredSession.existing(session_id).id
        self._go_on_in(lambda: chosen)
        return ""

    def _go_on_in(self, choose: Callable[[], str]) -> None:
        """Change to another session. Nothing is awaited, so no Ctrl-C can split this."""
        self.agent.close()  # which saves the variables
        try:
            self.agent = self._open(choose())
        except BaseException:
            self.agent = self._open(self.agent.session_id)
            raise
        finally:
            if self._model_choice:
                self.agent.set_model(self._model_choice)

    async def sh(self, command: str) -> str:
        """Run a command in the sandbox, as !COMMAND does. The model sees it too."""
        if not command:
            raise ConfigError("give a command, as in !git status")
        self.typed_command = command
        try:
            return await self.py(f"print(tools.shell({command!r}, timeout={_COMMAND_SECONDS}))")
        finally:
            self.typed_command = None

    def publish(self, port: str) -> str:
        """Let your browser reach a port of the sandbox, until you leave: /publish 3000."""
        repl = repl_of(self.agent)
        if not port and len(listening := repl.ports.listening()) != 1:
            raise ConfigError(f"give a port; the sandbox listens on {listening or 'none'}")
        number = (int(port) if port.isdecimal() else port) if port else listening[0]
        return f"open http://127.0.0.1:{repl.publish(checked_port(number))}"

    def allowed(self, words: str) -> str:
        """List what you have allowed for good in this project; or /allowed forget NUMBER."""
        answers = KeptAnswers(self.agent.workspace or Path())
        if not words:
            return answers.listed()
        said = answers.forget(words.removeprefix("forget").strip())
        return f"{said}; a host or a path that this session already has stays until you leave"

    async def py(self, code: str) -> str:
        """Run Python in the model's sandbox. The model sees it too."""
        if (cell := await self.agent.run_cell(code)).error:
            raise AddendaError(cell.render())
        return cell.render()

    def quit(self, _: str) -> None:
        """Leave, as Ctrl-D does."""
        self.over = True


def chat_plainly(conversation: Conversation) -> bool:
    """Chat without a screen, a message a line. Return whether every line was answered."""
    console, answered = make_console(stderr=True), True
    print_warnings(conversation.agent.warnings, console)
    with asyncio.Runner() as runner:
        for line in filter(None, map(str.strip, input_lines())):
            try:
                agent = conversation.agent
                progress = Progress(console, agent.session_id, store=stored_of(agent).store)
                runner.run(_take(conversation, line, progress))
            except AddendaError as error:
                answered = False
                console.print(styled(f"addenda: {error}", "red"))
            except KeyboardInterrupt:
                if not sys.stdin.isatty():  # else it only stops the step
                    raise
            if conversation.over:
                break
    return answered


async def _take(conversation: Conversation, line: str, progress: Progress) -> None:
    if conversation.is_command(line):
        said, error = await conversation.command(line, progress), None
    else:
        turn = await conversation.say(line, progress)
        said, error = turn.answer, turn.error
    if said:
        write_out(said)
    if error:
        raise AddendaError(error)


def about(session: Summary) -> str:
    """When a session was last used, and its first words."""
    when = time.strftime("%Y-%m-%d %H:%M", time.localtime(session.updated))
    return f"{when}  {' '.join(session.first_prompt[:60].split())}"
