"""The host's handles on one sandbox's warden, on the fork server, and on a helper process.

An `Instance` is all that the processes of one sandbox share. Its warden comes from a fork server,
and starts and ends those processes. A `Helper` runs addenda's own file tools inside the same walls
as cells.
"""

import atexit
import contextlib
import fcntl
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import typing
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from addenda._util.home import temp_folder
from addenda._util.log import ignoring, note_ignored
from addenda.errors import SandboxError
from addenda.sandbox._access._access import Access
from addenda.sandbox._access._home import make_home
from addenda.sandbox._access._installers import read_installers
from addenda.sandbox._access._interpreter import boot_command
from addenda.sandbox._access._network import Host
from addenda.sandbox._access._proxy import AskForHost, Proxy, has_logins
from addenda.sandbox._host._writes import Writes
from addenda.sandbox._protocol import (
    LOSES_SENT_SOCKETS,
    Capabilities,
    Garbage,
    Launch,
    Namespaces,
    ReportReader,
    WardenSetup,
    pack_order,
    rebuild_exception,
    send_with,
)

T = TypeVar("T")

_PATIENCE = 60  # seconds, for a process of our own on an overloaded machine
_TRIES = 4

_TICK_SECONDS = 0.02
_LONGEST_TEMP = 50  # characters


class Instance:
    """What a sandbox's processes share: a warden, a temp folder, an environment and a proxy.

    The warden has the namespaces and the limits. The instance outlasts a worker that is killed, so
    jobs and temp files do too. Without `ask`, either every host is allowed or no wall could make
    the sandbox use a proxy. It then has one only to add the user's logins.
    """

    def __init__(
        self,
        access: Access,
        namespaces: Namespaces,
        ask: AskForHost | None,
        writes: Writes | None,
    ) -> None:
        self.writes = writes  # None where nothing is confined, and so nothing is brokered
        above = folder_for_sockets() if sys.platform == "darwin" else temp_folder()
        self.temp = os.path.realpath(tempfile.mkdtemp(prefix="addenda-", dir=above))
        self.proxy: Proxy | None = None
        self.proxy_port: int | None = None
        self.shared_memory: str | None = None  # a folder that stands for /dev/shm, if one must
        with contextlib.ExitStack() as parts:
            parts.callback(_remove, self.temp)  # in case the warden was killed
            granted = map(str, (self.temp, access.interpreter, *access.read, *access.write))
            hides_nothing = not any(f"{path}/".startswith("/dev/shm/") for path in granted)
            self.warden = new_warden(
                namespaces, WardenSetup(access.resources, self.temp, hides_nothing)
            )
            parts.callback(self.warden.close)
            if writes:
                writes.attach(self.warden)
            self.capabilities = capabilities = self.warden.capabilities
            installers, url = read_installers(), None
            if writes and hides_nothing and not capabilities.shared_memory:
                os.mkdir(folder := f"{self.temp}/.shm")
                self.shared_memory = folder
            self.has_own_ports = ask is not None
            has_own_network = capabilities.namespaces and namespaces == "all"
            if (ask or has_logins(installers)) and (listener := self.warden.listen("127.0.0.1", 0)):
                proxy = self.proxy = Proxy(ask, installers, is_private=has_own_network)
                parts.callback(proxy.close)
                proxy.serve(listener)
                self.proxy_port = listener.getsockname()[1]
                login = f"sandbox:{proxy.password}@" if proxy.password else ""
                url = f"http://{login}127.0.0.1:{self.proxy_port}"
            for mirror in installers.hosts if has_own_network else ():
                self._pass_through(mirror)
            for host in access.hosts if ask else ():
                self.allow(host)
            self.variables = make_home(access, self.temp, installers, url)
            if self.shared_memory:  # joblib reads its files there in a way that is not led aside
                self.variables["JOBLIB_TEMP_FOLDER"] = self.temp
            self.close = parts.pop_all().close

    def allow(self, host: Host) -> None:
        """Let the sandbox reach one more host through the proxy."""
        if not self.proxy:
            raise SandboxError("no host can be allowed, since the machine has no loopback")
        self.proxy.allowed.append(host)
        self._pass_through(host)

    def download_hosts(self, index: Host) -> list[Host]:
        """The hosts from which a registry serves its packages. Ask only once it is allowed."""
        from addenda.sandbox._access._proxy_http import Exchange

        assert self.proxy
        asking = Proxy(lambda host: host == index, self.proxy.installers, is_private=True)
        with contextlib.ExitStack() as stack:
            return Exchange(asking, stack).download_hosts(index)

    def _pass_through(self, host: Host) -> None:
        """Have a port of the host's loopback appear on the sandbox's, for any kind of client."""
        is_a_port = host.is_loopback and host.port
        if self.proxy and is_a_port and (listener := self.warden.listen(host.name, host.port or 0)):
            self.proxy.serve(listener, only_to=host)


