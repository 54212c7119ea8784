"""The table of tools. Each is one `Op`, from which its stub, schema and checks are all made."""

from addenda.tools._op import Op, Tag, tool
from addenda.tools._table import OpTable, Outcome

__all__ = ["Op", "OpTable", "Outcome", "Tag", "tool"]
