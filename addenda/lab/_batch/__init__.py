"""Batches: many tasks, each in its own session and workspace."""

from addenda.lab._batch._run import new_workspace, run_attempts, run_batch
from addenda.lab._batch._tasks import FORMAT, BatchReport, Task, TaskResult, read_tasks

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
