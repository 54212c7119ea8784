"""The proof that a back end's walls stand, made before its first cell in this process.

A sandbox of its own tries to reach a file, a port and a socket that the host has just made for that
purpose. So a kernel or a profile on which addenda has never run cannot fail without being noticed.
"""

import contextlib
import socket
import tempfile
import threading
from pathlib import Path

from attrs import evolve

from addenda.errors import SandboxError
from addenda.sandbox._access._access import Access
from addenda.sandbox._host._backends import Backend
from addenda.sandbox._host._wardens import folder_for_sockets
from addenda.sandbox._host._writes import Writes
from addenda.sandbox._protocol import Resources

_RESOURCES = Resources(memory_mb=1024, processes=8, file_mb=1, disk_mb=64)

_proven: set[object] = set()
_proving = threading.Lock()


def require_proof(backend: Backend) -> None:
    """Raise `SandboxError` if this kind of back end lets through what it must refuse."""
    kind = type(backend), backend.namespaces
    with _proving:
        if backend.confined and kind not in _proven:
            if breaches := [
                name for name, is_refused in try_walls(backend).items() if not is_refused
            ]:
                raise SandboxError(
                    f"the sandbox does not start, since its walls failed their test here: "
                    f"{', '.join(breaches)}. Please report that. Inside a container or a virtual "
                    'machine that you trust, isolation="none" (--isolation none) needs no walls'
                )
            _proven.add(kind)


def try_walls(backend: Backend) -> dict[str, bool]:
    """Whether each attempt on the walls was refused, by its name."""
    with contextlib.ExitStack() as stack:
        try:
            outside, port = _make_targets(stack)
        except OSError as error:
            raise SandboxError(f"the sandbox could not start: {error.strerror or error}") from None
        (inside := outside.with_name("inside")).mkdir()
        (inside / ".envrc").touch()
        network, home = backend.access.network, backend.access.home
        access = Access(inside, (), (inside,), network, None, _RESOURCES, home=home)
        backend, writes = evolve(backend, access=access), Writes()
        stack.callback(writes.close)
        instance = backend.open_instance(lambda _: False, writes)
        stack.callback(instance.close)
        helper = backend.make_helper(lambda: instance, (), as_a_cell=True)
        stack.callback(helper.close)
        try:
            function = "addenda.sandbox._walls._attempts:attempt_all"
            worked = helper.call(function, (str(outside), port), threading.Event())
        except RuntimeError:
            raise SandboxError(f"the sandbox's Python did not start: {helper.last_words}") from None
        if not worked.pop("write inside"):  # then a refusal would prove nothing
            raise SandboxError("the sandbox could not start: it cannot write in its own workspace")
        if instance.capabilities.namespaces:  # in which no process outside has an id
            del worked["signal outside"]
        if network:
            del worked["host's port"]
        if not helper.is_brokered and not backend.is_recorded_by_clones:
            del worked["guarded file"], worked["guarded link"]  # its cells write through tools
        return {name: not has_worked for name, has_worked in worked.items()}


def _make_targets(stack: contextlib.ExitStack) -> tuple[Path, int]:
    """Make a folder with a file and a socket in it, and a server. Returns it, and the port."""
    above = folder_for_sockets()
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="addenda-", dir=above))
    (outside := Path(scratch, "outside").resolve()).mkdir()
    (outside / "secret").touch()
    stack.enter_context(socket.create_server(str(outside / "s"), family=socket.AF_UNIX))
    return outside, stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
