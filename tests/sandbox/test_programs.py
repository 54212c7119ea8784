"""Programs, pools and jobs that cells start, and the grants that a refusal names."""

import asyncio
import os
import resource
import subprocess
import sys
import sysconfig

import pytest

import addenda
from addenda import lab
from addenda.sandbox._cell import grants_lacked
from tests.support import DONE, eventually, is_running, results

POOL = """
import concurrent.futures, math, multiprocessing
SCALE = 3
class Box:
    def __init__(self, n): self.n = n
def scaled(box): return Box(math.isqrt(box.n) * SCALE)
with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context({!r})) as pool:
    boxes = list(pool.map(scaled, [Box(4), Box(9)]))
[box.n for box in boxes if type(box) is Box]
"""


@pytest.mark.slow
def test_subprocess_is_asked_about_as_a_call_of_shell(scripted):
    asked = []

    def approve(request):
        asked.append((request.key, request.call.arguments["command"]))
        return "rm" not in request.action

    agent, model = scripted(
        "import os, subprocess; subprocess.check_output(['echo', 'a b'], text=True).strip()",
        "os.system('for n in $(seq 99); do echo $n | cat | cat; done | wc -l')",
        "open('kept', 'w'); subprocess.run(['rm', 'kept'])",
        "start('rm kept')",
        DONE,
        approve=approve,
    )
    agent.run("go")
    echoed, piped, removed, started = results(model)
    assert (echoed, piped.split()) == ("a b", ["99", "0"])
    assert "`rm kept` did not run: permission for this call of shell was refused" in removed
    assert "PermissionError" in started
    assert (agent.workspace / "kept").exists()
    assert [key for key, _ in asked] == ["shell"] * 4
    assert [asked[0][1], asked[1][1][:8], asked[2][1]] == ["echo 'a b'", "for n in", "rm kept"]
    assert [cell.same for cell in lab.replay(lab.load(agent.session_id))][:2] == [True, True]


def test_a_program_cannot_be_approved_under_another_name(scripted):
    asked = []
    code = "import subprocess; subprocess.run(['ls', 'x'], executable='/bin/rm')"
    scripted(code, DONE, approve=lambda request: bool(asked.append(request.action)))[0].run("go")
    assert asked == ['shell("/bin/rm x")']


def test_advice_on_shell_guards_subprocess_too(scripted):
    async def no_touching(proceed, call):
        if "touch" in call.arguments.get("command", ""):
            raise PermissionError("no touching")
        return await proceed(call)

    agent, model = scripted("import os; os.system('touch a')", DONE, yolo=True)
    agent.advise("call_tool", "guard", no_touching)
    agent.run("go")
    assert "no touching" in results(model)[0]
    assert not (agent.workspace / "a").exists()


def test_with_nobody_to_ask_the_flag_is_named(scripted):
    agent, model = scripted("import subprocess; subprocess.run(['true'])", DONE)
    agent.run("go")
    assert "--yolo" in results(model)[0]


def test_a_program_has_the_cells_walls_and_none_of_its_links_to_the_host(make_box, tmp_path):
    (tmp_path / "secret").touch()
    box = make_box(allow_programs=True)
    listing = "for n in 0 1 2 3 4 5 6 7 8 9; do test -e /dev/fd/$n && echo $n; done"
    assert box.run(f"import os; os.system({listing!r})").stdout.split() == list("012")
    cell = box.run(f"os.system('cat {tmp_path}/secret')")
    assert f"--allow-read {tmp_path}/secret," in cell.notices[0]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_runs_a_cells_functions_without_asking(box, method):
    assert box.run(POOL.format(method)).value == [6, 9]


@pytest.mark.slow
def test_loky_managers_and_pools_after_a_rollback(box):
    loky = "import loky; loky.get_reusable_executor(2).submit(lambda: 6 * 7).result()"
    for code, value in ((POOL.format("forkserver"), [6, 9]), (loky, 42)):
        assert box.run(code).value == value
        assert box.run("import os; os._exit(1)").killed
        assert box.run(code).value == value
    assert box.run("multiprocessing.Manager().dict(a=1)['a']").value == 1


