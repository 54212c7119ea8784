"""Prompt-cache experiments."""

from addenda.lab._cache._bill import Bill
from addenda.lab._cache._checkup import check_model
from addenda.lab._cache._compare import compare, tune
from addenda.lab._cache._findings import answers, basis, findings
from addenda.lab._cache._live import Measurement, Trial, measure
from addenda.lab._cache._page import as_page
from addenda.lab._cache._probe import Answer, probe, probe_table
from addenda.lab._cache._report import FORMAT, Table, as_csv, tables
from addenda.lab._cache._results import BreakEven, Comparison, Conditions, Row
from addenda.lab._cache._simulator import Use
from addenda.lab._cache._steps import StepView
from addenda.lab._cache._strategies import STRATEGIES
from addenda.lab._cache._wrapper import with_strategy
from addenda.models._api import CACHES, SECONDS_IN, Rules

__all__ = [
    "CACHES",
    "FORMAT",
    "SECONDS_IN",
    "STRATEGIES",
    "Answer",
    "Bill",
    "BreakEven",
    "Comparison",
    "Conditions",
    "Measurement",
    "Row",
    "Rules",
    "StepView",
    "Table",
    "Trial",
    "Use",
    "answers",
    "as_csv",
    "as_page",
    "basis",
    "check_model",
    "compare",
    "findings",
    "measure",
    "probe",
    "probe_table",
    "tables",
    "tune",
    "with_strategy",
]
