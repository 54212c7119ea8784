"""Each wall, with the language policy out of the way, and a control that gets through.

Every target is the test's own: its files, its loopback servers, its child process.
"""

import contextlib
import json
import os
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
import pytest

from addenda.errors import ConfigError, SandboxError
from addenda.sandbox._access import _interpreter
from addenda.sandbox._host._walled import KernelBackend
from addenda.sandbox._options import new_repl
from addenda.sandbox._walls import _landlock

PRELUDE = """
import ctypes, fcntl, os, resource, signal, socket, struct, sys
libc = ctypes.CDLL(None, use_errno=True)
def c(result):
    if result < 0: raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
"""
REFUSALS = ("PermissionError", "OSError: [Errno 18]", "OSError: [Errno 25]", "OSError: [Errno 95]")


@pytest.fixture(params=["this kernel", "Landlock 1, no namespaces"])
def attempt(request, workspace, monkeypatch):
    """Run code with only the kernel in its way, or with nothing, and give its error."""
    if request.param != "this kernel":
        monkeypatch.setattr(_landlock, "abi", lambda: 1)
        monkeypatch.setattr(KernelBackend, "namespaces", "none")

    def run(code, walls=True, **options):
        isolation = "kernel" if walls else "language"
        with contextlib.closing(new_repl(workspace, isolation=isolation, **options)) as repl:
            monkeypatch.setattr(type(repl.backend), "worker_policy", "none")
            cell = repl.run(PRELUDE + code, "t1/i1")
        return cell.error and re.findall(r"(?m)^[\w.]+(?:Error|error)\b.*", cell.error)[-1]

    return run


@pytest.fixture
def outside(tmp_path, workspace):
    folder = tmp_path / "workspace-not"  # shares a prefix with the workspace
    folder.mkdir()
    (folder / "secret").write_text("a\n1\n")
    (workspace / "link").symlink_to(folder / "secret")
    return folder


@pytest.mark.parametrize(
    "code",
    [
        "open(F).read()",
        "os.listdir(D)",
        "open('link').read()",
        "open('../workspace-not/secret').read()",
        "open('/proc/self/root' + F).read()",
        "open(f'/proc/self/fd/{os.open(F, os.O_PATH)}').read()",
        "c(libc.open(F.encode(), 0))",
        "c(libc.inotify_add_watch(libc.inotify_init(), F.encode(), 1))",
    ],
)
def test_reading_outside(attempt, outside, code):
    code = f"D = {str(outside)!r}; F = D + '/secret'\n{code}"
    assert attempt(code).startswith("PermissionError")
    assert attempt(code, allow_read=[outside]) is None


@pytest.mark.slow
def test_reading_outside_through_a_c_library(make_box, outside):
    code = f"import pandas; int(pandas.read_csv({str(outside / 'secret')!r}, engine='c').a[0])"
    assert "PermissionError" in make_box().run(code).error
    assert make_box(allow_read=str(outside)).run(code).value == 1


@pytest.mark.parametrize(
    "code",
    [
        "open(F, 'a').write('x')",
        "open('link', 'w')",
        "open(D + '/new', 'w')",
        "os.mkdir(D + '/new')",
        "os.remove(F)",
        "os.rename(F, F + '2')",
        "os.chmod(F, 0o777)",
        "os.chmod('link', 0o777)",
        "os.chmod('secret', 0o777, dir_fd=os.open(D, os.O_PATH))",
        "os.fchmod(os.open(F, os.O_RDONLY), 0o777)",
        "os.chmod(f'/proc/self/fd/{os.open(F, os.O_PATH)}', 0o777)",
        "os.chown(F, os.getuid(), os.getgid())",
        "os.utime(F, (1, 1))",
        "os.utime(os.open(F, os.O_RDONLY))",
    ],
)
def test_changing_what_may_only_be_read(attempt, outside, code):
    code = f"D = {str(outside)!r}; F = D + '/secret'\n{code}"
    before = (outside / "secret").stat()
    assert attempt(code, allow_read=[outside]).startswith("PermissionError")
    assert (outside / "secret").stat().st_ctime_ns == before.st_ctime_ns
    assert attempt(code, allow_write=[outside]) is None


