import io
import json
import subprocess
import sys
import tarfile
import threading

import pytest

from addenda import events, lab
from addenda.errors import ConfigError, JournalError
from addenda.loop import Decision
from addenda.sandbox import Cell
from addenda.testing import assert_prefix_stable
from tests.loop.trees import recorded
from tests.support import DONE, eventually, in_process


@pytest.fixture
def shop(scripted):
    """A session with an error, a cut, a fold and a handoff."""
    state = {"cart": {"items": ["a long name for a pen", "ink"], "total": 1}}
    actions = iter(["continue"] * 5 + ["hand off"])
    agent, _ = scripted(
        "session['memory']['plan'] = ['look']",
        "ls(); 1 / 0",
        "print('z' * 99_999)",
        "fold('t1/i2', 'it failed')",
        DONE,
        {"text": "a gist"},
        "session['memory']['plan'].append('pay'); update_goal('complete')",
        DONE,
        context=state,
        session_id="s",
        policy=lambda _: Decision(next(actions, "continue"), "chosen"),
    )
    with agent:
        agent.run("first")
        state["cart"] = {"items": ["ink"], "total": float("inf")}
        agent.set_goal("pay")
        agent.run("second")
    return lab.load("s")


def test_steps_are_filtered_and_marked_across_a_handoff(shop):
    def places(**filters):
        return [str(step.place) for step in lab.steps(shop, **filters)]

    assert places(errors=True) == places(tool="ls") == ["t1/i2"]
    assert places(text="APPEND(") == ["t2/i1"]
    assert [str(step.place) for step in lab.steps(shop) if step.cut] == ["t1/i3"]
    assert [str(step.place) for step in lab.steps(shop) if not step.folded] == [
        "t0",
        "t2/i1",
        "t2/i2",
    ]
    shown = in_process("show", "s", "--errors").stdout
    assert ("ZeroDivisionError" in shown, "folded out of" in shown, "zzz" in shown) == (
        True,
        True,
        False,
    )
    assert [s["step"] for s in json.loads(in_process("show", "s", "t2", "--json").stdout)] == [
        "t2",
        "t2/i1",
        "t2/i2",
    ]
    assert json.loads(in_process("verify", "s", "--json").stdout)["requests"] == 7


@pytest.mark.parametrize(
    ("path", "edits"),
    [
        ("memory.plan", [("t1/i1", "cell", ["look"]), ("t2/i1", "cell", ["look", "pay"])]),
        (
            'session["cart"]["items"][1]',
            [("start", "application", "ink"), ("t2", "application", None)],
        ),
        ("goal.status", [("t2", "user", "active"), ("t2/i1", "cell", "complete")]),
    ],
)
def test_blame_says_when_and_who(shop, path, edits):
    assert [(edit.place, edit.who, edit.value) for edit in lab.blame(shop, path)] == edits


def test_blame_says_after_which_calls_the_application_changed_a_key(scripted):
    state = {"door": {"is_open": False}}
    tools = {"push": lambda: state["door"].update(is_open=True), "knock": lambda: None}
    agent, _ = scripted("knock()", "push()", DONE, DONE, context=state, tools=tools)
    agent.run("Let me in.")
    state["door"]["is_open"] = False
    agent.run("Thanks.")
    history = lab.load("last")
    assert [(e.place, e.calls, e.asked) for e in lab.blame(history, "door.is_open")] == [
        ("start", (), None),
        ("t1/i2", ("push()",), "Let me in."),
        ("t2", (), None),
    ]
    with pytest.raises(ConfigError, match=r'did you mean session\["door"\]\["is_open"\]'):
        lab.blame(history, "isopen")


@pytest.mark.parametrize("path", ['by_id["1004"]', "by_id['1004']", "by_id.1004"])
def test_blame_takes_a_quoted_key(path, scripted):
    scripted(DONE, context={"by_id": {"1004": "open"}})[0].run("go")
    assert [edit.value for edit in lab.blame(lab.load("last"), path)] == ["open"]


def test_reading_a_journal_loads_nothing_heavy_and_every_name_is_there():
    heavy = {"jinja2", "httpx"}
    code = f"import sys, addenda.frontends._commands.reading; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert [getattr(lab, name).__name__ for name in lab.__all__] == lab.__all__