def test_a_command_has_terminals_sockets_and_pools_of_its_own(scripted, workspace):
    (workspace / "check.py").write_text(
        "import multiprocessing, os, pty, socket\n"
        "with socket.create_server(('127.0.0.1', 0)) as s:\n"
        "    socket.create_connection(s.getsockname())\n"
        "with multiprocessing.get_context('fork').Pool(1) as pool: assert pool.apply(abs, [-1])\n"
        "assert open('/proc/self/status').read()\n"
        "assert pty.spawn(['sh', '-c', 'test -t 0 && stty rows 5 </dev/tty']) == 0"
    )
    agent, model = scripted("shell('python check.py')", DONE, yolo=True)
    agent.run("go")
    assert results(model) == ["[exit_code: 0]"]


@pytest.mark.slow
def test_many_commands_at_once_wait_their_turn(scripted):
    code = (
        "from concurrent.futures import ThreadPoolExecutor\n"
        "{r['exit_code'] for r in ThreadPoolExecutor(64).map(shell, ['sleep 0.1'] * 64)}"
    )
    agent, model = scripted(code, DONE, yolo=True)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (240 + len(os.listdir("/proc/self/fd")), limits[1]))
    try:
        agent.run("go")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert results(model) == ["{0}"]


def test_a_job_serves_a_page_outlasts_a_killed_cell_and_its_exit_is_a_delta(scripted, workspace):
    (workspace / "page").write_text("hello")
    fetch = "urllib.request.urlopen('http://localhost:8000/page').read().decode()"
    agent, model = scripted(
        "import os, time, urllib.request; job = start('python -m http.server 8000')\n"
        f"while 'Serving' not in job.output(): time.sleep(0.02)\n{fetch}",
        "os._exit(1)",
        f"{fetch}, job.wait(0.01)['running']",
        "'GET /page' in job.stop()['stderr'], start('echo a; exit 3').wait()['stdout']",
        DONE,
        yolo=True,
    )
    agent.run("go")
    assert [results(model)[n] for n in (0, 2, 3)] == ["hello", '("hello", True)', '(True, "a\\n")']
    assert agent.session["workspace"]["jobs"] == {
        "1": {"command": "python -m http.server 8000", "status": "stopped"},
        "2": {"command": "echo a; exit 3", "status": "exited", "exit_code": 3},
    }


def test_a_job_ends_with_the_session_and_is_reported_lost(scripted):
    agent, _ = scripted("job = start('sleep 300.3')", DONE, yolo=True, session_id="s")
    agent.run("go")
    eventually(lambda: is_running("^sleep 300.3"))
    agent.close()
    assert not is_running("^sleep 300.3")
    agent, model = scripted("job.wait()", "start('true')", DONE, yolo=True, session_id="s")
    agent.run("again")
    assert (
        "these jobs are lost, and no longer run: sleep 300.3" in model.prompts[0].messages[-1].text
    )
    assert "job 1 is gone" in results(model)[-2]
    assert results(model)[-1] == "<job 2>"
    assert agent.session["workspace"]["jobs"]["1"]["status"] == "lost"


@pytest.mark.slow
def test_jobs_share_the_sessions_memory(scripted):
    hog = "python -c 'import time; x = b\"x\" * (110 << 20); time.sleep(1)'"
    agent, model = scripted(
        f"start({hog!r}).wait()['exit_code']",
        f"mine = b'x' * (80 << 20); start({hog!r}).wait()['stopped']",
        "len(mine) >> 20",
        DONE,
        yolo=True,
        memory_mb=160,
    )
    agent.run("go")
    assert results(model) == ["0", "memory", "80"]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["{}", "({} &); sleep 20"], ids=["grandchild", "orphan"])
def test_memory_counts_what_a_thread_started(any_kernel, make_box, command):
    hog = "python -c 'import time; x = b\"x\" * (200 << 20); time.sleep(20)'; true"
    code = f"""
import os, threading
thread = threading.Thread(target=os.system, args=[{command.format(hog)!r}])
thread.start(); thread.join()
"""
    assert make_box(memory_mb=160, allow_programs=True).run(code).status == "memory"


ONE_LOOK = """
import re, subprocess
from addenda.sandbox._protocol import Resources
from addenda.sandbox._walls._tree import Limits
def reads(): return int(re.search(r"syscr: (\\d+)", open("/proc/self/io").read())[1])
limits = Limits(Resources(99, 0, 1, 1), has_shared_memory=False)
with subprocess.Popen("cat", stdin=subprocess.PIPE):
    before = reads()
    breach, _ = limits.look((), forks_are_seen=True)
    print(breach.cause, reads() - before)
"""


