"""Machines that give less. Each is simulated, by a real filter around the whole host.

`test_containers` has the real ones.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest
from attrs import evolve

from addenda.errors import SandboxError
from addenda.sandbox._host import _proof
from addenda.sandbox._host._walled import NO_NAMESPACES, KernelBackend
from addenda.sandbox._walls import _landlock
from addenda.workspace import _scanning
from tests.support import in_process

FILTERED = """
import json, sys
from addenda.sandbox._walls import _landlock, _linux, _seccomp
answers, holds_listener, abi, *arguments = json.loads(sys.argv[1])
_linux.prctl(_linux.PR_SET_NO_NEW_PRIVS, 1)
rules = {call: _seccomp._fail(code) for call, code in answers.items()}
_seccomp._attach(_seccomp._assemble(rules), _seccomp._NEW_LISTENER if holds_listener else 0)
_landlock.abi = lambda: abi
if arguments[0] == "doctor":
    sys.argv = ["addenda", "doctor"]
    import addenda.__main__
from addenda import Sandbox
with Sandbox(".", timeout=20, allow_programs=True) as box:
    print(json.dumps([box.session["access"]["caveats"], *(box.run(c).render() for c in arguments)]))
"""
# The error that each call gets, whether another program has the one broker, and Landlock's version.
MACHINES = {
    "WSL with mirrored networking": [{}, True, 3],
    "the same, with no namespaces": [{"unshare": 1}, True, 3],
    "Ubuntu 24.04": [{"unshare": 1}, False, 4],
    "Docker": [{"unshare": 1, "pidfd_getfd": 1}, False, 4],
}
POOL = (
    "import multiprocessing as m\nwith m.Pool(1) as p: n = p.apply(abs, [-n]); p.close(); p.join()"
)


@pytest.fixture
def on(workspace):
    def run(machine, *arguments):
        command = [sys.executable, "-c", FILTERED, json.dumps([*machine, *arguments])]
        ran = subprocess.run(command, text=True, capture_output=True, cwd=workspace)
        return ran.stdout + ran.stderr

    return run


@pytest.mark.slow
@pytest.mark.parametrize("machine", MACHINES)
def test_cells_and_rollback_work_and_what_does_not_is_stated(on, machine):
    # So many, that some standby is dismissed before it has said that it is ready.
    cells = ["n = 0", *["n += 1"] * 100, POOL, "import os; n = 0; os._exit(1)", "n"]
    caveats, *told = json.loads(on(MACHINES[machine], *cells))
    assert told[-1] == "100"
    assert set(told[:-2]) == {"[no output]"}
    lacks_broker = MACHINES[machine][1]
    assert ("no loopback" in str(caveats)) == (lacks_broker and NO_NAMESPACES in caveats)


COMFORTS = """
import asyncio, ctypes, multiprocessing as m, os, pty, socket, subprocess, sys
from multiprocessing import shared_memory

def echo(server, address):
    with server, socket.create_connection(address) as client, server.accept()[0] as peer:
        client.send(b"a")
        assert peer.recv(1) == b"a"

def is_refused(*address):
    with socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET) as client:
        return client.connect_ex(address) != 0

for host in ("127.0.0.1", ""):
    server = socket.create_server((host, 0))
    assert server.getsockname()[0] == (host or "0.0.0.0")
    echo(server, ("127.0.0.1", port := server.getsockname()[1]))
    assert is_refused("127.0.0.1", port)
    for _ in range(2):  # the port is free again at once
        echo(socket.create_server((host, port)), ("localhost", port))
for to in ("127.0.0.1", "::1"):
    both = socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    echo(both, (to, port))
with socket.create_server(("127.0.0.1", 0)) as first, socket.socket() as second:
    try:
        second.bind(first.getsockname())
    except OSError as error:
        assert error.errno == 98
    else:
        assert False, "the port was taken twice"
with socket.create_server(("127.0.0.1", port)) as numbered:
    assert numbered.getsockname()[0] in os.environ["no_proxy"].split(",")
with socket.socket() as unbound:
    unbound.listen(); unbound.listen()
    assert unbound.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16) == b"lo\\0"

async def through_asyncio():
    async with await asyncio.start_server(lambda _, out: out.write(b"a"), "localhost", port):
        reader, writer = await asyncio.open_connection("localhost", port)
        assert await reader.read(1) == b"a"
asyncio.run(through_asyncio())

for kind in ("fork", "spawn", "forkserver"):
    with m.get_context(kind).Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
memory = shared_memory.SharedMemory("made-by-a-cell", create=True, size=1)
assert ctypes.CDLL(None).shm_open(b"/made-by-a-cell", os.O_RDONLY) > 0
assert not os.path.exists("/dev/shm/made-by-a-cell")
memory.unlink()

