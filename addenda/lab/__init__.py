"""Reading journals: a session's prompt and dict at any step, and whether they were true."""

from addenda.lab._blame import Edit, blame
from addenda.lab._diff import Difference, differences
from addenda.lab._history import History, load
from addenda.lab._replay import Replayed, replay
from addenda.lab._steps import Step, steps
from addenda.lab._verify import Verdict, verify

__all__ = [
    "Difference",
    "Edit",
    "History",
    "Replayed",
    "Step",
    "Verdict",
    "blame",
    "differences",
    "load",
    "replay",
    "steps",
    "verify",
]
