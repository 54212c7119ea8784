"""Kill a host at random moments, and check that its session loses nothing and repeats nothing."""

import itertools
import os
import random
import subprocess
import sys
import time

from addenda import Agent, events, lab
from addenda.models import ScriptedModel
from tests.support import DONE, asks_for_gist, body


def host(workspace, preamble):
    """Works until it is killed, and prints each finished step. Each cell opens with `preamble`."""
    tokens = (f"{os.getpid()}-{n}" for n in itertools.count())

    def step(prompt):
        if asks_for_gist(prompt.messages[-1].text):
            return {"text": "Counting."}
        token = next(tokens)
        code = f"{preamble}\n"
        code += (
            f"with open('ran', 'a') as f: print('{token}', file=f)\nmemory = session['memory']\n"
        )
        code += f"memory['n'] = memory.get('n', 0) + 1; print('{token}')"
        return DONE if token.endswith("7") else {"code": code}

    def report(event):
        if isinstance(event, events.CellEnded):
            print(event.result, flush=True)

    print("starting", flush=True)
    with Agent(
        ScriptedModel([step] * 9999), session_id="s", workspace=workspace, context_limit=4000
    ) as agent:
        while True:
            assert agent.run("count", on_event=report).answer == "done"


def survive(workspace, kills, preamble=""):
    """Returns the number of steps finished, and of cells that were cut short."""
    chance, reported = random.Random(1), set()
    for _ in range(kills):
        command = [sys.executable, "-m", "tests.loop.crashing", workspace, preamble]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            lines = [process.stdout.readline() for _ in range(chance.choice([1, 2, 2, 2]))]
            time.sleep(chance.uniform(0, 0.25))
            assert process.poll() is None, "the session did not resume"
            process.kill()
            reported.update("".join([*lines[1:], process.stdout.read()]).split())
    with Agent(ScriptedModel([DONE] * 4), session_id="s", workspace=workspace) as agent:
        agent.run("stop")
    history = lab.load("s")
    assert lab.verify(history).ok
    added = [e.message for e in history.events if isinstance(e, events.MessageAdded)]
    finished = [body(m) for m in added if m.kind == "result" and not m.is_error]
    ran = (workspace / "ran").read_text().split()
    assert len(ran) == len(set(ran)), "a cell ran twice"
    assert reported <= set(finished) <= set(ran), "a finished step was lost"
    assert agent.session["memory"]["n"] == len(finished)
    return len(finished), sum("effects are unknown" in m.text for m in added)


if __name__ == "__main__":
    host(*sys.argv[1:])
