"""Each step's files, and putting a session back as it stood at a step."""

import asyncio
import os
import shutil
import subprocess
import sys
import threading

import pytest

from addenda import Defer, events, lab, tool
from addenda.errors import ConfigError
from addenda.loop import Decision
from tests.loop.trees import fill, snapshot
from tests.models.helpers import stored
from tests.models.strict import Say
from tests.pictures import showing
from tests.support import (
    DONE,
    addenda,
    body,
    eventually,
    exact,
    in_process,
    results,
    run_prompt,
    section,
)

WRECK = (
    "rm -r src; echo x > src; chmod 600 run.sh; rmdir empty; ln -sfn /etc link; "
    "mkdir -p new/deep; head -c 99 /dev/urandom > new/deep/noise; mv data.bin moved.bin; "
    "rm notes; mkdir notes; touch notes/$'\\xff'; chmod 500 new"
)


@pytest.fixture
def project(workspace):
    fill(workspace, {"src/a.py": "a = 1\n", "src/lib/b.py": "", "run.sh": "true\n", "notes": "n\n"})
    (workspace / "data.bin").write_bytes(bytes(range(256)))
    (workspace / "run.sh").chmod(0o755)
    (workspace / "empty").mkdir(0o750)
    (workspace / "link").symlink_to("src/a.py")
    return workspace


@pytest.mark.slow
def test_all_of_a_turn_is_taken_back_and_then_done_again(scripted, project):
    second = "rows.append(2); late = 1; session['memory']['k'] = 2; shell('bash wreck')"
    (project / "wreck").write_text(WRECK)
    look = "rows, 'late' in globals(), session['memory']"
    agent, model = scripted(
        "rows = [1]; session['memory']['k'] = 1", DONE, second, DONE, look, DONE, yolo=True
    )
    agent.run("first")
    before, state = snapshot(project), agent.session
    turn = agent.run("second")
    after, kinds = snapshot(project), {change.path: change.kind for change in turn.files}
    assert [kinds[path] for path in ("src/lib/b.py", "run.sh", "new/deep")] == [
        "removed",
        "changed",
        "added",
    ]

    undone = agent.undo()
    assert (undone.step, undone.message, undone.conflicts, undone.remains) == (
        "t2",
        "second",
        (),
        (),
    )
    assert (snapshot(project), exact(agent.session)) == (before, exact(state))
    agent.redo()
    assert (snapshot(project), agent.get("rows")) == (after, [1, 2])
    agent.undo()
    assert agent.run("third").number == 3
    assert results(model)[-1] == '([1], False, {"k": 1})'
    assert model.prompts[4].messages[:-1] == model.prompts[2].messages[:-1]
    assert [message["content"] for message in agent.messages] == ["first", "done", "third", "done"]
    assert all(cell.same for cell in lab.replay(lab.load(agent.journal_path)))
    with pytest.raises(ConfigError, match="nothing to redo"):
        agent.redo()


def test_undo_goes_further_back_or_to_any_step_and_survives_a_resume(scripted, workspace):
    cells = [f"n = {n}; write('n', '{n}')" for n in range(4)]
    agent, _ = scripted(*cells[:3], DONE, cells[3], DONE, session_id="s")
    agent.run("one")
    agent.run("two")
    agent.close()

    def now(agent):
        return (workspace / "n").read_text(), agent.get("n")

    later, _ = scripted(session_id="s")
    assert later.undo("t1/i3").message is None
    assert now(later) == ("1", 1)
    later.undo("t2/i2")  # on the branch that was left
    assert now(later) == ("3", 3)
    later.undo()
    later.close()
    last, _ = scripted(DONE, session_id="s")
    assert now(last) == ("2", 2)
    last.undo()
    assert (snapshot(workspace), last.session["symbols"], last.messages) == ({}, {}, [])
    for step, why in ((None, "nothing to undo"), ("t9", "no turn, step or undo named t9")):
        with pytest.raises(ConfigError, match=why):
            last.undo(step)
    assert last.run("anew").answer == "done"


