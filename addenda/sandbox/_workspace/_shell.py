"""The built-in `shell`: programs, inside the same walls as cells."""

import asyncio
import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from addenda._util.aio import stoppable
from addenda._util.log import ignoring
from addenda.context._api import Data
from addenda.errors import ConfigError
from addenda.sandbox import _interpreter
from addenda.sandbox._backend import Backend, Program
from addenda.sandbox._bridge import cell_elapsed, cell_folder, off_the_clock
from addenda.sandbox._helpers import Finished
from addenda.tools._api import tool

MAX_SECONDS = 3600
_MAX_OUTPUT_BYTES = 2 << 20
_PROGRAMS = (
    *("/bin", "/sbin", "/usr/bin", "/usr/sbin", "/usr/libexec", "/usr/include", "/nix/store"),
    *("/usr/local/bin", "/usr/local/sbin", "/usr/local/libexec", "/usr/local/include"),
)
_FOR_PROGRAMS = ("/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/ssl/openssl.cnf")


class Shell:
    """Runs commands with the cells' reach, interpreter and temp folder, and none of the keys."""

    def __init__(
        self, backend: Backend, temp: Callable[[], str], cell_seconds: float | None
    ) -> None:
        self._backend, self._access = backend, backend.access
        self._temp = temp
        self._cell_seconds = cell_seconds or MAX_SECONDS
        self._git_settings: dict[str, str] = {}

    @tool(tag="execute")
    async def shell(self, command: str, timeout: float | None = None, cwd: str = ".") -> Data:
        """Run a command in a new shell. Returns {"exit_code", "stdout", "stderr"}.
        All that it starts ends with it. `timeout`, in seconds, may be longer than a cell's."""
        if timeout is not None and not 0 < timeout <= MAX_SECONDS:
            raise ValueError(f"timeout must be above 0 and at most {MAX_SECONDS} seconds")
        # By default it ends just before its cell would, so that its output is not lost with that.
        seconds = timeout or (self._cell_seconds - cell_elapsed()) * 0.9
        with off_the_clock() if timeout else contextlib.nullcontext():
            ran = await self.run(command, seconds, cwd, start=cell_folder())
        result = {"exit_code": ran.exit_code, "stdout": ran.stdout, "stderr": ran.stderr}
        unusual = {"stopped": ran.stopped, "dropped_bytes": ran.dropped_bytes}
        return result | {key: value for key, value in unusual.items() if value}

    async def run(
        self, command: str, seconds: float, cwd: str = ".", *, start: str | None = None
    ) -> Finished:
        """`cwd` is relative to `start`, which is the workspace unless it is given."""
        folder = Path(start or self._access.workspace or ".", cwd)
        if not folder.is_dir():
            raise NotADirectoryError(f"there is no folder {cwd}")

        def work(stop: threading.Event) -> Finished:
            program = self._program(command, folder, temp := self._temp())
            return self._backend.run_program(program, temp, seconds, _MAX_OUTPUT_BYTES, stop)

        return await stoppable(work)

    def _program(self, command: str, folder: Path, temp: str) -> Program:
        access = self._access
        python_bin, python_folders = self._python()
        readable = [*map(Path, _PROGRAMS), python_bin, *python_folders]
        usable = (*readable, *access.read, *access.write)
        path = [str(python_bin)] + [
            entry
            for entry in os.environ.get("PATH", os.defpath).split(os.pathsep)
            if not self._backend.confined or any(map(Path(entry).is_relative_to, usable))
        ]
        env = {"HOME": temp, "TMPDIR": temp, "USER": "sandbox", "LANG": "C.UTF-8", "TERM": "dumb"}
        env |= {"PATH": os.pathsep.join(dict.fromkeys([*path, "/usr/bin", "/bin"])), "PAGER": "cat"}
        # Bytecode is checked by the second, so it would hide an edit made within one.
        env |= {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONUNBUFFERED": "1", "GIT_EDITOR": "true"}
        env |= {"GIT_CONFIG_SYSTEM": self._git_config(temp), "GIT_ATTR_NOSYSTEM": "1"}
        if (python_bin.parent / "pyvenv.cfg").exists():
            env["VIRTUAL_ENV"] = str(python_bin.parent)
        needed = [
            *readable,
            *map(Path, (*_FOR_PROGRAMS, *_interpreter.borrowed_packages().values())),
        ]
        shell = shutil.which("bash", path="/bin:/usr/bin") or "/bin/sh"
        return Program((shell, "-c", command), folder, env, needed)

    def _python(self) -> tuple[Path, list[Path]]:
        """The folder of the cells' interpreter, for the PATH, and the folders that Pythons need.

        The workspace's own environment can be run by its path, even where cells use another.
        """
        access, folders = self._access, list[Path]()
        project = access.workspace and access.workspace / ".venv/bin/python"
        for python in filter(None, (access.interpreter, project)):
            with ignoring(ConfigError, OSError, RuntimeError):
                folders += _interpreter.folders_of(python)
        return access.interpreter.parent, folders

    def _git_config(self, temp: str) -> str:
        """The user's name, without the rest of their git settings, which may hold tokens."""
        if not os.path.exists(self._git_settings.get(temp, "")):
            with tempfile.NamedTemporaryFile(
                "w", dir=temp, prefix=".gitconfig", delete=False
            ) as file:
                file.write("[safe]\ndirectory = *\n[user]\n" + _git_identity())
            self._git_settings[temp] = file.name
        return self._git_settings[temp]


def run_command(backend: Backend, command: str, seconds: float) -> Finished:
    """Run one command outside any session, such as a check of what a model left behind."""
    with tempfile.TemporaryDirectory(prefix="addenda-check-", ignore_cleanup_errors=True) as temp:
        return asyncio.run(Shell(backend, lambda: temp, None).run(command, seconds))


@functools.cache
def _git_identity() -> str:
    identity = {"name": "addenda", "email": "addenda@localhost"}
    if git := shutil.which("git", path=os.pathsep.join(_PROGRAMS)):
        for key in identity:
            command = [git, "config", "--global", "--includes", f"user.{key}"]
            said = subprocess.run(command, capture_output=True, cwd="/", check=False).stdout
            identity[key] = said.decode(errors="replace").strip() or identity[key]
    quoted = {
        key: value.replace("\\", "\\\\").replace('"', '\\"') for key, value in identity.items()
    }
    return "".join(f'{key} = "{value}"\n' for key, value in quoted.items())
