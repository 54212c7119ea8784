"""Prompt-cache experiments."""

from addenda.lab._cache._compare import Comparison, compare
from addenda.lab._cache._live import Measurement, measure
from addenda.lab._cache._probe import probe
from addenda.lab._cache._rules import Rules
from addenda.lab._cache._wrapper import with_strategy

__all__ = [
    "Comparison",
    "Measurement",
    "Rules",
    "compare",
    "measure",
    "probe",
    "with_strategy",
]
