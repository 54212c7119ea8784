"""How long the command takes to start, beside merely importing smolagents."""

import compileall
import functools
import subprocess
import sys
from pathlib import Path

import addenda
from benchmarks.timing import race, table, target


def main():
    compileall.compile_dir(Path(addenda.__file__).parent, quiet=1)  # as pip has for the peer
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "addenda --help": [Path(sys.executable).with_name("addenda"), "--help"],
        "from addenda import Agent": [sys.executable, "-c", "from addenda import Agent"],
        "import smolagents": [sys.executable, "-c", "import smolagents"],
    }
    work = {name: functools.partial(subprocess.check_output, c) for name, c in commands.items()}
    seconds = race(work, rounds=11)
    table("A new process", seconds)
    target(
        "--help / import smolagents", seconds["addenda --help"] / seconds["import smolagents"], 0.2
    )
