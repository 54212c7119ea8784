"""Three hosts that share only a database serve payments that wait, while everything is upset.

Hosts are killed and paused, and the database is crashed. Each host notes what it was told had
finished, and each payment that it was given leave for or made, in files that only this check reads.
"""

import collections
import concurrent.futures
import itertools
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from addenda import Agent, Defer, Reject, events, lab, open_store, tool
from addenda.errors import JournalError, SessionBusyError
from addenda.models import ScriptedModel
from tests.loop.deferring import note

LEASE_SECONDS = 2


def serve_one(folder, number):
    """Open a session, and either ask for a payment or decide the one that waits."""
    tokens = (f"{number}-{os.urandom(6).hex()}" for _ in itertools.count())

    @tool(tag="write")
    def pay(token: str) -> str:
        note(folder / "started", token)
        time.sleep(0.05)
        return "paid"

    def heard(event):
        if isinstance(event, events.CellEnded) and event.status == "ok":
            note(folder / "finished", f"s{number}:{event.place}:{event.result.split()[0]}")

    def step(code):
        return lambda _: {"code": code.format(next(tokens))}

    model = ScriptedModel([step("last = {0!r}; print(last)"), step("print('asks'); pay({!r})")])
    own = {"session_id": f"s{number}", "owner": f"tenant-{number % 5}", "workspace": None}
    with Agent(model, tools=[pay], approve=lambda _: Defer(), **own) as agent:
        if not agent.pending:
            return agent.run("pay", on_event=heard)
        request = agent.pending[0]
        if allowed := int(request.id, 16) % 3 > 0:
            note(folder / "approved", request.call.args[0])
        return agent.decide(request.id, allowed or Reject("no"), on_event=heard)


def host(folder, sessions):
    def keep_serving():
        while True:
            try:
                serve_one(folder, random.randrange(sessions))
            except SessionBusyError:
                time.sleep(0.05)
            except JournalError as error:
                note(folder / ("fenced" if "taken over" in str(error) else "failed"), error)
            except Exception as error:
                note(folder / "failed", repr(error))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            pool.submit(keep_serving)


def survive(postgres, url, folder, *, sessions, seconds):
    """Returns counts of what happened. Anything lost, doubled or unapproved fails an assertion."""
    chance, counts, numbers = random.Random(1), collections.Counter(), itertools.count()

    def start():
        own = {"ADDENDA_STORE": url, "ADDENDA_HOME": str(folder / f"host-{next(numbers)}")}
        own["ADDENDA_LEASE_SECONDS"] = str(LEASE_SECONDS)
        command = [sys.executable, "-m", "tests.journal.replicas", folder, str(sessions)]
        return subprocess.Popen(command, env=os.environ | own)

    def lines(name):
        return (folder / name).read_text().splitlines() if (folder / name).exists() else []

    hosts, end = [start() for _ in range(3)], time.monotonic() + seconds
    try:
        for upset in itertools.cycle(["kills", "pauses", "kills", "restarts"]):
            if time.monotonic() > end and counts["restarts"] and lines("started"):
                break
            assert time.monotonic() < end + 90, lines("failed")
            time.sleep(chance.uniform(1, 3))
            victim, counts[upset] = hosts[index := chance.randrange(3)], counts[upset] + 1
            if upset == "kills":
                victim.kill()
                victim.wait()
                hosts[index] = start()
            elif upset == "pauses":
                victim.send_signal(signal.SIGSTOP)
                time.sleep(LEASE_SECONDS * 2)
                victim.send_signal(signal.SIGCONT)
            else:
                postgres.crash()
                postgres.start()
    finally:
        for process in hosts:
            process.kill()
            process.wait()

    assert not lines("failed"), lines("failed")
    stored, store = set(), open_store(url)
    for session in store.sessions():
        if session.first_prompt:  # else its host died before its first turn
            history = store.load(session.id, owner=session.owner)
            assert lab.verify(history).problem is None
            counts["journals that verify"] += 1
            ended = (e for e in history.events if isinstance(e, events.CellEnded) and e.result)
            stored |= {f"{session.id}:{e.place}:{e.result.split()[0]}" for e in ended}
    assert set(lines("finished")) <= stored, "a finished step was lost"
    assert len(set(lines("started"))) == len(lines("started")), "a call ran twice"
    assert set(lines("started")) <= set(lines("approved")), "a call ran unapproved"
    names = {
        "finished steps": "finished",
        "payments made": "started",
        "stale hosts refused": "fenced",
    }
    return counts | collections.Counter({what: len(lines(name)) for what, name in names.items()})


if __name__ == "__main__":
    host(Path(sys.argv[1]), int(sys.argv[2]))
