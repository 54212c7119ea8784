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
from addenda.sandbox._access import Access
from addenda.sandbox._backend import Backend
from addenda.sandbox._bridge import cell_folder
from addenda.sandbox._helpers import Helper
from addenda.sandbox._site import Site
from addenda.sandbox._workspace._confined._restoring import Step
from addenda.sandbox._workspace._confined._scope import Scope
from addenda.tools._api import tool

_CONFINED = "addenda.sandbox._workspace._confined"


class FileTools:
    """`read`, `write`, `edit`, `ls`, `find` and `grep`. Both arguments are asked at each call."""

    def __init__(self, backend: Callable[[], Backend], site: Callable[[], Site]) -> None:
        self._backend, self._site = backend, site
        access = backend().access
        found = shutil.which("rg")
        self._ripgrep = (
            os.path.realpath(found) if found and not access.is_untrusted(Path(found)) else None
        )
        self._also_read: list[PathLike] = [*_chardet_files(), *filter(None, [self._ripgrep])]
        self._helper: tuple[Access, Helper] | None = None

    @tool
    async def read(
        self, path: str, line: int = 1, end_line: int | None = None, encoding: str = ""
    ) -> Data:
        """A text file, or some lines of it. Returns {"text", "lines", ...}."""
        return await self._call("_reading:read", path, line, end_line, encoding)

    @tool(tag="write")
    async def write(self, path: str, text: str, encoding: str = "") -> Data:
        """Create or replace a file, and its folders. Returns {"path", "bytes"}."""
        return await self._call("_writing:write", path, text, encoding)

    @tool(tag="write")
    async def edit(
        self, path: str, old: str, new: str, every: bool = False, encoding: str = ""
    ) -> Data:
        """Replace the exact text `old`, which must occur once unless `every`. Returns {"line"}."""
        return await self._call("_writing:edit", path, old, new, every, encoding)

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
        context: int = 0,
    ) -> Data:
        """Lines by regex, not in ignored files. Returns {"matches": [{"path", "line", "text"}]}.
        With `context`, each also has that many lines "before" and "after"."""
        options = glob, ignore_case, limit, context
        return await self._call("_searching:grep", pattern, path, *options)

    def carry_out(self, steps: list[Step]) -> dict[str, str]:
        """The steps of an undo, inside the walls. Gives those that failed."""
        arguments = str(self._backend().access.workspace), steps
        function = f"{_CONFINED}._restoring:carry_out"
        failed: dict[str, str] = self._current_helper().call(function, arguments, threading.Event())
        return failed

    def close(self) -> None:
        if self._helper:
            self._helper[1].close()

    def _current_helper(self) -> Helper:
        backend = self._backend()
        if not self._helper or self._helper[0] != backend.access:
            self.close()
            self._helper = backend.access, backend.make_helper(self._site, self._also_read)
        return self._helper[1]

    async def _call(self, function: str, *arguments: object) -> Data:
        access, helper = self._backend().access, self._current_helper()
        root = str(access.workspace)
        folder = cell_folder() or root

        def work(stop: threading.Event) -> Any:
            write = (*map(str, access.write), self._site().temp)
            scope = Scope(root, tuple(map(str, access.read)), write, self._ripgrep, folder)
            return helper.call(f"{_CONFINED}.{function}", (scope, *arguments), stop)

        result: Data = await stoppable(work)
        return result


def _chardet_files() -> list[Path]:
    """The library that finds a file's encoding. Its compiled part lies beside its folder."""
    spec = importlib.util.find_spec("chardet")
    assert spec
    assert spec.origin
    folder = Path(spec.origin).parent
    return [folder, *folder.parent.glob("*__mypyc.*")]
