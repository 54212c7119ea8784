"""The language policy, and the guards that stand in for walls where the kernel has none.

The policy is RestrictedPython, made to admit modern Python. Under kernel isolation it only refuses.
It rewrites nothing, so code runs at CPython's speed.

Language isolation adds guards, and allows few modules. That stops a model's mistakes and the
well-known escapes. It is not a security boundary.
"""

import ast
import builtins
import dis
import importlib
import os
import re
import sys
import types
from collections.abc import Sequence
from types import CodeType
from typing import Any, NoReturn

from RestrictedPython.Guards import safe_builtins
from RestrictedPython.transformer import (
    INSPECT_ATTRIBUTES,
    RestrictingNodeTransformer,
    copy_locations,
)

_ESCAPES = {
    "__globals__": "use globals() for your own names",
    "__builtins__": "import builtins instead",
    "f_globals": "use globals() for your own names",
    "f_builtins": "import builtins instead",
}
_WATCHED = re.compile("|".join([*_ESCAPES, "__subclasses__"]))
_TO_THE_ROOT = ("__base__", "__bases__", "__mro__", "mro")

_BINDS_GLOBAL = {dis.opmap["STORE_GLOBAL"], dis.opmap["DELETE_GLOBAL"]}
_BINDS_AT_TOP = _BINDS_GLOBAL | {dis.opmap["STORE_NAME"], dis.opmap["DELETE_NAME"]}


class Refused(Exception):
    """The policy refuses a cell, before any of it runs."""


class Policy(RestrictingNodeTransformer):
    """Admits each kind of node as it is, unless a `rule_` method is named after it.

    The stock `visit_` methods guard every operation, and reject much of today's Python.
    """

    @staticmethod
    def may_object_to(source: str) -> bool:
        """Whether the policy could refuse this source. Most cells need no walk of their tree.

        Non-ASCII text always gets one, since it can spell a name in other ways.
        """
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
    if "session" in code.co_names:
        binding = _BINDS_AT_TOP if top_level else _BINDS_GLOBAL
        # Without its constants, since `dis` makes the repr of each, and that of a huge int fails.
        for op in dis.get_instructions(code.replace(co_consts=(None,) * len(code.co_consts))):
            if op.opcode in binding and op.argval == "session":
                raise Refused(
                    f"Line {op.positions and op.positions.lineno}: `session` is the live dict and "
                    'cannot be rebound; use another name, or write to session["memory"].'
                )
    constant: Any
    for constant in code.co_consts:
        if type(constant) is CodeType:
            refuse_rebinding(constant, top_level=False)


# Language isolation

MODULES = (
    *("__future__", "abc", "array", "ast", "asyncio", "base64", "bisect", "calendar", "cmath"),
    *("collections", "collections.abc", "concurrent", "concurrent.futures", "contextlib", "copy"),
    *("csv", "dataclasses", "datetime", "decimal", "difflib", "enum", "fractions", "functools"),
    *("hashlib", "heapq", "io", "itertools", "json", "math", "operator", "pprint", "random", "re"),
    *("statistics", "string", "struct", "textwrap", "time", "typing", "unicodedata"),
)
_ONLY = {
    "ast": ("literal_eval",),
    "asyncio": ("run", "gather", "sleep", "to_thread", "wait_for", "Lock", "Queue", "Semaphore"),
    "concurrent.futures": ("ThreadPoolExecutor", "as_completed", "wait"),
    "io": ("BytesIO", "StringIO"),
}
# These fetch attributes by name, evaluate text, or touch the system.
_WITHHELD = frozenset(
    {"attrgetter", "methodcaller", "Formatter", "get_type_hints", "ForwardRef", "global_enum"}
    | {"singledispatch", "singledispatchmethod", "chdir", "clock_settime", "clock_settime_ns"}
)
_HARMLESS_DUNDERS = frozenset(
    f"__{name}__"
    for name in (
        *("name", "qualname", "doc", "module", "class", "init", "post_init", "new", "call"),
        *("repr", "str", "eq", "ne", "lt", "le", "gt", "ge", "hash", "len", "iter", "next"),
        *("contains", "getitem", "setitem", "delitem", "enter", "exit", "add", "sub", "mul"),
        *("members", "cause", "context", "annotations", "init_subclass"),
    )
)
_MORE_BUILTINS = (
    *("aiter", "all", "anext", "any", "ascii", "bin", "bytearray", "classmethod", "dict", "dir"),
    *("enumerate", "filter", "format", "frozenset", "iter", "list", "map", "max", "memoryview"),
    *("min", "next", "object", "print", "property", "reversed", "set", "staticmethod", "sum"),
    *("super", "tuple", "range", "type", "NotImplemented", "Ellipsis"),
)
_FORBIDDEN_EVENTS = frozenset(
    {"os.system", "os.exec", "os.posix_spawn", "os.spawn", "subprocess.Popen", "os.remove"}
    | {"os.rename", "os.rmdir", "os.mkdir", "os.chmod", "os.chown", "os.link", "os.symlink"}
    | {"os.truncate", "os.utime", "socket.connect", "socket.bind", "socket.sendto"}
    | {"socket.getaddrinfo", "socket.gethostbyname", "ctypes.dlopen", "ctypes.dlsym"}
    | {"sqlite3.connect"}
)
_GUARD = "_own_"
_LEVEL = "under language isolation"


