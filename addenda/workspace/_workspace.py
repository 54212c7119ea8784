"""`Workspace`: the one owner of the folder that cells work in, and what the dict states of it.

The host reads a repository's files itself, and never runs git there.
"""

import heapq
import itertools
import os
import re
import stat
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve

from addenda._util.files import bytes_beneath, read_beneath
from addenda._util.log import ignoring
from addenda._util.text import decode_text
from addenda.context._data._plain import Data
from addenda.context._files import FileChange
from addenda.renderers._values import render_bytes
from addenda.sandbox._host._backends import Backend
from addenda.sandbox._host._bridge import cell_folder
from addenda.sandbox._repl import Repl
from addenda.tools._op import Op
from addenda.tools._table import OpTable
from addenda.workspace._restoring import PiecesOf, apply_changes
from addenda.workspace._tools import FileTools, Shell
from addenda.workspace._trees import unified_diff

_READING_TOOLS = frozenset({"read", "ls", "find", "grep", "shell"})

_MOST_PREVIEWED_BYTES = 1 << 20
_MOST_SCANNED = 2000
_LONGEST_NAME = 100


class Workspace:
    """All that the host does with the folder: describing it, reading it, and the tools on it.

    The model can write there and the host is not confined, so the host follows no link in it and
    runs nothing from it. With `approved_writes`, cells cannot write it, and the tools can.
    """

    def __init__(
        self,
        repl: Repl,
        *,
        approved_writes: bool = False,
        approved_commands: bool = True,
        unconfined_shell: bool = False,
    ) -> None:
        assert repl.backend.access.workspace
        self.root, self._repl = repl.backend.access.workspace, repl
        self._approved_writes, self._approved_commands = approved_writes, approved_commands
        self._files = FileTools(repl, self._backend)
        may_run_programs = unconfined_shell or not repl.backend.guarded
        self.shell = Shell(repl, self._backend) if may_run_programs else None
        self._git = GitWatch(self.root)

    def tools(self) -> OpTable:
        return OpTable([self._files, self.shell or _no_shell()])

    def _backend(self) -> Backend:
        """The tools' back end, which follows that of the cells when the user grants more."""
        backend, access = self._repl.backend, self._repl.backend.access
        if not self._approved_writes:
            return backend
        return evolve(backend, access=evolve(access, write=(self.root, *access.write)))

    @property
    def knows_writes(self) -> bool:
        """Whether all of the agent's writes reach a ledger or a clone. This starts the worker."""
        if (backend := self._repl.backend).is_recorded_by_clones:
            return True
        return self._repl.process.brokered if backend.confined else self.shell is None

    def has_tool(self, tool: str) -> bool:
        return tool in _READING_TOOLS or tool in ("write", "edit", "start")

    def reads(self, tool: str) -> bool:
        """Whether the result of this tool of ours may hold the contents of files."""
        return tool in _READING_TOOLS

    def needs_no_permission(self, tool: str) -> bool:
        """Whether this tool of ours changes only what a cell could, or asks for itself."""
        return tool == "start" or (tool in ("write", "edit", "adopt") and not self._approved_writes)

    @property
    def runs_commands_unasked(self) -> bool:
        """Whether a command needs no yes: it is asked about at each wall, and can be undone."""
        backend, is_recorded = self._repl.backend, bool(self._repl.writes.ledgers.recording)
        if self._approved_commands or self._approved_writes or backend.access.network:
            return False
        return backend.confined and is_recorded and self.knows_writes

    def preview(self, tool: str, arguments: Mapping[str, Any]) -> str | None:
        """The diff that a call of `write` or `edit` would make, if that can be told."""
        if tool not in ("write", "edit") or arguments.get("encoding"):
            return None
        path = os.path.join(cell_folder() or self.root, arguments["path"])
        data = bytes_beneath(self.root, path, _MOST_PREVIEWED_BYTES + 1)
        if (data is None and os.path.lexists(path)) or len(data or b"") > _MOST_PREVIEWED_BYTES:
            return None
        hide = self._repl.secrets.hide
        old = hide(decode_text(data or b"")).replace("\r\n", "\n")
        if tool == "write":
            new = hide(arguments["text"])
        else:
            most = -1 if arguments.get("every") else 1
            new = old.replace(hide(arguments["old"]), hide(arguments["new"]), most)
        return (
            None
            if len(new) > _MOST_PREVIEWED_BYTES
            else unified_diff(old, new, arguments["path"]) or None
        )

    def facts(self, folder: str, most_files: int) -> Data:
        """The value of `session["workspace"]`. `folder` is the cells' working folder."""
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

    def changed_git_files(self) -> list[str]:
        """The files that make git run programs, and that have changed with no guard to ask."""
        is_guarded = not self._repl.started_process or (
            self.knows_writes and not self._repl.backend.is_recorded_by_clones
        )
        return [] if is_guarded else self._git.changed()

    def note_stale(self, paths: Iterable[str]) -> None:
        """Have `write` refuse these files until they are read, since the user has changed them."""
        self._files.note_stale(str(self.root / path) for path in paths)

    def put_secrets_back(self, path: str, old: bytes) -> bool:
        """Give a file the secrets for its placeholders, if it may have them. Returns if it did."""
        return self._files.put_secrets_back(str(self.root / path), old)

    def apply(self, changes: Sequence[FileChange], pieces_of: PiecesOf) -> dict[str, str]:
        """Make recorded changes, inside the walls. Returns the paths that failed, with why."""
        return apply_changes(changes, pieces_of, self._files.carry_out)

    def close(self) -> None:
        self._files.close()


