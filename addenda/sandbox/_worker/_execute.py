"""Compiling and running one cell."""

import __future__

import ast
import inspect
import io
import linecache
import sys
from collections.abc import Container
from types import CodeType
from typing import TYPE_CHECKING, Any

from attrs import frozen

from addenda.sandbox._protocol import EndCell
from addenda.sandbox._worker import _notebook
from addenda.sandbox._worker._policy import Policy, refuse_rebinding
from addenda.sandbox._worker._symbols import passing_names

if TYPE_CHECKING:
    import asyncio

# It uses no name of ours, since a cell's function may run in another process, as a pool's does.
_PASS_ON_THE_END = f"""
try: pass
except (*(kind for kind in SystemExit.__subclasses__() if kind.__name__ == {EndCell.__name__!r}),):
    raise
"""


@frozen
class Compiled:
    """A cell that is ready to run. Its last expression is apart, since that gives its value."""

    statements: CodeType | None
    last_expression: CodeType | None
    passing_names: frozenset[str] = frozenset()  # those that it binds only for a loop or a file

    @property
    def code(self) -> list[CodeType]:
        return [part for part in (self.statements, self.last_expression) if part]

    @property
    def names(self) -> tuple[str, ...]:
        return (self.statements.co_names if self.statements else ()) + (
            self.last_expression.co_names if self.last_expression else ()
        )


class Executor:
    """Compiles cells under a policy, and runs them in one namespace."""

    def __init__(
        self, namespace: dict[str, Any], policy: type[Policy] | None, tools: Container[str] = ()
    ) -> None:
        self._namespace = namespace
        self._tools = tools
        self._policy = policy
        self._flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._loop: asyncio.AbstractEventLoop | None = None

    def compile(self, source: str, filename: str) -> Compiled:
        source = source.removeprefix("\ufeff")  # as Python does for a file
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
        """Drop the event loop in a standby, which shares its descriptors with the dead worker."""
        self._loop = None

    def _compile(self, source: str, filename: str) -> Compiled:
        try:
            tree = self._parse(source, filename)
        except SyntaxError:
            tree = None
        if tree is None:  # outside the handler, so that a true syntax error is told once
            source = _notebook.as_python(source)
            tree = self._parse(source, filename)
        if self._policy and self._policy.may_object_to(source):
            self._policy().apply(tree)
        if "except" in source:
            _let_the_end_through(tree)
        if "await" in source:
            _notebook.let_tools_be_awaited(tree, self._tools)
        passing = passing_names(tree) if "for" in source or "with" in source else frozenset()
        last = tree.body.pop().value if tree.body and type(tree.body[-1]) is ast.Expr else None
        if "shell" in source and "shell" in self._tools:
            _notebook.show_dropped_failures(tree)
        statements = compile(tree, filename, "exec", self._flags, True) if tree.body else None
        if statements:
            self._flags |= statements.co_flags & __future__.annotations.compiler_flag
        expression = last and compile(ast.Expression(last), filename, "eval", self._flags, True)
        if self._policy and ("session" in source or not source.isascii()):
            for code in filter(None, (statements, expression)):
                refuse_rebinding(code)
        return Compiled(statements, expression, passing)

    def _parse(self, source: str, filename: str) -> Any:
        lines = io.StringIO(source + "\n", newline=None).readlines()
        linecache.cache[filename] = (len(source), None, lines, filename)
        return compile(source, filename, "exec", self._flags | ast.PyCF_ONLY_AST, True)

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


def _let_the_end_through(tree: ast.Module) -> None:
    """Keep a bare `except:` from catching the end of the cell, at `finish` or a call that waits.

    It would take that for a failure, and retry or clean up after work that has not failed. A
    handler that ends with `raise` still runs, as `finally` does.
    """
    for statement in [node for node in ast.walk(tree) if isinstance(node, ast.Try)]:
        match statement.handlers:
            case [*_, ast.ExceptHandler(body=[*_, ast.Raise(exc=None)])]:
                pass
            case [*_, ast.ExceptHandler(None | ast.Name("BaseException")) as catching_all]:
                template: Any = ast.parse(_PASS_ON_THE_END).body[0]
                for node in ast.walk(handler := template.handlers[0]):
                    ast.copy_location(node, catching_all)
                statement.handlers.insert(-1, handler)
