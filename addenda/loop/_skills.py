"""Skills: folders with a `SKILL.md`, in the open Agent Skills format.

The dict lists each by its name and description, and the model reads its file when it needs it. A
workspace's skills are like its `AGENTS.md`: they are words for the model and grant nothing, and no
link is followed out of the workspace to read them.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from addenda._util.files import PathLike, read_beneath, several
from addenda._util.log import ignoring
from addenda.context._data._plain import Data
from addenda.errors import ConfigError

_FILE_NAME = "SKILL.md"
_IN_A_WORKSPACE = (".agents/skills", ".claude/skills")
_MOST_SKILLS, _MOST_ENTRIES = 50, 500
_HEAD_CHARS, _DESCRIPTION_CHARS = 8000, 1024
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---", re.DOTALL)
_NAME = re.compile(r"[\w-]{1,64}")


def skill_folders(given: Iterable[PathLike] | PathLike | None) -> list[Path]:
    folders = [Path(path).expanduser().resolve() for path in several(given or ())]
    for folder in folders:
        if not folder.is_dir():
            raise ConfigError(f"the folder of skills {folder} does not exist")
    return folders


class Skills:
    """Finds skills in `folders`, each of which is one or holds some, and then in the workspace."""

    def __init__(
        self, folders: list[Path], workspace: Path | None, warn: Callable[[str], None]
    ) -> None:
        self._places = [(folder, folder) for folder in folders]
        self._places += [(workspace, workspace / name) for name in _IN_A_WORKSPACE if workspace]
        self._warn = functools.cache(warn)  # so that each is told once

    def listed(self) -> Data:
        """Read the skills' files, and return the value of `session["env"]["skills"]`."""
        skills: Data = {}
        for file, head in self._files():
            try:
                name, description = _read_front_matter(head)
            except ValueError as error:
                self._warn(f"the skill {file} is left out: {error}")
                continue
            if len(skills) == _MOST_SKILLS:
                self._warn(f"only the first {_MOST_SKILLS} skills are listed")
                break
            skills.setdefault(name, {"description": description, "file": str(file)})
        return skills

    def _files(self) -> Iterator[tuple[Path, str]]:
        for root, folder in self._places:
            names: list[str] = []
            with ignoring(OSError), os.scandir(folder) as entries:
                names = ["", *sorted(e.name for e in itertools.islice(entries, _MOST_ENTRIES))]
            for file in (folder / name / _FILE_NAME for name in names):
                if (head := read_beneath(root, str(file), _HEAD_CHARS)) is not None:
                    yield file, head


@functools.lru_cache(256)
def _read_front_matter(head: str) -> tuple[str, str]:
    import yaml

    if not (front := _FRONT_MATTER.match(head)):
        raise ValueError("it does not start with YAML between two lines of ---")
    try:
        fields = yaml.load(front[1], yaml.BaseLoader)  # which makes only text, lists and dicts
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"its YAML is not valid: {getattr(error, 'problem', error)}") from None
    match fields:
        case {"name": str(name), "description": str(text)} if _NAME.fullmatch(name) and text:
            return name, " ".join(text.split())[:_DESCRIPTION_CHARS]
    raise ValueError("it needs a name, of up to 64 letters, digits and hyphens, and a description")
