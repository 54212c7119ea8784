"""The op table: one entry for each tool, from which all that is known about it is made."""

from addenda.tools._op import Op, Tag, tool
from addenda.tools._table import OpTable, Outcome

__all__ = ["Op", "OpTable", "Outcome", "Tag", "tool"]
