"""Running many tasks, each in its own session and workspace.

A batch that was stopped goes on with the tasks that have no result yet. Each attempt runs on a
worker, which makes the workspace and the session, and judges the outcome.
"""

import collections
import contextlib
import functools
import hashlib
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from attrs import evolve

from addenda._util.aio import do_nothing
from addenda._util.log import ignoring
from addenda.context._data._plain import to_plain
from addenda.context._messages import NO_USAGE
from addenda.errors import AddendaError, ConfigError, ModelError, StateError
from addenda.lab._batch._tasks import BatchReport, ResultsFile, Task, TaskResult
from addenda.lab._pool import run_all
from addenda.loop import Agent, Turn
from addenda.loop._insides import backend_of
from addenda.renderers._values import cut_text
from addenda.sandbox._host._backends import Backend
from addenda.workspace._tools import run_command

MakeAgent = Callable[[Path], Agent]


def run_batch(
    tasks: Iterable[Task],
    make_agent: MakeAgent,
    out: str | os.PathLike[str],
    *,
    label: Mapping[str, str] | None = None,
    scheduler: str | None = None,
    workers: int | None = None,
    on_start: Callable[[int], object] = do_nothing,
    on_result: Callable[[TaskResult], object] = do_nothing,
) -> BatchReport:
    """Run the tasks that have no result in the folder `out` yet, or only an error.

    `make_agent(workspace)` is pickled and called on a worker, so it must hold no key. Results with
    another `label` are refused. `on_start` gets the number of tasks that are already done.
    """
    return run_attempts(
        tasks,
        functools.partial(attempt, make_agent),
        out,
        label=label or {},
        scheduler=scheduler,
        workers=workers,
        on_start=on_start,
        on_result=on_result,
    )


def run_attempts(
    tasks: Iterable[Task],
    try_task: Callable[[Path, Task], TaskResult],
    out: str | os.PathLike[str],
    *,
    label: Mapping[str, str],
    scheduler: str | None,
    workers: int | None,
    on_start: Callable[[int], object],
    on_result: Callable[[TaskResult], object],
) -> BatchReport:
    """Run a batch as `run_batch` does, but with any way of trying a task.

    `try_task(folder, task)` is called on a worker.
    """
    folder = Path(os.path.realpath(out))
    tasks = [_with_seed_found(task, folder) for task in tasks]
    ids = collections.Counter(task.id for task in tasks)
    if repeated := [name for name, count in ids.items() if count > 1]:
        raise ConfigError(f"several tasks have the id {repeated[0]!r:.60}")
    with contextlib.closing(ResultsFile(folder, label)) as results:
        seeds = {seed: _hash_of_folder(seed) for seed in {task.seed for task in tasks} if seed}
        digests = {task.id: task.digest + (seeds[task.seed] if task.seed else "") for task in tasks}
        left = [t for t in tasks if not _is_done(t, digests[t.id], results.latest.get(t.id))]
        on_start(len(tasks) - len(left))
        work = functools.partial(try_task, folder)
        with contextlib.closing(run_all(work, left, scheduler=scheduler, workers=workers)) as run:
            for _, result in run:
                results.add(result := evolve(result, digest=digests[result.id]))
                on_result(result)
        return results.report(ids)


def _is_done(task: Task, digest: str, result: TaskResult | None) -> bool:
    """An earlier release's result has only the task's own digest, without its seed's hash."""
    if result is None or result.outcome == "error":
        return False
    return result.digest in (digest, task.digest)


def _hash_of_folder(root: str | os.PathLike[str]) -> str:
    """A hash of the names and contents of the files, without those that change by mere use."""
    hashed = hashlib.sha256()
    for folder, folders, files in os.walk(root):
        folders[:] = sorted(set(folders) - {".git", "__pycache__"})
        for path in filter(os.path.isfile, (os.path.join(folder, name) for name in sorted(files))):
            with ignoring(OSError), open(path, "rb") as file:
                hashed.update(os.fsencode(os.path.relpath(path, root)))
                hashed.update(hashlib.file_digest(file, "sha256").digest())
    return hashed.hexdigest()[:16]


def _with_seed_found(task: Task, folder: Path) -> Task:
    if task.seed is None:
        return task
    if not os.path.isdir(task.seed):
        raise ConfigError(f"the seed of task {task.id}, {task.seed}, is not a folder")
    if folder.is_relative_to(seed := Path(task.seed).resolve()):
        raise ConfigError(f"the seed {seed} holds the results folder; choose another with --out")
    return evolve(task, seed=seed)


# One attempt, on a worker.


def attempt(make_agent: MakeAgent, folder: Path, task: Task) -> TaskResult:
    """Try one task in a new workspace and session, and judge the outcome.

    Only an error that would stop every other task too is raised. The others go in the result.
    """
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
    """Make an empty workspace for one attempt at a task.

    An earlier attempt's is never reused, since a worker that was cut off may still be writing it.
    """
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
    with ignoring(StateError):  # a task states a record as its fields, and a tuple as a list
        value, expected = to_plain(value), to_plain(expected)
    return bool(value == expected) and isinstance(value, bool) == isinstance(expected, bool)


def _check(command: str, seconds: float, backend: Backend) -> str | None:
    """Run a task's check, and return why it failed, or None if it passed.

    It is confined as the cells were, since it may run what they wrote.
    """
    ran = run_command(backend, command, seconds)
    if ran.exit_code == 0:
        return None
    outcome = ran.stopped or f"exit status {ran.exit_code}"
    return f"the check failed ({outcome})\n{cut_text(ran.stdout + ran.stderr, 2000)}".strip()


def _said(error: Exception) -> str:
    return str(error) if isinstance(error, AddendaError) else f"{type(error).__name__}: {error}"
