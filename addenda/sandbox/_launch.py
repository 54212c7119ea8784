"""What the host asks a warden to start."""

from typing import Literal

from attrs import frozen


@frozen
class Walls:
    """What the kernel is to allow. Paths are real paths, and cover all that is beneath them."""

    landlock_abi: int
    read: tuple[str, ...]
    write: tuple[str, ...]
    network: bool


@frozen
class Resources:
    """How much of the machine a process and its children may use."""

    memory_mb: int
    processes: int
    file_mb: int


@frozen
class Launch:
    """A process to start. It gets the descriptors sent along as 1, 2, 3 and so on."""

    role: Literal["worker", "helper", "program"]
    argv: tuple[str, ...] | None  # None: run by the code that the fork server has loaded
    cwd: str
    env: dict[str, str]
    walls: Walls | None
    resources: Resources

    @property
    def is_worker(self) -> bool:
        return self.role == "worker"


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
JOB_CALL, PROGRAM_CALL = "a job", "a program"
