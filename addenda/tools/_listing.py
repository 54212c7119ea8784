"""How the tools are told to the model: within a fixed budget, however many there are."""

from collections.abc import Container, Mapping

from addenda.renderers._block import fenced
from addenda.tools._table import OpTable

BUDGET_CHARS = 7000  # about 2,000 tokens
_MOST_ANNOUNCED = 30


def render_tools(table: OpTable, first: Container[str]) -> str:
    """Whole stubs if they fit; else brief ones, as many as fit. Those in `first` stay whole."""
    ops = sorted(table, key=lambda op: op.python_name not in first)
    stubs, more = [op.stub() for op in ops], ""
    if sum(len(stub) + 1 for stub in stubs) > BUDGET_CHARS:
        stubs, room = [], BUDGET_CHARS
        for op in ops:
            if len(stub := op.stub(brief=op.python_name not in first)) < room:
                stubs.append(stub)
                room -= len(stub) + 1
        more = f"\n{len(ops) - len(stubs)} more tools exist; use apropos() and doc()."
    return f"# Tools\n{fenced(chr(10).join(stubs))}{more}" if stubs else ""


def signatures(table: OpTable) -> dict[str, str]:
    return {op.python_name: " | ".join(op.signatures)[:300] for op in table}


def announcements(table: OpTable, frozen: Mapping[str, str]) -> dict[str, str | None]:
    """`session["tools"]`: how the tools differ from those that the prompt was frozen with."""
    now = signatures(table)
    changed: dict[str, str | None] = {
        name: f"{signature}: {table[name].summary}".removesuffix(": ")
        for name, signature in now.items()
        if frozen.get(name) != signature
    }
    changed |= dict.fromkeys(name for name in frozen if name not in now)
    if (more := len(changed) - _MOST_ANNOUNCED) > 0:
        changed = dict(list(changed.items())[:_MOST_ANNOUNCED]) | {
            "...": f"{more} more; see apropos()"
        }
    return changed