def test_an_edit_made_during_a_cell_is_not_told_as_older_than_it(scripted, workspace):
    def user_edits():
        (workspace / "notes").write_text("mine")

    agent, _ = scripted("user_edits()", "1", DONE, tools=[user_edits])
    agent.run("go")
    assert agent.session["workspace"]["user_edits"] == {"notes": "added before t1/i2"}


def test_the_users_edits_are_told_and_kept(scripted, project):
    def meanwhile(_):
        (project / "notes").write_text("mine\n")
        return {"code": "for name in 'notes', 'run.sh', 'src/a.py': open(name, 'a').write('agent')"}

    agent, model = scripted("1", meanwhile, DONE, DONE)
    agent.run("edit")
    assert '"notes": "changed before t1/i2"' in section(model.prompts[-1].messages[-1])
    fill(project, {"run.sh": "mine too", "own": "new"})
    undone = agent.undo()
    texts = [(project / name).read_text() for name in ("notes", "run.sh", "src/a.py", "own")]
    assert (texts, undone.conflicts) == (["mine\n", "mine too", "a = 1\n", "new"], ("run.sh",))
    agent.redo()
    assert agent.undo(force=True).conflicts == ()
    assert (project / "run.sh").read_text() == "true\n"
    agent.run("go on")
    assert set(agent.session["workspace"]["user_edits"]) == {"notes", "run.sh", "own"}


def test_it_says_what_cannot_come_back_and_stops_the_jobs_of_the_turn(scripted):
    @tool(tag="write")
    def send() -> None: ...

    first, second = "lazy = (n for n in [1]); start('sleep 61')", "send(); start('sleep 62')"
    agent, model = scripted(first, DONE, second, DONE, DONE, tools=[send], yolo=True)
    agent.run("first")
    agent.run("second")
    assert agent.undo().remains == (
        "calls of send",
        "earlier jobs, which still run: sleep 61",
        "these variables are lost: lazy",
    )
    agent.run("go on")
    assert "calls of send" in body(model.prompts[-1].messages[-2])
    assert [job["status"] for job in agent.session["workspace"]["jobs"].values()] == [
        "running",
        "stopped",
    ]


def test_a_jobs_files_are_the_agents_within_a_turn(scripted, workspace):
    def once_it_has_written(_):
        (workspace / "go").write_text("")
        eventually((workspace / "out").exists)
        return {"code": "job.wait()"}

    job = "job = start('until test -e go; do sleep 0.01; done; echo 1 > out')"
    agent, _ = scripted(job, once_it_has_written, DONE, yolo=True)
    assert "out" in [change.path for change in agent.run("build").files]
    agent.undo()
    assert not (workspace / "out").exists()


def test_no_link_is_followed_out(scripted, workspace, tmp_path, home):
    fill(tmp_path, {"outside/a.txt": "not the agent's"})
    fill(workspace, {"docs/a.txt": "a", "docs/b.txt": "b"})
    agent, _ = scripted("import os; os.remove('docs/b.txt')", DONE)
    agent.run("go")
    shutil.rmtree(workspace / "docs")
    (workspace / "docs").symlink_to(tmp_path / "outside")
    assert "docs/b.txt" in agent.undo(force=True).remains[0]
    assert os.listdir(tmp_path / "outside") == ["a.txt"]
    assert not any(b"not the agent's" in path.read_bytes() for path in (home / "blobs.1").iterdir())


CRASH = """
import os, sys
from addenda import Agent
from addenda.models import ScriptedModel
from addenda.workspace import _restoring

def half(root, steps, carry_out=_restoring.carry_out):
    carry_out(root, steps[: int(len(steps) * float(sys.argv[2]))])
    os._exit(9)

_restoring.carry_out = half
Agent(ScriptedModel([]), session_id="s", workspace=sys.argv[1]).undo()
"""


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_an_undo_that_a_crash_cut_short_is_finished(scripted, workspace, share):
    fill(
        workspace, {"src/a.py": "a", "src/b.py": "b", "notes": "n", "wreck": WRECK, "data.bin": ""}
    )
    before = snapshot(workspace)
    with scripted("n = 1", DONE, "n = 2; shell('bash wreck')", DONE, session_id="s", yolo=True)[
        0
    ] as agent:
        agent.run("one")
        agent.run("two")
    assert subprocess.run([sys.executable, "-c", CRASH, workspace, str(share)]).returncode == 9
    later, model = scripted("n", DONE, session_id="s")
    later.run("three")
    assert (snapshot(workspace), results(model)[-1]) == (before, "1")
    assert "user_edits" not in later.session["workspace"]


