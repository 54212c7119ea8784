"""A chat's conversation with an agent, and the plain chat that needs no screen.

A conversation adds the commands that only a chat has, and attaches the images whose paths are typed
in a message or dropped on the terminal. The plain chat reads a message a line, and writes answers
to stdout and progress to stderr.
"""

import asyncio
import os
import re
import sys
from collections.abc import Callable

from addenda import lab
from addenda.context._data._images import Image
from addenda.errors import AddendaError, ConfigError
from addenda.events import Event, Place, TurnStarted, Undone
from addenda.frontends._terminal.output import make_console, styled, write_out
from addenda.frontends._terminal.piped import input_lines
from addenda.frontends._terminal.progress import Progress
from addenda.journal._log import Listener
from addenda.lab._sessions import history_of
from addenda.loop import Agent, Turn
from addenda.loop._agent import stored_of
from addenda.loop._recipes.commands import is_command
from addenda.loop._window._images import MOST_GIVEN, read_images
from addenda.renderers._literals import laid_out

# A terminal quotes a dropped file's path, or puts a backslash before each space.
_WORD = re.compile(r"""(?<!\w)(["'`])([^\n]{1,1000}?)\1|((?:\\.|[^\s\\"'`])+)""")
_ENDINGS = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")


class Conversation:
    """The agent that a chat is talking to, with the commands that only a chat has.

    `open_agent(session_id)` gives the agent, and another after each `/fork`.
    """

    def __init__(self, open_agent: Callable[[str | None], Agent], session_id: str | None) -> None:
        self.over = False
        self.undone_message = ""  # the user's message in the turn that the last command undid
        self._open_agent = open_agent
        self._model_choice: str | None = None
        self.agent = self._open(session_id)

    def is_command(self, line: str) -> bool:
        return is_command(line, self.agent.commands, or_mistyped=True)

    async def say(self, message: str, on_event: Listener) -> Turn:
        stop_listening = self.agent.subscribe(on_event)  # for a warning about an image
        try:
            images = images_named_in(message, self.agent)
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

        said = await self.agent.acommand(line, on_event=listen)
        if chosen := re.fullmatch(r"/model\s+(.+)", line):
            self._model_choice = chosen[1]
        return None if said is None else str(said)

    def history(self) -> lab.History:
        return history_of(stored_of(self.agent))

    def close(self) -> None:
        self.agent.close()

    def _open(self, session_id: str | None) -> Agent:
        agent = self._open_agent(session_id)
        for command in (self.session, self.diff, self.fork, self.py, self.quit):
            if command.__name__ not in agent.commands:  # the user's own come first
                agent.add_command(command.__name__, command)
        return agent

    def session(self, _: str) -> str:
        """Show the session's id, and its dict as the model knows it."""
        agent = self.agent
        state = f"session = {laid_out(agent.session)}" if agent.session else "# no dict yet"
        return f"# {agent.session_id}, in {agent.journal_path}\n{state}"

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
        old.close()  # which saves the variables. Nothing is awaited, so no Ctrl-C can split this
        session_id = old.session_id
        try:
            session_id = self.history().fork(step)
        finally:
            self.agent = self._open(session_id)
        if self._model_choice:
            self.agent.set_model(self._model_choice)
        lost = "" if step == "end" else "; files are not rewound, as /undo would"
        return f"this is now {session_id}, and {old.session_id} stays as it was{lost}"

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
    for warning in conversation.agent.warnings:
        console.print(styled(f"warning: {warning}", "yellow"))
    with asyncio.Runner() as runner:
        for line in filter(None, map(str.strip, input_lines())):
            try:
                runner.run(
                    _take(conversation, line, Progress(console, conversation.agent.session_id))
                )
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


def images_named_in(message: str, agent: Agent) -> list[Image]:
    """Read the images whose paths are in a message.

    An image that cannot be read gives only a warning, since the message may be about just that.
    """
    images: list[Image] = []
    for name in dict.fromkeys(map(_as_path, _WORD.finditer(message))):
        path = os.path.join(agent.workspace or "", os.path.expanduser(name))
        if name.lower().endswith(_ENDINGS) and os.path.isfile(path) and len(images) < MOST_GIVEN:
            try:
                images += read_images([path])
            except ConfigError as error:
                agent.warn(f"not attached: {error}")
    return images


def _as_path(word: re.Match[str]) -> str:
    return word[2] or re.sub(r"\\(.)", r"\1", word[3].lstrip("(@").rstrip(".,;:!?)"))
