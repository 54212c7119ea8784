"""The fork server: a clean process with the worker already loaded, so that sandboxes start fast.

The host starts it by exec with an empty environment. It never sees a key, a cell or a path.
"""

import contextlib
import gc
import os
import select
import signal
import socket
import traceback
from collections.abc import Callable

from addenda.sandbox._walls import _landlock, _seccomp
from addenda.sandbox._walls._warden import Warden


def serve(work: Callable[[str], None]) -> None:
    """Have a warden for each socket that arrives on stdin, until the host is gone."""
    host = socket.socket(fileno=os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if abi := _landlock.abi():
        _seccomp.program(abi, False, False, True, brokered=True)  # the usual one, built once
    gc.collect()
    gc.freeze()  # so that no child's collector dirties the pages that they share
    # Forking is most of a start, so the next warden is forked before it is asked for.
    while True:
        taken, take = os.pipe()
        if not os.fork():
            try:
                os.close(taken)
                _wait_as_spare(host, take, work)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(take)
        if not os.read(taken, 1):
            return
        os.close(taken)
        select.select([host], [], [], 0.006)  # leave the cores to the one that is starting


def _wait_as_spare(host: socket.socket, take: int, work: Callable[[str], None]) -> None:
    warden = Warden(work)
    if fds := socket.recv_fds(host, 1, 1)[1]:
        host.close()
        with contextlib.suppress(OSError):  # the server was killed; the host will start another
            os.write(take, b"t")
        os.close(take)
        warden.serve(socket.socket(fileno=fds[0]))
