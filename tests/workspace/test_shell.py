import asyncio
import socket
import subprocess

import pytest

from addenda import events, lab
from addenda.models import ScriptedModel
from tests.support import DONE, is_running, results


@pytest.fixture
def shell(make_agent):
    def run(command, timeout=None, **options):
        agent = make_agent(ScriptedModel([]), yolo=True, **options)
        return asyncio.run(agent.call_tool("shell", {"command": command, "timeout": timeout}))

    return run


def git(workspace, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=workspace, text=True)


def test_a_bug_is_found_fixed_tested_and_committed_all_confined(scripted, workspace):
    (workspace / "shop.py").write_text("def total(prices):\n    return sum(prices[1:])\n")
    (workspace / "test_shop.py").write_text(
        "import shop\ndef test(): assert shop.total([1, 2]) == 3\ntest()\n"
    )
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        git(workspace, *command)
    agent, model = scripted(
        "shell('python test_shop.py')['exit_code']",
        "(hit,) = grep(r'sum\\(')['matches']; hit",
        "edit(hit['path'], 'prices[1:]', 'prices')",
        "shell('PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 pytest -q && git commit -qam Fix')",
        DONE,
        yolo=True,
    )
    agent.run("fix the tests")
    red, hit, _, green = results(model)
    assert (red, eval(hit)["line"]) == ("1", 2)
    assert "1 passed" in green
    assert "[stderr]" not in green
    assert green.endswith("[exit_code: 0]")
    assert git(workspace, "log", "-1", "--format=%s") == "Fix\n"
    assert (agent.session["access"]["isolation"], agent.warnings) == ("kernel", [])


@pytest.mark.slow
def test_a_timeout_ends_every_process_and_keeps_the_output(shell):
    ran = shell("sleep 300.1 & setsid sleep 300.1 & sleep 0.1; jobs -pr | wc -l; wait", timeout=1)
    assert (ran["exit_code"], ran["stopped"], ran["stdout"]) == (None, "timeout", "2\n")
    assert not is_running("^sleep 300.1")


@pytest.mark.slow
def test_a_child_left_in_the_background_holds_nothing_up(shell):
    ran = shell("sleep 300.2 & sleep 0.1; jobs -pr | wc -l; echo oh > /dev/stderr; exit 3")
    assert (ran["exit_code"], ran["stdout"], ran["stderr"]) == (3, "1\n", "oh\n")
    assert not is_running("^sleep 300.2")


def test_yolo_removes_no_wall(shell, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("s")
    monkeypatch.setenv("MY_API_KEY", "hunter2")
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        for command in (
            f"cat {tmp_path}/secret",
            f"touch {tmp_path}/new",
            "chmod 777 ../secret",
            connect,
        ):
            assert shell(command)["exit_code"] != 0
        assert shell(connect, allow_net=True)["exit_code"] == 0
    assert "hunter2" not in shell("env")["stdout"]


def test_a_command_is_held_to_the_limits(shell):
    assert (
        shell("for n in $(seq 40); do sleep 30 & done; wait", max_processes=9)["stopped"]
        == "processes"
    )
    hog = "python -c 'import time; x = b\"x\" * (200 << 20); time.sleep(30)'"
    assert shell(hog, memory_mb=100)["stopped"] == "memory"


@pytest.mark.slow
def test_an_explicit_timeout_may_outlast_the_cells(scripted):
    agent, model = scripted(
        "shell('sleep 1', timeout=9)['exit_code']", DONE, timeout=0.6, yolo=True
    )
    agent.run("go")
    assert results(model) == ["0"]


def test_without_kernel_walls_the_shell_needs_a_flag_of_its_own(shell):
    with pytest.raises(PermissionError, match="--unconfined-shell"):
        shell("true", isolation="language")
    assert shell("true", isolation="language", unconfined_shell=True)["exit_code"] == 0


def test_with_no_walls_a_new_git_hook_is_reported(scripted, workspace):
    git(workspace, "init", "-q")
    agent, _ = scripted("open('.git/hooks/pre-commit', 'w')", DONE, isolation="none")
    agent.run("go")
    (warned,) = (e for e in lab.load(agent.session_id).events if isinstance(e, events.Warned))
    assert warned.text.startswith(".git/hooks/pre-commit changed")


@pytest.mark.slow
def test_a_command_late_in_a_cell_still_keeps_its_output(scripted, clock):
    def dawdle():
        clock.advance(598)
        clock.stop()

    code = "dawdle(); ran = shell('echo partial; sleep 20'); ran['stdout'], ran['stopped']"
    agent, model = scripted(code, DONE, timeout=600, yolo=True, tools=[dawdle])
    agent.run("go")
    assert results(model) == ['("partial\\n", "timeout")']


@pytest.mark.parametrize(
    "command",
    ["nohup sleep 30 > log 2>&1 &", "sleep 30 & disown", "(setsid sleep 30 >&- 2>&- &); true"],
)
def test_work_that_was_killed_is_named(shell, command):
    ran = shell(command)
    assert (ran["exit_code"], ran["killed"]) == (0, ["sleep"])
    assert "start(" in ran["hint"]


def test_work_that_ends_with_its_command_is_a_plain_success(shell):
    slow_to_stop = "(trap 'sleep 0.1; exit' TERM; while :; do sleep 0.01; done) >&- 2>&- &"
    ran = shell(f"{slow_to_stop} sleep 0.1; kill $!; echo late > >(sleep 0.1; cat)")
    assert ran == {"exit_code": 0, "stdout": "late\n", "stderr": ""}


@pytest.mark.slow
def test_the_model_hears_of_killed_work_whatever_it_does_with_the_result(scripted):
    cells = "shell('sleep 30 &')\nprint('up')", "start('sleep 30 &').wait()['exit_code']"
    agent, model = scripted(*cells, DONE, yolo=True)
    agent.run("go")
    assert "killed what it left running: ['sleep']" in results(model)[0]
    assert agent.session["workspace"]["jobs"]["1"]["killed"] == ["sleep"]


@pytest.mark.slow
def test_the_model_hears_that_a_result_is_partial_whatever_it_takes_of_it(scripted, workspace):
    (workspace / "log").write_text("error\n" * 2500)
    (workspace / "old.csv").write_bytes("name\nRenée\n".encode("cp1252"))
    cells = {
        "len(grep('error')['matches'])": "[grep stopped at its limit",
        "len(shell('seq 900000')['stdout'].split())": "[shell left out ",
        "len(read('old.csv')['text'])": "[read warns: ",
    }
    agent, model = scripted(*cells, "len(find(limit=1)['paths'])", DONE, yolo=True)
    agent.run("go")
    *partial, as_asked = results(model)
    for result, notice in zip(partial, cells.values(), strict=True):
        assert notice in result
    assert as_asked == "1"
