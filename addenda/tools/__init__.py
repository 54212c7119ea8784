"""The op table: one entry for each tool, from which all that is known about it is made."""

from addenda.sandbox._names import python_name
from addenda.tools._op import Op, Shape, tool
from addenda.tools._table import OpTable, Outcome

__all__ = ["Op", "OpTable", "Outcome", "Shape", "python_name", "tool"]
