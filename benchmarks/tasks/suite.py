"""All the tasks, and one try at one of them."""

import time
from collections.abc import Callable
from pathlib import Path

from attrs import evolve, frozen

from addenda.context._messages import NO_USAGE
from addenda.lab import Task, TaskResult
from addenda.lab._batch._run import new_workspace
from benchmarks.tasks import live_state, programs, tables, tool_chains
from benchmarks.tasks.contenders import CONTENDERS, Answer, Server, run_confined
from benchmarks.tasks.public_tables import read_public_tasks
from benchmarks.tasks.scenario import Scenario

_OUR_OWN = {"tables": tables, "programs": programs, "tools": tool_chains, "state": live_state}
GROUPS = ("unseen", "seen", *_OUR_OWN, "public-unseen", "public-seen", "public")


@frozen
class Entry:
    """A task's place in the suite. An unseen one is for the final figures, never for tuning."""

    family: str
    unseen: bool
    make: Callable[[], Scenario]

    @property
    def groups(self) -> tuple[str, str]:
        """Its family, and whether it is for tuning. The public tasks are counted apart."""
        use = "unseen" if self.unseen else "seen"
        return self.family, f"public-{use}" if self.family == "public" else use


SUITE = {
    make.__name__: Entry(family, make in module.UNSEEN, make)
    for family, module in _OUR_OWN.items()
    for make in (*module.SEEN, *module.UNSEEN)
} | {
    name: Entry("public", unseen, lambda scenario=scenario: scenario)
    for name, unseen, scenario in read_public_tasks()
}


def as_task(name: str) -> Task:
    """The batch's view of a task. Its digest covers the scenario, so an edited one is run again."""
    scenario = SUITE[name].make()
    tools = [(function.__name__, function.__doc__) for function in scenario.tools]
    return Task(name, repr((scenario.questions, scenario.files, tools)))


def attempt(contender: str, server: Server, folder: Path, task: Task) -> TaskResult:
    """Put a task's questions to one agent, in a new workspace, and judge what it did."""
    scenario, workspace = SUITE[task.id].make(), new_workspace(folder, task)
    for name, text in scenario.files.items():
        (workspace / name).write_text(text)
    result = TaskResult(id=task.id, digest=task.digest, model=server.model)
    started = time.monotonic()
    try:
        with CONTENDERS[contender](server, scenario, workspace) as ask:
            answers = [ask(question) for question in scenario.questions]
    except Exception as error:
        return evolve(result, why=f"{type(error).__name__}: {error}")
    seconds = round(time.monotonic() - started, 1)
    why = what_is_wrong(scenario, answers, workspace)
    return evolve(
        result,
        success=why is None,
        why=why,
        stop_reason=answers[-1].stop_reason,
        answer="\n".join(answer.text for answer in answers),
        steps=sum(answer.steps for answer in answers),
        usage=sum((answer.usage for answer in answers), NO_USAGE),
        seconds=seconds,
        workspace=str(workspace),
    )


def what_is_wrong(scenario: Scenario, answers: list[Answer], workspace: Path) -> str | None:
    """Why the task failed, or None if it is right."""
    for question, answer in zip(scenario.questions, answers, strict=True):
        if missing := question.missing_from(answer.text):
            return f"expected {missing}, not {answer.text or answer.stop_reason!r:.200}"
    if scenario.tests:
        (workspace / scenario.tests).unlink(missing_ok=True)
        (workspace / scenario.tests).write_text(scenario.files[scenario.tests])
        ran = run_confined(f"python -m unittest {scenario.tests}", workspace)
        if ran.exit_code != 0:
            return f"the tests fail: {ran.stderr.strip().rpartition(chr(10))[2]}"
    return scenario.wrong_effect() if scenario.wrong_effect else None
