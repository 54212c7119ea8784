"""The fork server: a clean process with the worker already loaded, so that sandboxes start fast.

The host starts it by exec with an empty environment. It never sees a key, a cell or a path.
"""

import gc
import os
import signal
import socket
import traceback
from collections.abc import Callable

from addenda.sandbox._walls import _landlock, _seccomp
from addenda.sandbox._walls._warden import Warden


def serve(work: Callable[[str], None]) -> None:
    """Fork a warden for each socket that arrives on stdin, until the host is gone."""
    host = socket.socket(fileno=os.dup(0))
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if abi := _landlock.abi():
        _seccomp.program(abi, False, False, True, brokered=True)  # the usual one, built once
    gc.collect()
    gc.freeze()  # so that no child's collector dirties the pages that they share
    while fds := socket.recv_fds(host, 1, 1)[1]:
        if not os.fork():
            try:
                host.close()
                Warden(socket.socket(fileno=fds[0]), work).serve()
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(fds[0])
