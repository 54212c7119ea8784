import asyncio
import json
import re
import shutil
import subprocess
import sys

import pytest

from addenda import events, lab
from addenda.errors import JournalError, SessionBusyError
from addenda.loop import Decision
from addenda.renderers._instructions import INTERRUPTED, NEVER_STARTED, RESUMED
from tests.loop.crashing import survive
from tests.pictures import showing
from tests.servers import calls, says
from tests.support import DONE, addenda, body, eventually, in_process, results


@pytest.fixture
def once(scripted):
    """One turn of session "s", by an agent that is then closed."""

    def run(*replies, session_id="s", **options):
        agent, model = scripted(*replies, DONE, session_id=session_id, **options)
        with agent:
            agent.run("go")
        return model

    return run


def test_a_resumed_session_sends_the_bytes_of_an_unbroken_one(server, make_agent, home):
    def run(*groups):
        shutil.rmtree(home / "sessions", ignore_errors=True)
        server.requests.clear()
        server.responses = [calls("x = 1"), says("one"), calls("x"), says("two")]
        for number, prompts in enumerate(groups):
            with make_agent(
                None if number else "chat:m", base_url=server.url, session_id="s"
            ) as agent:
                for prompt in prompts:
                    agent.run(prompt)
        return [request.raw for request in server.requests]

    assert run(["a"], ["b"]) == run(["a", "b"])


def test_what_changed_meanwhile_is_a_delta_and_access_is_todays(once, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    before = once(allow_net=True, yolo=True, tools=[divmod])
    after = once("shell('true')", workspace=tmp_path / "elsewhere")
    assert after.prompts[0].extends(before.prompts[-1])
    boundary = after.prompts[0].messages[-1].text
    assert re.search(r'session\["access"\].*"network": False', boundary)
    assert 'session["tools"] = {"divmod": None}' in boundary
    assert "elsewhere" in boundary
    assert "nobody to ask" in results(after)[-1]


DEFINITIONS = """
import concurrent.futures, dataclasses, enum, functools, math as m
print("ran", file=open("ran", "a"))
RATE, rows = 2, [1]
same, box = rows, {"rows": rows}
session["memory"]["todo"] = todo = []
@dataclasses.dataclass
class Point:
    x: int
    def scaled(self): return self.x * RATE
class Child(Point):
    def scaled(self): return super().scaled() + 1
Colour = enum.Enum("Colour", "RED")
@functools.cache
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
def counter(start=5):
    def step(): return start
    return step
def uses_handle(): return handle
point, step, red, reader = Child(3), counter(), Colour.RED, read
lazy, handle = (n for n in rows), open("ran")
"""


def test_the_sandbox_comes_back_and_the_model_is_told_what_did_not(once, workspace):
    once(DEFINITIONS)
    model = once(
        "RATE = 10; rows.append(2); todo.append(1)\n"
        "point.scaled(), isinstance(point, Point), fib(30), step(), red is Colour.RED, m.pi > 3, "
        "same, box, concurrent.futures.__name__, session['memory'], reader('ran')['lines']"
    )
    told = model.prompts[0].messages[-1]
    assert body(told).startswith(RESUMED.partition("{")[0])
    assert "these variables are lost: lazy, handle;" in body(told)
    assert 'del session["symbols"]["lazy"]' in told.text
    assert eval(results(model)[-1]) == (
        *(31, True, 832040, 5, True, True, [1, 2], {"rows": [1, 2]}),
        *("concurrent.futures", {"todo": [1]}, 1),
    )


def test_variables_are_restored_inside_the_walls_and_one_failure_spares_the_rest(once, tmp_path):
    escape = f"class Trap:\n    def __reduce__(self): return open, ({str(tmp_path / 'out')!r}, 'w')"
    once(f"{escape}\nfirst = ['a']; trap = Trap(); last = [first, 'b']")
    model = once("last, last[0] is first")
    assert "lost: trap." in model.prompts[0].messages[-1].text
    assert results(model)[-1] == '([["a"], "b"], True)'
    assert not (tmp_path / "out").exists()


def test_damaged_saved_variables_are_only_lost(once, home):
    once("x = 1; session['memory']['m'] = 2")
    saves = home / "sessions" / "s" / "variables.2.jsonl"
    saves.write_text(saves.read_text().replace('"index": "', '"index": "AAAA'))
    model = once("session['memory']")
    assert "lost: x." in model.prompts[0].messages[-1].text
    assert results(model)[-1] == '{"m": 2}'


@pytest.mark.slow
def test_a_host_killed_in_a_cell_keeps_variables_and_never_runs_it_again(
    once, workspace, tmp_path, home
):
    hang = "print(1, file=open('ran', 'a'), flush=True)\nwhile True: pass"
    (tmp_path / "s.json").write_text(json.dumps([{"code": "x = 41"}, {"code": [hang, "2"]}]))
    run = ["run", "go", "-q", "--model", f"script:{tmp_path}/s.json", "--session-id", "s"]
    with subprocess.Popen([sys.executable, "-m", "addenda", *run], cwd=workspace) as host:
        eventually((workspace / "ran").exists)
        with pytest.raises(SessionBusyError):
            once()
        host.kill()
    told = results(once("x + 1"))
    assert told[1:] == [INTERRUPTED, NEVER_STARTED, "42"]
    assert (workspace / "ran").read_text() == "1\n"


@pytest.mark.slow
def test_kills_at_random_moments(workspace):
    assert survive(workspace, kills=6)["steps finished and kept"] >= 5


def test_cancelling_arun_leaves_a_session_that_resumes(scripted, once):
    agent, _ = scripted("x = 1; print(x)\nwhile True: pass", session_id="s")

    async def main():
        def cancel(event):
            if isinstance(event, events.OutputStreamed):
                turn.cancel()

        turn = asyncio.create_task(agent.arun("go", on_event=cancel))
        await asyncio.wait([turn])
        return turn.cancelled()

    with agent:
        assert asyncio.run(main())
    assert results(once("x"))[-1] == "1"


@pytest.mark.parametrize("cut", [1, 9])
def test_a_torn_last_record_is_repaired_and_later_turns_are_kept(once, home, cut):
    once("1")
    journal = home / "sessions/s/journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-cut])
    once("2")
    assert results(once("3")) == ["1", "2", "3"]
    assert lab.verify(lab.load("s")).ok


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"type": "turn_started"', "\0\0\0\n{", "damaged at line 4"),
        ("</context>\\ngo", "</context>\\nstop", "damaged before line 7"),
        ('"format": 3', '"format": 4', "has format 4"),
    ],
)
@pytest.mark.damages_journal
def test_other_damage_is_reported_and_nothing_is_touched(once, home, old, new, message):
    once("1")
    journal = home / "sessions/s/journal.jsonl"
    journal.write_text(damaged := journal.read_text().replace(old, new))
    with pytest.raises(JournalError, match=message):
        once()
    assert journal.read_text() == damaged


