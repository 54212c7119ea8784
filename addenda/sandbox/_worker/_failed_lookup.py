"""Finds the `x[key]` at which a cell failed, and the value of its `x`, without running anything."""

import ast
import itertools
import linecache
import sys
from collections.abc import Iterable
from types import FrameType, TracebackType
from typing import Any

_INLINED = (ast.ListComp, ast.SetComp, ast.DictComp)


def subscripted(place: TracebackType) -> ast.Subscript | None:
    """The `x[key]` whose reading raised."""
    positions = itertools.islice(place.tb_frame.f_code.co_positions(), place.tb_lasti // 2, None)
    span = next(positions)
    for node in _nodes_of(place):
        if isinstance(node, ast.Subscript) and _span_of(node) == span:
            return node if isinstance(node.ctx, ast.Load) else None
    return None


def failing_value(failed: ast.Subscript, place: TracebackType) -> Any:
    """Its `x`. Since Python 3.12 a comprehension's variable is gone, so it is looked for again."""
    frame = place.tb_frame
    for node in _nodes_of(place) if sys.version_info >= (3, 12) else ():
        if isinstance(node, _INLINED) and _span_of(failed) in _spans_in(node):
            for loop in node.generators:
                if ast.unparse(loop.target) == ast.unparse(failed.value):
                    return _first_without(
                        _value_of(failed.slice, frame), _value_of(loop.iter, frame)
                    )
    return _value_of(failed.value, frame)


def _first_without(key: object, items: object) -> object:
    """The first of `items` in which the text `key` cannot be looked up."""
    if type(key) is not str or not isinstance(items, list | tuple | dict):
        return None
    return next((item for item in items if not isinstance(item, dict) or key not in item), None)


def _nodes_of(place: TracebackType) -> Iterable[ast.AST]:
    return ast.walk(ast.parse("".join(linecache.getlines(place.tb_frame.f_code.co_filename))))


def _spans_in(node: ast.AST) -> list[tuple[int | None, ...]]:
    return [_span_of(inner) for inner in ast.walk(node) if isinstance(inner, ast.Subscript)]


def _span_of(node: ast.expr) -> tuple[int | None, ...]:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _value_of(node: ast.expr, frame: FrameType) -> Any:
    """None unless it can be found without running anything."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
            return next((scope[name] for scope in scopes if name in scope), None)
        case ast.Subscript(inner, key):
            owner, index = _value_of(inner, frame), _value_of(key, frame)
            if isinstance(owner, dict):
                return dict.get(owner, index)
            if isinstance(owner, list | tuple) and isinstance(index, int):
                return owner[index]
    return None
