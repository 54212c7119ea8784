"""Reading journals and experimenting with caches: the functions behind the lab's commands."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from addenda.lab._audit import Audit, Break, Finding, Recorder, audit, first_break
    from addenda.lab._batch import BatchReport, Task, TaskResult, read_tasks, run_batch
    from addenda.lab._cache import (
        Answer,
        Bill,
        BreakEven,
        Comparison,
        Conditions,
        Measurement,
        Row,
        Rules,
        StepView,
        Trial,
        Use,
        as_csv,
        compare,
        measure,
        probe,
        tune,
        with_strategy,
    )
    from addenda.lab._inspector import inspector_page
    from addenda.lab._replay import Replayed, replay
    from addenda.lab._sessions import (
        Difference,
        Edit,
        History,
        Record,
        SessionStore,
        Step,
        Summary,
        Verdict,
        blame,
        differences,
        import_session,
        load,
        open_store,
        steps,
        verify,
    )

__all__ = [
    "Answer",
    "Audit",
    "BatchReport",
    "Bill",
    "Break",
    "BreakEven",
    "Comparison",
    "Conditions",
    "Difference",
    "Edit",
    "Finding",
    "History",
    "Measurement",
    "Record",
    "Recorder",
    "Replayed",
    "Row",
    "Rules",
    "SessionStore",
    "Step",
    "StepView",
    "Summary",
    "Task",
    "TaskResult",
    "Trial",
    "Use",
    "Verdict",
    "as_csv",
    "audit",
    "blame",
    "compare",
    "differences",
    "first_break",
    "import_session",
    "inspector_page",
    "load",
    "measure",
    "open_store",
    "probe",
    "read_tasks",
    "replay",
    "run_batch",
    "steps",
    "tune",
    "verify",
    "with_strategy",
]

# Loaded on first use, so that reading a journal waits for no template engine or HTTP client.
_HOMES = {
    "._audit": "Audit Break Finding Recorder audit first_break",
    "._batch": "BatchReport Task TaskResult read_tasks run_batch",
    "._inspector": "inspector_page",
    "._replay": "Replayed replay",
    "._sessions": "Difference Edit History Record SessionStore Step Summary Verdict blame "
    "differences import_session load open_store steps verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'addenda.lab' has no attribute {name!r}")
        home = next((home for home, names in _HOMES.items() if name in names.split()), "._cache")
        return getattr(importlib.import_module(home, __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