pid, terminal = pty.fork()
if not pid:
    os.execlp("sh", "sh", "-c", "test -t 0 && stty size > /dev/tty")
assert os.read(terminal, 9).startswith(b"0 0")

libc = ctypes.CDLL(None)
first, second = libc.inotify_init(), libc.inotify_init()
assert libc.inotify_add_watch(second, b".", 0x100) == 1
open("new", "w").close()
assert b"new" in os.read(second, 99)
"""


@pytest.mark.slow
@pytest.mark.parametrize("machine", ["Ubuntu 24.04", "Docker"])
def test_without_namespaces_a_sandbox_has_all_its_own_and_none_of_the_hosts(on, machine, closing):
    local, everywhere = (closing(socket.create_server((h, 0))) for h in ("127.0.0.1", "0.0.0.0"))
    port, other = local.getsockname()[1], everywhere.getsockname()[1]
    ends = os.openpty()
    cells = [
        COMFORTS,
        f"echo(socket.create_server(('', {port})), ('127.0.0.1', {port}))",
        f"assert all(is_refused(h, p) for h in ('127.0.0.1', '0.0.0.0') for p in {port, other})",
        f"socket.create_server(('', {other}), reuse_port=True)",
        f"os.open({os.ttyname(ends[1])!r}, os.O_RDWR)",
    ]
    *told, shared, terminal = json.loads(on(MACHINES[machine], *cells))[1:]
    assert told == ["[no output]"] * 3
    assert "Address already in use" in shared
    assert "PermissionError" in terminal
    for server in (local, everywhere):
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    list(map(os.close, ends))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("switched_off", "breach"),
    [
        ({"landlock_restrict_self": 0}, "read outside, list outside, write outside"),
        ({"seccomp": 0}, "cannot write in its own workspace"),
        ({"seccomp": 22}, "could not start"),
    ],
    ids=["Landlock does nothing", "seccomp does nothing", "seccomp is missing"],
)
def test_with_a_wall_switched_off_no_cell_runs(on, workspace, switched_off, breach):
    said = on([switched_off, False, 4], "open('ran', 'w')")
    assert breach in said.splitlines()[-1]
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize(
    ("gap", "breaches"),
    [
        ({"read": ("/",)}, "read outside, list outside"),
        ({"write": ("/",)}, "read outside, list outside, write outside, chmod outside"),
        ({"guarded": ()}, "guarded file, guarded link"),
        ({"network": True}, "host's port"),
    ],
)
def test_with_a_gap_in_a_wall_no_cell_runs(make_box, monkeypatch, gap, breaches):
    walls = KernelBackend.walls
    monkeypatch.setattr(KernelBackend, "walls", lambda *given: evolve(walls(*given), **gap))
    monkeypatch.setattr(KernelBackend, "namespaces", "none")
    monkeypatch.setattr(_proof, "_proven", set())
    with pytest.raises(SandboxError, match=f"here: {breaches}"):
        make_box()


def test_a_disk_that_others_can_change_is_looked_at_whole(workspace, monkeypatch):
    line = "36 35 0:52 / /mnt/c rw,noatime shared:1 - {} C: rw"
    assert [
        bool(_scanning._SHARED_MOUNT.match(line.format(k))) for k in ("9p", "nfs4", "ext4")
    ] == [*(True, True, False)]
    for shared, hinted in ((set(), set()), ({workspace.stat().st_dev}, None)):
        monkeypatch.setattr(_scanning, "_shared_disks", shared.copy)
        with contextlib.closing(_scanning.ChangeHints(str(workspace), sees_reads=False)) as hints:
            hints.watch("")
            assert hints.take() == hinted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "advice"),
    [("WSL with mirrored networking", "networkingMode=nat"), ("Docker", "pool           ok")],
)
def test_the_doctor_names_the_cause_and_the_way_out(on, machine, advice):
    said = on(MACHINES[machine], "doctor")
    assert advice in said
    assert "read outside   refused" in said
    assert "shell          ok" in said


def test_a_kernel_that_refuses_what_it_reports_is_stepped_down_from(monkeypatch):
    real = _landlock.syscall

    def rhel_9_7(name, attributes, *others):
        if attributes is None:
            return 6
        if attributes[16] & 2:  # the scope of signals
            raise OSError(22, "Invalid argument")
        return real(name, attributes, *others)

    monkeypatch.setattr(_landlock, "syscall", rhel_9_7)
    assert _landlock.abi.__wrapped__() == 5


def test_windows_gets_one_line(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "name", "nt")
        ran = in_process("doctor")
    assert ran.returncode == "addenda: Windows is not supported; run it inside WSL (wsl --install)"
