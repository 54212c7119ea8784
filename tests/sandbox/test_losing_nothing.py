import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import tracemalloc

import pytest

from addenda import lab
from addenda.errors import SandboxError
from addenda.sandbox._host import _wardens, _worker
from addenda.sandbox._host._walled import KernelBackend
from addenda.sandbox._walls import _tree
from tests.support import PID_NAMESPACE, alive, eventually, seen_from_outside

STUBBORN = """
def spin():
    while True: pass
while True:
    try: spin()
    except: pass
"""


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(_worker, "GRACE_SECONDS", 0.4)


@pytest.mark.parametrize(
    "hang",
    ["while True: pass", "import time; time.sleep(99)", "import asyncio; await asyncio.sleep(99)"],
)
def test_a_timeout_first_interrupts_and_keeps_the_namespace(make_box, hang):
    box = make_box(timeout=0.5)
    cell = box.run(f"x = 1; print('so far', end='')\n{hang}")
    assert (cell.status, cell.killed, cell.stdout) == ("timeout", False, "so far")
    assert box.run("x").value == 1


@pytest.mark.parametrize(
    ("doom", "status"),
    [
        (STUBBORN, "timeout"),
        ("sum(range(10**12))", "timeout"),
        ("os.kill(os.getpid(), 19)", "timeout"),
        ("import ctypes; ctypes.string_at(0)", "crashed"),
        ("os._exit(3)", "crashed"),
        ("os.closerange(3, 9)", "crashed"),
        ("hog = [bytearray(1 << 20) for _ in range(900)]; import time; time.sleep(99)", "memory"),
    ],
    ids=range(7),
)
def test_a_killed_cell_rolls_back_to_the_variables_before_it(make_box, doom, status):
    calls = []
    box = make_box(
        timeout=0.5 if status == "timeout" else 60, memory_mb=128, tools={"pay": calls.append}
    )
    box.run("import os; keep = [1]; lazy = iter('abc'); session['memory']['m'] = 1")
    # The standby that took over must have one of its own. Timeouts are slow, and add nothing.
    for _ in range(1 if status == "timeout" else 2):
        cell = box.run(
            f"keep.append(2); next(lazy); session['memory']['m'] = 2\n"
            f"new = pay(5); print('x')\n{doom}"
        )
        assert (cell.status, cell.killed, cell.stdout) == (status, True, "x\n")
        assert "back as they were before this cell" in cell.notices[0]
        assert "pay(5)" in cell.notices[1]
    after = box.run("keep, next(lazy), session['memory'], 'new' in dir(), pay(6)")
    assert after.value == [[1], "a", {"m": 1}, False, None]
    assert calls == ([5, 6] if status == "timeout" else [5, 5, 6])


def test_without_checkpoints_the_result_lists_what_was_lost(make_box):
    box = make_box(checkpoint=False, tools=[divmod])
    box.run("keep = 1; session['memory']['m'] = 1")
    assert "these variables are lost: keep" in box.run("import os; os.abort()").notices[0]
    assert box.run("session['symbols'], session['memory'], tools.divmod(7, 2)").value == [
        {},
        {"m": 1},
        [3, 1],
    ]


def test_pools_loops_and_seeds_work_after_a_rollback(box):
    box.run(
        "import asyncio, concurrent.futures, os, random\n"
        "pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(int).result()\n"
        "random.seed(1); await asyncio.sleep(0)"
    )
    box.run("os.abort()")
    cell = box.run(
        "pool.submit(abs, -1).result(5), await asyncio.to_thread(abs, -2), random.random()"
    )
    assert cell.value == [1, 2, 0.13436424411240122]


def test_a_worker_that_dies_while_idle_is_replaced_and_the_cell_runs_once(box):
    (pid,) = seen_from_outside(*box.run(f"import os; n = 0; {PID_NAMESPACE}, os.getpid()").value)
    box.run("pass")
    standby = f"pgrep -P {pid} -x addenda-standby"
    threading.Event().wait(0.3)
    assert subprocess.run(standby.split(), capture_output=True).stdout
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not alive(pid))
    cell = box.run("n += 1; n")
    assert (cell.value, "died before this cell" in cell.notices[0]) == (1, True)


def test_one_absurd_allocation_is_an_ordinary_error(make_box):
    box = make_box(memory_mb=512)
    assert "MemoryError" in box.run("x = 1; bytearray(80 << 30)").error
    assert box.run("x").value == 1


