"""How the time for a one-leaf delta grows with the dict, beside a plain copy of the same dict."""

import copy
import functools
import statistics
import time

from addenda import Tracker
from addenda.renderers import render_delta
from benchmarks.timing import race, table, target

SHAPES = {
    "flat dict": lambda n: {f"k{i}": i for i in range(n)},
    "list": lambda n: list(range(n)),
    "list of rows": lambda n: [{f"c{c}": row * c for c in range(10)} for row in range(n // 10)],
}
RECORDS = {
    "flat": lambda i: {"id": i, "name": f"item {i}", "price": i * 1.5, "open": True},
    "nested": lambda i: {"id": i, "name": f"item {i}", "price": i * 1.5, "tags": ["a", "b"]},
}


def with_one_leaf_changed(value):
    key = list(value)[len(value) // 2] if isinstance(value, dict) else len(value) // 2
    changed = copy.deepcopy(value)
    changed[key] = with_one_leaf_changed(value[key]) if isinstance(value[key], dict) else -1
    return changed


def cpu_seconds(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def among_records(shape, record):
    before = {"records": [record(i) for i in range(25_000)]}
    after = copy.deepcopy(before)
    after["records"][12_500]["price"] = -1.0
    tracker = Tracker(before)
    work = {
        "deepcopy": lambda: copy.deepcopy(before),
        "render_delta": lambda: render_delta(before, after),
        "Tracker.update": lambda: tracker.update(after, []),
    }
    rounds = [{name: cpu_seconds(job) for name, job in work.items()} for _ in range(11)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in work}
    table(f"one leaf among 25,000 {shape} records, in CPU time", seconds)
    for name in ("render_delta", "Tracker.update"):
        target(f"{name} / deepcopy", seconds[name] / seconds["deepcopy"], at_most=0.3)


def main():
    for shape, record in RECORDS.items():
        among_records(shape, record)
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
