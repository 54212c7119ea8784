"""Reading journals and experimenting with caches: the functions behind the lab's commands."""

from addenda.lab._audit import Audit, Break, Finding, Recorder, audit, first_break
from addenda.lab._batch import run_batch
from addenda.lab._batch_results import BatchReport, TaskResult
from addenda.lab._batch_tasks import Task, read_tasks
from addenda.lab._blame import Edit, blame
from addenda.lab._cache import (
    Comparison,
    Measurement,
    Rules,
    compare,
    measure,
    probe,
    with_strategy,
)
from addenda.lab._diff import Difference, differences
from addenda.lab._history import History, load
from addenda.lab._inspector import inspector_page
from addenda.lab._replay import Replayed, replay
from addenda.lab._steps import Step, steps
from addenda.lab._verify import Verdict, verify

__all__ = [
    "Audit",
    "BatchReport",
    "Break",
    "Comparison",
    "Difference",
    "Edit",
    "Finding",
    "History",
    "Measurement",
    "Recorder",
    "Replayed",
    "Rules",
    "Step",
    "Task",
    "TaskResult",
    "Verdict",
    "audit",
    "blame",
    "compare",
    "differences",
    "first_break",
    "inspector_page",
    "load",
    "measure",
    "probe",
    "read_tasks",
    "replay",
    "run_batch",
    "steps",
    "verify",
    "with_strategy",
]
