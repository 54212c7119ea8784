"""A batch's tasks and their results, and the files that hold them."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from addenda import __version__
from addenda._util.text import read_settings
from addenda.context._messages import NO_USAGE, Usage
from addenda.errors import AddendaError, ConfigError, JournalError
from addenda.journal._lines import AppendOnlyFile, DamagedLine, LineReader, structured

FORMAT = 2
_NOUN = "file of results"
_OPENING = b'{"format": '  # of every line

# Tasks.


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
        """A hash of the task, which changes when it is edited, but not when its batch is moved."""
        seed = self.seed and Path(self.seed).name
        stated = json.dumps([self.prompt, seed, self.expect, self.check], default=repr)
        return hashlib.sha256(stated.encode()).hexdigest()[:16]


def read_tasks(path: str | os.PathLike[str]) -> list[Task]:
    """Read tasks from a file of JSON Lines, or a JSON list. A seed is relative to the file."""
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
    text = read_settings(path, "list of tasks")
    if text.lstrip().startswith("["):
        yield from ((f"task {n}", given) for n, given in enumerate(_parsed(text, path, 1), start=1))
        return
    for number, line in enumerate(text.split("\n"), start=1):
        if line := line.lstrip("\ufeff").strip():  # joined files have a byte order mark each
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
    if unknown := [key for key in given if key not in known]:  # else a misspelt check is skipped
        raise ConfigError(f"{unknown[0]!r:.40} is none of {', '.join(known)}")
    fields: dict[str, Any] = {"id": count, "prompt": None}
    fields |= {key: value for key, value in given.items() if value is not None}
    if type(fields["id"]) is int:
        fields["id"] = str(fields["id"])
    task = Task(**fields)
    return attrs.evolve(task, seed=task.seed and folder / os.path.expanduser(task.seed))


# Results.


@frozen(kw_only=True)
class TaskResult:
    """How one try at a task ended: a line of results.jsonl."""

    id: str
    success: bool | None = None  # None if nothing judged it
    stop_reason: str = "error"
    answer: str = ""
    why: str | None = None  # the reason that it failed, or could not be finished
    steps: int = 0
    usage: Usage = NO_USAGE
    seconds: float = 0
    model: str | None = None
    session: str | None = None
    workspace: str | None = None
    digest: str  # of its task

    @property
    def outcome(self) -> str:
        """How it ended, in one word: `passed`, `failed`, `unjudged` or `error`."""
        if self.stop_reason == "error":
            return "error"
        return {True: "passed", False: "failed", None: "unjudged"}[self.success]


@frozen
class BatchReport:
    """The result of every task of a batch."""

    results: tuple[TaskResult, ...]  # in the order of the tasks

    @property
    def usage(self) -> Usage:
        return sum((result.usage for result in self.results), NO_USAGE)

    @property
    def summary(self) -> dict[str, Any]:
        """What summary.json holds."""
        outcomes, cost = [result.outcome for result in self.results], self.usage.cost
        counts = {name: outcomes.count(name) for name in ("passed", "failed", "unjudged", "error")}
        passed, judged = counts["passed"], counts["passed"] + counts["failed"]
        return {
            "tasks": len(outcomes),
            **counts,
            "success_rate": passed / judged if judged else None,
            "cost_per_success": cost / passed if passed and cost is not None else None,
            "usage": attrs.asdict(self.usage),
            "models": sorted({result.model for result in self.results if result.model}),
        }


class ResultsFile:
    """A batch's results.jsonl, which one process appends to. A task's last line counts."""

    def __init__(self, folder: Path, label: Mapping[str, str]) -> None:
        self.latest: dict[str, TaskResult] = {}
        self._path = folder / "results.jsonl"
        self._label = dict(label)
        self._stamp = {"format": FORMAT, "version": __version__, "label": self._label}
        with contextlib.ExitStack() as undo:
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                self._file = AppendOnlyFile(self._path, _NOUN)
                undo.callback(self._file.close)
                self._read()
            except BlockingIOError:
                raise AddendaError(f"{folder} is busy: another batch is running there") from None
            except OSError as error:
                raise ConfigError(f"cannot write {self._path}: {error.strerror}") from None
            except DamagedLine as damaged:
                raise self._no_result(damaged.line) from None
            except JournalError as error:
                raise ConfigError(str(error)) from None
            undo.pop_all()

    def add(self, result: TaskResult) -> None:
        self._file.append(json.dumps(self._stamp | attrs.asdict(result)).encode())
        self._file.sync()
        self.latest[result.id] = result

    def report(self, ids: Iterable[str]) -> BatchReport:
        """Report on these tasks, and write the summary to summary.json beside the results."""
        report = BatchReport(tuple(self.latest[id] for id in ids))
        path = self._path.with_name("summary.json")
        try:
            path.write_text(json.dumps(self._stamp | report.summary, indent=1) + "\n")
        except OSError as error:
            raise AddendaError(f"cannot write {path}: {error.strerror}") from None
        return report

    def close(self) -> None:
        self._file.close()

    def _read(self) -> None:
        lines = LineReader(self._path, _NOUN)
        for row in lines.values():
            try:
                self._take(row)
            except ConfigError:
                raise
            except (ValueError, LookupError, TypeError, AttributeError):
                raise self._no_result(lines.line) from None
        if not self._file.mend_end(_OPENING):
            raise self._no_result(lines.line + 1)

    def _no_result(self, line: int) -> ConfigError:
        return ConfigError(f"{self._path}, line {line}, is no result; remove it, or change --out")

    def _take(self, row: dict[str, Any]) -> None:
        if row["format"] > FORMAT:
            raise ConfigError(f"{self._path} has format {row['format']}; upgrade addenda")
        result = structured(row, TaskResult, "result")
        if row["label"] != self._label and not self._was_labelled_by_flags(row, result):
            theirs = row["label"] | ({"model": result.model} if result.model else {})
            raise ConfigError(
                f"{self._path} holds results for {json.dumps(theirs)}, not for "
                f"{json.dumps(self._label)}; choose another folder with --out"
            )
        self.latest[result.id] = result

    def _was_labelled_by_flags(self, row: dict[str, Any], result: TaskResult) -> bool:
        """Whether a row of format 1, whose label lacks what no flag set, may be for our label."""
        if row["format"] != 1 or not row["label"].items() <= self._label.items():
            return False
        wanted = None if "model" in row["label"] else self._label.get("model")
        # A script or a file of weights is named by its path, which its route does not keep.
        kind = (wanted or "").partition(":")[0]
        if kind in ("script", "local"):
            return (result.model or kind).partition(":")[0] == kind
        return wanted is None or result.model in (None, wanted)
