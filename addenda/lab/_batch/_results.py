"""A batch's results, and the folder that keeps them."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import attrs
from attrs import frozen

from addenda import __version__
from addenda.context._api import NO_USAGE, Usage
from addenda.errors import AddendaError, ConfigError, JournalError
from addenda.journal._api import AppendOnlyFile, DamagedLine, LineReader, structured

FORMAT = 2
_NOUN = "file of results"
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