@pytest.mark.parametrize(
    "code",
    [
        "os.truncate(F, 0)",
        "os.open(F, os.O_RDONLY | os.O_TRUNC)",
        "os.link(F, 'hard')",
        "os.rename(F, 'taken')",
    ],
)
def test_the_side_doors_to_a_file(attempt, outside, code):
    code = f"F = {str(outside / 'secret')!r}\n{code}"
    assert attempt(code, allow_read=[outside]).startswith(REFUSALS)
    assert (outside / "secret").read_text() == "a\n1\n"
    assert attempt(code, walls=False) is None


@pytest.mark.parametrize("code", ["open('new', 'w')", "os.chmod('.', 0o750)"])
def test_a_read_only_workspace(attempt, code):
    assert attempt(code, read_only=True).startswith("PermissionError")
    assert attempt("os.listdir(); open(os.environ['TMPDIR'] + '/t', 'w')", read_only=True) is None
    assert attempt(code) is None


@pytest.mark.parametrize(
    ("kind", "send"),
    [
        ("SOCK_STREAM", "s.connect(ADDRESS); s.send(b'x')"),
        ("SOCK_STREAM", "s.sendto(b'x', socket.MSG_FASTOPEN, ADDRESS)"),
        ("SOCK_DGRAM", "s.connect(ADDRESS); s.send(b'x')"),
        ("SOCK_DGRAM", "s.sendto(b'x', ADDRESS)"),
    ],
)
def test_a_server_on_the_hosts_loopback(attempt, kind, send):
    with socket.socket(type=getattr(socket, kind)) as server:
        server.bind(("127.0.0.1", 0))
        if kind == "SOCK_STREAM":
            server.listen()
        code = f"ADDRESS = 'localhost', {server.getsockname()[1]}\n"
        code += f"s = socket.socket(type=socket.{kind}); {send}"
        attempt(code)
        assert not select.select([server], [], [], 0)[0]
        assert attempt(code, allow_net=True) is None
        assert select.select([server], [], [], 5)[0]


@pytest.mark.parametrize("allow_net", [False, True])
@pytest.mark.parametrize("name", ["s", "\0{}"], ids=["in the workspace", "abstract"])
def test_a_unix_server_of_the_hosts(attempt, workspace, monkeypatch, name, allow_net):
    monkeypatch.chdir(workspace)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address := name.format(workspace))
        server.listen()
        # One of its own by the same name, elsewhere, must not pass for it.
        code = (
            "os.chdir(os.environ['TMPDIR']); own = socket.socket(socket.AF_UNIX)\n"
            "own.bind('s'); own.listen(); socket.socket(socket.AF_UNIX).connect('s')\n"
            f"os.chdir({str(workspace)!r}); socket.socket(socket.AF_UNIX).connect({address!r})"
        )
        assert attempt(code, allow_net=allow_net).startswith("ConnectionRefusedError")
        assert attempt(code.rpartition("\n")[0], allow_net=allow_net) is None
        assert not select.select([server], [], [], 0)[0]
        assert attempt(code, walls=False) is None


@pytest.mark.parametrize("abstract", [False, True])
@pytest.mark.parametrize(
    "made",
    [
        "socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)",
        "socket.socketpair(type=socket.SOCK_DGRAM)[0]",
    ],
)
def test_unix_sockets_even_with_the_network(attempt, tmp_path, made, abstract):
    address = "\0" * abstract + str(tmp_path / "s")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind(address)
        code = f"{made}.sendto(b'x', {address!r})"
        assert attempt(code, allow_net=True).startswith("PermissionError")
        assert attempt(code, walls=False) is None


