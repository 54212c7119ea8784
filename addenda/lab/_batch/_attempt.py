"""One try at one task, on a worker: a new workspace, a new session, and the verdict."""

import itertools
import json
import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from attrs import evolve

from addenda._util.log import ignoring
from addenda.context._api import NO_USAGE
from addenda.errors import AddendaError, ConfigError, ModelError
from addenda.lab._batch._results import TaskResult
from addenda.lab._batch._tasks import Task
from addenda.loop import Agent, Turn
from addenda.loop._api import backend_of
from addenda.renderers._api import cut_text
from addenda.sandbox._api import Backend, run_command

MakeAgent = Callable[[Path], Agent]


def attempt(make_agent: MakeAgent, folder: Path, task: Task) -> TaskResult:
    """Raises only what would be the end of every other task too."""
    started, result = time.monotonic(), TaskResult(id=task.id, digest=task.digest)
    workspace = new_workspace(folder, task)
    try:
        if task.seed:
            shutil.copytree(task.seed, workspace, symlinks=True, dirs_exist_ok=True)
    except OSError as error:
        return evolve(result, why=cut_text(f"cannot copy the seed: {error}", 2000))
    with make_agent(workspace) as agent:
        backend = backend_of(agent)
        if task.check and backend.guarded:
            raise ConfigError(f"the check of task {task.id} needs kernel isolation")
        turn = None
        try:
            turn = agent.run(task.prompt)
        except Exception as error:
            if isinstance(error, ModelError) and error.fault in ("auth", "quota"):
                raise
            result = evolve(result, why=_said(error))
        route = agent.session.get("routing")
        result = evolve(
            result,
            usage=agent.usage if route else NO_USAGE,
            model=f"{route['provider']}:{route['model']}" if route else None,
            session=agent.session_id,
            workspace=str(workspace),
        )
    if turn:  # judged only now, when nothing that the model started is still running
        result = _judged(evolve(result, answer=turn.answer, steps=turn.steps), task, turn, backend)
    return evolve(result, seconds=round(time.monotonic() - started, 3))


def new_workspace(folder: Path, task: Task) -> Path:
    """Never an earlier try's, which a worker that was cut off may still be writing."""
    parent = folder / "workspaces" / re.sub(r"[^\w-]", "_", task.id[:60])
    try:
        parent.mkdir(parents=True, exist_ok=True)
        tries = itertools.count(1)
        while True:
            with ignoring(FileExistsError):
                (workspace := parent / str(next(tries))).mkdir()
                return workspace
    except OSError as error:
        raise AddendaError(f"cannot make a workspace in {parent}: {error.strerror}") from None


def _judged(result: TaskResult, task: Task, turn: Turn, backend: Backend) -> TaskResult:
    fault = None
    if task.expect is not None and not _is_expected(turn, task.expect):
        fault = turn.error or f"expected {task.expect!r:.200}, not {turn.answer!r:.200}"
    elif task.check:
        try:
            fault = _check(task.check, task.check_timeout, backend)
        except NotADirectoryError:
            fault = "the workspace is gone"
        except (AddendaError, OSError) as error:
            return evolve(result, why=f"the check could not run: {_said(error)}")
    success = None if task.expect is None and not task.check else fault is None
    return evolve(result, success=success, stop_reason=turn.stop_reason, why=fault or turn.error)


def _is_expected(turn: Turn, expected: object) -> bool:
    if turn.stop_reason != "answered":
        return False
    if isinstance(expected, str):
        return turn.answer.strip() == expected.strip()
    value = turn.value
    if value is None or isinstance(value, str):
        with ignoring(ValueError, RecursionError):
            value = json.loads(turn.answer)
    return bool(value == expected) and isinstance(value, bool) == isinstance(expected, bool)


def _check(command: str, seconds: float, backend: Backend) -> str | None:
    """Why it failed. It has the walls that the cells had, since it may run what they wrote."""
    ran = run_command(backend, command, seconds)
    if ran.exit_code == 0:
        return None
    outcome = ran.stopped or f"exit status {ran.exit_code}"
    return f"the check failed ({outcome})\n{cut_text(ran.stdout + ran.stderr, 2000)}".strip()


def _said(error: Exception) -> str:
    return str(error) if isinstance(error, AddendaError) else f"{type(error).__name__}: {error}"
