"""Kill a host at random moments, and check that its session loses nothing and repeats nothing."""

import asyncio
import collections
import errno
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from addenda import Agent, Defer, events, lab, tool
from addenda.errors import AddendaError
from addenda.journal._sessions import open_store
from addenda.journal._snapshots import standing
from addenda.models import ScriptedModel
from addenda.renderers._instructions import CHILDS_TASK
from tests.loop.bystander import PRYING, editing
from tests.support import DONE, asks_for_gist, once_free

# What a cell does besides counting. One of them leaves its turn waiting.
EXTRAS = (
    PRYING,
    "import os; open('noise.bin', 'wb').write(noise := os.urandom(100_000))",
    "from PIL import Image; display(Image.effect_noise((100, 100), 50))",
    "start('sleep 0.1')",
    "spawn('Answer.')",
    "pay(token)",
)
FULL = 3  # the exit status of a host that has met a full disk


def host(workspace, ledger, preamble):
    """Works until it is killed, and prints each finished step. Each cell opens with `preamble`.

    What has run is written in the folder `ledger`, which no undo reaches.
    """
    tokens = (f"{os.getpid()}-{n}" for n in itertools.count())
    ended, is_remote = [], open_store().is_remote

    @tool(tag="write")
    def pay(token: str) -> None:
        with open(Path(ledger, "paid"), "a") as file:
            print(token, file=file)

    def step(prompt):
        said = prompt.messages[-1].text
        if asks_for_gist(said) or said.endswith(CHILDS_TASK.format(task="Answer.")):
            return {"text": "Counting."}
        report_ended()
        if random.random() < 0.25:
            return DONE
        code = f"{preamble}\ntoken = '{next(tokens)}'\n"
        code += f"with open('{ledger}/ran', 'a') as f: print(token, file=f)\n"
        code += "session['memory']['n'] = session['memory'].get('n', 0) + 1; print(token)\n"
        return {"code": code + random.choice(EXTRAS)}

    def report_ended():
        while ended:
            print(ended.pop(0), flush=True)

    def report(event):
        """In a database a step is finished once it is committed, before the next starts."""
        if isinstance(event, events.CellEnded):
            ended.append(event.result.split()[0])
            if not is_remote:
                report_ended()

    print("starting", flush=True)
    with once_free(lambda: Agent(
        ScriptedModel([step] * 9999), session_id="s", workspace=workspace, context_limit=5000,
        allow_write=[ledger], tools=[pay], vision=True,
        approve=lambda request: Defer() if request.key == "pay" else bool(request.call),
    )) as agent:  # fmt: skip
        agent.subscribe(report)
        while True:
            if agent.pending and (request := agent.pending[0]):
                turn = agent.decide(request.id, request.call is not None)
            else:
                turn = agent.run("count")
            report_ended()
            assert turn.stop_reason in ("answered", "waiting")
            if random.random() < 0.5:
                agent.undo()
                agent.redo()


def survive(workspace, kills, preamble="", disk=None):
    """Returns what happened, and how often. The `disk` is filled before every tenth kill."""
    chance, reported, met_full_disk = random.Random(1), set(), 0
    with tempfile.TemporaryDirectory() as ledger, editing(workspace) as saves:
        for number in range(kills):
            command = [sys.executable, "-m", "tests.loop.crashing", workspace, ledger, preamble]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                lines = [process.stdout.readline() for _ in range(chance.choice([1, 2, 2, 3]))]
                if is_full := disk and number % 10 == 9:
                    disk.fill()
                time.sleep(chance.uniform(0, 1.5 if is_full else 0.4))
                assert process.poll() in (None, is_full and FULL), "the session did not resume"
                met_full_disk += process.poll() == FULL
                process.kill()
                reported.update("".join([*lines[1:], process.stdout.read()]).split())
            if disk:
                disk.free()
        ran, paid = (_words_in(Path(ledger, name)) for name in ("ran", "paid"))
    model = ScriptedModel([DONE] * 4)
    with once_free(lambda: Agent(model, session_id="s", workspace=workspace)) as agent:
        agent.run("stop")

    for session_id in (store := open_store()).sessions():
        if store.last_line(session_id):  # or a child was stopped before its first record
            assert lab.verify(lab.load(session_id)).problem is None
    history = lab.load("s")
    finished = _tokens_of_finished_cells(history.records)
    assert len(ran) == len(set(ran)), "a cell ran twice"
    assert len(paid) == len(set(paid)), "an approved call was made twice"
    assert reported <= set(finished) <= set(ran), "a finished step was lost"
    # A cell whose end found no room in the journal has counted, though it is reported cut short.
    counted = len(_tokens_of_finished_cells(standing(history.records)))
    assert counted <= agent.session["memory"].get("n", 0) <= counted + kills // 10 * bool(disk)
    with Agent(model, session_id="s", workspace=workspace) as agent:
        before = {file: file.read_bytes() for file in workspace.glob("*-*.txt")}
        asyncio.run(agent.run_cell("import glob, os; [*map(os.remove, glob.glob('*-*.txt'))]"))
        assert not (workspace / "mine-0.txt").exists()
        agent.undo()
        assert {file: file.read_bytes() for file in workspace.glob("*-*.txt")} == before
    kinds = collections.Counter(type(event) for event in history.events)
    return {
        "steps finished and kept": len(finished),
        "cut short": kinds[events.CellStarted] - kinds[events.CellEnded],
        "children": kinds[events.ChildStarted],
        "undos and redos": kinds[events.Undone],
        "deferred calls made": len(paid),
        "saves by the user": len(saves),
        "hosts stopped by a full disk": met_full_disk,
    }


def is_for_lack_of_room(error):
    """A full disk stops either the journal, or the store of a file's old bytes."""
    return any(sign in str(error) for sign in (os.strerror(errno.ENOSPC), "the store has no room"))


def _words_in(path):
    return path.read_text().split() if path.exists() else []


def _tokens_of_finished_cells(records):
    return [r.event.result.split()[0] for r in records if isinstance(r.event, events.CellEnded)]


if __name__ == "__main__":
    try:
        host(*sys.argv[1:])
    except AddendaError as error:
        if not is_for_lack_of_room(error):
            raise
        sys.exit(FULL)
