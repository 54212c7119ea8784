"""A batch's tasks, and the file that lists them."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from addenda._util.text import read_text
from addenda.errors import ConfigError


@frozen
class Task:
    """One task of a batch. The fields are the keys of a line of tasks (docs/guides/batch.md)."""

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
            if name in given and re.search(r"[\0\ud800-\udc7f]", text):
                raise ConfigError(f'"{name}" holds a character that no path or command can')
        if type(self.check_timeout) not in (int, float) or not 0 < self.check_timeout <= 86_400:
            raise ConfigError(
                '"check_timeout" must be a number of seconds, above 0 and up to 86400'
            )
        try:
            json.dumps(self.expect, allow_nan=False, default=repr)
        except (ValueError, TypeError, RecursionError):  # no answer could equal it
            raise ConfigError('"expect" must be text or a JSON value, with no NaN') from None

    @property
    def digest(self) -> str:
        """Changes when the task is edited, but not when its batch is moved."""
        seed = self.seed and Path(self.seed).name
        stated = json.dumps([self.prompt, seed, self.expect, self.check], default=repr)
        return hashlib.sha256(stated.encode()).hexdigest()[:16]


def read_tasks(path: str | os.PathLike[str]) -> list[Task]:
    """From JSON Lines, or a JSON list. A seed is relative to the file."""
    path, tasks = Path(path), list[Task]()
    for count, (place, given) in enumerate(_entries(path), start=1):
        try:
            tasks.append(_task(given, count, path.parent))
        except ConfigError as error:
            raise ConfigError(f"{path}, {place}: {error}") from None
    if not tasks:
        raise ConfigError(f"{path} holds no task")
    return tasks


def _entries(path: Path) -> Iterator[tuple[str, object]]:
    text = read_text(path, "list of tasks")
    if text.lstrip().startswith("["):
        yield from ((f"task {n}", given) for n, given in enumerate(_parsed(text, path, 1), start=1))
        return
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.lstrip("\ufeff").strip():  # files that were joined have several marks
            yield f"line {number}", _parsed(line, path, number)


def _parsed(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line, why = first_line + getattr(error, "lineno", 1) - 1, getattr(error, "msg", "too large")
        raise ConfigError(
            f"{path}, line {line}: not valid JSON ({why}); write one object a line"
        ) from None


def _task(given: object, count: int, folder: Path) -> Task:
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
