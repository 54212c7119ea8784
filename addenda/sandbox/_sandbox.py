"""`Sandbox`: the REPL by itself, for programs that bring their own model or need none."""

import asyncio
import contextvars
import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, Unpack

from addenda._util.aio import in_thread, stoppable
from addenda._util.files import PathLike
from addenda._util.options import check_flags
from addenda.context._data._plain import Data
from addenda.context._state import Change, applied, check_context, plain_context, reading_context
from addenda.errors import ConfigError, SandboxError
from addenda.renderers._dialects._assignments import diff
from addenda.renderers._dialects._dialects import NEWEST_DIALECT
from addenda.sandbox._cell import Cell
from addenda.sandbox._host._bridge import off_the_clock
from addenda.sandbox._host._programs import Programs
from addenda.sandbox._host._writes import WriteQuestion, Writes
from addenda.sandbox._options import SandboxKeywords, new_repl
from addenda.sandbox._repl import OnOutput
from addenda.tools._op import Op
from addenda.tools._permissions import (
    Approver,
    CheckedCall,
    PermissionRequest,
    Permissions,
    ToolCall,
)
from addenda.tools._table import callables_and_docs, invoke

# The cells on whose behalf this code runs: tools and output callbacks inherit it.
_SERVING: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar("serving", default=())


class Sandbox:
    """A persistent Python REPL in a confined process.

    Cells may read and write in `workspace` and a private temp folder. `tools` run on the host,
    and cells call them by name. One that is tagged "write" or "execute" runs only if `approve`
    allows it, as for an agent. With `allow_programs`, cells may start programs, within the same
    walls. They see `context`, a mapping or a function that gives one, as keys of `session`,
    and start with copies of `variables`. docs/reference/sandbox.md describes the other keywords.
    """

    def __init__(
        self,
        workspace: PathLike | None = None,
        *,
        tools: Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]] = (),
        approve: Approver | None = None,
        allow_programs: bool = False,
        variables: Mapping[str, object] | None = None,
        context: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
        **options: Unpack[SandboxKeywords],
    ) -> None:
        check_flags(allow_programs=allow_programs)
        check_context(context)
        if approve is not None and not callable(approve):
            raise ConfigError(f"approve must be a function, not {approve!r:.40}")
        warn = functools.partial(warnings.warn, category=RuntimeWarning)
        permissions = Permissions(approve, False, warn)
        writes = Writes(agree=functools.partial(_agree_to_write, permissions))
        call_if_allowed = functools.partial(_call_if_allowed, permissions)
        self._context = context
        programs = Programs(lambda _: None, are_expected=True) if allow_programs else None
        repl = self._repl = new_repl(workspace, programs, writes, **options)
        self._close = weakref.finalize(self, repl.close)
        self._lock = threading.Lock()
        self._count = 0
        self._cell: object = None  # a token for the running cell, as `_SERVING` holds it
        repl.set_tools(*callables_and_docs(tools, call_if_allowed))
        root = repl.backend.access.workspace
        self._state: Data = {
            "workspace": root and {"root": str(root)},
            "access": repl.describe(),
            "symbols": {},
            "memory": {},
        }
        self._own_keys = tuple(self._state)
        repl.mirror.reset(self._state)
        if options.get("isolation") == "auto" and not repl.backend.confined:
            warnings.warn(repl.backend.warnings[0], RuntimeWarning, stacklevel=2)
        if variables:
            try:
                repl.variables.put(repl.variables.pack(variables), "t1")
            except BaseException:
                self.close()
                raise
            self._restate()

    @property
    def session(self) -> Data:
        """A copy of the `session` dict that the next cell will see."""
        state = self._state
        return applied(state, self._context_changes(state))

    def run(self, code: str, *, on_output: OnOutput | None = None) -> Cell:
        """Run a cell. Whatever it does, the sandbox stays usable and the result says what happened.

        `on_output(stream, text)` gets the output as it is written. Of output past `max_output_mb`,
        it gets only the start.
        """
        return self._run(code, on_output, None)

    async def arun(self, code: str, *, on_output: OnOutput | None = None) -> Cell:
        """Run a cell as `run` does, from asyncio. Async tools and `on_output` run on this loop."""
        loop = asyncio.get_running_loop()

        def relay(stream: Any, text: str) -> None:
            if on_output:
                loop.call_soon_threadsafe(on_output, stream, text)

        return await stoppable(lambda stop: self._run(code, relay, loop, stop))

    def get(self, name: str) -> Any:
        """A copy of a variable. Frames, arrays, bytes, dates and decimals come as themselves."""
        self._check_not_serving()
        with self._lock:
            return self._repl.variables.get(name)

    def interrupt(self) -> None:
        """Stop the running cell, if there is one. This may be called from any thread."""
        self._repl.interrupt()

    def close(self) -> None:
        """End every process of the sandbox, and remove its temp folder."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        code: str,
        on_output: OnOutput | None,
        loop: asyncio.AbstractEventLoop | None,
        stop: threading.Event | None = None,
    ) -> Cell:
        if not isinstance(code, str):
            raise ConfigError(f"a cell must be text, not {type(code).__name__}")
        self._check_not_serving()
        repl = self._repl
        with self._lock:
            if changes := self._context_changes(self._state):
                self._state = applied(self._state, changes)
                repl.mirror.update(changes, self._state)
            self._count, self._cell = self._count + 1, object()
            serving = _SERVING.set((*_SERVING.get(), self._cell))
            symbols, memory = repl.mirror.symbols, repl.mirror.memory
            try:
                return repl.run(code, f"t1/i{self._count}", on_output, loop, stop)
            finally:
                self._cell = None
                _SERVING.reset(serving)
                repl.variables.checkpoint()
                if repl.mirror.symbols is not symbols or repl.mirror.memory is not memory:
                    self._restate()

    def _check_not_serving(self) -> None:
        if self._cell in _SERVING.get():
            raise SandboxError("a cell cannot be run from a tool or callback of the same sandbox")

    def _context_changes(self, state: Data) -> list[Change]:
        """The changes that bring `state` up to date with the application's context."""
        if (context := self._context) is None:
            return []
        with reading_context():
            given = context() if callable(context) else context
        known = {key: value for key, value in state.items() if key not in self._own_keys}
        return NEWEST_DIALECT.diff(known, plain_context(given, self._own_keys))

    def _restate(self) -> None:
        # No prompt states this dict, so `memory` can keep the order that the cell gave it.
        changes = diff(self._state, {**self._state, "symbols": self._repl.mirror.symbols})
        self._state = applied(self._state, changes) | {"memory": self._repl.mirror.memory}
        self._repl.mirror.update(changes, self._state)


async def _call_if_allowed(permissions: Permissions, op: Op, /, *args: Any, **kwargs: Any) -> Any:
    """Call a tool that needs permission. With no session to wait in, `Defer` is a refusal."""
    call = await in_thread(lambda: CheckedCall.of(ToolCall(op, args, kwargs)))
    with off_the_clock():
        request = PermissionRequest(call.name, f"{call.name}({call.written_in_full})", call)
        verdict = await permissions.decide(request)
    if not verdict:
        raise permissions.refusal(call.name, verdict, "give the Sandbox an approve= callback")
    return await invoke(call.make)


async def _agree_to_write(permissions: Permissions, question: WriteQuestion) -> bool:
    with off_the_clock():
        return bool(await permissions.decide(PermissionRequest(question.key, question.action)))
