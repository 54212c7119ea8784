"""The host's end of the bridge: each tool call of a cell runs in a thread of its own."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import socket
import stat
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from pickle import PickleBuffer
from typing import Any

from addenda._util import clock
from addenda._util.aio import background_loop, discard_error
from addenda._util.log import ignoring
from addenda.context._data._parcels import MAX_PARCEL_BYTES, Parcel, pack
from addenda.context._data._plain import describe_bulk, to_plain
from addenda.errors import StateError
from addenda.renderers._values import render_data
from addenda.sandbox import _protocol
from addenda.sandbox._protocol import Garbage, describe_exception, send_order

Tools = Mapping[str, Callable[..., Any]]

MAX_CALLS_AT_ONCE = 64
MAX_WAIT_SECONDS = 3600
_TRANSFER_SECONDS = 30


class CellClock:
    """A cell's running time, which stands still while any of its calls waits for a person."""

    def __init__(self, now: Callable[[], float] = lambda: clock.monotonic()) -> None:
        self._now = now
        self._lock = threading.Lock()
        self._started = self._now()
        self._pauses = 0
        self._paused_at = 0.0

    @property
    def elapsed(self) -> float:
        with self._lock:
            return (self._paused_at if self._pauses else self._now()) - self._started

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._lock:
            self._paused_at = self._paused_at if self._pauses else self._now()
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1
                self._started += 0 if self._pauses else self._now() - self._paused_at


_CLOCK: contextvars.ContextVar[CellClock | None] = contextvars.ContextVar("clock", default=None)
_FOLDER: contextvars.ContextVar[str | None] = contextvars.ContextVar("folder", default=None)


def cell_folder() -> str | None:
    """The working folder of the cell that called the running tool. It is untrusted input."""
    return _FOLDER.get()


def set_cell_folder(folder: str | None) -> None:
    """Set what `cell_folder` gives, for a tool call that is made after its cell has ended."""
    _FOLDER.set(folder)


def off_the_clock() -> contextlib.AbstractContextManager[None]:
    """Stop the calling cell's clock for a `with` block in a tool, such as one that asks a user."""
    timer = _CLOCK.get()
    return timer.paused() if timer else contextlib.nullcontext()


@contextlib.contextmanager
def seconds_to_wait(timeout: float | None, cell_seconds: float | None) -> Iterator[float]:
    """Give the seconds for which a tool may wait for a program.

    A `timeout` may be longer than the cell's own, so the cell's clock stops meanwhile. Without one,
    the wait ends just before the cell would, so that the program's output is not lost with the
    cell.
    """
    if timeout is None:
        timer = _CLOCK.get()
        yield ((cell_seconds or MAX_WAIT_SECONDS) - (timer.elapsed if timer else 0)) * 0.9
    elif not 0 < timeout <= MAX_WAIT_SECONDS:
        raise ValueError(f"timeout must be above 0 and at most {MAX_WAIT_SECONDS} seconds")
    else:
        with off_the_clock():
            yield timeout


class _Allowance:
    """A budget of bytes or items that all the calls of one cell share.

    With it, many calls at once cost the host no more than the largest call could.
    """

    def __init__(self, total: int) -> None:
        self._total = self._left = total
        self._returned = threading.Condition()

    @contextlib.contextmanager
    def taken(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._total)
        with self._returned:
            self._returned.wait_for(lambda: self._left >= amount)
            self._left -= amount
        try:
            yield
        finally:
            with self._returned:
                self._left += amount
                self._returned.notify_all()


