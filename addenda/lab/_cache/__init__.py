"""Prompt-cache experiments."""

from addenda.lab._cache._compare import BreakEven, Comparison, Conditions, Row, compare, tune
from addenda.lab._cache._live import Bill, Measurement, Trial, check_model, measure
from addenda.lab._cache._page import as_page
from addenda.lab._cache._probe import Answer, probe
from addenda.lab._cache._report import (
    FORMAT,
    Table,
    answers,
    as_csv,
    basis,
    findings,
    probe_answer,
    probe_table,
    tables,
)
from addenda.lab._cache._simulator import Use
from addenda.lab._cache._strategies import STRATEGIES, StepView, with_strategy
from addenda.models._prices import CACHES, SECONDS_IN, Rules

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
    "probe_answer",
    "probe_table",
    "tables",
    "tune",
    "with_strategy",
]