@pytest.mark.slow
def test_a_history_loads_the_inspector_only_to_show_itself(shop):
    code = f"""
import sys
from addenda import lab
history = lab.load({str(shop.path)!r})
assert "jinja2" not in sys.modules
assert "addenda inspect" in history._repr_html_()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_blame_and_diff_on_the_command_line(shop, scripted):
    assert ".append('pay')" in in_process("blame", "s", "memory.plan[1]").stdout
    assert (
        json.loads(in_process("blame", "s", "cart.total", "--json").stdout)[-1]["value"]
        == 'float("inf")'
    )
    with pytest.raises(ConfigError, match="never existed"):
        lab.blame(shop, "cart.colour")
    scripted(DONE, session_id="other")[0].run("go")
    assert 'del session["cart"]' in in_process("diff", "s", "t1", "other:end").stdout


@pytest.mark.slow
def test_show_follows_a_running_session_to_its_end(scripted):
    watched = threading.Event()
    agent, _ = scripted(
        "wait(); print('late' + 'r')", DONE, tools={"wait": watched.wait}, session_id="s"
    )
    running = threading.Thread(target=lambda: (agent.run("go"), agent.close()))
    running.start()
    eventually(lambda: "tool_started" in agent.journal_path.read_text())
    with subprocess.Popen(
        [sys.executable, "-m", "addenda", "show", "s", "-f"], stdout=subprocess.PIPE
    ) as show:
        while b"wait()" not in show.stdout.readline():
            pass
        watched.set()
        assert b"later" in show.stdout.read()
    running.join()


@pytest.mark.slow
def test_replay_starts_from_the_workspace_as_it_was_and_touches_nothing(scripted, workspace):
    paid = []

    def pay(cents):
        paid.append(cents)
        return {"receipt": len(paid)}[("receipt", "gone")[cents < 0]]

    (workspace / "n").write_text("1")
    (workspace / "old").touch()
    agent, _ = scripted(
        f"import os, time; os.remove('old'); edit('n', '1', '12'); open('{workspace}/n').read()",
        "pay(5), pay(5), shell('cat n; ls')['stdout'], session['workspace']['root']",
        "pay(-1)",
        "session['memory']['at'] = time.time()",
        "finish(os.urandom(0) or 'ok')",
        tools=[pay],
        yolo=True,
    )
    agent.run("go")
    cells = list(lab.replay(lab.load("last")))
    assert [cell.same for cell in cells] == [True, True, True, False, True]
    assert cells[3].memory_delta.startswith('session["memory"]["at"] = ')
    assert (paid, (workspace / "n").read_text()) == ([5, 5, -1], "12")
    ran = in_process("replay", "last")
    assert (ran.returncode, ran.stdout.splitlines()[-1]) == (1, "4 of 5 cells gave the same result")


def test_replay_says_why_it_cannot(scripted, workspace, tmp_path):
    scripted("write('new', 'x')['created']", DONE, keep_workspace=False)[0].run("go")
    with pytest.raises(JournalError, match="new has changed since, and the session kept no copy"):
        list(lab.replay(lab.load("last")))
    (tmp_path / "pristine").mkdir()
    assert [
        cell.same for cell in lab.replay(lab.load("last"), workspace=tmp_path / "pristine")
    ] == [True]


def test_the_kept_workspace_has_no_ignored_or_env_file(scripted, workspace):
    for name, text in {
        ".gitignore": "token",
        "token": "hunter2",
        ".env": "hunter2",
        "a": "kept",
    }.items():
        (workspace / name).write_text(text)
    agent, _ = scripted(DONE)
    agent.run("go")
    assert recorded(agent) == [".gitignore", "a"]


def test_assert_prefix_stable_takes_prompts_and_anyones_bodies(scripted_agent):
    agent = scripted_agent("1", DONE)
    agent.run("go")
    assert_prefix_stable(agent.model.prompts)
    bodies = [
        {"model": "m", "messages": [{"role": "system", "content": f"It is 12:0{n}:00"}]}
        for n in (1, 2)
    ]
    with pytest.raises(AssertionError, match=r"request 2 does not extend.*messages\[0\]"):
        assert_prefix_stable(map(json.dumps, bodies))


def test_replay_keeps_a_forks_variables_and_passes_over_a_stopped_cell(scripted):
    agent, _ = scripted("a = 1", DONE, DONE)
    agent.run("one"), agent.run("two")
    agent.close()
    fork, _ = scripted(
        "a",
        "b = 2; print('on'); import time; time.sleep(100)",
        "0",
        "b",
        DONE,
        session_id=lab.load("last").fork("t2"),
    )

    def stop(event):
        if isinstance(event, events.OutputStreamed):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fork.run("two", on_event=stop)
    fork.advise(
        "run_cell",
        "answer",
        lambda proceed, code: Cell(place="", status="ok") if code == "0" else proceed(code),
    )
    fork.run("three")
    cells = list(lab.replay(lab.load(fork.session_id)))
    assert [(cell.code, cell.same) for cell in cells] == [("a = 1", True), ("a", True), ("b", True)]
    assert cells[1].replayed == "1"


def test_a_copy_of_the_workspace_cannot_unpack_itself_outside(scripted, tmp_path):
    agent, _ = scripted("sorted(find()['paths'])", DONE, keep_workspace=False)
    agent.run("go")
    (outside := tmp_path / "outside").mkdir()
    with tarfile.open(agent.journal_path.with_name("workspace.1.tar"), "w") as tar:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        tar.addfile(link)
        for name in ("link/a", f"{outside}/b", f"x/{'../' * 9}{outside}/c", "in/side"):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    (cell,) = lab.replay(lab.load("last"))
    assert (cell.replayed, list(outside.iterdir())) == ('["in/side"]', [])
