"""The sandbox's settings, which `Sandbox` and `Agent` both take as keywords."""

from collections.abc import Iterable
from typing import TypedDict

from attrs import frozen

from addenda._util.checks import check_amounts, check_counts, check_flags
from addenda._util.files import PathLike
from addenda.sandbox._access import Isolation, plan_access
from addenda.sandbox._launch import Limits
from addenda.sandbox._repl import Repl

_SIZES = ("max_processes", "max_file_mb", "max_output_mb")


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
        sizes = {name: getattr(self, name) or 0 for name in _SIZES}  # none may be None
        check_counts(64, memory_mb=self.memory_mb or 0)
        check_counts(**sizes)
        check_amounts(timeout=self.timeout)
        check_flags(allow_net=self.allow_net, read_only=self.read_only, checkpoint=self.checkpoint)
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
