"""What a sandbox may reach, and the grants that add to it.

`Access` holds the user's choices, checked, and a back end enforces them.
"""

import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from attrs import evolve, frozen

from addenda._util.files import PathLike, several
from addenda._util.home import Home, StateFolder, config_folder, state_folder
from addenda.errors import ConfigError
from addenda.sandbox._access import _interpreter
from addenda.sandbox._access._network import Host
from addenda.sandbox._protocol import Resources

if TYPE_CHECKING:
    from addenda.sandbox._options import SandboxKeywords

OWN_ENVIRONMENT = ".addenda-venv"  # for the packages of a project that has no environment


@frozen
class Grant:
    """One more thing that a user could let the sandbox reach."""

    kind: Literal["read", "write", "host"]
    target: str

    @property
    def flag(self) -> str:
        return f"--allow-{self.kind} {shlex.quote(self.target)}"

    @classmethod
    def of_flag(cls, flag: str) -> "Grant | None":
        """The grant whose `flag` this is, if it is one's."""
        match flag.startswith("--allow-") and shlex.split(flag.removeprefix("--allow-")):
            case ["read" | "write" | "host" as kind, target]:
                return cls(kind, target)
        return None

    @property
    def action(self) -> str:
        verb = {"read": "reading", "write": "writing in", "host": "connecting to"}[self.kind]
        return f"{verb} {self.target}"


@frozen
class Access:
    """The policy: which files, which Python, how much of the machine, and whether a network."""

    workspace: Path | None
    read: tuple[Path, ...]
    write: tuple[Path, ...]
    network: bool
    python: Path | None  # None: the one that runs addenda
    resources: Resources
    read_only: bool = False  # whether the workspace is read-only
    hosts: tuple[Host, ...] = ()  # which it may reach without `network`
    home: Home = None  # where addenda's own files are, which no grant may expose
    others_write: tuple[Path, ...] = ()  # what a parent's cells can change, and these cannot
    imports: tuple[Path, ...] = ()  # folders that Python searches before its installed packages
    is_guarded: bool = False  # only language guards confine it, so nothing of the workspace may run
    uses_venv: bool = False  # the packages of the workspace's `.venv` join the interpreter's
    published: tuple[int, ...] = ()  # ports of its own, which the host's loopback leads to

    @property
    def interpreter(self) -> Path:
        """The one Python of cells and of `shell`."""
        return self.python or Path(sys.executable)

    @property
    def environments(self) -> tuple[Path, ...]:
        """The workspace's folders whose Python packages join the interpreter's, once they exist.

        An interpreter that is itself in the workspace needs none.
        """
        if not self.workspace or self.is_guarded or self.interpreter.is_relative_to(self.workspace):
            return ()
        names = [".venv", OWN_ENVIRONMENT] if self.uses_venv else [OWN_ENVIRONMENT]
        return tuple(self.workspace / name for name in names)

    def is_untrusted(self, path: Path) -> bool:
        """Whether the model or a repository's author could have made `path` a link to anywhere."""
        return _passes_through(
            path, [*self.write, *self.others_write, *filter(None, [self.workspace])]
        )

    def lets_alter(self, path: Path) -> bool:
        """Whether a cell could change what is at `path`."""
        return _passes_through(path, [*self.write, *self.others_write])

    def exposes_state(self, path: Path) -> bool:
        state = StateFolder(state_folder(self.home).path.resolve())
        return state.path.is_relative_to(path) or any(
            map(path.is_relative_to, (state.sessions, state.owners, state.scratch))
        )

    def widened(self, grant: Grant) -> "Access":
        """A copy with one more grant. Raises `ConfigError` if no flag could give that either."""
        if grant.kind == "host":
            return evolve(self, hosts=(*self.hosts, Host.parse(grant.target)))
        path = _existing(grant.target, "path")
        if grant.kind == "read":
            return evolve(self, read=(*self.read, path)).checked()
        return evolve(self, write=(*self.write, path)).checked()

    def narrowed(self, grant: Grant) -> "Access":
        """A copy without a path that `widened` added."""
        paths = list(self.read if grant.kind == "read" else self.write)
        paths.remove(Path(grant.target))
        return (
            evolve(self, read=(*paths,)) if grant.kind == "read" else evolve(self, write=(*paths,))
        )

    def in_a_copy(self, copy: Path, imports: tuple[Path, ...]) -> "Access":
        """The access of a child that works in a copy of the workspace.

        The child may only read the original.
        """
        root = self.workspace
        assert root
        write = [copy if path == root else path for path in self.write]
        read = [*([] if copy in write else [copy]), *self.read, root]
        others = (*self.others_write, root)
        return evolve(
            self,
            workspace=copy,
            read=(*dict.fromkeys(read),),
            write=(*write,),
            others_write=others,
            imports=imports,
        )

    def checked(self) -> "Access":
        """Return this access, or raise `ConfigError` if it exposes addenda's state or settings.

        A workspace that is both read-only and writable is refused too.
        """
        root = self.workspace
        if root and self.read_only and any(map(root.is_relative_to, self.write)):
            raise ConfigError(f"the workspace {root} cannot be both read-only and writable")
        for path in filter(self.exposes_state, (*self.read, *self.write)):
            raise ConfigError(
                f"{path} would expose addenda's state folder, "
                f"{state_folder(self.home).path.resolve()}, "
                "to the model; choose a narrower folder, or set ADDENDA_HOME to one outside it"
            )
        for settings in (config_folder(), config_folder(self.home)):  # whose init.py is unconfined
            if any(map(settings.resolve().is_relative_to, self.write)):
                raise ConfigError(f"cells may not write addenda's own settings, in {settings}")
        return self