@pytest.mark.slow
def test_memory_counts_children_and_not_the_standby(make_box):
    box = make_box(memory_mb=160)
    box.run("import os, time; data = bytearray(90 << 20)")
    assert box.run("data[::4096] = b'x' * len(data[::4096]); time.sleep(0.3)").error is None
    assert (
        box.run("os.fork(); data[::4096] = bytes(len(data[::4096])); time.sleep(20)").status
        == "memory"
    )


@pytest.mark.slow
def test_endless_output_leaves_the_hosts_memory_flat(make_box):
    box, streamed = make_box(timeout=1, max_output_mb=1), []
    tracemalloc.start()
    cell = box.run(
        'while True: print("z" * 65536, end="")', on_output=lambda _, t: streamed.append(len(t))
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20 < cell.dropped_bytes
    assert f"{cell.dropped_bytes:,} bytes dropped" in cell.stdout
    assert 0 < sum(streamed) <= 1 << 20


def test_output_streams_while_the_cell_runs_c_writes_included(box, workspace):
    code = (
        "import ctypes, os, time\n"
        "print('py'); os.write(1, b'raw\\xff\\n'); ctypes.CDLL(None).printf(b'c\\nno newline')\n"
        "while not os.path.exists('seen'): time.sleep(0.01)"
    )
    cell = box.run(code, on_output=lambda *_: (workspace / "seen").touch())
    assert cell.stdout == "py\nraw\ufffd\nc\nno newline"


@pytest.mark.parametrize("rest", ["", "while True: pass"])
def test_a_failing_output_callback_is_raised_and_costs_no_variable(box, rest):
    def show(stream, text):
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        box.run(f"x = 1; print(x)\n{rest}", on_output=show)
    assert box.run("x").value == 1


DAEMON = f"""
import os, time
if not os.fork():
    os.setsid()
    if not os.fork():
        open("pid.tmp", "w").write(str(os.getpid())); os.rename("pid.tmp", "pid"); time.sleep(99)
    os._exit(0)
while not os.path.exists("pid"): time.sleep(0.01)
[{PID_NAMESPACE}, os.getpid(), os.getppid(), open("pid").read()], os.environ["TMPDIR"]
"""


def test_no_process_outlives_the_sandbox(box):
    pids, temp = box.run(DAEMON).value
    pids = seen_from_outside(*pids)
    assert all(map(alive, pids))
    box.close()
    assert not alive(pids[0])
    assert not alive(pids[2])
    assert not os.path.exists(temp)
    with pytest.raises(SandboxError, match="closed"):
        box.run("1")


def host_program(workspace, lines):
    code = f"from addenda import Sandbox\nbox = Sandbox({str(workspace)!r})\n{lines}"
    return subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE, text=True)


@pytest.mark.slow
def test_no_process_outlives_a_killed_host(workspace):
    with host_program(
        workspace, f"print(box.run({DAEMON!r}).value)\nbox.run({STUBBORN!r})"
    ) as host:
        pids, temp = eval(host.stdout.readline())
        pids = seen_from_outside(*pids)
        host.kill()
    eventually(lambda: not any(map(alive, pids)) and not os.path.exists(temp))


def test_a_killed_warden_costs_only_the_variables_and_leaves_no_process(box):
    code = f"import os, signal\n{PID_NAMESPACE}, os.getppid(), os.fork() or signal.pause()"
    warden, child = seen_from_outside(*box.run(f"session['memory']['m'] = 1\n{code}").value)
    os.kill(warden, signal.SIGKILL)
    eventually(lambda: not alive(warden) and not alive(child))
    box.run("pass")
    assert box.run("session['memory']").value == {"m": 1}


def test_a_worker_gets_the_dict_though_the_one_before_it_could_not_start(scripted, monkeypatch):
    first, _ = scripted("n = 41; finish(n)", session_id="s")
    first.run("Remember it.")
    first.close()
    agent, _ = scripted("finish([n, session['id']])", session_id="s")
    send = _worker.WorkerProcess.send

    def lack_room(*_):
        raise SandboxError("no room")

    def lose_the_warden_at_a_restore(process, order, store=None):
        if store:
            process.instance.warden._control.shutdown(socket.SHUT_RDWR)
            process.hang_up()
            patch.setattr(KernelBackend, "open_instance", lack_room)
        send(process, order, store)

    with monkeypatch.context() as patch:
        patch.setattr(_worker.WorkerProcess, "send", lose_the_warden_at_a_restore)
        with pytest.raises(SandboxError, match="no room"):
            agent.run("And now?")
    assert agent.run("And now?").value == [41, "s"]
    assert lab.verify(lab.load("s")).problem is None


