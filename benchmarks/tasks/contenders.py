"""The two agents, behind one interface and under the same limits."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from attrs import frozen

from addenda import Agent
from addenda.context._messages import NO_USAGE, Usage
from addenda.sandbox._options import new_repl
from addenda.workspace._tools import run_command
from benchmarks.tasks.scenario import Question, Scenario

MAX_STEPS = 6  # of a turn
MAX_OUTPUT_TOKENS = 700  # of a reply
PATIENCE_SECONDS = 1800


@frozen
class Server:
    """The model that both agents use."""

    model: str  # KIND:NAME
    base_url: str | None


@frozen
class Answer:
    """How one question ended."""

    text: str
    stop_reason: str
    steps: int
    usage: Usage


Ask = Callable[[Question], Answer]


@contextlib.contextmanager
def with_addenda(server: Server, scenario: Scenario, workspace: Path) -> Iterator[Ask]:
    """addenda with its defaults. The state is its `context`."""
    state = {}
    with Agent(
        server.model,
        base_url=server.base_url,
        workspace=workspace,
        tools=scenario.tools,
        context=lambda: state,
        yolo=True,  # nobody is there to approve a shell command
        max_steps=MAX_STEPS,
        max_output_tokens=MAX_OUTPUT_TOKENS,
        idle_timeout=PATIENCE_SECONDS,
        home=workspace.parent,
    ) as agent:

        def ask(question):
            state.update(question.state or {})
            turn = agent.run(question.prompt)
            return Answer(turn.answer, turn.stop_reason, turn.steps, turn.usage)

        yield ask


@contextlib.contextmanager
def with_smolagents(server: Server, scenario: Scenario, workspace: Path) -> Iterator[Ask]:
    """smolagents' `CodeAgent` with its own prompt, allowed any import and `open`.

    It gets the state in each message and as variables, and file tools for mending programs.
    Its cells run in this process, unconfined.
    """
    import smolagents
    from rich.console import Console

    last_replies = []

    class CountedAgent(smolagents.CodeAgent):
        def provide_final_answer(self, task):
            """Keep the reply to its request past the step limit, which its steps leave out."""
            last_replies.append(reply := super().provide_final_answer(task))
            return reply

    tools = (*scenario.tools, *(_file_tools(workspace) if scenario.tests else ()))
    with (
        contextlib.chdir(workspace),
        _importing_from(workspace),
        open(workspace.with_suffix(".log"), "w") as log,
    ):
        agent = CountedAgent(
            [smolagents.tool(function) for function in tools],
            _peers_model(server),
            max_steps=MAX_STEPS,
            additional_authorized_imports=["*"],
            executor_kwargs={"additional_functions": {"open": open}},
            logger=smolagents.AgentLogger(smolagents.LogLevel.DEBUG, Console(file=log, width=120)),
        )

        def ask(question):
            earlier = len(agent.memory.steps)
            try:
                answer = agent.run(question.prompt, reset=False, additional_args=question.state)
            except SystemExit:  # its cells run in this process, and `unittest.main()` exits
                answer = None
            steps = agent.memory.steps[earlier:]
            replies = [s.model_output_message for s in steps if hasattr(s, "model_output_message")]
            usages = [_usage(reply.raw.usage) for reply in replies if reply]
            last = [_usage(reply.raw.usage) for reply in last_replies if reply.raw]
            last_replies.clear()
            ending = "answered" if getattr(steps[-1], "is_final_answer", False) else "max_steps"
            return Answer(str(answer), ending, len(usages), sum(usages + last, NO_USAGE))

        yield ask


def _peers_model(server: Server):
    """The same server, through Chat Completions, which every provider offers."""
    import smolagents

    from addenda.models._protocol import ModelSettings
    from addenda.models._wires._model import endpoint_of

    kind, _, name = server.model.partition(":")
    endpoint, _ = endpoint_of(kind, ModelSettings(base_url=server.base_url))
    key = endpoint.headers.get("authorization", "none").removeprefix("Bearer ")
    cap = "max_completion_tokens" if kind == "openai" else "max_tokens"
    return smolagents.OpenAIModel(
        name,
        api_base=endpoint.base_url,
        api_key=key,
        client_kwargs={"timeout": PATIENCE_SECONDS},
        **{cap: MAX_OUTPUT_TOKENS},
    )


def _usage(stated) -> Usage:
    cached = stated.prompt_tokens_details and stated.prompt_tokens_details.cached_tokens
    return Usage(stated.prompt_tokens, cached, output=stated.completion_tokens)


@contextlib.contextmanager
def _importing_from(workspace: Path) -> Iterator[None]:
    """As addenda's cells can."""
    sys.dont_write_bytecode = True
    sys.path.insert(0, os.fspath(workspace))
    try:
        yield
    finally:
        sys.path.remove(os.fspath(workspace))


def _file_tools(workspace: Path):
    def read_file(path: str) -> str:
        """Return the text of a file.

        Args:
            path: The file's name.
        """
        return (workspace / path).read_text()

    def write_file(path: str, text: str) -> str:
        """Create or replace a file.

        Args:
            path: The file's name.
            text: All that it should hold.
        """
        (workspace / path).write_text(text)
        return f"wrote {path}"

    def shell(command: str) -> str:
        """Run a shell command, and return its output and its exit code.

        Args:
            command: The command line.
        """
        ran = run_confined(command, workspace)
        return f"{ran.stdout}{ran.stderr}\nexit code {ran.exit_code}"

    return read_file, write_file, shell


def run_confined(command: str, workspace: Path):
    """Run a command inside addenda's walls, since it may run what a model wrote."""
    return run_command(new_repl(workspace).backend, command, 60)


CONTENDERS = {"addenda": with_addenda, "smolagents": with_smolagents}
