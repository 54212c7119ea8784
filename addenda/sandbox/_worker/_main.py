"""The worker: it takes the host's orders one at a time, and reports on each."""

import builtins
import contextlib
import importlib
import os
import re
import signal
import socket
import sys
import time
from collections.abc import Iterator
from os import getpid  # by name, since a cell may patch `os`
from types import FrameType, ModuleType
from typing import Any

from addenda.context._data._plain import to_plain
from addenda.context._saves import Format1Files
from addenda.errors import StateError
from addenda.renderers._literals import shorter_than
from addenda.renderers._values import cut_text
from addenda.sandbox._protocol import (
    CALLS_FD,
    CHANNEL_FD,
    MAX_VALUE_CHARS,
    MAX_VALUE_ITEMS,
    REVIVAL_FD,
    SaveOrder,
    WorkerSetup,
    pack_report,
    receive_order,
)
from addenda.sandbox._worker import _forks, _namespace, _policy, _stdlib
from addenda.sandbox._worker._calls import PICTURES
from addenda.sandbox._worker._environments import Environments
from addenda.sandbox._worker._errors import describe_error
from addenda.sandbox._worker._execute import Compiled, Executor
from addenda.sandbox._worker._forks import Standby, watch_forks
from addenda.sandbox._worker._imports import (
    Bytecode,
    StaleModules,
    notable_packages,
    working_folder,
)
from addenda.sandbox._worker._live import Live
from addenda.sandbox._worker._namespace import Namespace
from addenda.sandbox._worker._open_files import FileBuffers, exit_as_python_does
from addenda.sandbox._worker._policy import Policy, Refused
from addenda.sandbox._worker._saving._restoring import restore
from addenda.sandbox._worker._saving._variables import Variables
from addenda.sandbox._worker._showing import show_value, widen_printed_frames
from addenda.sandbox._worker._stdlib import Streams
from addenda.sandbox._worker._symbols import Symbols

_POLICIES = {"open": Policy, "guarded": _policy.GuardedPolicy, "none": None}
_get_handler = importlib.import_module("_signal").getsignal  # the wrapper takes 30 times as long
_ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")  # which would differ in every replay


