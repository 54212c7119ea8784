"""`Sandbox`: the REPL by itself, for programs that bring their own model or need none."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, Unpack

from addenda._util.aio import in_thread, loop_is_running, stoppable
from addenda._util.files import PathLike
from addenda._util.options import check_flags
from addenda.context._data._plain import Data
from addenda.context._state import Change, applied, check_context, plain_context, reading_context
from addenda.errors import ConfigError, SandboxError
from addenda.renderers._dialects._assignments import diff
from addenda.renderers._dialects._dialects import NEWEST_DIALECT
from addenda.sandbox._cell import Cell, OnOutput
from addenda.sandbox._dumps import Dump, OneSave, read_dump, write_dump
from addenda.sandbox._host._bridge import off_the_clock
from addenda.sandbox._host._programs import Programs
from addenda.sandbox._host._writes import WriteQuestion, Writes
from addenda.sandbox._options import SandboxKeywords, new_repl
from addenda.sandbox._reports import settle
from addenda.tools._op import Op
from addenda.tools._permissions import (
    Approver,
    CheckedCall,
    PermissionRequest,
    Permissions,
    ToolCall,
)
from addenda.tools._table import callables_and_docs, invoke

_OWN_KEYS = ("workspace", "access", "symbols", "memory")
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
        if inspect.iscoroutinefunction(context):
            raise ConfigError("a Sandbox's context cannot be an async function")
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
        self._lock, self._starting = threading.Lock(), threading.Lock()
        self._count = 0
        self._cell: object = None  # a token for the running cell, as `_SERVING` holds it
        callables, self._tool_docs = callables_and_docs(tools, call_if_allowed)
        repl.set_tools(callables, self._tool_docs)
        self._state: Data = {}  # empty until the worker has started
        with self._closing_on_failure():
            if variables:
                self._put(variables)
            elif not loop_is_running():  # there, `async with` or `arun` starts it in a thread
                self._start()

    @classmethod
    def load(cls, data: bytes, workspace: PathLike | None = None, **keywords: Any) -> Self:
        """Make a sandbox from what `dump` gave. It takes the constructor's keywords.

        Restoring variables runs the dump's code, so it is done only under kernel isolation. A
        `RuntimeWarning` and the next cell's result name what did not come back.
        """
        dump, variables = read_dump(data), keywords.pop("variables", None)
        box = cls(workspace, **keywords)
        with box._closing_on_failure():
            if losses := box._restore(dump):
                warnings.warn(losses, RuntimeWarning, stacklevel=2)
            if variables:
                box._put(variables)
        return box

    @property
    def session(self) -> Data:
        """A copy of the `session` dict that the next cell will see."""
        self._start()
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
            self._start()
            return self._repl.variables.get(name)

    def dump(self) -> bytes:
        """The variables, `memory` and the count of cells, as bytes for `Sandbox.load`.

        They hold none of the options, and none of the workspace's secrets. A `RuntimeWarning` and
        the next cell's result name the variables that cannot be saved.
        """
        self._check_not_serving()
        repl, store = self._repl, OneSave(self._repl.variables.room)
        with self._lock:
            self._start()
            unsaved = repl.variables.save_to(store)
            self._restate()
            memory, symbols = (repl.secrets.hide_in(self._state[k]) for k in ("memory", "symbols"))
            data = write_dump(Dump(self._count, memory, symbols, store))
            if unsaved:
                named = ", ".join(f"{name} ({why})" for name, why in unsaved.items())
                notice = repl.secrets.hide(f"usable, but left out of the dump: {named}")
                repl.variables.tell([notice])
                warnings.warn(notice, RuntimeWarning, stacklevel=2)
        return data

    def interrupt(self) -> None:
        """Stop the running cell, if there is one. This may be called from any thread."""
        self._repl.interrupt()

    def close(self) -> None:
        """End every process of the sandbox, and remove its temp folder."""
        self._close()

    def __enter__(self) -> Self:
        with self._closing_on_failure():
            self._start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            await stoppable(lambda _: self._start())
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await stoppable(lambda _: self.close())

    @contextlib.contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        """Start the worker and give it the dict, unless that has been done."""
        with self._starting:
            if not self._state:
                root = self._repl.backend.access.workspace
                values: tuple[Any, ...] = (
                    root and {"root": str(root)},
                    self._repl.describe() | ({"tools": docs} if (docs := self._tool_docs) else {}),
                    {},
                    {},
                )
                self._state = dict(zip(_OWN_KEYS, values, strict=True))
                self._repl.mirror.reset(self._state)

    def _put(self, variables: Mapping[str, object]) -> None:
        self._start()
        self._repl.variables.put(self._repl.variables.pack(variables), "t1")
        self._restate()

    def _restore(self, dump: Dump) -> str:
        """Go on from a dump. Returns what the caller must be told is missing, if anything."""
        self._start()
        self._catch_up_with_context()  # since a variable may be a part of the dict
        repl, mirror = self._repl, self._repl.mirror
        memory, problems = settle({}, dump.memory, repl.bounds.memory_chars)
        self._count, self._state = dump.cells, self._state | {"memory": memory}
        mirror.reset(self._state)
        restored = repl.variables.restore(dump.variables)
        if dump.variables.step and not restored.after:
            problems.append("no variable could be restored")
        # A new worker's table has its own order, and lists the loop variables that the old one hid.
        shown, facts = mirror.symbols, repl.variables.not_restored(restored, dump.symbols)
        mirror.symbols = {
            name: shown.get(name, description)
            for name, description in dump.symbols.items()
            if name in shown or ("..." in shown and name not in restored.lost)
        }
        self._restate()
        if notice := "; ".join([*problems, *facts]):
            notice = repl.secrets.hide(f"the sandbox was loaded from a dump; {notice}")
            repl.variables.tell([notice])
        is_whole = mirror.symbols.keys() == dump.symbols.keys() and not restored.lost
        return "" if is_whole and not problems and not restored.unshared else notice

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
            self._start()
            self._catch_up_with_context()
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

    def _catch_up_with_context(self) -> None:
        if changes := self._context_changes(self._state):
            self._state = applied(self._state, changes)
            self._repl.mirror.update(changes, self._state)

    def _context_changes(self, state: Data) -> list[Change]:
        """The changes that bring `state` up to date with the application's context."""
        if (context := self._context) is None:
            return []
        with reading_context():
            given = context() if callable(context) else context
        known = {key: value for key, value in state.items() if key not in _OWN_KEYS}
        return NEWEST_DIALECT.diff(known, plain_context(given, _OWN_KEYS))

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