@pytest.mark.parametrize("action", ["compact", "hand off"])
def test_it_reaches_back_past_a_compaction_or_a_handoff(scripted, workspace, action):
    decisions = iter([*["continue"] * 3, action])
    replies = f"n = 1; {showing(1)}", DONE, "n = 2; write('f', '')", {"text": "A gist."}, DONE
    options = {"vision": True, "session_id": "s"}
    agent, first = scripted(
        *replies, policy=lambda _: Decision(next(decisions, "continue"), ""), **options
    )
    agent.run("one")
    agent.run("two")
    agent.close()
    with scripted(**options)[0] as later:
        later.undo()
    last, model = scripted("n", DONE, **options)
    last.run("three")
    then, now = first.prompts[2], model.prompts[0]
    assert (now.system, now.messages[:-1]) == (then.system, then.messages[:-1])
    assert now.messages[2].images[0].data == then.messages[2].images[0].data
    assert (results(model)[-1], snapshot(workspace)) == ("1", {})


def test_an_undo_that_has_begun_ends_though_its_event_loop_closes(scripted, workspace):
    agent, _ = scripted("write('f', '')", DONE)
    agent.run("go")
    began, cancelled = threading.Event(), threading.Event()

    def pause(event):
        if isinstance(event, events.Undone):
            began.set()
            cancelled.wait(10)

    async def start_and_leave():
        undoing = asyncio.ensure_future(agent.aundo())
        await asyncio.to_thread(began.wait, 10)
        threading.Timer(0.2, cancelled.set).start()
        return undoing

    agent.subscribe(pause)
    assert asyncio.run(start_and_leave()).cancelled()
    assert snapshot(workspace) == {}


@pytest.mark.slow
def test_the_next_request_is_served_from_the_cache_and_money_stays_spent(strict, make_agent):
    step = [Say(cells=("1",), thinking="hm")] * 15
    strict.responses = [*step[:1], Say("one"), *step, Say("two"), Say("three")]
    agent = make_agent(strict.spec, base_url=strict.url)
    agent.run("first")
    agent.run("second")
    spent = agent.usage
    agent.undo()
    assert agent.usage == spent
    agent.run("third")
    assert strict.counts[-1][1] >= strict.counts[1][0]
    assert stored(agent, events.ReplyReceived)[-1].miss is None


def test_a_waiting_call_and_a_finished_goal_are_undone_too(scripted):
    agent, _ = scripted("update_goal('complete'); shell('true')", approve=lambda _: Defer())
    agent.set_goal("ship")
    waiting = agent.run("go").pending
    agent.undo()
    assert (agent.pending, agent.goal.status) == ((), "active")
    agent.redo()
    assert (agent.pending, agent.goal.status) == (waiting, "complete")


def test_a_fork_has_its_steps_variables_and_files(scripted, workspace, tmp_path):
    fill(workspace, {"kept": "k", ".env": "A=1"})
    agent, _ = scripted(*(f"n = {n}; write('n', '{n}')" for n in range(3)), DONE, session_id="s")
    agent.run("count")
    agent.close()
    assert "is not empty" in in_process("fork", "s", "t1/i3", "--files", workspace).stderr
    forked = in_process("fork", "s", "t1/i3", "--files", copy := tmp_path / "copy").stdout.strip()
    assert {name: state[1] for name, state in snapshot(copy).items()} == {"kept": b"k", "n": b"1"}
    fork, model = scripted("n", DONE, session_id=forked, workspace=copy)
    fork.run("go on")
    assert results(model)[-1] == "1"
    assert "not rewound" not in model.prompts[0].messages[-1].text
    assert "no record of this workspace was kept then" in fork.undo("t1/i2").remains[0]
    assert fork.get("n") == 0


