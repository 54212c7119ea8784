"""The parts of an `Agent` that addenda's own front ends need, and that are not public.

They are functions, so that `Agent` shows users only what is promised to them.
"""

from collections.abc import (
    Mapping,
)
from pathlib import Path

from addenda.journal._sessions import StoredSession
from addenda.loop._agent import Agent
from addenda.sandbox._host._backends import Backend
from addenda.sandbox._repl import Repl
from addenda.tools._permissions import (
    AskUser,
    Defer,
    ProjectAnswers,
    Reject,
)
from addenda.tools._table import OpTable


def stored_of(agent: Agent) -> StoredSession:
    """The agent's session in its store, for a front end to read."""
    return agent._log.stored


def connected_tools(agent: Agent) -> OpTable:
    """The agent's tools with those of its MCP servers, which otherwise start at its first turn."""
    agent._block(agent._session.toolbox.connect)
    return agent.tools


def backend_of(agent: Agent) -> Backend:
    """How the agent's cells are confined, for running a check of their work in the same way."""
    return agent._session.repl.backend


def repl_of(agent: Agent) -> Repl:
    """The agent's sandbox, in which a front end can publish a port."""
    return agent._session.repl


async def let_read(agent: Agent, path: Path, *, asks: bool) -> None:
    """Between turns, let an agent read a path that the user has named. `asks` has them confirm."""
    with agent._exclusively():
        await agent._session.load_variables()
        await agent._session.grants.for_named_path(path, asks=asks)


def serve_remotely(agent: Agent, shared: Mapping[str, object]) -> bool:
    """Have an agent's dict show `shared` too, and its calls wait if it has nobody to ask.

    Returns whether it has a `context` of its own, whose keys win.
    """
    session = agent._session
    session.state.shared = shared
    if session.permissions.nobody_to_ask:
        session.permissions.approver = lambda _: Defer()
    return session.options["context"] is not None


def attend(agent: Agent, user: AskUser | None, project: ProjectAnswers | None = None) -> Agent:
    """Give an agent the user who decides at its walls, and their answers for this project.

    Under `yolo` nobody is expected to be there.
    """
    permissions = agent._session.permissions
    permissions.user = None if agent._session.options["yolo"] else user
    permissions.project = permissions.project if project is None else project
    return agent


def check_decision(agent: Agent, request_id: str, answer: bool | Reject) -> None:
    """Raise `ConfigError` unless this decision can be carried out, or has been."""
    agent._session.decisions.check(request_id, answer)


def progress_of(agent: Agent) -> str:
    """A text that changes with each reply of the model's."""
    return f"{agent.session_id} {agent._log.transcript.replies}"
