"""Many sessions at once, against a failing server, while their processes are killed at random.

The sessions show images, start jobs and children, wait for approvals and undo turns. Their blob
store is too small for them, and now and then their disk is full.

STRESS_SECONDS (600) and STRESS_SESSIONS (50) set its size. The model is scripted. It fails if
anything leaks, if an error has a cause that the run did not bring about, if a finished turn is
lost, if an approved call is made twice, or if a journal does not verify.
"""

import asyncio
import collections
import contextlib
import ctypes
import gc
import itertools
import os
import random
import signal
import statistics
import tempfile
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from addenda import Agent, Defer, Sandbox, events, tool
from addenda.errors import AddendaError, ConfigError, ModelError, StateError
from addenda.journal._sessions import open_store
from addenda.lab import load, verify
from addenda.loop import Decision, default_policy
from addenda.sandbox._walls import _linux, _tree
from benchmarks.conditions import under_each
from benchmarks.disk import small_disk
from tests.loop.bystander import PRYING, editing
from tests.loop.crashing import is_for_lack_of_room
from tests.servers import Response, Server, calls, failure, says

SECONDS = float(os.environ.get("STRESS_SECONDS", "600"))
SESSIONS = int(os.environ.get("STRESS_SESSIONS", "50"))
MOST_GROWTH = 1.1  # of the median memory in use, from the run's second quarter to its last
IDLE_PROCESSES = 3  # the fork server, with the warden and the worker that it keeps ready
STORE_MB, DISK_MB = 16, 1024
FULL_EVERY, FULL_FOR = 30, 3  # seconds
_PATIENCE = 3  # seconds, for a cell and for a silent server

CELLS = {
    "rows = list(range(NUMBER)); print('row ' * 500)": 8,
    "session['memory'][str(NUMBER % 5)] = [NUMBER]": 4,
    "import numpy, pandas; frame = pandas.DataFrame(numpy.eye(200) * NUMBER).cov()": 3,
    "def f(): return NUMBER\nf()": 2,
    "echo('x' * NUMBER), later(NUMBER)": 4,
    "write('notes.txt', 'NUMBER'); read('notes.txt')": 3,
    "shell('echo NUMBER')": 1,
    "ask('is NUMBER even?')": 1,
    "fold(history()[-2]['step'], 'Rows were counted.')": 2,
    "1 / 0": 1,
    PRYING: 2,
    "import time; time.sleep(99)": 1,
    "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(99)": 1,
    "import os; os.abort()": 1,
    "import os, time\nif not os.fork(): time.sleep(9999)": 1,
    "import os; noise = os.urandom(NUMBER * 1000)": 3,
    "import os; open('noise.bin', 'wb').write(os.urandom(NUMBER * 300))": 2,
    "from PIL import Image; display(Image.effect_noise((200, 200), NUMBER + 1))": 3,
    "start('sleep 0.NUMBER; echo NUMBER > job.txt')": 1,
    "start('sleep 9999')": 1,
    "import uuid; pay(uuid.uuid4().hex)": 3,
    "spawn('Count NUMBER rows.')": 0.5,
    "spawn('Count NUMBER rows.', fork=True)": 0.5,
    "adopt(spawn('Count NUMBER rows.', copy=True)['id'])": 0.5,
}
VICTIMS = {"worker": 14, "standby": 3, "warden": 2, "fork server": 1, "other": 2}

seen = collections.Counter()
approved, paid = set(), []  # the receipts given to `pay`
finished = collections.defaultdict(set)  # the turns that were returned, by their session


class FailingServer(Server):
    request_queue_size = 256

    def respond(self, request):
        self.requests.clear()
        try:
            body = request.body
        except ValueError:  # it was cancelled half sent
            return failure(400, {})
        if "tools" not in body or "nearly full" in str(body["messages"][-1]):
            reply = says("Some rows were counted.")
        elif random.random() < 0.2:
            reply = says("done")
        else:
            reply = calls(pick(CELLS).replace("NUMBER", str(random.randrange(999))))
        answers = {
            "429": failure(429, {"error": {"message": "slow down"}}, retry_after="0.2"),
            "500": failure(500, {"error": {"message": "oops"}}),
            "cut": Response(reply.parts[:1]),
            "stall": Response([reply.parts[0], _PATIENCE + 1]),
            "whole": reply,
        }
        kind = pick({"429": 8, "500": 8, "cut": 6, "stall": 3, "whole": 75})
        seen["replies", kind] += 1
        return answers[kind]


def pick(weights):
    return random.choices(list(weights), list(weights.values()))[0]


def echo(text: str) -> str:
    return text


async def later(number: int) -> int:
    return await asyncio.sleep(0.01, number)