@pytest.mark.slow
def test_the_commands_show_and_undo_the_files(scripted, workspace):
    fill(workspace, {"a.py": "x = 1\n"})
    with scripted("edit('a.py', '1', '\x1b[2J'); session['memory']['k'] = 1", DONE)[0] as agent:
        agent.run("edit")
    diff = in_process("diff", "last", "t1", "end", "--files").stdout
    assert diff.endswith("@@ -1 +1 @@\n-x = 1\n+x = \\x1b[2J\n")
    assert "give it as --cwd" in addenda("undo", "last").stderr
    assert (
        addenda("undo", "last", cwd=workspace).stdout == "back to before t1\nfiles: changed a.py\n"
    )
    assert (workspace / "a.py").read_text() == "x = 1\n"
    assert "t1/i1 was later undone" in in_process("show", "last").stdout
    history = lab.load("last")
    assert [edit.who for edit in lab.blame(history, "memory.k")] == ["cell", "undo"]
    assert history.state()["memory"] == run_prompt(history.prompt())["memory"] == {}


@pytest.mark.parametrize("isolation", ["kernel", "none"])
def test_contents_that_the_store_has_lost_are_read_again(scripted, workspace, home, isolation):
    fill(workspace, {"a": "1"})
    agent, _ = scripted("read('a')", DONE, "write('a', '2')", DONE, isolation=isolation)
    agent.run("one")
    for blob in (home / "blobs.1").iterdir():
        blob.unlink()
    agent.run("two")
    agent.undo()
    assert (workspace / "a").read_text() == "1"


@pytest.mark.parametrize("isolation", ["kernel", "none"])
def test_a_workspace_too_large_to_list_is_undone_if_writes_are_known(
    scripted, workspace, monkeypatch, isolation
):
    monkeypatch.setattr("addenda.workspace._scanning.MOST_PATHS", 5)
    fill(workspace, dict.fromkeys("abcdefgh", ""))
    agent, _ = scripted("print(1, file=open('a', 'w'))", DONE, isolation=isolation)
    agent.run("go")
    undone = agent.undo()
    if isolation == "kernel":
        assert ((workspace / "a").read_text(), undone.remains) == ("", ())
    else:
        assert "more than 5 files and folders" in agent.warnings[-1]
        assert "no record of this workspace" in undone.remains[-1]


def test_an_edit_made_while_a_question_was_open_is_not_overwritten(scripted, workspace):
    def slowly(_):
        fill(workspace, {"mine": "typed meanwhile"})
        return True

    agent, _ = scripted("write('before', ''); shell('touch after')", DONE, approve=slowly)
    agent.run("go")
    assert (agent.undo().conflicts, os.listdir(workspace)) == ((), ["mine"])


def test_a_cells_files_are_known_though_the_host_fails_or_the_folder_was_replaced(
    scripted, project
):
    async def failing(proceed, code):
        await proceed(code)
        raise ConfigError("no")

    agent, _ = scripted(
        "1", DONE, f"open({str(project / 'notes')!r}, 'w').write('bad')", isolation="none"
    )
    agent.run("one")
    shutil.copytree(project.rename(project.with_name("old")), project, symlinks=True)
    agent.advise("run_cell", "failing", failing)
    with pytest.raises(ConfigError):
        agent.run("two")
    assert agent.undo().conflicts == ("notes",)  # with no walls, nothing shows who wrote
    agent.redo()
    agent.undo(force=True)
    assert (project / "notes").read_text() == "n\n"


@pytest.mark.slow
def test_a_later_process_knows_what_else_was_written(scripted, workspace, tmp_path):
    @tool(tag="write")
    def send() -> None: ...

    (outside := tmp_path / "outside").mkdir()
    with scripted("1", DONE, session_id="s")[0] as agent:
        agent.run("one")
    options = {"tools": [send], "yolo": True, "allow_write": [outside], "keep_workspace": False}
    with scripted("spawn('send it')", "send()", DONE, DONE, session_id="s", **options)[0] as agent:
        agent.run("two")
    later, model = scripted(DONE, session_id="s")
    assert later.undo().remains == (
        "calls of send",
        f"whatever cells wrote in {outside}",
        "any files that cells changed (no record of this workspace was kept then)",
    )
    later.redo()
    later.run("three")
    assert "could not be taken back" not in str(model.prompts[0])