def plan_access(workspace: PathLike | None, options: "SandboxKeywords", home: Home) -> Access:
    """Resolve the paths, and refuse any that would expose addenda's own state or settings."""
    read_only, allow_net, python = options["read_only"], options["allow_net"], options["python"]
    root = None if workspace is None else _existing(workspace, "workspace")
    if root and not root.is_dir():
        raise ConfigError(f"the workspace {root} is not a folder")
    read = [_existing(path, "readable path") for path in several(options["allow_read"])]
    write = [_existing(path, "writable path") for path in several(options["allow_write"])]
    if root:
        (read if read_only else write).insert(0, root)
    hosts = tuple(dict.fromkeys(Host.parse(str(host)) for host in several(options["allow_hosts"])))
    if hosts and allow_net:
        raise ConfigError("allow_net allows every host, so it cannot be given with allow_hosts")
    interpreter = None if python is None or python == "auto" else _interpreter.find_python(python)
    resources = Resources(
        options["memory_mb"],
        options["max_processes"],
        options["max_file_mb"],
        options["max_disk_mb"],
    )
    access = Access(
        root, tuple(read), tuple(write), allow_net, interpreter, resources, read_only, hosts, home
    )
    publish = options["publish"]
    ports = [publish] if isinstance(publish, int | str) else publish or ()
    published = tuple(dict.fromkeys(map(checked_port, ports)))
    return evolve(access, published=published, uses_venv=python == "auto").checked()


def checked_port(port: object) -> int:
    if type(port) is not int or not 0 < port < 65536:
        raise ConfigError(f"a port to publish is a number from 1 to 65535, not {port!r:.40}")
    return port


def _existing(path: PathLike, what: str) -> Path:
    try:
        return Path(path).expanduser().resolve(strict=True)
    except (OSError, RuntimeError, ValueError):
        raise ConfigError(f"the {what} {os.fspath(path)} does not exist") from None


def _passes_through(path: Path, folders: Iterable[Path]) -> bool:
    steps = [step.resolve() for step in (path, *path.parents)]
    return any(step.is_relative_to(folder) for folder in folders for step in steps)