def test_starting_a_program(attempt, box):
    code = """
if not (pid := os.fork()):
    libc.execl(os.path.realpath(sys.executable).encode(), b"python", b"-V", None)
    os._exit(ctypes.get_errno())
if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]): raise OSError(status, "exec")
"""
    binary = [os.path.realpath(sys.executable)]
    assert attempt(code, allow_read=binary).startswith("PermissionError")
    assert attempt(code, python=sys.executable).startswith("PermissionError")
    assert attempt(code, walls=False) is None
    for call in ("subprocess.run(['true'])", "os.system('true')", "os.popen('true').read()"):
        assert "`true` did not run" in box.run(f"import os, subprocess; {call}").render()


@pytest.mark.parametrize(
    "code",
    [
        "os.kill(PID, signal.SIGCONT)",
        "os.killpg(PID, signal.SIGCONT)",
        "resource.prlimit(PID, resource.RLIMIT_CORE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, PID, 19)",
        "os.sched_setaffinity(PID, os.sched_getaffinity(0))",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, PID)",
        "open(f'/proc/{PID}/environ').read()",
        "open(f'/proc/{PID}/cmdline').read()",
    ],
)
def test_other_processes(attempt, code):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as other:
        code = f"PID = {other.pid}\n{code}"
        unseen = ("ProcessLookupError", "FileNotFoundError")
        assert attempt(code).startswith(("PermissionError", *unseen))
        assert attempt(code, walls=False) is None


def test_of_proc_it_reads_its_own_entries_and_a_few_facts(attempt):
    for own in ("self/status", "self/maps", "cpuinfo", "meminfo"):
        assert attempt(f"assert open('/proc/{own}').read()") is None
    for other in ("{os.getppid()}/cmdline", "{os.getppid()}/status", "cmdline", "interrupts"):
        code = f"assert open(f'/proc/{other}').read()"
        assert attempt(code)
        assert attempt(code, walls=False) is None


def test_the_hosts_shared_memory(attempt):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        assert attempt(f"open({file.name!r})").startswith(("FileNotFound", "PermissionError"))
        assert attempt(f"open({file.name!r})", allow_read=[file.name]) is None


def test_its_own_children_can_be_signalled(attempt):
    code = "if not (pid := os.fork()): signal.pause()\nos.kill(pid, 9); os.waitpid(pid, 0)"
    assert attempt(code) is None


@pytest.mark.slow
def test_no_host_variable_or_descriptor_is_inherited(tmp_path):
    (tmp_path / "held").touch()
    host = """
import os, sys
from addenda import Sandbox
held = os.open(sys.argv[1], os.O_RDONLY); os.set_inheritable(held, True)
look = f'''
import ctypes, os
def inode(fd):
    try: return os.fstat(fd).st_ino
    except OSError: return None
secret = ctypes.CDLL(None).getenv(b"HOST_SECRET")
seen = [bool(secret), {os.fstat(held).st_ino} in map(inode, range(999))]
'''
exec(look)
with Sandbox() as box:
    print(seen, box.run(look + "seen, [fd for fd in range(999) if inode(fd)]").value)
"""
    command = [sys.executable, "-c", host, tmp_path / "held"]
    said = subprocess.check_output(command, env=os.environ | {"HOST_SECRET": "1"}, text=True)
    assert said == "[True, True] [[False, False], [0, 1, 2, 3, 4, 5]]\n"


def test_the_limit_on_processes(attempt):
    code = "for _ in range(20):\n    if not os.fork(): signal.pause()"
    assert attempt(code, max_processes=10).startswith("BlockingIOError")
    assert attempt(code, max_processes=30) is None


def test_the_limit_on_file_size(attempt):
    code = "with open('big', 'wb') as file: file.write(bytes(3 << 20))"
    assert "File too large" in attempt(code, max_file_mb=2)
    assert attempt(code, max_file_mb=4) is None