@tool(tag="write")
def pay(receipt: str) -> None:
    paid.append(receipt)


def defer_payments(request):
    return Defer() if request.key == "pay" else bool(request.call)


def hand_off_every_other_time(situation):
    decision = default_policy(situation)
    if decision.action == "compact" and situation.compactions:
        return Decision("hand off", "it has been compacted before")
    return decision


@contextlib.contextmanager
def counting_failures(topic):
    """Only those that this run brings about are expected."""
    try:
        yield
    except TimeoutError:
        seen[topic, "cancelled"] += 1
    except ModelError:
        seen[topic, "the server failed"] += 1
    except Exception as error:
        if isinstance(error, AddendaError) and is_for_lack_of_room(error):
            seen[topic, "the disk was full"] += 1
        else:
            traceback.print_exc()
            seen["errors", "unexpected"] += 1


async def take_turn(agent):
    with counting_failures("turns"):
        async with asyncio.timeout(random.uniform(0, 5) if random.random() < 0.2 else None):
            turn = await (decide(agent) if agent.pending else agent.arun("Count the rows."))
        seen["turns", turn.stop_reason] += 1
        if turn.steps:
            finished[agent.session_id].add(turn.number)


async def decide(agent):
    request = agent.pending[0]
    # A call whose arguments the store has lost can only be refused.
    if allowed := request.call is not None and random.random() < 0.7:
        approved.add(request.call.arguments["receipt"])
    try:
        return await agent.adecide(request.id, allowed)
    except StateError:
        return await agent.adecide(request.id, False)


async def undo(agent):
    with counting_failures("undos"), contextlib.suppress(ConfigError):  # there is nothing to undo
        await agent.aundo()
        seen["undos", "made"] += 1
        if random.random() < 0.3:
            await agent.aredo()
            seen["undos", "redone"] += 1


async def keep_working(name, url, folder, deadline):
    """Each session is closed and resumed a few times, and then another takes its place."""
    workspace = folder / "workspaces" / name
    for opened in itertools.count():
        if time.monotonic() > deadline:
            return
        with counting_failures("sessions"):
            agent = await asyncio.to_thread(
                Agent, "chat:stress", base_url=url, session_id=f"{name}-{opened // 3}",
                home=folder / "home", workspace=workspace, tools=[echo, later, pay],
                approve=defer_payments, vision=True, context_limit=5000,
                context=lambda: {"queue": random.randrange(3)},
                policy=hand_off_every_other_time, timeout=_PATIENCE, idle_timeout=_PATIENCE,
            )  # fmt: skip
            seen["sessions", "resumed" if opened % 3 else "new"] += 1
            async with agent:
                for _ in range(random.randint(1, 6)):
                    if time.monotonic() < deadline:
                        await take_turn(agent)
                    if random.random() < 0.2:
                        await undo(agent)
        await asyncio.sleep(0.5)


async def keep_filling(disk, deadline):
    while disk.can_fill and time.monotonic() + FULL_EVERY < deadline:
        await asyncio.sleep(FULL_EVERY - FULL_FOR)
        await asyncio.to_thread(disk.fill)
        await asyncio.sleep(FULL_FOR)
        disk.free()
        seen["disk", "times filled"] += 1