class Worker:
    """The process that runs cells. It holds their variables and the live dict."""

    def __init__(self, channel: socket.socket, setup: WorkerSetup) -> None:
        policy, workspace = setup.policy, setup.workspace
        self._channel = channel
        self._streams = Streams()
        self._buffers = None if policy == "guarded" else FileBuffers()  # such cells open no file
        self._live = Live()
        self._namespace = Namespace(self._live.session, guarded=policy == "guarded")
        self._executor = Executor(
            self._namespace.globals, _POLICIES[policy], self._namespace.tool_names
        )
        self._stale_modules = StaleModules(workspace)
        self._symbols = Symbols(self._namespace.globals)
        self._variables = Variables(self._namespace.globals, self._live.session, workspace)
        self._standby, self._keeps_standby = Standby(), setup.keeps_standby
        self._bytecode = Bytecode(setup.bytecode)
        self._environments = Environments(setup.environments)
        sys.meta_path += [self._environments] if setup.environments else []
        self._pid = getpid()
        self._cells = 0  # how many orders may have changed variables
        self._in_cell = False

    def serve(self) -> None:
        """Carry out orders, until the host gives the order to exit."""
        signal.signal(signal.SIGINT, self._interrupt)
        self._greet()
        while True:
            order = receive_order(self._channel)
            self._environments.join()
            match order:
                case ("run", updates, source, place, limits):
                    self._update(updates)
                    self._report(self._run(source, place, *limits))
                case ("restore", updates, saved, _, limits):
                    self._update(updates)
                    self._report(self._restore(saved, limits[-1]))
                case ("put", updates, variables, _, limits):
                    self._update(updates)
                    self._report(self._put(variables, limits[-1]))
                case ("get", updates, name, _, _):
                    self._update(updates)
                    self._report(self._get(name))
                case ("save", *fields):
                    self._report(self._save(SaveOrder(*fields)))
                case ("digest", updates):
                    self._update(updates)
                    self._report({"digest": self._live.digest()})
                case "surroundings":
                    self._report({"folder": working_folder(), "packages": notable_packages()})
                case "checkpoint":
                    self._checkpoint()
                case "exit":
                    return

    def let_go(self) -> None:
        """Drop all references to the cells' objects, so that an exit can finalize them."""
        self._standby.dismiss()
        self._channel.detach()  # the host takes its closing for the end of the process
        self._namespace.remove_builtins()
        vars(self).clear()

    def _checkpoint(self) -> None:
        if self._keeps_standby and self._standby.renew():  # this is it, and it has taken over
            self._pid = getpid()
            self._executor.forget_loop()
            self._streams.unlock()
            self._greet()

    def _greet(self) -> None:
        version = ".".join(map(str, sys.version_info[:3]))
        greeting = {"pid": self._pid, "cells": self._cells, "python": version}
        self._report(greeting | {"closed_files": self._standby.closed_files})

    def _report(self, report: dict[str, Any]) -> None:
        self._channel.sendall(pack_report(report))

    def _update(self, updates: list[tuple[str, Any]]) -> None:
        for kind, content in updates:
            match kind:
                case "reset":
                    self._live.reset(content)
                case "changes":
                    # Only a dict that a cell forced open can fail here, and its digest will tell.
                    with contextlib.suppress(LookupError, TypeError, AttributeError):
                        self._live.apply(content)
                case "memory":
                    self._live.set_memory(content)
                case "tools":
                    self._namespace.set_tools(content)

    def _store_socket(self) -> socket.socket:
        """Receive the socket to the host's store, which follows each order to save or restore."""
        store = socket.socket(fileno=socket.recv_fds(self._channel, 1, 1)[1][0])
        store.settimeout(None)  # whatever default a cell has set
        return store

    def _save(self, order: SaveOrder) -> dict[str, Any]:
        """Save the variables, unless the order is only for a rollback that the standby can give.

        If a library's threads make the standby unfit, it is dismissed and the save takes its place.
        """
        with self._store_socket() as store:
            if not self._keeps_standby or _forks.libraries_have_threads():
                self._standby.dismiss()
            elif order.only_if_needed:
                return {}
            try:
                return self._variables.save(store, order)
            except Exception:  # such as when cells have used up the descriptors
                return {"again": False}

    def _restore(self, saved: tuple[str, int] | Format1Files, symbols: int) -> dict[str, Any]:
        """Load saved variables, and return the report.

        Unpickling runs the model's code, so the host watches this as it does a cell.
        """
        self._cells, outcome = self._cells + 1, None
        with self._store_socket() as store, contextlib.suppress(BaseException):
            try:
                self._in_cell = True
                index, outcome = restore(saved, store, self._namespace.globals, self._live.session)
                self._variables.adopt(index)
            finally:
                self._in_cell = False
        return {"value": outcome, "symbols": self._symbols.refresh((), symbols)}

    def _put(self, variables: dict[str, Any], symbols: int) -> dict[str, Any]:
        scope, report = self._namespace.globals, dict[str, Any]()
        before = {name: id(scope.get(name, scope)) for name in variables}
        with self._interruptible(report):
            scope.update(_namespace.opened(variables))
        self._cells += 1
        self._variables.note_names(variables)
        self._symbols.note_bindings(before, frozenset())
        return report | {"symbols": self._symbols.refresh(variables, symbols)}

    def _get(self, name: str) -> dict[str, Any]:
        report: dict[str, Any] = {"idle": True}
        with self._interruptible(report):
            _namespace.give(self._namespace.globals, name)
        return report

    @contextlib.contextmanager
    def _interruptible(self, report: dict[str, Any]) -> Iterator[None]:
        """Let the body be interrupted as a cell can be, and put its failure in `report`."""
        try:
            try:
                self._in_cell = True
                yield
            finally:
                self._in_cell = False
        except BaseException as error:
            report["error"] = str(error)[:300] or type(error).__name__
        report["threads"] = not self._keeps_standby or _forks.has_several()

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._in_cell:
            raise KeyboardInterrupt

    def _run(
        self, source: str, place: str, chars: int, memory_chars: int, symbols: int
    ) -> dict[str, Any]:
        report: dict[str, Any] = {}
        scope = self._namespace.globals
        before: dict[str, int] = {}
        cell = Compiled(None, None)
        try:
            try:
                self._in_cell = True
                cell = self._executor.compile(source, f"<{place}>")
                self._environments.before_cell(source)
                before = {name: id(scope.get(name, scope)) for name in cell.names}
                value = self._executor.run(cell)
                if value is not None:
                    self._namespace.remember(place, value)
                    is_picture = PICTURES.show(value)
                    shown, cut = show_value(value, chars, place)
                    report["shown"] = _ADDRESS.sub("", shown) if is_picture else shown
                    report |= {"cut": True} if cut else {}
                    report["value"] = _as_data(value, report["shown"])
            finally:
                self._in_cell = False
        except BaseException as error:
            if not (isinstance(error, SystemExit) and error.code in (0, None)):
                short, whole = describe_error(error)
                if len(short) > chars or not short.startswith(whole):
                    self._namespace.remember(place, whole)
                report["error"] = cut_text(short, chars, recall=place)
                report["cut"] = report["error"] != short
                report["refused"] = isinstance(error, Refused)
                kept = (n for n in before if n in scope and id(scope[n]) != before[n])
                report["kept"] = [name[:80] for name in kept][:20]
        self._streams.flush()
        if getpid() != self._pid:
            os._exit(0)  # a child that the cell forked has run off its end
        if _get_handler(signal.SIGINT) != self._interrupt:
            signal.signal(signal.SIGINT, self._interrupt)
        notices = self._buffers.flush() if self._buffers else []
        if uncompiled := self._bytecode.take_missing():
            report["uncompiled"] = uncompiled
        if not self._keeps_standby or _forks.has_several():
            report |= {"threads": True, "left_work": _forks.has_work_going_on()}
        self._cells += 1
        if self._variables.note_cell(cell.code, "import" in source):
            report["new_kind"] = True
        notices += self._namespace.newly_hidden(before) + self._stale_modules.notices()
        notices += self._environments.take_notices()
        memory, problems = self._live.settle_memory(memory_chars)
        if memory is not None:
            report["memory"] = memory
        self._symbols.note_bindings(before, cell.passing_names)
        if (names := self._symbols.refresh(before, symbols)) is not None:
            report["symbols"] = names
        if notices or problems:
            report["notices"] = [notice[:1000] for notice in notices[:20] + problems]
        return report


