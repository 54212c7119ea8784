"""Compiling and running one cell, and telling its error in the cell's own lines."""

import __future__

import ast
import inspect
import io
import linecache
import os
import re
import sys
import traceback
from types import CodeType
from typing import TYPE_CHECKING, Any

from attrs import frozen

from addenda.sandbox._worker._policy import Policy, Refused, refuse_rebinding

if TYPE_CHECKING:
    import asyncio

_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_LIBRARIES = (sys.base_prefix + os.sep + "lib", sys.prefix + os.sep + "lib", "<frozen")


@frozen
class Compiled:
    statements: CodeType | None
    last_expression: CodeType | None

    @property
    def names(self) -> tuple[str, ...]:
        return (self.statements.co_names if self.statements else ()) + (
            self.last_expression.co_names if self.last_expression else ()
        )


class Executor:
    def __init__(self, namespace: dict[str, Any], policy: type[Policy] | None) -> None:
        self._namespace = namespace
        self._policy = policy
        self._flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._loop: asyncio.AbstractEventLoop | None = None

    def compile(self, source: str, filename: str) -> Compiled:
        source = source.removeprefix("\ufeff")  # as Python does for a file
        lines = io.StringIO(source + "\n", newline=None).readlines()
        linecache.cache[filename] = (len(source), None, lines, filename)
        try:
            return self._compile(source, filename)
        except RecursionError:  # a tree counts against the limit in a way that source does not
            limit = sys.getrecursionlimit()
            sys.setrecursionlimit(limit + 10_000)
            try:
                return self._compile(source, filename)
            finally:
                sys.setrecursionlimit(limit)

    def run(self, cell: Compiled) -> object:
        if cell.statements:
            self._evaluate(cell.statements)
        return cell.last_expression and self._evaluate(cell.last_expression)

    def forget_loop(self) -> None:
        """A standby shares its event loop's descriptors with the worker that died."""
        self._loop = None

    def _compile(self, source: str, filename: str) -> Compiled:
        tree: Any = compile(source, filename, "exec", self._flags | ast.PyCF_ONLY_AST, True)
        if self._policy and self._policy.may_object_to(source):
            self._policy().apply(tree)
        last = tree.body.pop().value if tree.body and type(tree.body[-1]) is ast.Expr else None
        statements = compile(tree, filename, "exec", self._flags, True) if tree.body else None
        if statements:
            self._flags |= statements.co_flags & __future__.annotations.compiler_flag
        expression = last and compile(ast.Expression(last), filename, "eval", self._flags, True)
        if self._policy and ("session" in source or not source.isascii()):
            for code in filter(None, (statements, expression)):
                refuse_rebinding(code)
        return Compiled(statements, expression)

    def _evaluate(self, code: CodeType) -> object:
        result = eval(code, self._namespace)
        if not code.co_flags & inspect.CO_COROUTINE:
            return result
        import asyncio

        if self._loop is None or self._loop.is_closed():
            self._loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self._loop)
        task = self._loop.create_task(result)
        try:
            return self._loop.run_until_complete(task)
        except KeyboardInterrupt:
            if not task.done():  # or it would carry on during the next cell
                task.cancel()
                self._loop.run_until_complete(asyncio.wait([task], timeout=0.2))
            elif not task.cancelled():
                task.exception()
            raise


def describe_error(error: BaseException) -> str:
    if isinstance(error, Refused):
        return f"Refused, and nothing ran. {error}"
    try:
        return _traceback(error)
    except Exception:  # an exception can misbehave in any way
        return f"{type(error).__name__}, which could not be described"


def _traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error, lookup_lines=False)
    pending = [report]
    for part in pending:
        part.stack = traceback.StackSummary.from_list(_worth_showing(part.stack))
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    text = "".join(report.format()).rstrip("\n")
    awaited_data = re.search(r"object (dict|list|str|int|NoneType) can't be used in 'await'", text)
    return text + "\n(If that was a tool, it has run: call tools without await.)" * bool(
        awaited_data
    )


def _worth_showing(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """The frames of cells and of the workspace, and a library's only where it raised."""
    frames = [
        frame
        for frame in stack
        if not frame.filename.startswith(_OURS)
        and (frame is stack[-1] or not frame.filename.startswith(_LIBRARIES))
    ]
    if not any(frame.filename.startswith("<") for frame in frames):
        frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    return frames
