"""The table of results."""

import math
from collections.abc import Mapping, Sequence

from addenda.lab import TaskResult
from benchmarks.tasks.suite import FAMILIES, SUITE

_Z_95 = 1.96


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% interval of a share. Wilson's stays inside 0 to 1 for few trials."""
    z2 = _Z_95**2
    centre = (right + z2 / 2) / (total + z2)
    half = _Z_95 * math.sqrt(right * (total - right) / total + z2 / 4) / (total + z2)
    return max(centre - half, 0), min(centre + half, 1)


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
        "unseen": [name for name, entry in SUITE.items() if entry.unseen],
        **{f: [name for name, entry in SUITE.items() if entry.family == f] for f in FAMILIES},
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
