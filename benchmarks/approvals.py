"""`kill -9` around 100 deferred approvals. A call made twice or unapproved fails an assertion."""

import os
import tempfile
from pathlib import Path

from benchmarks.conditions import under_each
from tests.loop.deferring import survive


def main():
    under_each(run)


def run():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ADDENDA_HOME"] = f"{folder}/home"
        (workspace := Path(folder, "workspace")).mkdir()
        kills, made, unsure = survive(workspace, 100)
    print(
        f"{kills} kills: {made} calls started, none twice; {unsure} reported as perhaps cut short"
    )
