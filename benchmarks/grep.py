"""The `grep` tool, called from a cell, beside ripgrep itself on a tree of 50,000 files."""

import functools
import random
import shutil
import subprocess
import tempfile
from pathlib import Path

from addenda import Agent
from addenda.models import ScriptedModel
from benchmarks.timing import race, table, target

# The last has no text that every match must hold, which is the slow case.
PATTERNS = ("needle_7", r"def \w+_needle\(", "needle_7|thimble", r"[a-z]{6}\S\d$")


def plant(root):
    chance = random.Random(1)
    lines = [f"def name_{n}(argument): return {chance.random()}\n" for n in range(5000)]
    (root / ".gitignore").write_text("*.log\n")
    for n in range(50_000):
        path = root / f"d{n // 2500}/e{n // 50}/f{n}.{'log' if n % 50 == 7 else 'py'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        planted = "def a_needle(): needle_7\n" if n % 1000 == 0 else ""
        path.write_text("".join(chance.sample(lines, 60)) + planted)


def through_an_agent(agent, pattern):
    agent.set_model(ScriptedModel([{"code": f"finish(len(grep({pattern!r})['matches']))"}]))
    assert agent.run("search").value == 50


def main():
    if not shutil.which("rg"):
        print("skipped: ripgrep is not installed")
        return
    with tempfile.TemporaryDirectory() as folder:
        plant(Path(folder))
        with Agent(ScriptedModel([]), workspace=folder) as agent:
            for pattern in PATTERNS:
                command = ["rg", "-n", "--no-require-git", pattern, folder]
                work = {
                    "ripgrep": functools.partial(subprocess.check_output, command),
                    "addenda": functools.partial(through_an_agent, agent, pattern),
                }
                seconds = race(work, rounds=3)
                table(pattern, seconds)
                target("addenda / ripgrep", seconds["addenda"] / seconds["ripgrep"], 3)
