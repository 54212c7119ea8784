"""The sandbox's settings, which `Sandbox` and `Agent` both take as keywords."""

from collections.abc import Iterable
from typing import TypedDict

from attrs import frozen

from addenda.errors import ConfigError
from addenda.sandbox._access import Isolation, PathLike, plan_access
from addenda.sandbox._launch import Limits
from addenda.sandbox._repl import Repl


class SandboxKeywords(TypedDict, total=False):
    timeout: float | None
    memory_mb: int
    checkpoint: bool
    isolation: Isolation
    allow_read: Iterable[PathLike]
    allow_write: Iterable[PathLike]
    allow_net: bool
    read_only: bool
    python: PathLike | None
    max_processes: int
    max_file_mb: int
    max_output_mb: int


@frozen(kw_only=True)
class SandboxOptions:
    timeout: float | None = 120
    memory_mb: int = 4096
    checkpoint: bool = True
    isolation: Isolation = "kernel"
    allow_read: Iterable[PathLike] = ()
    allow_write: Iterable[PathLike] = ()
    allow_net: bool = False
    read_only: bool = False
    python: PathLike | None = None
    max_processes: int = 128
    max_file_mb: int = 4096
    max_output_mb: int = 4

    def make_repl(self, workspace: PathLike | None, home: PathLike | None = None) -> Repl:
        least = {"memory_mb": 64, "max_processes": 1, "max_file_mb": 1, "max_output_mb": 1}
        for name, minimum in least.items():
            value = getattr(self, name)
            if not isinstance(value, int) or not minimum <= value < 1 << 30:
                raise ConfigError(f"{name} must be a whole number from {minimum}, not {value!r}")
        if self.timeout is not None and not (
            isinstance(self.timeout, int | float) and self.timeout > 0
        ):
            raise ConfigError(f"timeout must be a number of seconds above 0, not {self.timeout!r}")
        for name in ("allow_net", "read_only", "checkpoint"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, not {getattr(self, name)!r}")
        access = plan_access(
            workspace,
            isolation=self.isolation,
            allow_read=self.allow_read,
            allow_write=self.allow_write,
            allow_net=self.allow_net,
            read_only=self.read_only,
            python=self.python,
            limits=Limits(self.memory_mb, self.max_processes, self.max_file_mb),
            home=home,
        )
        max_output = self.max_output_mb << 20
        return Repl(access, timeout=self.timeout, checkpoint=self.checkpoint, max_output=max_output)
