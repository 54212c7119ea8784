"""What a warden's new child does to itself before any of the model's code can run."""

import contextlib
import fcntl
import os
import resource
import signal
import socket
from collections.abc import Callable, Container, Sequence

from addenda.sandbox._protocol import (
    Capabilities,
    Launch,
    Resources,
    Walls,
    pack_order,
    pack_report,
    receive_order,
    send_with,
)
from addenda.sandbox._walls import _landlock, _linux, _seccomp

READY = b"\0"
# How the first warden tells a deputy that its tree has passed a limit.
SIGNAL_FOR = {"memory": signal.SIGUSR1, "processes": signal.SIGUSR2, "disk": signal.SIGXCPU}

# What the user's process had. A warden changes both for itself, and its children get them back.
_UMASK = os.umask(0o077)
os.umask(_UMASK)
_MOST_OPEN = resource.getrlimit(resource.RLIMIT_NOFILE)


def prepare_to_broker() -> None:
    """Let a warden follow all the files that its callers have open."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (_MOST_OPEN[1], _MOST_OPEN[1]))


def fork_waiting(work: Callable[[str], None]) -> tuple[int, socket.socket]:
    """Fork a child that waits, on the socket returned, for descriptors and a `Launch`."""
    ours, theirs = socket.socketpair()
    if pid := os.fork():
        theirs.close()
        return pid, ours
    try:
        ours.close()
        rehearse()
        work("warm-up")
        fds = socket.recv_fds(theirs, 1, 8)[1]
        launch, resources, capabilities = receive_order(theirs)
        _become(
            launch, lambda: _enter(launch, resources, capabilities), [*fds, theirs.detach()], work
        )
    finally:
        os._exit(127)


def rehearse() -> None:
    """Run the code of a launch once, with a dummy order, so that the real one is quick.

    After a fork each page is copied when it is first touched. That is best paid while idle.
    """
    launch = Launch("worker", None, "/", {}, Walls(0, (), (), False))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        socket.send_fds(ours, [b"r"], [0])
        ours.sendall(pack_order(launch))
        os.close(socket.recv_fds(theirs, 1, 1)[1][0])
        pack_report({"role": receive_order(theirs).role})


def _become(
    launch: Launch, enter: Callable[[], int | None], fds: list[int], work: Callable[[str], None]
) -> None:
    """Confine this process with `enter`, and run what `launch` asks for.

    On the last of `fds` it sends `READY` and the broker's descriptor, or else why it failed.
    """
    try:
        with socket.socket(fileno=_arrange(fds)) as warden:
            try:
                listener = enter()
            except (OSError, ValueError) as error:
                warden.send(str(error).encode(errors="replace"))
                raise
            send_with(warden, READY, [] if listener is None else [listener])
        if listener is not None:
            os.close(listener)  # whoever holds it can answer for the warden
        if launch.argv is None:
            os.environ.clear()
            os.environ.update(launch.env)
            work(launch.role)
        else:
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execve(launch.argv[0], launch.argv, launch.env)
    except BaseException as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))


def _arrange(fds: Sequence[int]) -> int:
    """Make `fds` 1, 2, 3 and so on, close all others but stdin, and return the last."""
    parked = [fcntl.fcntl(fd, fcntl.F_DUPFD, len(fds) + 1) for fd in fds]
    for number, fd in enumerate(parked, start=1):
        os.dup2(fd, number)
    close_all_but(range(len(fds) + 1))
    return len(fds)


def close_all_but(kept: Container[int]) -> None:
    for fd in map(int, os.listdir("/dev/fd")):
        if fd not in kept:
            with contextlib.suppress(OSError):  # one was the listing's own
                os.close(fd)


def _enter(launch: Launch, resources: Resources, capabilities: Capabilities) -> int | None:
    signal.set_wakeup_fd(-1)
    for handled_by_warden in (signal.SIGCHLD, signal.SIGTERM, *SIGNAL_FOR.values()):
        signal.signal(handled_by_warden, signal.SIG_DFL)
    os.setsid()
    _linux.prctl(_linux.PR_SET_PDEATHSIG, signal.SIGKILL)
    os.chdir(launch.cwd)
    os.umask(_UMASK)
    resource.setrlimit(resource.RLIMIT_NOFILE, _MOST_OPEN)
    _set_limits(resources, launch.is_worker)
    if (walls := launch.walls) is None:
        return None
    _linux.drop_capabilities()
    _linux.prctl(_linux.PR_SET_NO_NEW_PRIVS, 1)
    wanted = _seccomp.Filter(
        walls.landlock_abi,
        walls.network,
        capabilities,
        "ask" if launch.is_worker else "allow",
        walls.brokers_forks,
    )
    listener = _seccomp.install(wanted, must_exec=launch.argv is not None or not launch.is_worker)
    _landlock.restrict(walls, capabilities, has_broker=listener is not None)
    return listener


def _set_limits(limits: Resources, is_worker: bool) -> None:
    wanted = {resource.RLIMIT_FSIZE: limits.file_mb << 20, resource.RLIMIT_CORE: 0}
    if is_worker:
        # A backstop that turns one absurd allocation into a MemoryError; the warden enforces the
        # real cap. It is loose because thread stacks and BLAS buffers count, touched or not.
        wanted[resource.RLIMIT_DATA] = (
            2 * limits.memory_mb + 1024 + 128 * (os.cpu_count() or 1)
        ) << 20
    for kind, value in wanted.items():
        with contextlib.suppress(ValueError, OSError):  # already lower, or unknown to this system
            resource.setrlimit(kind, (value, value))
