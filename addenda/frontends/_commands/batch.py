"""The command that runs many tasks."""

import functools
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

import attrs
from rich.table import Column, Table
from typer import Argument, Option

from addenda._util.log import ignoring
from addenda.errors import AddendaError, ConfigError
from addenda.frontends._commands.flags import AsJson, Quiet
from addenda.frontends._config.agent import choose, make_agent
from addenda.frontends._config.settings import Settings, with_settings
from addenda.frontends._terminal.output import make_console, styled, write_out
from addenda.lab._batch import FORMAT, BatchReport, TaskResult, read_tasks, run_batch
from addenda.loop import Agent
from addenda.models._registry import default_model
from addenda.renderers._for_people import render_usage

_COLOURS = {"passed": "green", "failed": "red", "unjudged": "", "error": "yellow"}
_COMPARED = ("model", "strategy", "effort")  # results that differ in these must not be mixed


@with_settings
def batch(
    settings: Settings,
    tasks: Annotated[Path, Argument(metavar="TASKS.jsonl", help="One task a line.")],
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="For results and workspaces (TASKS.batch).")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Tasks at once (one a core, or a Dask thread).")
    ] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Run many tasks, each in its own session and workspace. Run it again to resume."""
    listed = read_tasks(tasks)
    if out is None and not tasks.is_file():
        raise ConfigError("tasks from a pipe need --out")
    if scheduler is not None and re.search("[@?]", settings.base_url or ""):
        raise ConfigError("this --base-url may hold a key; set ADDENDA_BASE_URL on the workers")
    if scheduler is not None and settings.headers:
        raise ConfigError("a --header may hold a key; set ADDENDA_HEADERS on the workers")
    out = out or tasks.with_name(f"{tasks.stem}.batch")
    label = _label(settings, out)
    progress = _Progress(len(listed), quiet)
    report = run_batch(
        listed,
        functools.partial(_agent, _for_any_folder(settings.changed(**label))),
        out,
        label=label,
        scheduler=scheduler,
        workers=workers,
        on_start=progress.start,
        on_result=progress.add,
    )
    if as_json:
        results = [attrs.asdict(result) for result in report.results]
        stated = {"format": FORMAT, "label": label, "summary": report.summary, "results": results}
        write_out(json.dumps(stated, indent=1))
    else:
        _show(report, out)
    if errors := [result for result in report.results if result.outcome == "error"]:
        raise AddendaError(
            f"{len(errors)} of {len(listed)} tasks met an error, and the same command tries them "
            f"again. The first: {_first_line(errors[0].why)}"
        )


def _label(flags: Settings, out: Path) -> dict[str, str]:
    """Find the settings that all results of a batch must share, wherever they are set.

    Every task is then given these values.
    """
    chosen = choose(flags, out)
    with ignoring(ConfigError):  # only a cluster's workers may have the key that chooses one
        chosen["model"] = chosen.get("model") or default_model()
    return {name: chosen[name] for name in _COMPARED if chosen.get(name)}


def _agent(settings: Settings, workspace: Path) -> Agent:
    """Make a task's agent on the worker, whose environment has the keys. It has no approver."""
    return make_agent(settings, workspace, approve=None)


def _for_any_folder(settings: Settings) -> Settings:
    """Make the paths in the settings absolute, since a cluster's workers start in other folders."""

    def anchored(path: str | Path) -> str:
        return os.path.abspath(os.path.expanduser(path))

    changes: dict[str, Any] = {
        name: [Path(anchored(path)) for path in value]
        for name, value in attrs.asdict(settings).items()
        if isinstance(value, list) and all(isinstance(path, Path) for path in value)
    }
    kind, _, name = (settings.model or "").partition(":")
    if kind in ("script", "local") and os.path.isfile(name):
        changes["model"] = f"{kind}:{anchored(name)}"
    if settings.python and os.sep in settings.python:
        changes["python"] = anchored(settings.python)
    return settings.changed(**changes)


class _Progress:
    def __init__(self, total: int, quiet: bool) -> None:
        self._total, self._done = total, 0
        self._console = make_console(stderr=True)
        self._console.quiet = quiet

    def start(self, done: int) -> None:
        self._done = done
        self._console.print(f"{self._total - done} to run, {done} already done", style="dim")

    def add(self, result: TaskResult) -> None:
        self._done += 1
        self._console.print(
            styled(f"[{self._done}/{self._total}]", "dim"),
            styled(f"{result.outcome:8}", _COLOURS[result.outcome]),
            styled(_first_line(result.id)),
            styled(f" {result.seconds:.1f} s  {_first_line(result.why)}".rstrip(), "dim"),
        )


def _show(report: BatchReport, out: Path) -> None:
    figures = (Column(name, justify="right") for name in ("steps", "in", "cached", "out", "cost"))
    table = Table("task", "outcome", *figures, "session", box=None, pad_edge=False)
    for result in report.results:
        usage = result.usage
        counts = (result.steps, usage.input, usage.cache_read, usage.output)
        table.add_row(
            styled(_first_line(result.id)),
            styled(result.outcome, _COLOURS[result.outcome]),
            *("-" if count is None else f"{count:,}" for count in counts),
            "-" if usage.cost is None else f"${usage.cost:.4f}",
            result.session or "-",
        )
    summary, console = report.summary, make_console()
    verdict = ", ".join(f"{summary[name]} {name}" for name in _COLOURS if summary[name])
    if summary["success_rate"] is not None:
        verdict += f"; {summary['success_rate']:.0%} success"
    if summary["cost_per_success"] is not None:
        verdict += f", ${summary['cost_per_success']:.4f} a success"
    if not console.is_terminal:  # a pipe has no width to cut to
        console.width = 1000
    console.print(table)
    console.print(styled(f"\n{verdict}", "bold"))
    console.print(styled(f"{render_usage(report.usage)}\nresults: {out / 'results.jsonl'}"))


def _first_line(text: str | None) -> str:
    return (text or "").partition("\n")[0][:300]
