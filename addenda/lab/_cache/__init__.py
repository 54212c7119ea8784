"""Prompt-cache experiments."""

from addenda.lab._cache._bill import Bill
from addenda.lab._cache._compare import compare, tune
from addenda.lab._cache._live import Measurement, Trial, measure
from addenda.lab._cache._probe import Answer, probe
from addenda.lab._cache._results import BreakEven, Comparison, Conditions, Row
from addenda.lab._cache._rules import Rules
from addenda.lab._cache._simulator import Use
from addenda.lab._cache._steps import StepView
from addenda.lab._cache._wrapper import with_strategy

__all__ = [
    "Answer",
    "Bill",
    "BreakEven",
    "Comparison",
    "Conditions",
    "Measurement",
    "Row",
    "Rules",
    "StepView",
    "Trial",
    "Use",
    "compare",
    "measure",
    "probe",
    "tune",
    "with_strategy",
]
