"""A batch's results, and the folder that keeps them."""

import codecs
import contextlib
import fcntl
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from addenda import __version__
from addenda.context._api import NO_USAGE, Usage
from addenda.errors import AddendaError, ConfigError
from addenda.loop._api import is_torn, structured

FORMAT = 1
_OPENING = b'{"format": '  # of every line


@frozen(kw_only=True)
class TaskResult:
    """How one try at a task ended: a line of results.jsonl."""

    id: str
    success: bool | None = None  # None if nothing judged it
    stop_reason: str = "error"
    answer: str = ""
    why: str | None = None  # it failed, or could not be finished
    steps: int = 0
    usage: Usage = NO_USAGE
    seconds: float = 0
    model: str | None = None
    session: str | None = None
    workspace: str | None = None
    digest: str  # of its task

    @property
    def outcome(self) -> str:
        """`passed`, `failed`, `unjudged` or `error`."""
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
    """Only ever appended to, by one process. A task's last line is the one that counts."""

    def __init__(self, folder: Path, label: Mapping[str, str]) -> None:
        self.latest: dict[str, TaskResult] = {}
        self._path = folder / "results.jsonl"
        self._label = dict(label)
        self._stamp = {"format": FORMAT, "version": __version__, "label": self._label}
        with contextlib.ExitStack() as undo:
            try:
                folder.mkdir(0o700, parents=True, exist_ok=True)
                self._file = undo.enter_context(self._path.open("a+b", 0))
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._read()
            except BlockingIOError:
                raise AddendaError(f"{folder} is busy: another batch is running there") from None
            except OSError as error:
                raise ConfigError(f"cannot write {self._path}: {error.strerror}") from None
            undo.pop_all()

    def add(self, result: TaskResult) -> None:
        data = json.dumps(self._stamp | attrs.asdict(result)).encode() + b"\n"
        try:
            while data:
                data = data[self._file.write(data) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise AddendaError(f"cannot write {self._path}: {error.strerror}") from None
        self.latest[result.id] = result

    def report(self, ids: Iterable[str]) -> BatchReport:
        """Also writes its summary beside the results."""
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
        self._file.seek(0)
        data = self._file.read()
        lines = data.removeprefix(codecs.BOM_UTF8).split(b"\n")
        for number, line in enumerate(lines, start=1):
            try:
                if line.strip():
                    self._take(json.loads(line))
            except ConfigError:
                raise
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                ours = _OPENING.startswith(line[: len(_OPENING)])
                cut = isinstance(error, json.JSONDecodeError) and number == len(lines)
                if not (ours and cut and is_torn(line)):
                    raise ConfigError(
                        f"{self._path}, line {number}, is no result; remove it, or change --out"
                    ) from None
                self._file.truncate(len(data) - len(line))
                return
        if lines[-1]:
            self._file.write(b"\n")

    def _take(self, row: dict[str, Any]) -> None:
        if row["format"] > FORMAT:
            raise ConfigError(f"{self._path} has format {row['format']}; upgrade addenda")
        if row["label"] != self._label:
            raise ConfigError(
                f"{self._path} holds results for {json.dumps(row['label'])}, not for "
                f"{json.dumps(self._label)}; choose another folder with --out"
            )
        result = structured(row, TaskResult, "result")
        self.latest[result.id] = result
