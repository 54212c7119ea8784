"""Project instructions: each folder's AGENTS.md, else its CLAUDE.md.

Those from the repository's root down to the workspace are given at the start, and a subfolder's
once work reaches it. Like an edit to one, that reaches the model at its next step, by a delta.
"""

import os
import re
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from addenda._util.files import read_beneath
from addenda._util.git import folders_from_repository
from addenda.events import CellStarted, ChildEvent, Event, FilesChanged, ToolStarted

if TYPE_CHECKING:
    from addenda import Agent

MAX_CHARS = 32_000
_NAMES = ("AGENTS.md", "CLAUDE.md")
_MOST_SUBFOLDERS, _MOST_WORDS, _SCANNED_CHARS = 20, 200, 20_000
_WORD = re.compile(
    r"""(?<![\w.@+-])[\w.@+-]*+/[\w.@+/-]*|(?<=["'])[\w.@+ -]++(?=["'/])|(?<=cd )[\w.@+-]+"""
)
_OF_OTHERS = re.compile(r"(?:^|/)(?:node_modules|site-packages|\.git)(?:/|$)")


def add_project_instructions(agent: "Agent") -> None:
    if not (root := agent.workspace):
        return
    above, reached, named = folders_from_repository(root), dict[str, None](), set[str]()

    def note_paths(event: Event) -> None:
        match event:
            case CellStarted(code=text) | ToolStarted(arguments=text):
                named.update(_WORD.findall(text[:_SCANNED_CHARS])[:_MOST_WORDS])
            case ChildEvent(event=inner):
                note_paths(inner)
            case FilesChanged(by="agent", changes=changes):
                named.update(change.path for change in changes[:_MOST_WORDS])

    async def add(proceed: Callable[[], Awaitable[dict[str, str]]]) -> dict[str, str]:
        state, found = agent.session, dict[str, str]()
        cwd = (state.get("workspace") or {}).get("cwd", root)
        paths = [os.path.join(cwd, named.pop()) for _ in range(len(named))]
        paths += (
            f"{root}/{name}" for name in state.get("instructions", ()) if name.endswith(_NAMES)
        )
        for name in sorted({name for path in paths for name in _subfolders(root, path)}):
            if len(reached) < _MOST_SUBFOLDERS and _instructions_in(root, root / name, root):
                reached[name] = None
        for folder in above:
            found |= _instructions_in(above[0], folder, root)
        for name in reached:
            found |= _instructions_in(root, root / name, root)
        return await proceed() | found

    agent.subscribe(note_paths)
    agent.advise("system_prompt", "project_instructions", add)


def _subfolders(root: Path, path: str) -> Iterator[str]:
    """The workspace's folders on the way to a path, but none of an installed package."""
    inside = PurePath(os.path.relpath(path, root))
    if ".." not in inside.parts and len(inside.parts) < 30:
        yield from (
            str(p) for p in (inside, *inside.parents) if p.parts and not _OF_OTHERS.search(str(p))
        )


def _instructions_in(top: Path, folder: Path, root: Path) -> dict[str, str]:
    """A folder's instructions, under their path from the workspace. No link leads out of `top`."""
    for file in (folder / name for name in _NAMES):
        if text := (read_beneath(top, str(file), MAX_CHARS + 1) or "").strip():
            name = os.path.relpath(file, root)
            rest = f"\n[... read {name} for the rest]" if len(text) > MAX_CHARS - 100 else ""
            return {name: text[:MAX_CHARS] + rest}
    return {}
