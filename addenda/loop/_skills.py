"""Skills: folders with a `SKILL.md`, in the open Agent Skills format.

The dict lists each by its name and description, and the model reads its file when it needs it. A
workspace's skills are like its `AGENTS.md`: they are words for the model and grant nothing, and no
link is followed out of the workspace to read them.
"""

import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from addenda._util.files import PathLike, read_beneath, several
from addenda._util.git import folders_from_repository
from addenda._util.home import users_home
from addenda._util.log import ignoring
from addenda.context._data._plain import Data
from addenda.errors import ConfigError

_FILE_NAME = "SKILL.md"
_USUAL_PLACES = (".agents/skills", ".claude/skills")
_MOST_SKILLS, _MOST_ENTRIES = 50, 500
_HEAD_CHARS, _DESCRIPTION_CHARS = 8000, 1024
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---", re.DOTALL)
_PLAIN_WITH_COLON = re.compile(r"""(?m)^([\w-]+: +)(?=[^\s"'>|\[{].*:(?: |\r?$))""")
_NAME = re.compile(r"[\w-]{1,64}")


def skill_folders(given: Iterable[PathLike] | PathLike | None) -> list[Path]:
    folders = [Path(path).expanduser().resolve() for path in several(given or ())]
    for folder in folders:
        if not folder.is_dir():
            raise ConfigError(f"the folder of skills {folder} does not exist")
    return folders


def usual_skills(workspace: Path) -> list[Path]:
    """The folders outside a workspace in which people keep skills: its repository's, and their own.

    A link is followed only among the user's own, since cells may read what it leads to.
    """
    above = folders_from_repository(workspace)[-2::-1]
    shared = [folder / name for folder in above for name in _USUAL_PLACES]
    own = [folder for name in _USUAL_PLACES if os.path.isdir(folder := users_home() / name)]
    linked = [
        e for f in own for e in f.glob("*") if e.is_symlink() and os.path.isfile(e / _FILE_NAME)
    ]
    return [*(f for f in shared if os.path.isdir(f) and f.resolve() == f), *own, *linked]


class Skills:
    """Finds skills in `folders`, each of which is one or holds some, and then in the workspace.

    The usual places outside it come last, so a project's own skill hides one of the same name.
    """

    def __init__(
        self, folders: list[Path], workspace: Path | None, warn: Callable[[str], None]
    ) -> None:
        usual = (
            {folder.resolve() for folder in usual_skills(workspace)}
            if workspace and folders
            else set()
        )
        self._places = [(folder, folder) for folder in folders if folder not in usual]
        self._places += [(workspace, workspace / name) for name in _USUAL_PLACES if workspace]
        self._places += [(folder, folder) for folder in folders if folder in usual]
        self._warn = functools.cache(warn)  # so that each is told once

    def listed(self) -> Data:
        """Read the skills' files, and return the value of `session["env"]["skills"]`."""
        skills: Data = {}
        for file, head in self._files():
            try:
                if head is None:
                    raise ValueError("it cannot be read, or a link leads out of its folder")
                name, description = _read_front_matter(head)
                if name in skills:
                    raise ValueError(f"{skills[name]['file']} has the same name")
                if description and len(skills) == _MOST_SKILLS:
                    raise ValueError(f"only {_MOST_SKILLS} skills are listed")
            except ValueError as error:
                self._warn(f"the skill {file} is left out: {error}")
            else:
                skills |= (
                    {name: {"description": description, "file": str(file)}} if description else {}
                )
        return skills

    def _files(self) -> list[tuple[Path, str | None]]:
        """Each skill's file with its start. One that several links lead to is given once."""
        found: dict[str, tuple[Path, str | None]] = {}
        for root, folder in self._places:
            names: list[str] = []
            with ignoring(OSError), os.scandir(folder) as entries:
                names = ["", *sorted(e.name for e in itertools.islice(entries, _MOST_ENTRIES))]
            for file in filter(os.path.lexists, (folder / name / _FILE_NAME for name in names)):
                if (real := os.path.realpath(file)) not in found or found[real][1] is None:
                    found[real] = file, read_beneath(root, str(file), _HEAD_CHARS)
        return list(found.values())


@functools.lru_cache(256)
def _read_front_matter(head: str) -> tuple[str, str | None]:
    """A skill's name, and its description unless the skill is not for the model to choose."""
    if not (front := _FRONT_MATTER.match(head)):
        raise ValueError("it does not start with YAML between two lines of ---")
    try:
        fields = _read_yaml(front[1])
    except ValueError:  # other clients take a plain value with a colon in it, so people write them
        fields = _read_yaml(_PLAIN_WITH_COLON.sub(r"\1>-\n  ", front[1]))
    match fields:
        case {"name": str(name), "description": str(text)} if _NAME.fullmatch(name) and text:
            is_hidden = str(fields.get("disable-model-invocation")).lower() == "true"
            return name, None if is_hidden else " ".join(text.split())[:_DESCRIPTION_CHARS]
    raise ValueError("it needs a name, of up to 64 letters, digits and hyphens, and a description")


def _read_yaml(text: str) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # which makes only text, lists and dicts
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"its YAML is not valid: {getattr(error, 'problem', error)}") from None