def _no_shell() -> Op:
    async def shell(*_: object, **__: object) -> None:
        raise PermissionError(
            "without kernel isolation a shell would be unconfined; "
            "the user can allow that with --unconfined-shell"
        )

    return Op.of(shell, doc="Not available here.")


# The repository


class GitWatch:
    """Notices a change to the files of a repository that make git run programs."""

    def __init__(self, workspace: Path) -> None:
        self._git = workspace / ".git"
        self._seen = self._look()

    def changed(self) -> list[str]:
        """The watched files that have changed since the last call."""
        before, self._seen = self._seen, self._look()
        return sorted({name for name, _ in before.items() ^ self._seen.items()})

    def _look(self) -> dict[str, tuple[int, int, int]]:
        seen, names = {}, ["config"]
        with ignoring(OSError), os.scandir(self._git / "hooks") as entries:
            hooks = (entry.name for entry in itertools.islice(entries, 1000))
            names += (f"hooks/{name}" for name in hooks if not name.endswith(".sample"))
        for name in names:
            with ignoring(OSError):
                status = os.stat(self._git / name)
                seen[f".git/{name}"] = (status.st_ino, status.st_size, status.st_ctime_ns)
        return seen


def branch_of(root: Path) -> str | None:
    """The branch that is checked out. Git is not asked, since it would run the model's hooks."""
    for folder in (root, *root.parents):
        git = folder / ".git"
        if not os.path.lexists(git):
            continue
        if linked := re.fullmatch(r"gitdir: (.+)", _first_line(git)):  # a worktree or a submodule
            git = folder / linked[1]
        head = re.fullmatch(
            r"ref: refs/heads/(\S{1,200})|([0-9a-f]{7})[0-9a-f]{33,57}", _first_line(git / "HEAD")
        )
        return head and (head[1] or f"detached at {head[2]}")
    return None


def _first_line(path: Path) -> str:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (OSError, ValueError):
        return ""
    try:
        data = os.read(fd, 1024) if stat.S_ISREG(os.fstat(fd).st_mode) else b""
        return data.decode(errors="replace").partition("\n")[0].strip()
    finally:
        os.close(fd)


# The files at the top of the workspace


def top_files(root: Path, most: int) -> dict[str, str]:
    """List the names and sizes at the top of `root`, without hidden files.

    No link is followed, since the host is not confined.
    """
    try:
        with os.scandir(root) as scan:
            entries = list(itertools.islice(scan, _MOST_SCANNED))
    except OSError:
        return {}
    visible = [e for e in entries if not e.name.startswith((".", "__pycache__"))]
    nameable = (e for e in visible if len(e.name) <= _LONGEST_NAME)
    files = {}
    for entry in heapq.nsmallest(most, nameable, key=_folders_first):
        with ignoring(OSError):
            files[entry.name] = _size_or_kind(entry.stat(follow_symlinks=False))
    if len(entries) == _MOST_SCANNED:
        files["..."] = "thousands more"
    elif len(visible) > len(files):
        files["..."] = f"{len(visible) - len(files)} more"
    return files


def _folders_first(entry: os.DirEntry[str]) -> tuple[bool, str]:
    return not entry.is_dir(follow_symlinks=False), entry.name


def _size_or_kind(status: os.stat_result) -> str:
    if stat.S_ISREG(status.st_mode):
        return render_bytes(status.st_size)
    return {stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}.get(
        stat.S_IFMT(status.st_mode), "special"
    )
