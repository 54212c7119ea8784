"""Finding broken prompt prefixes in any agent's traffic."""

from addenda.lab._audit._breaks import Break, first_break
from addenda.lab._audit._proxy import Recorder
from addenda.lab._audit._report import Audit, Finding, audit

__all__ = ["Audit", "Break", "Finding", "Recorder", "audit", "first_break"]