def serve(hidden: dict[str, ModuleType]) -> None:
    """Run a worker on the descriptors that the warden arranged. `hidden` holds its modules."""
    channel = socket.socket(fileno=CHANNEL_FD)
    setup = WorkerSetup(*receive_order(channel))
    _prepare_interpreter()
    worker = Worker(channel, setup)
    if setup.policy == "guarded":
        _policy.audit()
    else:
        _stdlib.share_definitions()
        _stdlib.adapt_to_walls(setup)
        widen_printed_frames()
        PICTURES.take_over_show()
        imports = os.environ.get("PYTHONPATH", "").split(os.pathsep)  # a fork has not read it
        sys.path[:0] = [setup.workspace, *(path for path in imports if path not in ("", *sys.path))]
    with contextlib.suppress(EOFError, ConnectionError):
        worker.serve()
        worker.let_go()
        exit_as_python_does()
    os._exit(0)


def warm_up() -> None:
    """Run a small cell while nobody waits, so that a worker's first real one is quick."""
    importlib.import_module("encodings.ascii")
    executor = Executor({}, Policy)
    show_value(to_plain(executor.run(executor.compile("x = (1, 2)\nx", "<warm-up>"))), 100, "")


def _prepare_interpreter() -> None:
    sys.argv = [""]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # site's would close stdin
    sys.dont_write_bytecode = True  # no litter, and no stale code after a quick edit
    time.tzset()
    watch_forks()
    for ours in (CHANNEL_FD, CALLS_FD, REVIVAL_FD):
        os.set_inheritable(ours, False)


def _as_data(value: object, shown: str) -> object:
    """The value for a program that embeds the sandbox: plain data, or else its text."""
    try:
        plain = to_plain(value, max_items=MAX_VALUE_ITEMS)
    except StateError:
        return shown
    return plain if shorter_than(plain, MAX_VALUE_CHARS) else shown
