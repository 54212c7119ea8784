"""What a chat is talking to, and the commands that only a chat has."""

import os
import re
from collections.abc import Callable

from addenda import lab
from addenda.errors import AddendaError, ConfigError
from addenda.events import Event, Place, TurnStarted, Undone
from addenda.frontends._chat._attachments import images_named_in
from addenda.journal._api import Listener
from addenda.loop import Agent, Turn
from addenda.renderers._api import laid_out


class Conversation:
    """`open_agent(session_id)` gives its agent, and another after each `/fork`."""

    def __init__(self, open_agent: Callable[[str | None], Agent], session_id: str | None) -> None:
        self.over = False
        self.undone_message = ""  # of the last command, if that undid a turn
        self._open_agent = open_agent
        self._model_choice: str | None = None
        self.agent = self._open(session_id)

    def is_command(self, line: str) -> bool:
        """A message may start with a path, such as /tmp."""
        word = re.match(r"/([\w-]+)(?:\s|$)", line)
        return bool(word and (word[1] in self.agent.commands or not os.path.exists(f"/{word[1]}")))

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
        return lab.load(self.agent.journal_path)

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