def test_a_sandbox_starts_though_the_processes_kept_ready_for_it_were_killed(box, make_box):
    (warden,) = seen_from_outside(*box.run(f"import os; {PID_NAMESPACE}, os.getppid()").value)
    server = _tree.read_process(warden).parent

    def unborn():
        ours = _tree.descendants()
        spares = {p.pid for p in ours if p.parent == server and p.pid != warden}
        return [p.pid for p in ours if p.parent in spares and not p.name.startswith("addenda")]

    for pid in eventually(unborn):
        os.kill(pid, signal.SIGKILL)
    assert make_box().run("1").value == 1


def test_a_kill_in_the_last_try_to_start_does_not_hide_why_the_others_failed(make_box, monkeypatch):
    def fail(*_):
        raise SandboxError(next(causes))

    causes = iter(["no space", "no space", "no space", "the warden is gone"])
    monkeypatch.setattr(_wardens, "new_warden", fail)
    with pytest.raises(SandboxError, match=r"^no space; the warden is gone$"):
        make_box()


def test_a_fork_server_that_cannot_start_says_why_and_is_tried_again(make_box, monkeypatch):
    broken = sys.executable, "-c", "import a_removed_package"
    monkeypatch.setitem(_wardens._FORK_SERVERS, "all", _wardens._ForkServer("all"))
    with monkeypatch.context() as patch:
        patch.setattr(_wardens, "boot_command", lambda *_: broken)
        with pytest.raises(SandboxError, match="No module named 'a_removed_package'"):
            make_box()
    assert make_box().run("1").value == 1


@pytest.mark.slow
def test_ctrl_c_interrupts_the_cell_and_keeps_the_namespace(workspace):
    program = (
        "try: box.run('x = 7; print(1)\\nwhile True: pass', on_output=print)\n"
        "except KeyboardInterrupt: print(box.run('x').value)"
    )
    with host_program(workspace, program) as host:
        host.stdout.readline()
        host.send_signal(signal.SIGINT)
        assert host.stdout.read().split() == ["7"]


def test_cancelling_arun_stops_the_cell(box):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(box.arun("x = 1\nwhile True: pass"), 0.5)
        return await box.arun("x")

    assert asyncio.run(main()).value == 1


@pytest.mark.slow
def test_many_sandboxes_at_once_share_nothing_and_leak_nothing(make_box):
    make_box().close()
    descriptors = len(os.listdir("/proc/self/fd"))
    boxes = [make_box() for _ in range(30)]

    async def everywhere(code):
        return await asyncio.gather(*(box.arun(code.format(n)) for n, box in enumerate(boxes)))

    asyncio.run(everywhere("mine = {}"))
    assert [cell.value for cell in asyncio.run(everywhere("mine"))] == list(range(30))
    for box in boxes:
        box.close()
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_rollback_cannot_undo_what_was_committed_to_a_file(box, workspace):
    box.run(
        "import os, sqlite3\n"
        "db = sqlite3.connect('db'); db.execute('create table t(n)'); db.commit()\n"
        "db.execute('insert into t values (1)'); log = open('log', 'w'); log.write('one')"
    )
    cell = box.run("db.execute('insert into t values (2)'); db.commit(); log.close(); os.abort()")
    assert "must be opened again" in cell.notices[0]
    assert box.run("db.commit()").error
    box.run("del db, log")
    assert box.run("sqlite3.connect('db').execute('select n from t').fetchall()").value == [
        [1],
        [2],
    ]
    assert (workspace / "log").read_text() == "one"


def test_files_that_a_killed_cell_only_read_are_rewound(box, workspace):
    (workspace / "data").write_text("abc")
    box.run("import os; data = open('data', 'rb', 0); data.read(1); out = open('out', 'wb', 0)")
    box.run("data.read(); os.abort()")
    assert box.run("out.write(data.read())").value == 2


def test_a_thread_that_was_printing_does_not_wedge_the_standby(box):
    box.run(
        "import os, threading\n"
        "def chatter():\n    while True: print('x' * 1000)\n"
        "threading.Thread(target=chatter, daemon=True).start()"
    )
    box.run("os.abort()")
    assert box.run("print('fine')").stdout.endswith("fine\n")


def test_the_standby_has_room_when_cells_use_every_process(make_box):
    box = make_box(max_processes=4)
    box.run("import os, signal\nwhile True:\n    if not os.fork(): signal.pause()")
    box.run("x = 5")
    box.run("os.abort()")
    assert box.run("x").value == 5


def test_a_cell_cannot_break_printing_for_later_ones(box):
    box.run("import os, sys; sys.stdout.close(); os.getpid = int")
    assert box.run("print(1)").stdout == "1\n"
