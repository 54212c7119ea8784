"""Children's own copies of the workspace, and adopting what they changed there."""

import ast
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from attrs import evolve

from addenda._util.files import opened_folder, read_beneath
from addenda._util.log import ignoring
from addenda.context._data._plain import Data
from addenda.context._files import IGNORED, NOT_READ, FileChange, FileState, is_bytecode
from addenda.context._messages import Place
from addenda.journal._store import Store
from addenda.renderers._values import cut_text
from addenda.sandbox._repl import Repl
from addenda.tools._op import tool
from addenda.workspace._record import FileRecord
from addenda.workspace._restoring import apply_here, from_nothing
from addenda.workspace._trees import (
    SPECIAL,
    Contents,
    is_in_state,
    live_source,
    render_file_diffs,
    state_now,
)

_MOST_FOLDERS = 32  # the copies that stay on the disk after their children have ended
_DIFF_CHARS = 200_000
_MAPPING = re.compile(r"^MAPPING\b[^=]*= *(\{.*})$", re.MULTILINE)  # in setuptools' finders


class Copies:
    """The copies of one parent's children. They lie where its cells cannot write.

    `running_cell` gives the place of the parent's cell that is running, if one is.
    """

    def __init__(
        self, files: FileRecord, repl: Repl, store: Store, running_cell: Callable[[], Place | None]
    ) -> None:
        self._files, self._repl, self._store = files, repl, store
        self._running_cell = running_cell
        self._folders: dict[str, Path] = {}
        self._changes: dict[str, Sequence[FileChange]] = {}

    def make(self, child_id: str) -> tuple[Path, tuple[Path, ...]]:
        """Make a child's copy. What the record leaves out, such as `.venv`, becomes a link.

        Also returns the copy's folders that stand for those of packages installed as editable.
        """
        root = self._files.root
        if not root or (tree := self._files.tree_now(self._running_cell())) is None:
            raise RuntimeError("a copy needs a workspace whose files are recorded")
        folder = self._folders[child_id] = Path(tempfile.mkdtemp(prefix="addenda-child-")).resolve()
        self._repl.instance.warden.ask(("remove at the end", str(folder)))
        linked = {p for p, s in tree.items() if s.left_out not in ("", NOT_READ) or s.is_private}
        states = {p: state_now(str(root), p, NOT_READ) for p in tree.keys() - linked}
        copied = {p: _moved(state, root, folder) for p, state in states.items() if state}
        failed = apply_here(
            folder, from_nothing(copied), lambda p, s: live_source(str(root), p, s)()
        )
        for path, why in failed.items():
            raise RuntimeError(f"{path} cannot be copied: {why}")
        for path in (path for path in linked if not is_bytecode(path)):
            with ignoring(OSError), opened_folder(str(folder), os.path.dirname(path)) as fd:
                _link(root / path, fd)
        editable = _editable_folders(self._repl.backend.access.interpreter, root)
        return folder, tuple(dict.fromkeys(folder / path for path in editable))

    def keep(self, child_id: str, changes: Sequence[FileChange]) -> Data:
        """Keep the changes of a child that has ended. Returns what its parent is told of them."""
        root, folder = self._files.root, self._folders[child_id]
        assert root
        changes = self._changes[child_id] = [
            FileChange(c.path, *(s and _moved(s, folder, root) for s in (c.before, c.after)))
            for c in changes
            if not is_bytecode(c.path)
        ]
        for old in [known for known in self._folders if known in self._changes][:-_MOST_FOLDERS]:
            shutil.rmtree(self._folders.pop(old), ignore_errors=True)
        diffs = render_file_diffs(changes, Contents(self._store).of)
        diff = cut_text("\n".join(diffs), _DIFF_CHARS)
        return {"id": child_id, "diff": diff, "folder": str(folder)}

    @tool(tag="write")
    def adopt(self, id: str) -> Data:
        """Make here the changes that a child made in its copy. Returns {"paths"}."""
        if id not in self._changes:
            raise LookupError(f"no child with a copy has the id {id!r:.40}")
        root = str(self._files.root)
        kept = [change for change in self._changes[id] if not _is_ignored(change)]
        due = [change for change in kept if not is_in_state(root, change.path, change.after)]
        conflicts = [c.path for c in due if not is_in_state(root, c.path, c.before)]
        made = {"", *(change.path for change in due)}
        folders = {c.path: os.path.dirname(c.path) for c in due if c.after}
        conflicts += (
            p for p, f in folders.items() if f not in made and not os.path.isdir(f"{root}/{f}")
        )
        if conflicts:
            raise RuntimeError(f"nothing was adopted; these changed here too: {conflicts[:20]}")
        contents, copy = Contents(self._store), str(self._folders.get(id, os.devnull))
        failed = self._files.make(
            due, lambda p, s: live_source(copy, p, s)() if s.left_out else contents.pieces(s)
        )
        unkept = {change.path for change in self._changes[id]} - {change.path for change in kept}
        failed |= dict.fromkeys(sorted(unkept), "it is ignored, or no regular file")
        paths: Data = {"paths": [change.path for change in due if change.path not in failed]}
        return paths | {"not_adopted": failed} if failed else paths

    def close(self) -> None:
        for folder in self._folders.values():
            shutil.rmtree(folder, ignore_errors=True)


def _is_ignored(change: FileChange) -> bool:
    return any(s and s.left_out in (IGNORED, SPECIAL) for s in (change.before, change.after))


def _moved(state: FileState, old: Path, new: Path) -> FileState:
    """A state as it is to be in another folder: an absolute link into `old` leads into `new`."""
    if state.kind == "link" and Path(state.content).is_relative_to(old):
        return evolve(state, content=str(new / Path(state.content).relative_to(old)))
    return state


def _link(original: Path, folder: int) -> None:
    """Link to something of the parent's. A link in `node_modules` leads to the child's own code."""
    name = original.name
    if original.is_symlink() and not os.path.isabs(target := os.readlink(original)):
        os.symlink(target, name, dir_fd=folder)
    elif (
        (name == "node_modules" or name.startswith("@"))
        and not original.is_symlink()
        and original.is_dir()
    ):
        os.mkdir(name, dir_fd=folder)
        with opened_folder(folder, name) as inside:
            for entry in original.iterdir():
                _link(entry, inside)
    else:
        os.symlink(original, name, dir_fd=folder)


def _editable_folders(python: Path, root: Path) -> Iterator[Path]:
    """The folders under `root`, and relative to it, from which `python` imports by an install."""
    for packages in python.parent.parent.glob("lib/python*/site-packages"):
        for file in (*packages.glob("*.pth"), *packages.glob("__editable__*.py")):
            text = read_beneath(packages.resolve(), file.name, 100_000) or ""
            folders = [Path(line) for line in text.splitlines()] if file.suffix == ".pth" else []
            for mapping in _MAPPING.findall(text):
                with ignoring(ValueError, SyntaxError, TypeError, AttributeError):
                    folders += (Path(path).parent for path in ast.literal_eval(mapping).values())
            yield from (f.relative_to(root) for f in folders if f.is_relative_to(root))
