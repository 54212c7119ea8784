"""`Workspace`: the one owner of the folder that cells work in."""

import itertools
import re
from collections.abc import Sequence

from attrs import evolve

from addenda._util.files import read_beneath
from addenda.context._api import Data, FileChange
from addenda.sandbox._backend import Backend
from addenda.sandbox._repl import Repl
from addenda.sandbox._workspace._applying import ContentsOf, apply_changes
from addenda.sandbox._workspace._files import FileTools
from addenda.sandbox._workspace._git import GitWatch, branch_of
from addenda.sandbox._workspace._left_out import ENV_FILE
from addenda.sandbox._workspace._shell import Shell
from addenda.sandbox._workspace._top_files import top_files
from addenda.tools._api import Op, OpTable

_READING_TOOLS = frozenset({"read", "ls", "find", "grep", "shell"})
_ENV_LINE = re.compile(r"""^(?:export )?[ \t]*(\w+)[ \t]*=[ \t]*["']?([^"'\s]+)""", re.MULTILINE)
_MOST_ENV_FILES, _ENV_FILE_CHARS = 20, 100_000


class Workspace:
    """All that the host does with that folder: describing it, reading it, and the tools on it.

    The model can write there and the host is not confined, so the host follows no link in it and
    runs nothing from it. With `approved_writes`, cells cannot write it, and the tools can.
    """

    def __init__(
        self, repl: Repl, *, approved_writes: bool = False, unconfined_shell: bool = False
    ) -> None:
        assert repl.backend.access.workspace
        self.root, self._repl = repl.backend.access.workspace, repl
        self._approved_writes = approved_writes
        self._files = FileTools(self._backend, lambda: repl.site)
        may_run_programs = unconfined_shell or not repl.backend.guarded
        self.shell = Shell(repl, self._backend) if may_run_programs else None
        self._git = GitWatch(self.root)

    def tools(self) -> OpTable:
        return OpTable([self._files, self.shell or _no_shell()])

    def _backend(self) -> Backend:
        """The tools', which follows the cells' when the user grants more."""
        backend, access = self._repl.backend, self._repl.backend.access
        if not self._approved_writes:
            return backend
        return evolve(backend, access=evolve(access, write=(self.root, *access.write)))

    def reads(self, tool: str) -> bool:
        """Whether the result of this tool of ours may hold the contents of files."""
        return tool in _READING_TOOLS

    def needs_no_permission(self, tool: str) -> bool:
        """Whether this tool of ours changes only what a cell could, or asks for itself."""
        return tool == "start" or (tool in ("write", "edit", "adopt") and not self._approved_writes)

    def facts(self, folder: str, most_files: int) -> Data:
        """`session["workspace"]`. `folder` is the cells' working folder."""
        facts = {
            "root": str(self.root),
            "cwd": folder if folder != str(self.root) else None,
            "branch": branch_of(self.root),
            "files": top_files(self.root, most_files),
            "jobs": self._repl.jobs.facts() or None,
        }
        return {key: fact for key, fact in facts.items() if fact is not None}

    def read_file(self, name: str, limit: int) -> str | None:
        return read_beneath(self.root, name, limit)

    def env_settings(self) -> dict[str, str]:
        """What the `.env` files at its top set, each named with its file."""
        settings = {}
        names = (path.name for path in self.root.glob("*.env*") if ENV_FILE.fullmatch(path.name))
        for name in itertools.islice(names, _MOST_ENV_FILES):
            for variable, value in _ENV_LINE.findall(self.read_file(name, _ENV_FILE_CHARS) or ""):
                settings[f"{name}:{variable}"] = value
        return settings

    def changed_git_files(self) -> list[str]:
        """Those that make git run programs, and have changed since the last call."""
        return self._git.changed()

    def apply(self, changes: Sequence[FileChange], contents_of: ContentsOf) -> dict[str, str]:
        """Make recorded changes, inside the walls. Gives the paths that failed, each with why."""
        return apply_changes(changes, contents_of, self._files.carry_out)

    def close(self) -> None:
        self._files.close()


def _no_shell() -> Op:
    async def shell(*_: object, **__: object) -> None:
        raise PermissionError(
            "without kernel isolation a shell would be unconfined; "
            "the user can allow that with --unconfined-shell"
        )

    return Op.of(shell, doc="Not available here.")
