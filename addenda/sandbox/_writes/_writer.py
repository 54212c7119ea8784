"""What a warden keeps between its sandbox's writes: the ledger, the disk's use and the answers.

`Writer` also puts the warden's questions to the host. Each system call is made by a `Call`.
"""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
from typing import Any

from addenda._util.metadata import Metadata
from addenda.context._data._parcels import Parcel
from addenda.sandbox._protocol import (
    COPY_METADATA_CALL,
    METADATA_CALL,
    WRITE_CALL,
    Recording,
    Resources,
    Walls,
    ask_host,
)
from addenda.sandbox._walls._callers import (
    Caller,
    MustWait,
)
from addenda.sandbox._writes._calls import Call, NotOurs
from addenda.sandbox._writes._guards import Guards
from addenda.sandbox._writes._ledger import CannotKeep, Ledger
from addenda.sandbox._writes._open_files import OpenFiles

_BETWEEN_WHOLE_LOOKS = 0.25  # seconds
_ANY_LOSS = ""  # stands for all paths, once the user has agreed to lose old bytes


class Writer:
    """Makes the changes of one sandbox, one at a time.

    The host answers on `questions`. `lock` is a file that all the wardens of a session lock for
    each change, so that none moves a folder while another writes in it.
    """

    def __init__(
        self, recording: Recording | None, resources: Resources, questions: int, lock: int
    ) -> None:
        self.ledger = recording and Ledger(recording, self._true_metadata if os.geteuid() else None)
        self.open_files = OpenFiles()
        self._resources = resources
        self._questions, self._lock = socket.socket(fileno=questions), lock
        self._turn = threading.Lock()
        self._next_whole_look = 0.0
        self._guards: dict[tuple[str, ...], Guards] = {}
        self._agreed: set[str] = set()
        self.names: dict[int, set[str]] = {}  # of files that may have several, by inode
        self.has_searched = False  # for those names

    def make(self, caller: Caller, walls: Walls, owner: int) -> int | None:
        """Make the caller's call. Returns its result, or None to leave it to the kernel."""
        if caller.call == "mkdir" and caller.finds(caller.text(caller.arguments[0])):
            raise FileExistsError(errno.EEXIST, "it exists")  # over half of the calls of an install
        with self._turn:
            call = Call(self, caller, walls, owner)
            fcntl.lockf(self._lock, fcntl.LOCK_EX)
            try:
                return call.make()
            except NotOurs:
                return None
            finally:
                try:
                    call.end()
                finally:
                    fcntl.lockf(self._lock, fcntl.LOCK_UN)

    def look(self) -> int | None:
        """Follow the open files. Returns the owner of one that grows past the disk's limit."""
        with self._turn, contextlib.suppress(OSError):
            self.open_files.take_events()
            is_due = time.monotonic() >= self._next_whole_look
            self._next_whole_look = (
                time.monotonic() + _BETWEEN_WHOLE_LOOKS if is_due else self._next_whole_look
            )
            owner = self.open_files.measure(every=is_due)
            return owner if self.open_files.bytes_used > self._resources.disk_mb << 20 else None
        return None

    def end_ledger(self, room: int, jobs: set[int], *, is_last: bool = False) -> None:
        """End a step: the ledger, and all that was agreed or found out for that step."""
        with self._turn:
            with contextlib.suppress(OSError):
                self.open_files.take_events(decide=True)
                self.open_files.measure(every=True)
            if self.ledger:
                self.ledger.end(room, jobs, is_last=is_last)
            self._guards, self._agreed, self.names, self.has_searched = {}, set(), {}, False

    def check_room(self, file_bytes: int = 0, more: int = 0) -> None:
        files = self.open_files
        if (
            files.bytes_used + (more and more + files.bytes_promised)
            > self._resources.disk_mb << 20
        ):
            raise OSError(errno.EDQUOT, "past the limit on disk use")
        if file_bytes > self._resources.file_mb << 20:
            raise OSError(errno.EFBIG, "past the limit on a file's size")

    def guards(self, walls: Walls) -> Guards:
        if walls.guarded not in self._guards:
            self._guards[walls.guarded] = Guards(walls.guarded, self._is_open)
        return self._guards[walls.guarded]

    def _is_open(self, path: str) -> bool:
        self.open_files.take_events(decide=True)
        return os.path.exists(path) and self.open_files.trace_of(os.stat(path)) is not None

    def require_yes(self, path: str, objection: str | None) -> None:
        """If there is an objection to writing `path`, have the call wait for the user's answer."""
        if objection and path not in self._agreed:
            raise MustWait(lambda caller: self._ask(caller, "guarded", path, objection, path))

    def announce_secrets(self, path: str) -> None:
        """Have the call wait until the host knows of this secret file, so that it looks there."""
        if (key := f"secret {path}") not in self._agreed:
            raise MustWait(lambda caller: self._ask(caller, "secret", path, "", key))

    def keep(self, path: str, status: os.stat_result | None, *, keeps_bytes: bool) -> None:
        """Note in the ledger that `path` is about to change, or have the call wait for a yes."""
        if self.ledger:
            may_lose = _ANY_LOSS in self._agreed
            try:
                self.ledger.before(path, status, keeps_bytes=keeps_bytes, may_lose=may_lose)
            except CannotKeep as error:
                why = str(error)
                raise MustWait(
                    lambda caller: self._ask(caller, "unkept", path, why, _ANY_LOSS)
                ) from None

    def copy_metadata(self, source: str, target: str) -> None:
        """Give `target` the owner and attributes of `source`, as far as the user may.

        The host does that, since in a user namespace no other user or group can be named.
        """
        if not (Metadata.at(source).is_default and Metadata.at(target).is_default):
            self._call_host(COPY_METADATA_CALL, source, target)

    def _true_metadata(self, path: str) -> Metadata | None:
        failure, answer = self._call_host(METADATA_CALL, path)
        fields = None if failure else Parcel(*answer).tree
        return Metadata(*fields) if fields else None

    def _ask(self, caller: Caller, kind: str, path: str, why: str, agreed: str) -> None:
        failure, _ = self._call_host(WRITE_CALL, kind, path, why)
        if failure:
            raise OSError(errno.EACCES, "not agreed")
        self._agreed.add(agreed)
        caller.check_still_waiting()

    def _call_host(self, name: str, *arguments: str) -> Any:
        return ask_host(self._questions, name, Parcel({"args": [*arguments], "kwargs": {}}), "")
