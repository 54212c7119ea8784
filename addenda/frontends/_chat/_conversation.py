"""What a chat is talking to, and the commands that only a chat has."""

import contextlib
import re
from collections.abc import Callable

from addenda import lab
from addenda.errors import ConfigError
from addenda.loop import Agent
from addenda.loop._log import Listener
from addenda.renderers._literals import laid_out
from addenda.sandbox._threads import in_thread

_COMMAND = re.compile(r"/[\w-]+(\s|$)")  # so that a message may start with a path


def is_command(line: str) -> bool:
    return bool(_COMMAND.match(line))


class Conversation:
    """`open_agent(session_id)` gives its agent, and another after each `/fork`."""

    def __init__(self, open_agent: Callable[[str | None], Agent], session_id: str | None) -> None:
        self.over = False
        self._open_agent = open_agent
        self._model_choice: str | None = None
        self.agent = self._open(session_id)

    async def command(self, line: str, on_event: Listener) -> str | None:
        said = await self.agent.acommand(line, on_event=on_event)
        if re.match(r"/model\s+\S", line):
            self._model_choice = line
        return None if said is None else str(said)

    def history(self) -> lab.History:
        return lab.load(self.agent.journal_path, whole=True)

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
        """Show what the last turn changed in the dict; or /diff t1 t2/i3."""
        if not (state := self.agent.session):
            return "nothing has happened yet"
        if len(named := steps.split() or [f"t{n}" if (n := state.get("turn")) else "start"]) > 2:
            raise ConfigError("/diff takes at most two steps")
        history = self.history()
        found = lab.differences(*map(history.state, [*named, "end"][:2]))
        moved = [d.statement for d in found if not d.path.startswith('session["utilization"]')]
        return "\n".join(moved) or "no differences"

    async def fork(self, step: str) -> str:
        """Go on in a copy of this session; or from before a step, /fork t2."""
        if not self.agent.session:
            raise ConfigError("there is nothing to fork yet")
        step, old = step or "end", self.agent
        self.history().prompt(step)  # refuses a step that there is not
        await in_thread(old.close)  # which saves the variables
        session_id = old.session_id
        try:
            session_id = self.history().fork(step)
        finally:
            self.agent = self._open(session_id)
        if self._model_choice:
            with contextlib.suppress(ConfigError):
                await self.agent.acommand(self._model_choice)
        lost = "" if step == "end" else "; variables are lost, and files are not rewound"
        return f"this is now {session_id}, and {old.session_id} stays as it was{lost}"

    async def py(self, code: str) -> str:
        """Run Python in the model's sandbox. The model sees it too."""
        return (await self.agent.run_cell(code)).render()

    def quit(self, _: str) -> None:
        """Leave, as Ctrl-D does."""
        self.over = True
