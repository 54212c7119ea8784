"""The sandbox beside Monty, smolagents, stock RestrictedPython, IPython and plain CPython."""

import contextlib
import functools
import operator
import os
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

import psutil
import RestrictedPython
from jupyter_client.manager import start_new_kernel
from pydantic_monty import Monty
from RestrictedPython import Guards
from smolagents import LocalPythonExecutor

from addenda import Sandbox
from benchmarks.timing import THINKING_SECONDS, race, table, target, timed

TRIVIAL = "x = 1"
LENGTHS = ((3, 31), (20, 31), (150, 15), (1200, 7))  # a size of `COMPUTE`, and its rounds
COMPUTE = """
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

def work(size):
    counts = {}
    for i in range(size * 1000):
        key = "k" + str(i % 500)
        counts[key] = counts.get(key, 0) + 1
    ordered = sorted([(i * 7919) % 10007 for i in range(size * 1000)], key=lambda n: -n)
    grid = [[r * c % 7 for c in range(100)] for r in range(size * 5)]
    total = 0
    for r in range(1, len(grid)):
        for c in range(1, 100):
            total += grid[r][c] * grid[r - 1][c - 1]
    return len(counts) + ordered[0] + total + sum([fib(13) for n in range(size)])

result = work(SIZE)
"""


def addenda(stack, **options):
    box = stack.enter_context(Sandbox(**options))

    def run(code):
        cell = box.run(code)
        assert cell.error is None, cell.error
        return cell

    return run


def cpython():
    return functools.partial(lambda scope, code: exec(code, scope), {})


def plain_process(stack):
    """A bare interpreter. This one is no baseline: its large, warm heap spares it page faults."""
    loop = "scope = {}\nwhile True: exec(eval(input()), scope); print(flush=True)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = stack.enter_context(
        subprocess.Popen([sys.executable, "-c", loop], text=True, **pipes)
    )

    def run(code):
        print(repr(code), file=process.stdin, flush=True)
        assert process.stdout.readline() == "\n"

    return run


def restricted():
    more = {"sum": sum, "sorted": sorted, "range": range}
    scope = {
        "__builtins__": RestrictedPython.safe_builtins | more,
        "_getattr_": Guards.safer_getattr,
        "_getitem_": operator.getitem,
        "_getiter_": iter,
        "_write_": Guards.full_write_guard,
        "_inplacevar_": lambda _, left, right: left + right,
    }
    return lambda code: exec(RestrictedPython.compile_restricted(code), scope)


def smolagents():
    executor = LocalPythonExecutor(["*"])
    executor.send_tools({})
    return executor


def ipython(stack):
    with warnings.catch_warnings(action="ignore"), open(os.devnull, "w") as quiet:
        manager, client = start_new_kernel(stderr=quiet)
    stack.callback(manager.shutdown_kernel, now=True)
    stack.callback(client.stop_channels)
    return client.execute_interactive


def on(code, runners):
    return {name: functools.partial(run, code) for name, run in runners.items()}


def compute(stack, pool):
    runners = {
        "CPython": plain_process(stack),
        "addenda": addenda(stack),
        "Monty": stack.enter_context(pool.checkout()).feed_run,
        "RestrictedPython": restricted(),
    }
    table(
        "Compute: calls, dicts, sorting, grids",
        race(on(COMPUTE.replace("SIZE", "300"), runners), rounds=9),
    )
    small = {"CPython": cpython(), "smolagents": smolagents()}
    slow = race(on(COMPUTE.replace("SIZE", "5"), small), rounds=3)
    print(
        f"  smolagents, on a sixtieth of it: {slow['smolagents'] / slow['CPython']:.0f} x CPython"
    )


def compute_by_length(stack, _):
    """A short cell shows what a long one hides: the page faults that follow a checkpoint."""
    runners = {"CPython": plain_process(stack), "addenda": addenda(stack)}
    for size, rounds in LENGTHS:
        code = COMPUTE.replace("SIZE", str(size))
        seconds = race(on(code, runners), rounds=rounds, pause=THINKING_SECONDS)
        table(f"Compute of size {size}, after {THINKING_SECONDS} s of thinking", seconds)
        target("addenda / CPython", seconds["addenda"] / seconds["CPython"], 1.1)


def round_trips(stack, pool):
    crowded = addenda(stack, checkpoint=False)
    crowded("\n".join(f"name{n} = {n}" for n in range(1000)))
    runners = {
        "CPython": cpython(),
        "RestrictedPython": restricted(),
        "smolagents": smolagents(),
        "Monty": stack.enter_context(pool.checkout()).feed_run,
        "addenda, no checkpoints": addenda(stack, checkpoint=False),
        "addenda, no checkpoints, 1,000 names": crowded,
        "IPython": ipython(stack),
        "addenda": addenda(stack),
    }
    seconds = race(on(TRIVIAL, runners), rounds=20, repeats=50)
    table("Round trip of a trivial cell, back to back", seconds)
    bare = seconds["addenda, no checkpoints"]
    target("no checkpoints / Monty", bare / seconds["Monty"], 1.5)
    target("checkpoints / IPython", seconds["addenda"] / seconds["IPython"], 0.5)
    target("1,000 names / none", seconds["addenda, no checkpoints, 1,000 names"] / bare, 2)


def heavy_checkpoints(stack, _):
    run, seconds = addenda(stack), {}
    for name, setup in (
        ("empty", "pass"),
        ("pandas", "import pandas"),
        ("pandas and 1 GB", "data = bytearray(b'x') * (1 << 30)"),
    ):
        run(setup)
        for pace, pause in (("back to back", 0), ("after thinking", THINKING_SECONDS)):
            samples = [time.sleep(pause) or timed(lambda: run(TRIVIAL)) for _ in range(11)]
            seconds[f"{name}, {pace}"] = statistics.median(samples)
    table("A trivial cell with checkpoints, by what is loaded", seconds)


def starts(_, pool):
    def ours(stack):
        addenda(stack)(TRIVIAL)

    def new_monty(stack):
        stack.enter_context(stack.enter_context(Monty()).checkout()).feed_run(TRIVIAL)

    def pooled_monty(stack):
        stack.enter_context(pool.checkout()).feed_run(TRIVIAL)

    kinds = {"addenda": ours, "Monty": new_monty, "Monty, from a warm pool": pooled_monty}
    first, whole = ({name: [] for name in kinds} for _ in range(2))
    for _ in range(40):
        for name, start in kinds.items():
            stack = contextlib.ExitStack()
            first[name].append(timed(functools.partial(start, stack)))
            whole[name].append(first[name][-1] + timed(stack.close))
            time.sleep(0.03)
    for title, samples in (("its first result", first), ("its first result and close", whole)):
        seconds = {name: statistics.median(times) for name, times in samples.items()}
        table(f"A new sandbox, to {title}", seconds)
        target("addenda / Monty", seconds["addenda"] / seconds["Monty"], 2)


def footprint(stack, _):
    addenda(stack)(TRIVIAL)  # so that what all sandboxes share is there already
    before = descendants()
    for _ in range(100):
        addenda(stack)(TRIVIAL)
    time.sleep(1)
    added = descendants() - before
    print(f"\n100 idle sandboxes at once, in {len(added)} processes")
    target("MB each (proportional set size)", sum(map(proportional_mb, added)) / 100, 15)


def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def proportional_mb(pid):
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024


MEASURES = (compute, compute_by_length, round_trips, starts, heavy_checkpoints, footprint)


def main():
    with Monty() as pool:
        for measure in MEASURES:
            with contextlib.ExitStack() as stack:
                measure(stack, pool)
