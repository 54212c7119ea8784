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


# A worker's descriptors, after stdout and stderr.
CHANNEL_FD, CALLS_FD, REVIVAL_FD = 3, 4, 5
SLOT_FDS = (6, 7)  # only for a sandbox whose variables are saved
STANDBY_NAME = "addenda-standby"
