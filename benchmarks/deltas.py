"""How the time for a one-leaf delta grows with the dict, beside a plain copy of the same dict."""

import copy
import functools

from addenda.renderers import render_delta
from benchmarks.timing import race, table

SHAPES = {
    "flat dict": lambda n: {f"k{i}": i for i in range(n)},
    "list": lambda n: list(range(n)),
    "list of rows": lambda n: [{f"c{c}": row * c for c in range(10)} for row in range(n // 10)],
}


def with_one_leaf_changed(value):
    key = list(value)[len(value) // 2] if isinstance(value, dict) else len(value) // 2
    changed = copy.deepcopy(value)
    changed[key] = with_one_leaf_changed(value[key]) if isinstance(value[key], dict) else -1
    return changed


def main():
    for shape, make in SHAPES.items():
        work = {}
        for leaves in (10_000, 100_000):
            before = {"state": make(leaves)}
            after = {"state": with_one_leaf_changed(before["state"])}
            work[f"delta, {leaves:,} leaves"] = functools.partial(render_delta, before, after)
            work[f"deepcopy, {leaves:,} leaves"] = functools.partial(copy.deepcopy, before)
        seconds = race(work, rounds=9)
        table(shape, seconds)
        for job in ("delta", "deepcopy"):
            growth = seconds[f"{job}, 100,000 leaves"] / seconds[f"{job}, 10,000 leaves"]
            print(f"  => {job}: ten times the leaves take {growth:.1f} times as long")