def test_a_replay_does_not_read_the_journal_again(scripted, tmp_path):
    """It may have come from a pipe."""
    agent, _ = scripted("1 + 1", DONE)
    agent.run("go")
    agent.close()
    history = lab.load(agent.journal_path)
    agent.journal_path.unlink()
    assert [cell.same for cell in lab.replay(history)] == [True]


@pytest.mark.parametrize("store_mb", ["0", "100"])
def test_a_handoff_keeps_an_image_that_the_store_lacks(scripted, home, monkeypatch, store_mb):
    monkeypatch.setenv("ADDENDA_STORE_MB", store_mb)
    actions = iter(["continue", "hand off"])

    def policy(_):
        if (action := next(actions, "continue")) == "hand off":
            for blob in home.glob("blobs.1/*"):
                blob.unlink(missing_ok=True)
        return Decision(action, "")

    replies = showing(1), {"text": "A gist."}, "1", DONE
    agent, model = scripted(*replies, policy=policy, vision=True, keep_workspace=False)
    agent.run("go")
    [image] = model.prompts[-1].messages[0].images
    assert (home / "blobs.1" / image.blob).exists() == (store_mb != "0")


@pytest.mark.slow
def test_files_are_private(once, home):
    once("x = 1")
    addenda("note", "s", "app", "text")
    assert {path.stat().st_mode & 0o077 for path in (home / "sessions").rglob("*")} == {0}


def test_a_fork_shares_the_prefix_and_says_what_was_not_rewound(once, home):
    parent = once("x = session['memory']['n'] = 1", "session['memory']['n'] = 2")
    before = (home / "sessions/s/journal.jsonl").read_bytes()
    forked = in_process("fork", "s", "t1/i2", "--session-id", "f")
    assert (forked.stdout, "Files are not rewound" in forked.stderr) == ("f\n", True)
    child = once("session['id'], session['memory']", session_id="f")
    assert child.prompts[0].extends(parent.prompts[1])
    assert re.search(
        "resumed; it is a fork, and files were not rewound", child.prompts[0].messages[-1].text
    )
    assert results(child)[-1] == '("f", {"n": 1})'
    assert (home / "sessions/s/journal.jsonl").read_bytes() == before


@pytest.mark.slow
def test_another_process_can_note_and_steer_a_running_turn(scripted):
    def from_outside(_):
        assert addenda("note", "s", "editor", "line 40").returncode == 0
        assert addenda("steer", "s", "use tabs").returncode == 0
        return {"code": "1"}

    agent, model = scripted(from_outside, DONE, session_id="s")
    agent.run("go")
    result, steering = model.prompts[-1].messages[-2:]
    assert 'session["notes"] = {"editor": "line 40"}' in result.text
    assert body(steering) == "use tabs"
    assert "busy" in in_process("sessions", "--remove", "s").stderr


@pytest.mark.slow
def test_the_command_line_lists_continues_and_removes(once, workspace, tmp_path):
    once("x = 7")
    (tmp_path / "s.json").write_text('[{"code": "finish(x)"}]')
    run = "run", "again", "-q", "--cwd", workspace, "--model", f"script:{tmp_path}/s.json"
    assert addenda(*run, "--continue").stdout == "7\n"
    assert "already exists" in addenda(*run, "--session-id", "s").stderr
    assert [s["id"] for s in json.loads(in_process("sessions", "--json").stdout)] == ["s"]
    in_process("sessions", "--remove", "s")
    gone = addenda(*run, "--resume", "s")
    assert (gone.returncode, gone.stderr) == (1, "addenda: unknown session: s\n")


def test_an_answer_that_shows_code_is_not_taken_for_a_cell_when_the_mode_changes(scripted, once):
    with scripted({"text": "```python\nprint(1)\n```"}, session_id="s")[0] as agent:
        agent.run("show me")
    assert results(once(actions="fenced")) == []
    assert lab.verify(lab.load("s")).ok


def test_nothing_comes_back_half_built_or_unshared(once):
    once(
        "class Odd(Exception):\n    def __init__(self, a, b): super().__init__(a)\n"
        "state = {'rows': [1, Odd(1, 2)]}; rows = state['rows']\n"
        "def pair(n=0):\n    def up():\n        nonlocal n; n += 1; return up\n"
        "    return up, lambda: n\n"
        "up, get = pair()"
    )
    model = once("up() is up, get()")
    assert "lost: state, rows." in model.prompts[0].messages[-1].text
    assert results(model)[-1] == "(True, 1)"
