"""Batches: many tasks, each in its own session and workspace."""

from addenda.lab._batch._attempt import new_workspace
from addenda.lab._batch._results import FORMAT, BatchReport, TaskResult
from addenda.lab._batch._run import run_attempts, run_batch
from addenda.lab._batch._tasks import Task, read_tasks

__all__ = [
    "FORMAT",
    "BatchReport",
    "Task",
    "TaskResult",
    "new_workspace",
    "read_tasks",
    "run_attempts",
    "run_batch",
]