class GuardedPolicy(Policy):
    """The policy of language isolation.

    It also refuses the interpreter's internals, and guards private attributes.
    """

    @staticmethod
    def may_object_to(source: str) -> bool:
        return True

    def rule_Attribute(self, node: ast.Attribute) -> None:
        if _is_internal(node.attr):
            self.error(node, f"{node.attr} is not available {_LEVEL}; use public attributes.")
        elif _is_private(node.attr) or not isinstance(node.ctx, ast.Load):
            # The owner is wrapped, not the access, so name mangling and `+=` work as ever.
            guarded = ast.Call(ast.Name(_GUARD, ast.Load()), [node.value], [])
            copy_locations(guarded, node.value)
            node.value = guarded

    def rule_MatchClass(self, node: ast.MatchClass) -> None:
        for name in node.kwd_attrs:
            if _is_internal(name) or _is_private(name):
                self.error(node, f"a pattern cannot match {name} {_LEVEL}; use public attributes.")

    def rule_Name(self, node: ast.Name) -> None:
        if node.id in (_GUARD, "__builtins__", "__import__"):
            self.error(node, f"the name {node.id} is reserved {_LEVEL}; use another.")


def guarded_builtins() -> dict[str, Any]:
    errors = {
        name: value
        for name, value in vars(builtins).items()
        if isinstance(value, type) and issubclass(value, BaseException)
    }
    absent = ("eval", "exec", "compile", "globals", "locals", "vars", "input", "breakpoint")
    return {
        **{name: value for name, value in safe_builtins.items() if name in vars(builtins)},
        **{name: getattr(builtins, name) for name in _MORE_BUILTINS},
        **errors,
        **{name: _unavailable(name, "write the code out instead") for name in absent},
        "open": _unavailable("open", "use the file tools, such as read and write"),
        "getattr": lambda owner, name, *default: getattr(_checked(owner, name), name, *default),
        "hasattr": hasattr,
        "setattr": lambda owner, name, value: setattr(_own(_checked(owner, name)), name, value),
        "delattr": lambda owner, name: delattr(_own(_checked(owner, name)), name),
        "__import__": _import,
        _GUARD: _own,
    }


def audit() -> None:
    """Install an audit hook that refuses files, sockets and programs, in case a guard fails."""
    libraries = tuple(os.path.realpath(path) + os.sep for path in sys.path if path)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.listdir", "os.scandir"):
            path = arguments[0] or "."
            writing = event == "open" and arguments[2] & (os.O_ACCMODE | os.O_TRUNC | os.O_CREAT)
            if isinstance(path, int) or path == os.devnull:
                return
            if not writing and (os.path.realpath(os.fsdecode(path)) + os.sep).startswith(libraries):
                return
        elif event not in _FORBIDDEN_EVENTS:
            return
        raise PermissionError(f"{event} is not available {_LEVEL}")

    sys.addaudithook(hook)


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _is_internal(name: str) -> bool:
    return name in INSPECT_ATTRIBUTES or (_is_dunder(name) and name not in _HARMLESS_DUNDERS)


def _is_private(name: str) -> bool:
    return name.startswith("_") and not _is_dunder(name)


def _checked(owner: object, name: str) -> object:
    if type(name) is not str or _is_internal(name):
        raise AttributeError(f"{name} is not available {_LEVEL}; use public attributes")
    return _own(owner) if _is_private(name) else owner


def _own(owner: Any) -> Any:
    """Return `owner` if cells defined it, or else raise `AttributeError`.

    Only such an object may have its private attributes read, or any attribute set. Exceptions and
    `decimal`'s objects pass too.
    """
    is_super = type(owner) is super
    subject = owner.__self__ if is_super else owner
    definition = subject if isinstance(subject, type | types.FunctionType) else type(subject)
    if definition.__module__ not in ("__main__", "decimal") and not isinstance(subject, Exception):
        raise AttributeError(
            f"a {type(subject).__name__} object's attributes cannot be set, nor its private ones "
            f"read, {_LEVEL}; use its public methods"
        )
    return owner


def _unavailable(name: str, instead: str) -> Any:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise PermissionError(f"{name}() is not available {_LEVEL}; {instead}")

    return refuse


def _import(
    name: str, _globals: object = None, _locals: object = None,
    fromlist: Sequence[str] | None = (), level: int = 0,
) -> types.ModuleType | None:  # fmt: skip
    if type(fromlist) is list:
        # C code is importing for itself, as strptime does, and takes it from sys.modules.
        importlib.import_module(name)
        return None
    if level or name not in MODULES:
        raise ImportError(f"{name} is not available {_LEVEL}; these are: {', '.join(MODULES[1:])}")
    return _facade(name if fromlist else name.partition(".")[0])


def _facade(name: str) -> types.ModuleType:
    """A module's public names, without the other modules that it imported."""
    module = importlib.import_module(name)
    # Under its real name, `from json import decoder` would fall back to sys.modules.
    facade = types.ModuleType(f"{name} (guarded)", module.__doc__)
    for key in _ONLY.get(name) or dir(module):
        if not key.startswith("_") and key not in _WITHHELD:
            value = getattr(module, key)
            if not isinstance(value, types.ModuleType):
                setattr(facade, key, value)
    for child in MODULES:
        if child.rpartition(".")[0] == name:
            setattr(facade, child.rpartition(".")[2], _facade(child))
    return facade
