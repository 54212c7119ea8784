"""Finding what loses the prompt cache in any agent's traffic, and what that costs."""

from addenda.lab._audit._breaks import Break, first_break
from addenda.lab._audit._explaining import (
    about_deltas,
    as_csv,
    as_page,
    bill,
    headline,
    loss_of,
    money,
    remarks,
    shares,
    tables,
    where_it_went,
    worst_first,
)
from addenda.lab._audit._proxy import Recorder
from addenda.lab._audit._report import audit
from addenda.lab._audit._results import Audit, Finding
from addenda.lab._audit._spending import spending, spending_by
from addenda.lab._audit._what_if import what_if

__all__ = [
    "Audit",
    "Break",
    "Finding",
    "Recorder",
    "about_deltas",
    "as_csv",
    "as_page",
    "audit",
    "bill",
    "first_break",
    "headline",
    "loss_of",
    "money",
    "remarks",
    "shares",
    "spending",
    "spending_by",
    "tables",
    "what_if",
    "where_it_went",
    "worst_first",
]
