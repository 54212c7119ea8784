"""What the first release stored, in the folder `1`. It is never to be regenerated."""

import asyncio
import json
import shutil
import sys
import venv
from pathlib import Path

import pytest

from addenda import lab
from addenda.supervision import supervise
from tests.support import DONE, addenda, results


@pytest.fixture(autouse=True)
def stored(home):
    shutil.copytree(Path(__file__).with_name("1"), home, dirs_exist_ok=True)


def test_a_session_goes_on_past_its_handoff_with_its_inbox_and_its_variables(scripted):
    assert lab.verify(lab.load("first")).ok
    agent, model = scripted(
        "session['memory'], session['notes'], history('t1/i1')[0]['code'][:13]",
        "double(sum(rows))",
        DONE,
        session_id="first",
    )
    agent.run("go on")
    *_, known, computed = results(model)
    notes = {"editor": "line 40", "till": "it is closed"}
    assert eval(known.partition("\n")[0]) == ({"kept": [1, 2.0]}, notes, "rows = [1, 2]")
    if sys.version_info[:2] == (3, 11):
        assert computed == "6"
    else:  # code objects are for one Python
        assert "saved by Python 3.11" in str(model.prompts[0].messages)


def test_a_fork_is_whole():
    assert lab.verify(lab.load("forked")).ok
    assert lab.load("forked").state()["symbols"] == {"rows": "list", "double": "def(n)"}


def test_the_copy_of_the_workspace_replays_in_a_fork_too():
    for session in ("first", lab.load("first").fork("t1/i2")):
        first, *_ = lab.replay(lab.load(session))
        assert (first.replayed, first.same) == ("pens: 3", True)


@pytest.mark.parametrize("wire", ["chat", "messages", "responses"])
def test_each_wire_still_gives_the_bytes_that_were_sent(wire):
    history = lab.load(wire)
    assert lab.verify(history) == lab.Verdict(2)
    assert b"1 + 1" in history.request("t1/i2")  # which checks them against the stored hash


def test_a_recorded_log_is_audited(home):
    report = lab.audit(home / "requests.jsonl")
    assert (report.requests, report.compared, report.findings) == (2, 1, ())


def test_a_batch_runs_nothing_again(home):
    tasks = [lab.Task("sum", "Add 1 and 1.", expect="2")]
    (result,) = lab.run_batch(tasks, pytest.fail, home / "batch").results
    assert (result.outcome, result.answer) == ("passed", "2")


def test_a_supervised_run_is_resumed(home, workspace):
    run = home / "supervised/run/run.jsonl"
    run.write_text(run.read_text().replace("/tmp/shop", str(workspace.resolve())))
    (workspace / "replies.json").write_text(json.dumps(["GOAL_STATUS: completed"]))
    outcome = asyncio.run(supervise(resume="run", cwd=workspace))
    assert (outcome.status, outcome.steps) == ("completed", 3)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="3.11 saved the variables")
def test_its_variables_outlast_an_undo_and_a_redo(scripted):
    agent, _ = scripted(session_id="second", workspace=None)
    agent.undo()
    agent.redo()
    assert agent.get("rows") == [1, 2]


def test_its_sessions_go_on_in_the_python_that_they_had(workspace, tmp_path):
    """A new session would use the workspace's environment."""
    venv.create(workspace / ".venv")
    (script := tmp_path / "script.json").write_text('[{"text": "ok"}]')
    ran = addenda(
        "run", "go", "--resume", "first", "--cwd", workspace, "--model", f"script:{script}"
    )
    assert ran.returncode == 0, ran.stderr
    assert lab.load("first").state()["env"]["interpreter"] == sys.executable
