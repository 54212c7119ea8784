"""A batch's tasks, and the file that lists them."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from addenda.context._text import read_text
from addenda.errors import ConfigError


@frozen
class Task:
    id: str
    prompt: str
    seed: str | os.PathLike[str] | None = None  # a folder that the workspace starts as a copy of
    expect: Any = None  # the answer: text, or a JSON value
    check: str | None = None  # a command that must pass in the workspace afterwards
    check_timeout: float = 600

    def __attrs_post_init__(self) -> None:
        seed = os.fspath(self.seed) if isinstance(self.seed, os.PathLike) else self.seed
        given = {"seed": seed, "check": self.check}
        texts = {"id": self.id, "prompt": self.prompt}
        for name, text in (texts | {k: v for k, v in given.items() if v is not None}).items():
            if not isinstance(text, str) or not text.strip():
                raise ConfigError(f'"{name}" must be text that is not blank, not {text!r:.40}')
        if "\0" in (self.check or ""):
            raise ConfigError('"check" holds a null character')
        if type(self.check_timeout) not in (int, float) or not 0 < self.check_timeout <= 86_400:
            raise ConfigError('"check_timeout" must be from above 0 to 86400 seconds')

    @property
    def digest(self) -> str:
        """Changes when the task is edited, but not when its batch is moved."""
        seed = self.seed and Path(self.seed).name
        stated = json.dumps([self.prompt, seed, self.expect, self.check], default=repr)
        return hashlib.sha256(stated.encode()).hexdigest()[:16]


def read_tasks(path: str | os.PathLike[str]) -> list[Task]:
    """One JSON object a line. A seed is relative to the file, and an id is by default a count."""
    path, tasks = Path(path), list[Task]()
    for number, line in enumerate(read_text(path, "list of tasks").split("\n"), start=1):
        if line := line.lstrip("\ufeff").strip():  # files that were joined have several marks
            try:
                tasks.append(_parse(line, len(tasks) + 1, path.parent))
            except ConfigError as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
    if not tasks:
        raise ConfigError(f"{path} holds no task")
    return tasks


def _parse(line: str, count: int, folder: Path) -> Task:
    try:
        given = json.loads(line)
    except (ValueError, RecursionError) as error:
        why = getattr(error, "msg", "too large")
        raise ConfigError(f"not valid JSON ({why}); write one object a line") from None
    if not isinstance(given, dict) or "prompt" not in given:
        raise ConfigError('a task is one object a line, such as {"prompt": "..."}')
    known = attrs.fields_dict(Task)
    if unknown := [key for key in given if key not in known]:  # a misspelt judge would judge none
        raise ConfigError(f"{unknown[0]!r:.40} is none of {', '.join(known)}")
    fields: dict[str, Any] = {"id": count, "prompt": None}
    fields |= {key: value for key, value in given.items() if value is not None}
    if type(fields["id"]) is int:
        fields["id"] = str(fields["id"])
    task = Task(**fields)
    return attrs.evolve(task, seed=task.seed and folder / os.path.expanduser(task.seed))
