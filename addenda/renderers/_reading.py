"""The inverse of rendering: blocks and deltas read back as data, without executing anything."""

import ast
from typing import Any

from attrs import evolve

from addenda._util.syntax import parse_python
from addenda.context._api import Assign, Change, Data, Delete, Extend, Key, KeyPath, Move, Replace
from addenda.errors import StateError
from addenda.renderers._block import block_literal


def read_block(text: str) -> Data:
    source = block_literal(text)
    state = source and read_literal(source)
    if not isinstance(state, dict):
        raise StateError("the system text does not end with a block")
    return state


def read_changes(text: str) -> list[Change]:
    """The changes that the statements of any dialect make."""
    changes, lines = [], text.encode(errors="replace").splitlines()
    for statement in _parse(text):
        rest = lines[(statement.end_lineno or 1) - 1][statement.end_col_offset :].decode()
        about = rest.partition("# ")[2]
        changes += [evolve(c, about=about) if about else c for c in _changes(statement)]
    return changes


def read_literal(text: str) -> Any:
    match _parse(text):
        case [ast.Expr(node)]:
            return _value(node)
    raise StateError(f"not a literal: {text[:80]}")


def read_arguments(text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `render_arguments`."""
    match _parse(f"call({text})"):
        case [ast.Expr(ast.Call(args=args, keywords=keywords))]:
            return tuple(map(_value, args)), {str(k.arg): _value(k.value) for k in keywords}
    raise StateError(f"not the arguments of a call: {text[:80]}")


def _parse(text: str) -> list[ast.stmt]:
    try:
        return parse_python(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise StateError(f"not valid Python: {error}") from None


def _changes(statement: ast.stmt) -> list[Change]:
    match statement:
        case ast.Delete([ast.Subscript() as target]):
            return [Delete(_path(target))]
        case ast.Assign([ast.Subscript() as target], value):
            return _assigned(_path(target), value)
        case ast.AugAssign(ast.Subscript() as target, ast.Add(), ast.List([item])) if (
            source := _popped(item)
        ):
            return [Move(_path(target), source, appends=True)]
        case ast.AugAssign(ast.Subscript() as target, ast.Add(), value):
            if isinstance(more := _value(value), list | str):
                return [Extend(_path(target), more)]
        case ast.AugAssign(ast.Subscript() as target, ast.BitOr(), ast.Dict() as fields):
            return [Assign((*_path(target), key), item) for key, item in _value(fields).items()]
    raise StateError(f"line {statement.lineno} is not an assignment or a del under session")


def _assigned(path: KeyPath, value: ast.expr) -> list[Change]:
    match path[-1], value:
        case slice(), ast.List([item]) if source := _popped(item):
            return [Move(path, source)]
        case str(), _ if source := _popped(value):
            return [Move(path, source)]
    return _replacements(path, value) or [Assign(path, _value(value))]


def _popped(node: ast.expr) -> KeyPath | None:
    match node:
        case ast.Call(ast.Attribute(owner, "pop"), [ast.Constant() as key], []):
            return (*_path(owner), _key(key))
    return None


def _replacements(path: KeyPath, node: ast.expr) -> list[Change]:
    """Of `path.replace(...).replace(...)`, whose last call is the outermost node."""
    found: list[Change] = []
    while True:
        match node:
            case ast.Call(
                ast.Attribute(owner, "replace"),
                [ast.Constant(str(old)), ast.Constant(str(new))],
                [],
            ):
                found, node = [Replace(path, old, new), *found], owner
            case _ if found and _path(node) != path:
                raise StateError(f"line {node.lineno} assigns the edit of another string")
            case _:
                return found


def _path(node: ast.expr) -> KeyPath:
    keys = []
    while isinstance(node, ast.Subscript):
        keys.append(_key(node.slice))
        node = node.value
    if not (isinstance(node, ast.Name) and node.id == "session"):
        raise StateError(f"line {node.lineno} changes something other than session")
    return tuple(reversed(keys))


def _key(node: ast.expr) -> Key:
    match node:
        case ast.Constant(str() | int() as key):
            return key
        case ast.Slice(lower, upper, None):
            return slice(_value(lower) if lower else 0, upper and _value(upper))
    raise StateError(f"line {node.lineno} has a key that is not a string, an index or a slice")


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(None | str() | int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.List(items):
            return [_value(item) for item in items]
        case ast.Dict(keys, items) if all(isinstance(key, ast.Constant) for key in keys):
            return {_value(key): _value(item) for key, item in zip(keys, items, strict=True)}
        case ast.Call(ast.Name("float"), [ast.Constant("inf" | "-inf" | "nan" as name)], []):
            return float(name)
    raise StateError(f"line {getattr(node, 'lineno', 1)} holds something other than plain data")
