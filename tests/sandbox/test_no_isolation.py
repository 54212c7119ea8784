"""`isolation="none"`: the same worker, rollback and limits, with no walls, and only when asked."""

import pytest

from addenda import lab
from addenda.errors import ConfigError
from addenda.sandbox._walls import _landlock
from tests.support import DONE, in_process, results


@pytest.fixture
def unconfined(make_box):
    return lambda **options: make_box(isolation="none", **options)


@pytest.fixture
def no_landlock(monkeypatch):
    monkeypatch.setattr(_landlock, "abi", lambda: 0)


def test_a_cell_reaches_what_the_walls_would_keep_from_it(unconfined, box, tmp_path, server):
    (outside := tmp_path / "outside.txt").write_text("outside")
    cells = [
        f"open({str(outside)!r}).read()",
        f"import socket; socket.create_connection({server.server_address!r}).close()",
        "import subprocess; subprocess.run(['true']).returncode",
    ]
    free = unconfined()
    assert [free.run(code).error for code in cells] == [None] * 3
    assert [box.run(code).error is None for code in cells] == [False] * 3
    assert "nothing is confined" in free.session["access"]["files"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "status", "options"),
    [
        ("import os; os._exit(1)", "crashed", {}),
        ("sum(range(10**12))", "timeout", {"timeout": 0.3}),
    ],
)
def test_a_killed_cell_rolls_back(unconfined, code, status, options):
    box = unconfined(**options)
    box.run("rows = [1]")
    assert box.run(f"rows.append(2)\n{code}").status == status
    assert box.run("rows").value == [1]


def test_memory_is_limited(unconfined):
    box = unconfined(memory_mb=128)
    assert box.run("kept = [b'x' * 10**7 for _ in range(100)]").status == "memory"
    assert box.run("6 * 7").value == 42


def test_it_gives_real_python_on_a_system_without_landlock(no_landlock, unconfined, make_box):
    code = "import pandas; int(pandas.Series([1, 2]).sum())"
    assert unconfined().run(code).value == 3
    assert make_box(isolation="language").run(code).error


def test_an_agent_works_resumes_and_replays(scripted, workspace):
    agent, model = scripted(
        "rows = [1]; write('a.txt', 'x'); shell('cat a.txt')['stdout']",
        DONE,
        isolation="none",
        yolo=True,
    )
    agent.run("go")
    assert results(model) == ["x"]
    assert "nothing is confined" in agent.warnings[0]
    agent.close()
    assert [cell.same for cell in lab.replay(lab.load("last"), isolation="none")] == [True]
    resumed, model = scripted("rows", DONE, session_id=agent.session_id)
    resumed.run("go on")
    assert results(model)[-1] == "[1]"
    assert resumed.session["access"]["isolation"] == "kernel"  # a journal does not choose it


def test_a_promise_that_needs_walls_is_refused(make_agent):
    for option in ("read_only", "approve_writes"):
        with pytest.raises(ConfigError, match="nothing keeps a cell from writing"):
            make_agent("chat:m", isolation="none", **{option: True})


@pytest.mark.slow
def test_the_command_line_and_doctor_say_so(workspace):
    (script := workspace / "replies.json").write_text('[{"text": "done"}]')
    ran = in_process("run", "go", "--cwd", workspace, "--model", f"script:{script}", "--quiet",
                     "--isolation", "none")  # fmt: skip
    assert "nothing is confined" in ran.stderr
    assert "nothing is confined" in in_process("doctor", "--isolation", "none").stdout


def test_not_even_a_trusted_workspace_can_choose_it(workspace):
    (workspace / ".addenda").mkdir()
    (workspace / ".addenda/config.toml").write_text('isolation = "none"')
    assert in_process("trust", "--cwd", workspace).stdout.startswith("trusted: ")
    ran = in_process("run", "go", "--cwd", workspace, "--model", "chat:m")
    assert ran.returncode
    assert 'may not set isolation = "none"' in ran.stderr