def processes():
    """Only those that descend from this run, which as their subreaper inherits any orphan."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    found = _tree.descendants()
    parents_of_workers = {p.parent for p in found if p.name == "addenda-worker"}
    roles = collections.defaultdict(list)
    for process in found:
        with contextlib.suppress(ProcessLookupError):
            if process.name.startswith("addenda-"):
                role = process.name.removeprefix("addenda-")
            elif process.parent == os.getpid() and os.getsid(process.pid) == process.pid:
                role = "fork server"
            else:  # others are helpers, shells and spares
                role = "warden" if process.pid in parents_of_workers else "other"
            roles[role].append(process.pid)
    return roles


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`, of which only the free bytes are needed."""

    _fields_ = [("_", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("__", ctypes.c_size_t)]


def memory():
    """The host's megabytes: those resident, and those of them that are in use.

    With many threads glibc keeps more and more freed memory for some minutes, which is no leak.
    """
    mallinfo = ctypes.CFUNCTYPE(MallocInfo)(("mallinfo2", ctypes.CDLL(None)))
    resident = _tree.read_process(os.getpid()).resident
    return resident / 2**20, (resident - mallinfo().free) / 2**20


def by_quarter(samples):
    size = len(samples) // 4
    return [round(statistics.median(samples[n * size : (n + 1) * size])) for n in range(4)]


def kill_and_measure(deadline):
    """Returns the host's `memory`, twice a second."""
    megabytes = []
    while time.monotonic() < deadline:
        time.sleep(0.5)
        megabytes.append(memory())
        if pids := processes()[role := pick(VICTIMS)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(random.choice(pids), signal.SIGKILL)
                seen["killed", role] += 1
    return megabytes


async def storm(disk, sessions, seconds):
    deadline = time.monotonic() + seconds
    for workspace in (workspaces := [disk.path / f"workspaces/s{n}" for n in range(sessions)]):
        workspace.mkdir(parents=True)
    with FailingServer() as server, editing(*workspaces, home=disk.path / "home"):
        work = [keep_working(f"s{n}", server.url, disk.path, deadline) for n in range(sessions)]
        work.append(keep_filling(disk, deadline))
        async with asyncio.timeout(seconds + 300):  # a session that hangs fails the run
            return (await asyncio.gather(asyncio.to_thread(kill_and_measure, deadline), *work))[0]


def held(temp):
    gc.collect()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "processes": max(sum(map(len, processes().values())), IDLE_PROCESSES),
        "threads": threading.active_count(),
        "temp folders": len(os.listdir(temp)),
        "agents": sum(type(thing) is Agent for thing in gc.get_objects()),
    }


def check_journals(home):
    problems, unfound = [], dict(finished)
    for name in (store := open_store(home)).sessions():
        if not store.last_line(name):  # the disk was full when it was to start
            continue
        verdict = verify(history := load(name, home=home, whole=False))
        seen["verified", "journals"] += 1
        seen["verified", "requests"] += verdict.requests
        problems += [f"{name}:{verdict.line}: {verdict.problem}"] * (not verdict.ok)
        turns = unfound.pop(name, set())
        for event in history.events:
            match event:
                case events.TurnEnded():
                    turns = turns - {event.turn}
                case events.CellEnded():
                    seen["cells", event.status] += 1
                    seen["images", "shown"] += len(event.images)
                case events.ChildEnded():
                    seen["children", event.stop_reason] += 1
                case events.ToolEnded(name="start", error=None):
                    seen["jobs", "started"] += 1
                case events.BreakDeclared():
                    seen["breaks", event.cause] += 1
        problems += [f"{name} has lost the turns {turns}"] * bool(turns)
    return problems + [f"the session {name} is lost" for name in unfound]


def check_payments():
    seen["deferred calls", "made"] = len(paid)
    problems = ["a call was made twice"] * (len(paid) > len(set(paid)))
    return problems + ["a call was made unapproved"] * (not approved.issuperset(paid))


def check_store(home):
    megabytes = open_store(home)._size() / 2**20
    print(f"the store holds {megabytes:.1f} MB, for a limit of {STORE_MB}")
    return ["the store is far past its limit"] * (megabytes > 1.5 * STORE_MB)


def run(disk, temp):
    Sandbox().close()  # starts the fork server, which a host keeps for good
    with ThreadPoolExecutor(32) as pool:  # and opens the connections that it keeps to a database
        list(pool.map(lambda _: open_store(disk.path / "home").sessions(), range(999)))
    before = held(temp)
    megabytes = asyncio.run(storm(disk, SESSIONS, SECONDS))
    time.sleep(_PATIENCE + 2)  # the server's stalled replies end
    after = held(temp)
    home = disk.path / "home"
    problems = [*check_journals(home), *check_payments(), *check_store(home)]
    problems += [f"{what} leaked" for what in before if after[what] > before[what]]
    problems += ["an error was not expected"] * bool(seen["errors", "unexpected"])
    resident, in_use = map(by_quarter, zip(*megabytes, strict=True))
    problems += ["memory does not level off"] * (in_use[3] > in_use[1] * MOST_GROWTH)

    print(f"{SESSIONS} sessions at once for {SECONDS:g} s, with a scripted model")
    for topic in sorted({topic for topic, _ in seen}):
        counts = (f"{n:,} {kind}" for (of, kind), n in seen.most_common() if of == topic)
        print(f"{topic}: {', '.join(counts)}")
    print("before and after:", ", ".join(f"{k} {before[k]} and {after[k]}" for k in before))
    print(f"the host's median MB by quarter: {resident} resident, {in_use} in use")
    assert not problems, "\n".join(problems)


def main():
    under_each(run_on_a_small_disk)


def run_on_a_small_disk():
    _linux.prctl(_linux.PR_SET_CHILD_SUBREAPER, 1)
    os.environ["ADDENDA_STORE_MB"] = str(STORE_MB)
    with tempfile.TemporaryDirectory() as folder, small_disk(folder, DISK_MB) as disk:
        (temp := disk.path / "temp").mkdir()
        usual, tempfile.tempdir = tempfile.tempdir, str(temp)
        try:
            run(disk, temp)
        finally:
            tempfile.tempdir = usual
