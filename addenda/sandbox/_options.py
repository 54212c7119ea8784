"""The sandbox's options, which `Sandbox`, `Agent` and the command line all take."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, TypedDict, Unpack

from attrs import evolve

from addenda._util.files import PathLike
from addenda._util.home import Home
from addenda._util.options import (
    Option,
    check_amounts,
    check_flags,
    one_of,
    read_options,
    required_count,
)
from addenda.context._saves import VariableStore
from addenda.sandbox._access._access import plan_access
from addenda.sandbox._host._backends import Backend, Isolation
from addenda.sandbox._host._programs import Programs
from addenda.sandbox._host._walled import backend_for
from addenda.sandbox._host._writes import Writes
from addenda.sandbox._repl import Repl
from addenda.sandbox._secrets._masks import Masks
from addenda.sandbox._variables import Saving


def _paths(help: str) -> Option:
    return Option((), help=f"{help} Repeatable.", metavar="PATH", flag_type=list[Path])


class SandboxKeywords(TypedDict, total=False):
    """What `Sandbox` takes besides its workspace and tools. See docs/reference/sandbox.md."""

    timeout: Annotated[
        float | None, Option(120, check_amounts, "Seconds that a cell may run (120).")
    ]
    memory_mb: Annotated[int, Option(4096, required_count(64), "Memory that cells may use (4096).")]
    checkpoint: Annotated[bool, Option(True, check_flags)]
    isolation: Annotated[
        Isolation,
        Option("kernel", one_of(Isolation), "How cells are confined (kernel). none: not at all."),
    ]
    allow_read: Annotated[Iterable[PathLike], _paths("Let cells read this too.")]
    allow_write: Annotated[Iterable[PathLike], _paths("Let cells write this too.")]
    allow_net: Annotated[bool, Option(False, check_flags, "Let cells use the network.")]
    allow_hosts: Annotated[
        Iterable[str],
        Option(
            (),
            help="Let cells reach this host. Repeatable.",
            metavar="NAME[:PORT]",
            flag_type=list[str],
            flag="allow-host",
        ),
    ]
    publish: Annotated[
        Iterable[int],
        Option(
            (),
            help="Let your browser reach this port of the sandbox. Repeatable.",
            metavar="PORT",
            flag_type=list[int],
        ),
    ]
    read_only: Annotated[bool, Option(False, check_flags, "Change nothing in the workspace.")]
    python: Annotated[
        PathLike | None,
        Option(
            help="Run cells in this Python (the workspace's .venv).", metavar="PATH", flag_type=str
        ),
    ]
    max_processes: Annotated[
        int, Option(128, required_count(1), "Processes that cells may have (128).")
    ]
    max_file_mb: Annotated[
        int, Option(4096, required_count(1), "The largest file that cells may write (4096).")
    ]
    max_disk_mb: Annotated[
        int, Option(16384, required_count(1), "What the sandbox may add to the disk (16384).")
    ]
    max_output_mb: Annotated[int, Option(4, required_count(1))]


def make_backend(
    workspace: PathLike | None, options: SandboxKeywords, home: Home = None
) -> Backend:
    """Build and check the back end for a complete set of options. No process starts yet."""
    access = plan_access(workspace, options, home)
    kind = backend_for(options["isolation"])
    backend = kind(evolve(access, is_guarded=kind.guarded))
    backend.check()
    return backend


def make_repl(
    backend: Backend,
    options: SandboxKeywords,
    programs: Programs | None = None,
    store: VariableStore | None = None,
    *,
    writes: Writes | None = None,
    secrets: Masks | None = None,
    is_child: bool = False,
) -> Repl:
    """Build a REPL on `backend`.

    Its cells can start programs only with `programs`, and its variables outlast it only with
    `store`.
    """
    return Repl(
        backend,
        timeout=options["timeout"],
        max_output=options["max_output_mb"] << 20,
        saving=Saving(checkpoints=options["checkpoint"], store=store, is_child=is_child),
        programs=programs or Programs(),
        writes=writes or Writes(),
        secrets=Masks(backend.access.workspace) if secrets is None else secrets,
    )


def new_repl(
    workspace: PathLike | None,
    programs: Programs | None = None,
    writes: Writes | None = None,
    /,
    **keywords: Unpack[SandboxKeywords],
) -> Repl:
    """A REPL outside any session, whose variables end with it."""
    options = read_options(SandboxKeywords, keywords, "Sandbox")
    return make_repl(make_backend(workspace, options), options, programs, writes=writes)