def test_access_states_what_is_in_force(make_box, workspace, outside, monkeypatch):
    access = make_box(read_only=True, allow_write=[outside], allow_net=True).session["access"]
    assert access["write"] == [str(outside), "$TMPDIR", "/dev/shm"]
    assert (access["read"][0], access["network"]) == (str(workspace), True)
    monkeypatch.setattr(_landlock, "abi", lambda: 1)
    old = make_box()
    assert "os.truncate needs an open file" in old.session["access"]["caveats"]
    assert old.run("import os; open('f', 'w'); os.truncate('f', 0)").status == "error"
    assert old.run("os.mkdir('b'); os.rename('f', 'b/f')").status == "ok"


@pytest.mark.parametrize("isolation", ["kernel", "auto"])
def test_without_landlock_the_ways_on_are_named(make_box, monkeypatch, isolation):
    monkeypatch.setattr(_landlock, "abi", lambda: 0)
    with pytest.raises(SandboxError, match=r"--isolation none.*language"):
        make_box(isolation=isolation)


def test_nothing_may_expose_the_state_folder(make_box, home, workspace):
    (workspace / "link").symlink_to(home)
    for options in ({"workspace": home.parent}, {"allow_read": [workspace / "link"]}):
        with pytest.raises(ConfigError, match="state folder"):
            make_box(**options)


PROBE = """
import json, sys
from addenda import Sandbox
inside, outside = sys.argv[1:]
cells = ["open('f', 'w')", "import os; os.chmod('f', 0o600)", f"open({outside!r})",
         f"os.chmod({outside!r}, 0o600)", "x = 1", "os.abort()", "x"]
with Sandbox(inside) as box:
    print(json.dumps([box.session["access"].get("caveats"), *(box.run(c).status for c in cells)]))
"""


@pytest.mark.slow
def test_an_ordinary_user_gets_the_same_walls():
    if os.geteuid():
        pytest.skip("all the other tests have just run as one")
    with tempfile.TemporaryDirectory() as folder:
        # Root's own Python and checkout may be out of that user's reach.
        for package in _interpreter.borrowed_packages().values():
            shutil.copytree(package, f"{folder}/lib/{os.path.basename(package)}")
        shutil.copytree(os.path.dirname(platformdirs.__file__), f"{folder}/lib/platformdirs")
        os.mkdir(f"{folder}/inside")
        Path(folder, "outside").touch()
        for path in (folder, f"{folder}/inside", f"{folder}/outside"):
            os.chown(path, 65534, 65534)
        python = "/usr/bin/python3"
        if not os.path.exists(python) or subprocess.call([python, "-c", "import tomllib"]):
            pytest.skip("the system has no Python 3.11 for that user")
        said = subprocess.check_output(
            [python, "-c", PROBE, f"{folder}/inside", f"{folder}/outside"],
            cwd=f"{folder}/lib",
            env={"ADDENDA_HOME": f"{folder}/home"},
            user=65534,
            group=65534,
            extra_groups=[],
        )
    assert json.loads(said)[1:] == ["ok", "ok", "error", "error", "ok", "crashed", "ok"]


@pytest.mark.slow
def test_inside_another_sandbox_that_holds_the_broker(workspace, outside):
    outer = (
        "from addenda.sandbox._walls import _linux, _seccomp\n"
        "_linux.prctl(_linux.PR_SET_NO_NEW_PRIVS, 1)\n"
        "_seccomp._attach(_seccomp._assemble({}), _seccomp._NEW_LISTENER)"
    )
    said = subprocess.check_output(
        [sys.executable, "-c", outer + PROBE, workspace, outside / "secret"]
    )
    caveats, *statuses = json.loads(said)
    assert caveats[0] == "no file's mode or times can be changed"
    assert statuses == ["ok", "error", "error", "error", "ok", "crashed", "ok"]
