"""Reading stored sessions. Nothing here starts an agent or a sandbox."""

from addenda.journal._lines import Record
from addenda.journal._sessions import Summary
from addenda.lab._sessions._blame import Difference, Edit, blame, differences
from addenda.lab._sessions._history import (
    History,
    child_of,
    history_of,
    import_session,
    load,
    request_place,
)
from addenda.lab._sessions._steps import Step, steps
from addenda.lab._sessions._stores import SessionStore, open_store
from addenda.lab._sessions._verify import Verdict, verify

__all__ = [
    "Difference",
    "Edit",
    "History",
    "Record",
    "SessionStore",
    "Step",
    "Summary",
    "Verdict",
    "blame",
    "child_of",
    "differences",
    "history_of",
    "import_session",
    "load",
    "open_store",
    "request_place",
    "steps",
    "verify",
]