def test_a_look_at_the_limits_does_not_read_the_machines_other_processes(closing):
    if not all(map(os.path.exists, ["/proc/self/io", "/proc/thread-self/children"])):
        pytest.skip("needs a kernel that counts reads and lists children")
    strangers = [closing(subprocess.Popen("cat", stdin=subprocess.PIPE)) for _ in range(30)]
    cause, reads = subprocess.check_output([sys.executable, "-c", ONE_LOOK], text=True).split()
    assert cause == "processes"
    assert int(reads) < len(strangers)


def test_a_variable_may_be_called_start(scripted):
    agent, model = scripted("start = 1", DONE)
    agent.run("go")
    assert results(model) == ["[no output]"]


@pytest.mark.slow
def test_a_refusal_names_the_grant(scripted, tmp_path, home):
    (tmp_path / "a b").touch()
    agent, model = scripted(
        f"open('{tmp_path}/a b')",
        "read('../a b')",
        f"shell('mkdir {tmp_path}/new') and None",
        "shell('cat \"../a b\" | head') and None",
        "start('cat \"../a b\"').wait()",
        f"open('{home}/sessions')",
        "import os; os.execv('/dev/null', ['x'])",
        DONE,
        yolo=True,
    )
    agent.run("go")
    opened, read, made, piped, job, *others = results(model)
    for refused in (opened, read, piped, job):
        assert f"--allow-read '{tmp_path}/a b', or writing with --allow-write" in refused
    assert made.endswith(f"--allow-write {tmp_path}]")
    assert "--allow" not in "".join(others)


@pytest.mark.parametrize(
    "name", ["site-packages/openpyxl", "bin/tool", "app/main.py", "user/.bashrc", "user/.zshrc"]
)
def test_writing_what_the_host_runs_is_never_suggested(make_box, tmp_path, monkeypatch, name):
    for folder in ("site-packages", "bin", "app/out", "user"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("app/main.py", "user/.bashrc"):
        (tmp_path / file).touch()
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.syspath_prepend(tmp_path / "app")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin", prepend=":")
    monkeypatch.setenv("HOME", f"{tmp_path}/user")
    box = make_box()
    cell = box.run(f"open('{tmp_path}/{name}', 'w')")
    assert "the sandbox refused" in cell.render()
    assert "--allow-write" not in cell.render()
    assert not [grant for grant in grants_lacked(cell) if grant.kind == "write"]
    data = box.run(f"open('{tmp_path}/app/out/a.csv', 'w')")
    assert f"--allow-write {tmp_path}/app/out" in data.render()


def test_pips_refusal_offers_no_grant_for_addendas_own_packages(box):
    for folder in (sysconfig.get_path("purelib"), os.path.dirname(addenda.__file__), sys.prefix):
        said = f"ERROR: Could not install packages: [Errno 13] Permission denied: '{folder}/new'"
        cell = box.run(f"print({said!r})")
        assert not grants_lacked(cell)
        assert "install packages in the workspace" in cell.notices[0]


def test_python_means_the_cells_own_even_outside_a_virtual_environment(scripted):
    base = os.path.realpath(sys.executable)
    agent, _ = scripted(yolo=True, python=base)
    command = "python -c 'import os, sys; print(os.path.realpath(sys.executable))'"
    assert asyncio.run(agent.call_tool("shell", {"command": command}))["stdout"] == f"{base}\n"


@pytest.mark.slow
def test_bytecode_is_cached_for_a_package_that_came_without(make_box, tmp_path, home):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    module = next(tmp_path.glob("env/lib/*/site-packages")) / "loud.py"
    module.write_text("value = 1 is 1")  # which warns only while it is being compiled
    python = tmp_path / "env"
    assert "SyntaxWarning" in make_box(python=python).run("import loud").stderr
    (cached,) = eventually(lambda: list(home.rglob("loud.*.pyc")))
    box = make_box(python=python)
    assert box.run("import loud; loud.value").render() == "True"
    assert "PermissionError" in box.run(f"open({str(cached)!r}, 'w')").error
    module.write_text("value = 2 or 2")
    assert make_box(python=python).run("import loud; loud.value").value == 2
