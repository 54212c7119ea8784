"""Reading journals: a session's prompt and dict at any step, and whether they were true."""

from addenda.lab._diff import Difference, differences
from addenda.lab._history import History, load
from addenda.lab._verify import Verdict, verify

__all__ = ["Difference", "History", "Verdict", "differences", "load", "verify"]
