"""How the tools are told to the model: within a fixed budget, however many there are."""

from collections.abc import Container, Mapping

from addenda._util.wording import clipped
from addenda.context._api import sendable
from addenda.renderers._api import cut_text, fenced
from addenda.tools._op import Op, records_of, render_def
from addenda.tools._table import OpTable

BUDGET_CHARS = 7000  # about 2,000 tokens
_MOST_ANNOUNCED, _ANNOUNCED_CHARS = 30, 250
_RESTATED_CHARS = 3000


def render_tools(table: OpTable, first: Container[str]) -> str:
    """Whole stubs if they fit; else brief ones, as many as fit. Those in `first` stay whole."""
    ops = sorted(table, key=lambda op: op.python_name not in first)
    lines = dict.fromkeys(line for op in ops for line in (*records_of(op), render_def(op)))
    text, more = "\n".join(lines), ""
    if len(text) >= BUDGET_CHARS:
        stubs, room = [], BUDGET_CHARS
        for op in ops:
            if len(stub := render_def(op, brief=op.python_name not in first)) < room:
                stubs.append(stub)
                room -= len(stub) + 1
        text = "\n".join(stubs)
        more = f"\n{len(ops) - len(stubs)} more tools exist; use apropos() and doc()."
    return f"# Tools\n{fenced(text)}{more}" if text else ""


def signatures(table: OpTable) -> dict[str, str]:
    return {op.python_name: " | ".join(op.signatures)[:300] for op in table}


def announcements(table: OpTable, frozen: Mapping[str, str], listing: str) -> dict[str, str | None]:
    """`session["tools"]`: how the tools differ from those that the prompt was frozen with.

    `frozen` has their signatures, and `listing` is the text in which the prompt shows them.
    """
    now, changed = signatures(table), dict[str, str | None]()
    for name, signature in now.items():
        if _is_misdescribed(table[name], listing):
            changed[name] = cut_text(table[name].stub(), _RESTATED_CHARS)
        elif frozen.get(name) != signature:
            changed[name] = _announced(signature, table[name])
    changed |= dict.fromkeys(name for name in frozen if name not in now)
    if (more := len(changed) - _MOST_ANNOUNCED) > 0:
        changed = dict(list(changed.items())[:_MOST_ANNOUNCED]) | {
            "...": f"{more} more; see apropos()"
        }
    return changed


def _is_misdescribed(op: Op, listing: str) -> bool:
    """Whether `listing` has this very signature, with a docstring or a record that is outdated."""

    def has(text: str) -> bool:
        return f"\n{sendable(text)}\n" in listing

    if f"\ndef {op.signatures[-1]}:" not in listing:
        return False
    if not has(render_def(op)) and not has(render_def(op, brief=True)):
        return True
    # A listing that had no room shows no record at all, and then none can be outdated.
    shown = (line for line in records_of(op) if _defines(listing, line))
    return not all(map(has, shown))


def _defines(listing: str, record: str) -> bool:
    """Whether `listing` has a record of the same name."""
    return f"\n{record.partition(' = ')[0]} = " in listing


def _announced(signature: str, op: Op) -> str:
    hint = "doc() gives the types' fields." if records_of(op) else ""
    about = clipped(" ".join(op.doc.split("\n\n")[0].split()), _ANNOUNCED_CHARS)
    return f"{signature}: {about} {hint}".rstrip().removesuffix(":")
