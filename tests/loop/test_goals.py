import json

import pytest

from addenda.errors import ConfigError
from tests.support import DONE, addenda, results, run_prompt


def test_prose_is_progress_until_the_model_ends_the_goal(scripted):
    agent, model = scripted({"text": "working"}, "finish(1)", "update_goal('complete')", DONE)
    agent.set_goal("tidy up", budget=9)
    turn = agent.run("go")
    assert run_prompt(model.prompts[0])["goal"] == {
        "objective": "tidy up",
        "status": "active",
        "budget": 9,
    }
    assert (turn.answer, turn.steps, agent.session["goal"]["status"]) == ("done", 4, "complete")
    assert "still active" in results(model)[1]


def test_complete_counts_only_when_the_check_passes(scripted):
    complete = "update_goal('complete')"
    agent, model = scripted(complete, "write('ok', '')", complete, DONE)
    agent.set_goal("make ok", check="ls ok")
    agent.run("go")
    assert "No such file" in results(model)[0]
    assert [run_prompt(p)["goal"]["status"] for p in model.prompts] == ["active"] * 3 + ["complete"]


@pytest.mark.parametrize(
    ("cells", "status"),
    [
        (["update_goal('complete')", "import os; os.remove('ok')"], "blocked"),
        (["import os; update_goal('complete')\nos.remove('ok')"], "blocked"),
        (["update_goal('complete')", "write('other', '')"], "complete"),
    ],
)
def test_the_check_must_still_pass_after_later_code(scripted, cells, status):
    agent, _ = scripted("write('ok', '')", *cells, DONE)
    agent.set_goal("make ok", check="ls ok")
    agent.run("go")
    assert agent.goal.status == status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replies", "stop", "status", "steps"),
    [
        ([str(n) for n in range(200)], "out_of_budget", "out of budget", 120),
        ([{"text": "soon"}] * 9, "stalled", "blocked", 3),
        (["1 / 0"] * 20, "stalled", "blocked", 10),
        (["pass", {"text": "soon"}] * 20, "stalled", "blocked", 19),
    ],
    ids=range(4),
)
def test_a_goal_has_a_budget_and_stops_when_nothing_progresses(
    scripted, replies, stop, status, steps
):
    agent, _ = scripted(*replies)
    agent.set_goal("go far", budget=120)
    turn = agent.run("go")
    assert (turn.stop_reason, agent.goal.status, turn.steps) == (stop, status, steps)


def test_statuses_follow_the_table_and_survive_a_restart(scripted):
    with scripted(DONE, session_id="s")[0] as agent:
        assert agent.command("/goal win").startswith("active: win (")
        assert agent.command("/goal pause") == "paused: win"
        assert agent.run("go").steps == 1
    agent, _ = scripted(session_id="s")
    assert agent.command("/goal cancel") == "cancelled: win"
    with pytest.raises(ConfigError, match="cancelled cannot become active"):
        agent.command("/goal resume")


def test_notes_are_bounded_and_blank_removes(scripted):
    agent, model = scripted(DONE, DONE, DONE)
    with pytest.raises(ConfigError, match="4,000"):
        agent.set_note("app", "x" * 4001)
    for line in ("/note app line 40", "/help", "/note app"):
        agent.command(line)
        agent.run("go")
    stated = ['session["notes"] = {"app": "line 40"}' in p.messages[-1].text for p in model.prompts]
    assert stated == [True, True, False]


@pytest.mark.slow
def test_goals_on_the_command_line(tmp_path, workspace):
    (tmp_path / "goal.txt").write_text("Gewinnen, bitte schön\n", "utf-16")
    (tmp_path / "s.json").write_text(
        json.dumps([{"code": "update_goal('blocked', session['goal']['objective'])"}, DONE])
    )
    run = (
        "run",
        "-q",
        "--cwd",
        workspace,
        "--model",
        f"script:{tmp_path}/s.json",
        "--goal-file",
        tmp_path / "goal.txt",
    )
    blocked = addenda(*run)
    assert (blocked.returncode, blocked.stderr) == (
        1,
        "addenda: the goal is blocked: Gewinnen, bitte schön\n",
    )
    assert addenda(*run, "--goal", "both").returncode == 2
