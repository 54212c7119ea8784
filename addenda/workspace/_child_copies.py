"""Children's own copies of the workspace, and adopting what they changed there."""

import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from addenda._util.files import opened_folder
from addenda._util.log import ignoring
from addenda.context._data._plain import Data
from addenda.context._files import FileChange, Tree, is_bytecode
from addenda.context._messages import Place
from addenda.journal._store import Store
from addenda.renderers._values import cut_text
from addenda.tools._op import tool
from addenda.workspace._record import FileRecord
from addenda.workspace._restoring import apply_in_own_folder, from_nothing
from addenda.workspace._trees import Contents, render_file_diffs

_MOST_FOLDERS = 32  # the copies that stay on the disk after their children have ended
_DIFF_CHARS = 200_000


class Copies:
    """The copies of one parent's children. They lie where its cells cannot write.

    `running_cell` gives the place of the parent's cell that is running, if one is.
    """

    def __init__(
        self, files: FileRecord, store: Store, running_cell: Callable[[], Place | None]
    ) -> None:
        self._files, self._store, self._running_cell = files, store, running_cell
        self._folders: dict[str, Path] = {}
        self._changes: dict[str, Sequence[FileChange]] = {}

    def make(self, child_id: str) -> Path:
        """Make a child's copy. What the record leaves out, such as `.venv`, becomes a link."""
        tree, root = self._tree_now(), self._files.root
        assert root
        folder = self._folders[child_id] = Path(tempfile.mkdtemp(prefix="addenda-child-")).resolve()
        contents = Contents(self._store)
        for path, why in apply_in_own_folder(folder, from_nothing(tree), contents.of).items():
            raise RuntimeError(f"{path} cannot be copied: {why}")
        for path in (path for path in tree if tree[path].left_out and not is_bytecode(path)):
            with ignoring(OSError), opened_folder(str(folder), os.path.dirname(path)) as fd:
                os.symlink(root / path, os.path.basename(path), dir_fd=fd)
        return folder

    def keep(self, child_id: str, changes: Sequence[FileChange]) -> Data:
        """Keep the changes of a child that has ended. Returns what its parent is told of them."""
        self._changes[child_id] = [change for change in changes if not is_bytecode(change.path)]
        for old in [known for known in self._folders if known in self._changes][:-_MOST_FOLDERS]:
            shutil.rmtree(self._folders.pop(old), ignore_errors=True)
        diffs = render_file_diffs(changes, Contents(self._store).of)
        diff = cut_text("\n".join(diffs), _DIFF_CHARS)
        return {"id": child_id, "diff": diff, "folder": str(self._folders[child_id])}

    @tool(tag="write")
    def adopt(self, id: str) -> Data:
        """Make here the changes that a child made in its copy. Returns {"paths"}."""
        if id not in self._changes:
            raise LookupError(f"no child with a copy has the id {id!r:.40}")
        tree = self._tree_now()
        kept = [
            c for c in self._changes[id] if not any(s and s.left_out for s in (c.before, c.after))
        ]
        due = [change for change in kept if tree.get(change.path) != change.after]
        conflicts = [change.path for change in due if tree.get(change.path) != change.before]
        folders = {"", *(c.path for c in due), *(p for p in tree if tree[p].kind == "folder")}
        conflicts += [c.path for c in due if c.after and os.path.dirname(c.path) not in folders]
        if conflicts:
            raise RuntimeError(f"nothing was adopted; these changed here too: {conflicts[:20]}")
        failed = self._files.make(due)
        unkept = {change.path for change in self._changes[id]} - {change.path for change in kept}
        failed |= dict.fromkeys(sorted(unkept), "its contents were not kept")
        paths: Data = {"paths": [change.path for change in due if change.path not in failed]}
        return paths | {"not_adopted": failed} if failed else paths

    def close(self) -> None:
        for folder in self._folders.values():
            shutil.rmtree(folder, ignore_errors=True)

    def _tree_now(self) -> Tree:
        if (tree := self._files.tree_now(self._running_cell())) is None:
            raise RuntimeError("a copy needs a workspace whose files are recorded")
        return tree
