"""What recording a step's files costs in a large repository, beside `git status`.

`REPOSITORY=PATH` copies a repository of your own, in place of the generated one.
"""

import asyncio
import os
import subprocess
import tempfile
from pathlib import Path

from addenda import Agent
from addenda.context._messages import Place
from addenda.models import ScriptedModel
from benchmarks.grep import plant
from benchmarks.saving import stored_bytes
from benchmarks.timing import race, table, target, timed

ROUNDS = 9


def repository(root):
    if source := os.environ.get("REPOSITORY"):
        subprocess.run(["git", "clone", "-q", source, root], check=True)
    else:
        plant(root)
        subprocess.run("git init -q . && git add .", shell=True, cwd=root, check=True)
    return subprocess.check_output(["git", "ls-files", "-z"], cwd=root).decode().split("\0")[:-1]


def main():
    with tempfile.TemporaryDirectory() as folder:
        names, home = repository(root := Path(folder)), Path(os.environ["ADDENDA_HOME"])
        file, stored = root / names[len(names) // 2], stored_bytes(home)
        model = ScriptedModel([{"code": "1"}, {"text": "done"}])
        with Agent(model, workspace=root) as agent, asyncio.Runner() as loop:
            first = timed(lambda: agent.run("Start."))
            copied, files = stored_bytes(home) - stored, agent._session.files

            def step(text):
                """Both of a step's looks at the workspace, with the wait for the second."""

                async def work():
                    async with files.recording(Place(1, 1), in_a_reply=True):
                        if text:
                            with file.open("a") as opened:
                                opened.write(text)
                    files.of_turn(1)

                loop.run(work())

            def status():
                subprocess.run(["git", "status", "--porcelain"], cwd=root, capture_output=True)

            stored = stored_bytes(home)
            contestants = {"git status": status, "a step that changes one file": lambda: step("-")}
            seconds = race(contestants | {"a step that changes none": lambda: step("")}, ROUNDS)
            written = (stored_bytes(home) - stored) / ROUNDS
        table(f"{len(names):,} files", seconds)
        target(
            "one file / git status",
            seconds["a step that changes one file"] / seconds["git status"],
            1.5,
        )
        print(f"  => stored for a file of {file.stat().st_size:,} bytes: {written:,.0f}")
        print(f"  => the first turn, with its copy of {copied / 1e6:,.0f} MB: {first:.1f} s")
