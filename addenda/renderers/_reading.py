"""The inverse of rendering: blocks and deltas read back as data, without executing anything."""

import ast
from typing import Any

from addenda.context._api import Assign, Change, Data, Delete, Key, KeyPath
from addenda.errors import StateError
from addenda.renderers._block import block_literal


def read_block(text: str) -> Data:
    source = block_literal(text)
    state = source and read_literal(source)
    if not isinstance(state, dict):
        raise StateError("the system text does not end with a block")
    return state


def read_changes(text: str) -> list[Change]:
    return [_change(statement) for statement in _parse(text)]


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
        return ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise StateError(f"not valid Python: {error}") from None


def _change(statement: ast.stmt) -> Change:
    match statement:
        case ast.Assign([ast.Subscript() as target], value):
            return Assign(_path(target), _value(value))
        case ast.Delete([ast.Subscript() as target]):
            return Delete(_path(target))
    raise StateError(f"line {statement.lineno} is not an assignment or a del under session")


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
