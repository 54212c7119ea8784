"""What the host asks of a warden and a worker, and what a warden says that it can do."""

from typing import Literal

from attrs import frozen

Namespaces = Literal["none", "all", "all but the network"]  # that a sandbox is to have, if it can


@frozen
class Walls:
    """What the kernel is to allow. Paths are real paths, and cover all that is beneath them."""

    landlock_abi: int
    read: tuple[str, ...]
    write: tuple[str, ...]
    network: bool
    listed: tuple[str, ...] = ()  # folders whose names can be read, but not their files
    # A worker's programs need approval, except for these and its own interpreter's pools.
    free_programs: tuple[str, ...] = ()
    # The broker can refuse the fork that passes the limit. But a signal during its wait fails the
    # fork, which dash takes for fatal. So where programs may run, processes are only counted.
    brokers_forks: bool = False


@frozen
class Resources:
    """How much of the machine a process and its children may use."""

    memory_mb: int
    processes: int
    file_mb: int


@frozen
class Opening:
    """A warden's first order. Its `resources` are for all that runs beneath it, together."""

    resources: Resources
    temp: str | None = None  # removed when the warden ends, even if the host was killed
    own_shared_memory: bool = False  # not if a granted path lies in /dev/shm


@frozen
class Enclosure:
    """What this machine lets a warden give a sandbox, beyond Landlock and a filter."""

    namespaces: bool = False  # its own /proc, loopback and terminals
    shared_memory: bool = False  # its own /dev/shm
    sees_sockets: bool = False  # the broker can look at a socket, and so judge a connection


@frozen
class Launch:
    """A process to start. It gets the descriptors sent along as 1, 2, 3 and so on."""

    role: Literal["worker", "helper", "program"]
    argv: tuple[str, ...] | None  # None: run by the code that the fork server has loaded
    cwd: str
    env: dict[str, str]
    walls: Walls | None

    @property
    def is_worker(self) -> bool:
        return self.role == "worker"


@frozen
class WorkerSetup:
    """A worker's first order."""

    policy: str  # which of its rule sets it applies to cells
    workspace: str
    is_confined: bool
    may_ask_for_programs: bool  # else the kernel refuses them all
    has_shared_memory: bool
    bytecode: str | None  # a folder of compiled modules, for packages that came without


@frozen
class SaveOrder:
    """What the host asks of one save of the variables."""

    room: int  # in bytes
    # For changes: by the names that cells used; in every variable; or as if nothing were stored.
    look: Literal["cheaply", "everywhere", "afresh"]
    only_if_needed: bool  # for a rollback, which a standby usually gives


# A worker's descriptors, after stdout and stderr.
CHANNEL_FD, CALLS_FD, REVIVAL_FD = 3, 4, 5
# The names by which a warden tells a worker from its two kinds of fork.
WORKER_NAME, STANDBY_NAME, SAVER_NAME = "addenda-worker", "addenda-standby", "addenda-saver"
# Calls to the host that are no tools. Python cannot spell these names, so no tool has one.
JOB_CALL, PROGRAM_CALL, PICTURE_CALL, VALUE_CALL = "a job", "a program", "a picture", "a value"
AS_A_FILE = "the file of "  # before a blob's name, when a worker asks to map it