class Bridge:
    """Serves the tool calls of one cell.

    With `pickles`, the worker has the host's own libraries, so results may be pickled.
    """

    def __init__(
        self, tools: Tools, loop: asyncio.AbstractEventLoop | None, *, pickles: bool = False
    ) -> None:
        self._pickles = pickles
        self.clock = CellClock()
        self.completed: list[str] = []
        self.cut_short: list[str] = []
        self.running: dict[socket.socket, str] = {}
        self._tools = tools
        self.loop = loop
        self._awaited: set[concurrent.futures.Future[Any]] = set()
        self._allowances: tuple[_Allowance, ...] | None = None  # most cells call nothing

    def accept(self, calls: socket.socket, warden_tools: Tools | None = None) -> None:
        """Start to serve one call. A warden's is one of `warden_tools`, which no cell reaches."""
        data, fds, _, _ = socket.recv_fds(calls, 1, 1)
        if not data:
            raise EOFError
        if not fds:
            raise Garbage
        if not stat.S_ISSOCK(os.fstat(fds[0]).st_mode):
            os.close(fds[0])
            raise Garbage
        connection = socket.socket(fileno=fds[0])
        connection.set_inheritable(False)
        self.running[connection] = ""
        context = contextvars.copy_context()
        context.run(_CLOCK.set, self.clock)
        self._allowances = self._allowances or (
            _Allowance(_protocol.MAX_MESSAGE_BYTES),
            _Allowance(_protocol.MAX_MESSAGE_ITEMS),
            _Allowance(MAX_PARCEL_BYTES),
        )
        arguments = self._serve, connection, warden_tools, *self._allowances
        threading.Thread(target=context.run, args=arguments, daemon=True).start()

    def abandon(self) -> None:
        """Give up the calls of a stopped cell. Async tools are cancelled; a thread cannot be."""
        self.cut_short = [label for label in list(self.running.values()) if label]
        for future in list(self._awaited):
            future.cancel()

    def _serve(
        self,
        connection: socket.socket,
        warden_tools: Tools | None,
        size: _Allowance,
        items: _Allowance,
        bulk: _Allowance,
    ) -> None:
        with connection, ignoring(OSError, EOFError, Garbage):
            try:
                connection.settimeout(_TRANSFER_SECONDS)
                with size.taken(length := _protocol.receive_length(connection)):
                    payload = _protocol.receive_exactly(connection, length)
                    with items.taken(_protocol.most_items(payload)):
                        sizes = _protocol.part_sizes(request := _protocol.parse_report(payload))
                        with bulk.taken(sum(sizes)):
                            parts = [_protocol.receive_into(connection, size) for size in sizes]
                            answer = self._answer(connection, warden_tools, request, parts)
                self.running[connection] = ""  # done, but it counts until its answer is taken
                send_order(connection, answer)
            finally:
                del self.running[connection]

    def _answer(
        self,
        connection: socket.socket,
        warden_tools: Tools | None,
        request: Any,
        parts: list[bytearray],
    ) -> tuple[object, object]:
        match request:
            case {"name": str(name), "args": list(args), "kwargs": dict(kwargs)}:
                pass
            case _:
                raise Garbage
        if _hung_up(connection):
            raise EOFError  # left in the queue by a cell that has since been stopped
        try:
            tree = [to_plain(args), to_plain(kwargs)]
        except StateError:  # an honest worker has already checked for this
            raise Garbage from None
        if isinstance(folder := request.get("folder"), str) and os.path.isabs(folder):
            _FOLDER.set(folder)
        label, is_from_cell = f"{name[:80]}(...)", warden_tools is None
        tools = self._tools if warden_tools is None else warden_tools
        try:
            args, kwargs = Parcel(tree, parts).open() if "parts" in request else tree
            self.running[connection] = label = _label(name, args, kwargs)
            if name not in tools:
                raise NameError(f"there is no tool named {name[:80]!r}")
            result = tools[name](*args, **kwargs)
            result = self._wait(result) if inspect.isawaitable(result) else result
            if is_from_cell and name != _protocol.PROGRAM_CALL:  # a program has only begun
                self.completed.append(label)
            parcel = pack(result, result_of(name), pickles=self._pickles)
            return None, for_worker(parcel)
        except concurrent.futures.CancelledError:
            return describe_exception(RuntimeError(f"{name}() was cancelled")), None
        except BaseException as error:
            if is_from_cell and not isinstance(error, StateError):
                self.completed.append(f"{label}, which raised {type(error).__name__}")
            return describe_exception(error), None

    def _wait(self, awaitable: Awaitable[Any]) -> Any:
        async def run() -> Any:
            if task := asyncio.current_task():  # if abandoned, it may fail while it cleans up
                task.add_done_callback(discard_error)
            return await awaitable

        future = asyncio.run_coroutine_threadsafe(run(), self.loop or background_loop())
        self._awaited.add(future)
        try:
            return future.result()
        finally:
            self._awaited.discard(future)


def result_of(name: str) -> str:
    """How an error starts about a result that cannot cross. The model must not repeat the call."""
    return f"{name}() has run and succeeded, but its result"


def for_worker(parcel: Parcel) -> tuple[Any, list[PickleBuffer] | None]:
    """Take a parcel apart into its fields, since a worker cannot unpickle our classes."""
    return parcel.tree, None if parcel.parts is None else [*map(PickleBuffer, parcel.parts)]


def _hung_up(connection: socket.socket) -> bool:
    connection.setblocking(False)
    try:
        return not connection.recv(1, socket.MSG_PEEK)
    except BlockingIOError:
        return False
    finally:
        connection.settimeout(_TRANSFER_SECONDS)


def _label(name: str, args: list[Any], kwargs: dict[str, Any]) -> str:
    shown = [*map(_brief, args[:4])]
    shown += [f"{key[:40]}={_brief(kwargs[key])}" for key in list(kwargs)[:4]]
    return f"{name[:80]}({', '.join(shown)})"


def _brief(value: object) -> str:
    return describe_bulk(value) or render_data(value, 80)
