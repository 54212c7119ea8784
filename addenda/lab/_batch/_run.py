"""Many tasks, each in its own session and workspace, going on from wherever they stopped."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from attrs import evolve

from addenda._util.callbacks import do_nothing
from addenda.errors import ConfigError
from addenda.lab._batch._attempt import MakeAgent, attempt
from addenda.lab._batch._results import BatchReport, ResultsFile, TaskResult
from addenda.lab._batch._tasks import Task
from addenda.lab._pool import run_all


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
    """`run_batch` for any way of trying a task: `try_task(folder, task)` is called on a worker."""
    folder = Path(os.path.realpath(out))
    tasks = [_with_seed_found(task, folder) for task in tasks]
    ids = collections.Counter(task.id for task in tasks)
    if repeated := [name for name, count in ids.items() if count > 1]:
        raise ConfigError(f"several tasks have the id {repeated[0]!r:.60}")
    with contextlib.closing(ResultsFile(folder, label)) as results:
        left = [task for task in tasks if not _is_done(task, results.latest.get(task.id))]
        on_start(len(tasks) - len(left))
        work = functools.partial(try_task, folder)
        with contextlib.closing(run_all(work, left, scheduler=scheduler, workers=workers)) as run:
            for _, result in run:
                results.add(result)
                on_result(result)
        return results.report(ids)


def _is_done(task: Task, result: TaskResult | None) -> bool:
    return result is not None and result.outcome != "error" and result.digest == task.digest


def _with_seed_found(task: Task, folder: Path) -> Task:
    if task.seed is None:
        return task
    if not os.path.isdir(task.seed):
        raise ConfigError(f"the seed of task {task.id}, {task.seed}, is not a folder")
    if folder.is_relative_to(seed := Path(task.seed).resolve()):
        raise ConfigError(f"the seed {seed} holds the results folder; choose another with --out")
    return evolve(task, seed=seed)
