"""A cache of bytecode, for packages that were installed without it, as uv leaves them.

Cells can read it but not write it. A confined process that runs none of their code fills it, in
the background, with the modules that a worker had to compile.
"""

import hashlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from attrs import evolve

from addenda._util.home import state_folder
from addenda._util.log import ignoring
from addenda.errors import ConfigError, SandboxError
from addenda.sandbox._access import _interpreter
from addenda.sandbox._access._access import Access
from addenda.sandbox._host._programs import Program
from addenda.sandbox._host._wardens import Instance
from addenda.sandbox._protocol import Launch

LaunchOf = Callable[[Instance, Sequence[str], Path], Launch]

_SECONDS = 300
_MOST_AT_ONCE = 2000  # which a command line can hold
_COMPILE = """
import importlib.util, os, py_compile, sys
os.nice(19)
for source in sys.argv[2:]:
    py_compile.compile(source, sys.argv[1] + importlib.util.cache_from_source(source), quiet=2)
"""


def cache_folder(access: Access) -> Path:
    """The cache's folder for this environment.

    Each environment has its own, so that none can see or affect another's.
    """
    name = hashlib.sha256(bytes(access.interpreter)).hexdigest()[:16]
    return state_folder(access.home).bytecode.resolve() / name


def compile_later(
    access: Access, instance: Instance, sources: Sequence[str], launch_of: LaunchOf
) -> None:
    """Compile `sources` into the cache, in the background.

    Only files of the interpreter's own libraries are taken, whatever a worker names.
    """

    def work() -> None:
        with ignoring(SandboxError, ConfigError, OSError, ValueError):
            libraries = _interpreter.folders_of(access.interpreter)
            own = [
                s for s in sources if ".." not in s and any(map(Path(s).is_relative_to, libraries))
            ]
            for start in range(0, len(own), _MOST_AT_ONCE):
                cache = str(cache_folder(access))
                argv = [str(access.interpreter), "-I", "-S", "-c", _COMPILE, cache]
                launch = launch_of(
                    instance, [*argv, *own[start : start + _MOST_AT_ONCE]], Path("/")
                )
                assert launch.walls
                launch = evolve(launch, walls=evolve(launch.walls, write=(cache,)))
                Program(instance, launch).finish(_SECONDS, threading.Event())

    threading.Thread(target=work, name="addenda-bytecode", daemon=True).start()
