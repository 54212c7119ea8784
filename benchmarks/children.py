"""How soon a forked child has its parent's 1 GB frame, and the memory of four such children."""

import contextlib
import os
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

from addenda import Agent, events
from addenda.models import ScriptedModel
from benchmarks.timing import table, target
from tests.support import body

ROWS, COLUMNS, CHILDREN = 12_500_000, 10, 4
FOUR = f"""
from concurrent.futures import ThreadPoolExecutor
work = "total = sum(df[name].to_numpy().sum() for name in df); together(); finish(int(total))"
totals = list(ThreadPoolExecutor().map(lambda _: spawn(work, fork=True), range({CHILDREN})))
assert len(set(totals)) == 1
"""


def obey(prompt):
    last = prompt.messages[-1]
    return (
        {"code": body(last).rpartition("]\n")[2]} if last.kind == "turn" else {"text": body(last)}
    )


def sandboxes_memory():
    """Proportional set sizes, so that a page that several share counts once."""
    processes = psutil.Process().children(recursive=True)
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # a standby that has just been replaced
            total += process.memory_full_info().pss
    return total


def main():
    os.environ["ADDENDA_STORE_MB"] = "4096"  # one save may take half of it
    memory, times = [], {}
    barrier = threading.Barrier(CHILDREN, lambda: memory.append(sandboxes_memory()), timeout=300)

    def note(event):
        if isinstance(event, events.CellEnded | events.ChildStarted):
            times[type(event)] = event, time.perf_counter()
        elif isinstance(event, events.ChildEvent):
            times["child", type(event.event)] = time.perf_counter()

    with tempfile.TemporaryDirectory() as folder:
        chance = np.random.default_rng(0)
        data = {f"c{n}": chance.integers(0, 100_000, ROWS) for n in range(COLUMNS)}
        pyarrow.csv.write_csv(pa.table(data), Path(folder, "rows.csv"))
        del data
        options = {"workspace": folder, "tools": {"together": barrier.wait}, "timeout": 600}
        with Agent(ScriptedModel([obey] * 99), memory_mb=8192, **options) as agent:
            agent.subscribe(note)
            agent.run("import pandas as pd; df = pd.read_csv('rows.csv')")
            seconds = {"loading it from CSV": times[events.CellEnded][0].seconds}
            assert agent.run("spawn('finish(len(df))', fork=True)").answer == str(ROWS)
            spawned = times[events.ChildStarted][1]
            seconds["until a child's cell has used it"] = (
                times["child", events.ToolStarted] - spawned
            )
            seconds["until that cell has ended"] = times["child", events.CellEnded] - spawned
            alone = sandboxes_memory()
            assert agent.run(FOUR).answer == "[no output]"
    table(f"A frame of {ROWS * COLUMNS * 8 / 1e9:.0f} GB", seconds)
    loading, ready, _ = seconds.values()
    target("a child / loading", ready / loading, 0.2)
    print(
        f"  => the parent holds {alone / 1e6:,.0f} MB, and {CHILDREN} children who read all of it"
    )
    print(f"     add {(memory[0] - alone) / 1e6:,.0f} MB between them")
