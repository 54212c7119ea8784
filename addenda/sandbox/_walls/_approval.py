"""The broker's calls that start a program from a cell. It asks the host, as `shell` would.

This is about consent, not confinement: the program has the cell's walls either way. So it does no
harm that another thread could change the command after it was read.
"""

import errno
import os
import re
import shlex
import socket
import struct

from addenda.context._parcels import Parcel
from addenda.sandbox._channel import ask_host
from addenda.sandbox._launch import PROGRAM_CALL, Walls
from addenda.sandbox._walls import _tree
from addenda.sandbox._walls._callers import AT_FDCWD, Caller, closing, path_of, signed

_MOST_ARGUMENTS, _LONGEST_ARGUMENT = 4096, 1 << 17
# How multiprocessing and loky start their own processes.
_POOL = re.compile(
    r"-c (?:import sys; )?from (?:multiprocessing|[\w.]*loky\.backend)"
    r"\.(?:spawn|forkserver|resource_tracker) import |-m [\w.]*loky\.backend\.popen_loky_posix "
)


class Approvals:
    """For one worker. What an approved program starts in its turn needs no asking."""

    def __init__(self, walls: Walls, calls: socket.socket, *, starts_by_exec: bool) -> None:
        self.calls = calls
        self._walls = walls
        self._is_starting = starts_by_exec
        self._decided: dict[tuple[int, int], bool] = {}  # by pid and time of birth

    def check(self, caller: Caller) -> None:
        if self._is_starting:
            self._is_starting = False
            return
        lineage = [(each.pid, each.started) for each in _tree.lineage(caller.process())]
        if any(map(self._decided.get, lineage)):
            return
        folder, path, argv = AT_FDCWD, *caller.arguments[:2]
        if caller.call == "execveat":
            folder, path, argv = signed(caller.arguments[0]), *caller.arguments[1:3]
        name = caller.text(path)
        with closing(caller.open(name, folder)) as program:  # a search of PATH tries many
            real = os.readlink(path_of(program))
        words = _arguments(caller, argv)
        is_own = real == os.readlink(f"/proc/{caller.thread}/exe")
        if real in self._walls.free_programs or (is_own and _starts_a_pool(words)):
            return
        # A refused search of PATH goes on to the next folder, which must not ask again.
        if lineage and lineage[0] not in self._decided:
            command = self._command(os.fsdecode(name) or real, real, words)
            cwd = os.readlink(f"/proc/{caller.thread}/cwd")
            arguments = Parcel({"args": [command], "kwargs": {}})
            failure, _ = ask_host(self.calls, PROGRAM_CALL, arguments, cwd)
            if failure is None:
                self._decided[lineage[0]] = True
                return
            if "/" not in words[0]:
                self._decided[lineage[0]] = False
        raise OSError(errno.EPERM, "not approved")

    def _command(self, path: str, real: str, words: list[str]) -> str:
        """As it would be given to `shell`. The first word is only a claim, so it is checked."""
        is_installed = not real.startswith(self._walls.write)
        if is_installed and path in ("/bin/sh", "/bin/bash") and words[1:2] == ["-c"]:
            script = [word for word in words[2:] if word != "--"]
            if len(script) == 1:
                return script[0]
        is_true = is_installed and os.path.basename(path) == words[0]
        return shlex.join([words[0] if is_true else path, *words[1:]])


def _starts_a_pool(words: list[str]) -> bool:
    start = next((n for n, word in enumerate(words) if word in ("-c", "-m")), len(words))
    return bool(_POOL.match(" ".join(words[start:])))


def _arguments(caller: Caller, address: int) -> list[str]:
    words: list[str] = []
    while pointer := struct.unpack("P", caller.memory(address + 8 * len(words), 8))[0]:
        if len(words) == _MOST_ARGUMENTS:
            raise OSError(errno.E2BIG, "too many to show")
        words.append(caller.text(pointer, _LONGEST_ARGUMENT).decode(errors="replace"))
    return words or [""]
