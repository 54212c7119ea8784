"""The table of results."""

from collections.abc import Mapping, Sequence

from addenda._util.figures import wilson_interval
from addenda.lab import TaskResult
from benchmarks.tasks.suite import GROUPS, SUITE


def tokens_computed(result: TaskResult) -> int | None:
    """Prompt tokens that no cache served, and output. None if the server does not say."""
    usage = result.usage
    if usage.input is None or usage.cache_read is None or usage.output is None:
        return None
    return usage.input - usage.cache_read + usage.output


def render_report(results: Mapping[str, Sequence[TaskResult]]) -> str:
    """A Markdown table, with a row for each agent in each group of tasks."""
    groups = {
        "all": list(SUITE),
        **{g: [name for name, entry in SUITE.items() if g in entry.groups] for g in GROUPS},
    }
    lines = [
        "| Tasks | Agent | Right | 95% interval | Steps | Tokens computed | Minutes |",
        "|---|---|---|---|---|---|---|",
    ]
    for group, names in groups.items():
        for agent, all_results in results.items():
            judged = [r for r in all_results if r.id in names and r.outcome != "error"]
            if judged:
                lines.append(f"| {group} | {agent} | {' | '.join(_figures(judged))} |")
    return "\n".join(lines)


def _figures(results: Sequence[TaskResult]) -> list[str]:
    right = sum(result.outcome == "passed" for result in results)
    low, high = wilson_interval(right, len(results))
    tokens = [tokens_computed(result) for result in results]
    return [
        f"{right} of {len(results)}",
        f"{low:.0%} to {high:.0%}",
        str(sum(result.steps for result in results)),
        "unknown" if None in tokens else f"{sum(tokens):,}",
        f"{sum(result.seconds for result in results) / 60:.1f}",
    ]
