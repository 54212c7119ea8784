"""The built-in file tools, as cells see them. The work is done in a confined helper."""

import importlib.util
import os
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from addenda._util.aio import stoppable
from addenda._util.files import PathLike
from addenda.context._api import Data
from addenda.sandbox._backend import Backend
from addenda.sandbox._bridge import cell_folder
from addenda.sandbox._interpreter import borrowed_packages
from addenda.sandbox._workspace._confined._scope import Scope
from addenda.tools._api import tool


class FileTools:
    """`read`, `write`, `edit`, `ls`, `find` and `grep`. `temp()` is the cells' temp folder."""

    def __init__(self, backend: Backend, temp: Callable[[], str]) -> None:
        self._access = access = backend.access
        self._temp = temp
        found = shutil.which("rg")
        self._ripgrep = (
            os.path.realpath(found) if found and not access.is_untrusted(Path(found)) else None
        )
        own: list[PathLike] = [
            *borrowed_packages().values(),
            *_chardet_files(),
            *filter(None, [self._ripgrep]),
            *_ignore_files_above(access.workspace),
        ]
        self._helper = backend.make_helper(temp, own)

    @tool
    async def read(self, path: str, line: int = 1, end_line: int | None = None) -> Data:
        """A text file, or some lines of it. Returns {"text", "lines", ...}."""
        return await self._call("_reading:read", path, line, end_line)

    @tool(tag="write")
    async def write(self, path: str, text: str) -> Data:
        """Create or replace a file, and its folders. Returns {"path", "bytes"}."""
        return await self._call("_writing:write", path, text)

    @tool(tag="write")
    async def edit(self, path: str, old: str, new: str, every: bool = False) -> Data:
        """Replace the exact text `old`, which must occur once unless `every`. Returns {"line"}.
        `save_function(path, f)` puts a function that you defined in place of the file's own."""
        return await self._call("_writing:edit", path, old, new, every)

    @tool(ceilings={"limit": 5000})
    async def ls(self, path: str = ".", limit: int = 5000) -> Data:
        """List a folder. Returns {"entries": [{"name", "bytes" or "type"}]}."""
        return await self._call("_searching:ls", path, limit)

    @tool(ceilings={"limit": 50_000})
    async def find(self, pattern: str = "*", path: str = ".", limit: int = 50_000) -> Data:
        """Files by glob, such as "src/**/*.py", without ignored ones. Returns {"paths"}."""
        return await self._call("_searching:find", pattern, path, limit)

    @tool(ceilings={"limit": 2000})
    async def grep(
        self,
        pattern: str,
        path: str = ".",
        glob: str | None = None,
        ignore_case: bool = False,
        limit: int = 2000,
    ) -> Data:
        """Lines by regex, not in ignored files. Returns {"matches": [{"path", "line", "text"}]}."""
        return await self._call("_searching:grep", pattern, path, glob, ignore_case, limit)

    def close(self) -> None:
        self._helper.close()

    async def _call(self, function: str, *arguments: object) -> Data:
        access, root = self._access, str(self._access.workspace)
        folder = cell_folder() or root

        def work(stop: threading.Event) -> Any:
            write = (*map(str, access.write), self._temp())
            scope = Scope(root, tuple(map(str, access.read)), write, self._ripgrep, folder)
            return self._helper.call(
                f"addenda.sandbox._workspace._confined.{function}", (scope, *arguments), stop
            )

        result: Data = await stoppable(work)
        return result


def _ignore_files_above(workspace: Path | None) -> list[str]:
    """Those of the repository that the workspace is a part of."""
    above = list(workspace.parents) if workspace and not (workspace / ".git").exists() else []
    depth = next((n for n, folder in enumerate(above, start=1) if (folder / ".git").exists()), 0)
    files = (folder / ".gitignore" for folder in above[:depth])
    return [str(file) for file in files if file.is_file() and not file.is_symlink()]


def _chardet_files() -> list[Path]:
    """The library that finds a file's encoding. Its compiled part lies beside its folder."""
    spec = importlib.util.find_spec("chardet")
    assert spec
    assert spec.origin
    folder = Path(spec.origin).parent
    return [folder, *folder.parent.glob("*__mypyc.*")]