def folder_for_sockets() -> Path:
    """The temp folder; or /tmp, if a socket's path would be too long in that, as it is on macOS."""
    is_short = len(str(usual := temp_folder().resolve())) <= _LONGEST_TEMP
    return usual if is_short or not os.access("/tmp", os.W_OK) else Path("/tmp")


def _remove(folder: str) -> None:
    with ignoring(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)


# Wardens and the fork server


def retried(start: Callable[[], T]) -> T:
    """Call `start`, and try again a few times if it raises `SandboxError`.

    A spare warden may have been killed while it waited, or a process as it started, and neither
    should fail the sandbox. If every try fails, the error has each cause, since such a kill in the
    last try would otherwise hide a lasting one, such as a full disk.
    """
    too_late = time.monotonic() + _PATIENCE  # one that hung would only hang again
    causes: list[str] = []
    while len(causes) < _TRIES and time.monotonic() < too_late:
        try:
            return start()
        except SandboxError as error:
            note_ignored(error)
            causes.append(str(error))
    raise SandboxError("; ".join(dict.fromkeys(causes)))


class _ForkServer:
    """The handle on a fork server, which starts when it is first needed.

    A host process has one for each choice of namespaces.
    """

    def __init__(self, namespaces: Namespaces) -> None:
        self._namespaces = namespaces
        self._lock = threading.Lock()
        self._mounts = b""  # as they were just before the spare warden was made
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self._stop)

    def fork_warden(self, theirs: socket.socket) -> None:
        with self._lock:
            try:
                self._drop_outdated_spare()
                socket.send_fds(self._connection(), [b"w"], [theirs.fileno()])
            except OSError:  # someone killed it
                self._stop()
                socket.send_fds(self._connection(), [b"w"], [theirs.fileno()])

    def _drop_outdated_spare(self) -> None:
        """Use up the spare warden if mounts have changed, since its namespace has the old ones."""
        with ignoring(FileNotFoundError), open("/proc/self/mountinfo", "rb") as mounts:
            before, self._mounts = self._mounts, mounts.read()
            if self._running and before != self._mounts:
                ours, theirs = socket.socketpair()
                with ours, theirs:
                    socket.send_fds(self._connection(), [b"w"], [theirs.fileno()])

    def _connection(self) -> socket.socket:
        self._running = self._running or self._start()
        return self._running[1]

    def _start(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """Start a server and wait until it is ready. If it never is, say its last words."""
        ours, theirs = socket.socketpair()
        loader = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")  # some Pythons cannot start without
        with theirs:
            process = subprocess.Popen(
                boot_command(sys.executable, self._namespaces),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                env={"LANG": "C.UTF-8"} | {k: os.environ[k] for k in loader if k in os.environ},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        assert process.stderr
        with process.stderr:
            if _is_readable(ours, _PATIENCE) and ours.recv(1):
                return process, ours
            ours.close()
            process.kill()
            said = process.communicate()[1].decode(errors="replace").strip().rpartition("\n")[2]
        why = said[-500:] or "it was killed, or took too long"
        raise SandboxError(f"the sandbox's fork server could not start: {why}")

    def _stop(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()
            process.kill()
            process.wait()

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        if self._running:
            self._running[0].returncode = 0  # not this process's child, so not its to wait for
            self._running[1].close()
            self._running = None


_FORK_SERVERS = {kind: _ForkServer(kind) for kind in typing.get_args(Namespaces)}
_CONTROLS = weakref.WeakSet[socket.socket]()


def _let_go_of_wardens() -> None:
    """Close the wardens' sockets in a fork of the host.

    A warden ends when its socket closes, so no fork may keep it open.
    """
    for control in list(_CONTROLS):
        control.close()


os.register_at_fork(after_in_child=_let_go_of_wardens)


def new_warden(namespaces: Namespaces, opening: WardenSetup) -> "WardenHandle":
    ours, theirs = socket.socketpair()
    with theirs, ours:
        _FORK_SERVERS[namespaces].fork_warden(theirs)
        if not LOSES_SENT_SOCKETS:  # so that a warden which has died is noticed at once
            theirs.close()
        return WardenHandle(socket.socket(fileno=ours.detach()), opening)


class WardenHandle:
    """The host's connection to one warden. Any thread may use it."""

    def __init__(self, control: socket.socket, opening: WardenSetup) -> None:
        self._control, self._opening = control, opening
        self._asking = threading.Lock()
        self.is_brokered = False  # whether the calls of the process that it last started are
        _CONTROLS.add(control)
        control.settimeout(_PATIENCE)
        ours, theirs = os.pipe()
        self._lifeline = open(ours, "rb", 0)  # noqa: SIM115
        try:
            with open(theirs, "wb", 0):
                self.capabilities = Capabilities(**self.ask(opening, [theirs]))
        except BaseException:
            self.close()
            raise

    def launch(self, launch: Launch, fds: Sequence[int]) -> None:
        """Start a process, in place of any other."""
        started = self.ask(launch, fds)
        if "error" in started:
            raise SandboxError(f"the sandbox could not start: {started['error']}")
        if sys.platform == "linux" and not self.capabilities.namespaces:
            # If the warden is itself killed, this pipe closes, and the kernel kills the group.
            with ignoring(ProcessLookupError):
                fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, -started["group"])
                fcntl.fcntl(self._lifeline, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(self._lifeline, fcntl.F_SETFL, os.O_ASYNC)
        self.is_brokered = bool(started["brokered"])

    def launch_or_close(self, launch: Launch, fds: Sequence[int]) -> None:
        try:
            self.launch(launch, fds)
        except BaseException:
            self.close()
            raise

    def new_deputy(self) -> "WardenHandle":
        """A warden for one more tree of processes, within this one's namespaces and limits."""
        ours, theirs = socket.socketpair()
        with theirs, ours:
            self.ask("deputy", [theirs.fileno()])
            control = ours.dup()
        return WardenHandle(control, WardenSetup(self._opening.resources))

    def listen(self, host: str, port: int) -> socket.socket | None:
        """Get a socket that takes the sandbox's connections to this address of its loopback.

        Returns None if there can be none, or if those connections go straight to the host's port
        instead.
        """
        return self._socket_from(("listen", host, port))

    def new_socket(self, family: socket.AddressFamily) -> socket.socket | None:
        """Get a TCP socket that is on the sandbox's network, if that has this family."""
        return self._socket_from(("socket", int(family)))

    def _socket_from(self, order: object) -> socket.socket | None:
        _, fds = self._exchange(order, ())
        for fd in fds:
            os.set_inheritable(fd, False)
        return socket.socket(fileno=fds[0]) if fds else None

    def ask(self, order: object, fds: Sequence[int] = ()) -> Any:
        return self._exchange(order, fds)[0]

    def close(self) -> None:
        """End the warden, and wait until every process beneath it has ended."""
        with self._lifeline, self._control, ignoring(OSError):
            self._control.shutdown(socket.SHUT_WR)
            with self._asking:
                while self._control.recv(4096):
                    pass

    def _exchange(self, order: object, fds: Sequence[int]) -> tuple[Any, list[int]]:
        try:
            with self._asking:
                send_with(self._control, b"o", fds)
                self._control.sendall(pack_order(order))
                data, given, _, _ = socket.recv_fds(self._control, 1 << 16, 1)
            return ReportReader().feed(data), given  # a reply is short, and sent in one piece
        except (OSError, EOFError, Garbage) as error:
            raise SandboxError(f"the sandbox's warden is gone ({error!r})") from None


# The helper


class Helper:
    """Runs functions of addenda's, one at a time, in a confined process that stays."""

    def __init__(
        self,
        start: Callable[[Instance, Sequence[int]], WardenHandle],
        instance: Callable[[], Instance],
    ) -> None:
        self._launch = start
        self._instance = instance
        self._lock = threading.Lock()
        self._running: tuple[WardenHandle, socket.socket, Instance] | None = None
        self._stderr: socket.socket | None = None
        self.last_words = ""  # on stderr, of the process that was last closed

    @property
    def is_brokered(self) -> bool:
        return bool(self._running and self._running[0].is_brokered)

    def call(self, function: str, arguments: Sequence[object], stop: threading.Event) -> Any:
        """Call `function`, given as `module:name`, in the helper. Setting `stop` kills it."""
        with self._lock:
            try:
                match self._exchange(pack_order((function, arguments)), stop):
                    case {"result": result}:
                        return result
                    case {"failure": [str(name), list(bases), list(args)]}:
                        failure = _failure(name, bases, args)
                    case _:
                        raise Garbage
            except (OSError, EOFError, Garbage) as error:
                self.close()
                raise RuntimeError("the tool was stopped, or ran out of memory") from error
        raise failure

    def close(self) -> None:
        if running := self._running:
            self._running = None
            running[0].close()
            running[1].close()
        if stderr := self._stderr:
            with stderr, ignoring(OSError):
                said = stderr.recv(1 << 16, socket.MSG_DONTWAIT).decode(errors="replace")
                self.last_words = said.strip()[-500:]
            self._stderr = None

    def _exchange(self, order: bytes, stop: threading.Event) -> Any:
        if self._running and (  # an idle channel is readable only once the helper has ended
            self._running[2] is not self._instance() or _is_readable(self._running[1])
        ):
            self.close()
        _, channel, _ = self._running = self._running or retried(self._start)
        if not stop.is_set():
            channel.settimeout(None)
            channel.sendall(order)
        reader = ReportReader()
        channel.settimeout(_TICK_SECONDS)
        while not stop.is_set():
            with ignoring(TimeoutError):
                if (report := reader.feed(channel.recv(1 << 18))) is not None:
                    return report
        raise EOFError

    def _start(self) -> tuple[WardenHandle, socket.socket, Instance]:
        instance = self._instance()
        ours, theirs = socket.socketpair()
        with theirs, open(os.devnull, "wb") as nowhere, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            stderr, its_stderr = socket.socketpair()
            on_failure.enter_context(stderr)
            with its_stderr:
                its_stderr.setblocking(False)  # nobody reads it meanwhile
                fds = [nowhere.fileno(), its_stderr.fileno(), theirs.fileno()]
                warden = self._launch(instance, fds)
            self._stderr = stderr
            on_failure.pop_all()
        return warden, ours, instance


def _is_readable(connection: socket.socket, seconds: float = 0) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def _failure(name: str, bases: list[Any], args: list[Any]) -> Exception:
    """Rebuild the exception that the helper reported.

    It is never a `SystemExit` or a `KeyboardInterrupt`, which would pass for the host's own.
    """
    with ignoring(TypeError, ValueError):
        if isinstance(error := rebuild_exception(name, bases, args), Exception):
            return error
    raise Garbage
