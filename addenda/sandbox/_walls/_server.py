"""The fork server: a clean process with the worker already loaded, so that sandboxes start fast.

The host starts it by exec with an empty environment. It never sees a key, a cell or a path.
"""

import contextlib
import gc
import os
import select
import signal
import socket
from collections.abc import Callable

from attrs import evolve

from addenda.sandbox._protocol import Capabilities, Namespaces
from addenda.sandbox._walls import (
    _callers,
    _descriptors,
    _landlock,
    _linux,
    _namespaces,
    _seccomp,
    _tree,
)
from addenda.sandbox._walls._warden import Warden


def serve(work: Callable[[str], None], namespaces: Namespaces) -> None:
    """Provide a warden for each socket that arrives on stdin, until the host is gone.

    One byte tells the host that the server is ready. Until then, stderr can say why it is not.
    """
    host = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _linux.adopt_orphans()  # a warden in namespaces is an orphan
    capabilities = Capabilities(
        namespaces=namespaces != "none" and _namespaces.are_allowed(),
        copies_descriptors=_linux.SUPPORTED and _descriptors.can_be_copied(),
        sees_memory=_callers.can_be_read(),
    )
    if abi := _landlock.abi():  # the usual filters, built once
        usual = evolve(capabilities, shared_memory=capabilities.namespaces)
        for brokers_forks in (False, True):
            _seccomp.program(_seccomp.Filter(abi, False, usual, "ask", brokers_forks))
    with open(os.devnull, "r+b", 0) as nothing:
        for fd in (0, 2):
            os.dup2(nothing.fileno(), fd)
    host.send(b"r")
    gc.collect()
    gc.freeze()  # so that no child's collector dirties the pages that they share
    # Forking is most of a start, so the next warden is forked before it is asked for.
    while True:
        taken, take = os.pipe()
        if not os.fork():
            try:
                os.close(taken)
                whole_proc = None
                if capabilities.namespaces:
                    whole_proc = _namespaces.enter(own_network=namespaces == "all")
                    _tree.look_through(whole_proc)
                _wait_as_spare(host, take, Warden(work, capabilities, whole_proc))
            finally:
                os._exit(0)
        os.close(take)
        if not os.read(taken, 1):
            return
        os.close(taken)
        select.select([host], [], [], 0.006)  # leave the cores to the one that is starting


def _wait_as_spare(host: socket.socket, take: int, warden: Warden) -> None:
    warden.prepare()
    if fds := socket.recv_fds(host, 1, 1)[1]:
        host.close()
        with contextlib.suppress(OSError):  # the server was killed; the host will start another
            os.write(take, b"t")
        os.close(take)
        warden.serve(socket.socket(fileno=fds[0]))
