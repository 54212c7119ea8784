"""Kill a host at random moments around deferred approvals, and check each call afterwards."""

import collections
import itertools
import os
import random
import subprocess
import sys
import time
from pathlib import Path

from addenda import Agent, Defer, Reject, events, lab, tool
from addenda.models import ScriptedModel
from tests.loop.bystander import PRYING, editing
from tests.support import DONE, once_free


def note(path, line):
    with open(path, "a") as file:
        print(line, file=file)


def open_agent(folder):
    tokens = (f"{os.getpid()}-{n}" for n in itertools.count())

    @tool(tag="write")
    def pay(token: str) -> str:
        note(folder / "started", token)
        time.sleep(0.02)
        note(folder / "paid", token)
        return "paid"

    def step(prompt):
        token = next(tokens)
        code = f"print({token!r}, file=open('before', 'a'), flush=True)"
        return {"code": f"{code}{PRYING}pay({token!r})"}

    options = {"session_id": "s", "workspace": folder, "tools": [pay], "rebase": False}
    return Agent(
        ScriptedModel([step] * 9999), approve=lambda r: Defer() if r.call else False, **options
    )


def host(folder):
    """Allows two calls in three, and decides each twice, until it is killed."""
    with once_free(lambda: open_agent(folder)) as agent:
        while True:
            if not agent.pending:
                agent.run("pay")
            print("waiting", flush=True)
            request = agent.pending[0]
            if allowed := int(request.id, 16) % 3 > 0:
                note(folder / "approved", request.call.args[0])
            for _ in range(2):
                agent.decide(request.id, allowed or Reject("no"))


def survive(folder, approvals):
    """Returns the number of kills, of calls that were made, and of those reported as cut short."""
    chance, kills = random.Random(1), 0

    def lines(name):
        return (folder / name).read_text().split() if (folder / name).exists() else []

    with editing(folder):
        while len(set(lines("approved"))) < approvals:
            command = [sys.executable, "-m", "tests.loop.deferring", folder]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                for _ in range(chance.randint(1, 6)):
                    assert process.stdout.readline(), "the session did not resume"
                time.sleep(chance.uniform(0, 0.06))
                process.kill()
            kills += 1
    model = ScriptedModel([DONE] * 2)
    with once_free(lambda: Agent(model, session_id="s", workspace=folder)) as agent:
        agent.run("stop")

    history = lab.load("s")
    assert lab.verify(history).ok
    for name in ("before", "started"):
        assert max(collections.Counter(lines(name)).values()) == 1, "something ran twice"
    assert set(lines("started")) <= set(lines("approved")), "a call ran unapproved"
    told = [e.message.text for e in history.events if isinstance(e, events.MessageAdded)]
    unsure = {t for t in lines("approved") for text in told if f'"{t}"), and the host' in text}
    sure = {t for t in lines("approved") for text in told if f'"{t}"). It has now run' in text}
    assert sure <= set(lines("paid"))
    assert not sure & unsure
    assert set(lines("started")) <= sure | unsure, "a call was not reported"
    return kills, len(lines("started")), len(unsure)


if __name__ == "__main__":
    host(Path(sys.argv[1]))
