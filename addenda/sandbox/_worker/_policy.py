"""The language policy: RestrictedPython, made to admit modern Python.

Under kernel isolation it only refuses; it rewrites nothing, so code runs at CPython's speed.
"""

import ast
import dis
import re
from types import CodeType
from typing import Any

from RestrictedPython.transformer import RestrictingNodeTransformer

_ESCAPES = {
    "__globals__": "use globals() for your own names",
    "__builtins__": "import builtins instead",
    "f_globals": "use globals() for your own names",
    "f_builtins": "import builtins instead",
}
_WATCHED = re.compile("|".join([*_ESCAPES, "__subclasses__"]))
_TO_THE_ROOT = ("__base__", "__bases__", "__mro__", "mro")


class Refused(Exception):
    """The policy refuses a cell, before any of it runs."""


class Policy(RestrictingNodeTransformer):
    """Admits each kind of node as it is, unless a `rule_` method is named after it.

    The stock `visit_` methods guard every operation, and reject much of today's Python.
    """

    @staticmethod
    def may_object_to(source: str) -> bool:
        """Most cells need no walk of their tree. Non-ASCII text can spell a name in other ways."""
        return not source.isascii() or _WATCHED.search(source) is not None

    def apply(self, tree: ast.Module) -> None:
        for node in list(ast.walk(tree)):  # not recursive: long expressions are deep trees
            if rule := getattr(self, f"rule_{type(node).__name__}", None):
                rule(node)
        if self.errors:
            raise Refused("\n".join(dict.fromkeys(self.errors)))

    def rule_Attribute(self, node: ast.Attribute) -> None:
        if instead := _ESCAPES.get(node.attr):
            self.error(node, f"{node.attr} is an introspection escape; {instead}.")
        elif node.attr == "__subclasses__" and _reaches_for_root(node.value):
            self.error(
                node,
                "listing the subclasses of object is an introspection escape; "
                "import the class that you need, or call __subclasses__ on your own class by name.",
            )


def _reaches_for_root(node: ast.expr) -> bool:
    if isinstance(node, ast.Name):
        return node.id in ("object", "type")
    return any(isinstance(n, ast.Attribute) and n.attr in _TO_THE_ROOT for n in ast.walk(node))


def refuse_rebinding(code: CodeType, top_level: bool = True) -> None:
    """Refuse to bind the global `session`. The compiler has already worked out every scope."""
    if "session" in code.co_names and _may_bind(code, top_level):
        binding = _BINDS_AT_TOP if top_level else _BINDS_GLOBAL
        for op in dis.get_instructions(code):
            if op.opcode in binding and op.argval == "session":
                raise Refused(
                    f"Line {op.positions and op.positions.lineno}: `session` is the live dict and "
                    'cannot be rebound; use another name, or write to session["memory"].'
                )
    constant: Any
    for constant in code.co_consts:
        if type(constant) is CodeType:
            refuse_rebinding(constant, top_level=False)


_BINDS_GLOBAL = {dis.opmap["STORE_GLOBAL"], dis.opmap["DELETE_GLOBAL"]}
_BINDS_AT_TOP = _BINDS_GLOBAL | {dis.opmap["STORE_NAME"], dis.opmap["DELETE_NAME"]}


def _may_bind(code: CodeType, top_level: bool) -> bool:
    """A quick look at the raw bytes, since disassembling is slow and most cells only read."""
    index, raw = code.co_names.index("session") % 256, code.co_code
    return any(bytes((op, index)) in raw for op in (_BINDS_AT_TOP if top_level else _BINDS_GLOBAL))
