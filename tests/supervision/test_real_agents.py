"""The real `pi`, `addenda acp` and our own agent, each with a model server on loopback."""

import asyncio
import json
import shlex
import shutil
import sys

import pytest

from addenda.models import Usage
from addenda.supervision import Activity, AgentSettings, Linked, Restarted, Stepped, supervise
from addenda.supervision._kinds._headless import omp
from tests.servers import END, Response, call_piece, calls, chunk, failure, says
from tests.support import in_process

GOAL = "write the report"
ADDENDA = f"{shlex.quote(sys.executable)} -m addenda"


def used(prompt, cached=0):
    details = {"cached_tokens": cached}
    usage = {"prompt_tokens": prompt, "completion_tokens": 10, "prompt_tokens_details": details}
    return chunk() | {"choices": [], "usage": usage}


def sent(server, index):
    return json.dumps(server.requests[index].body["messages"])


def stored(home):
    (path,) = home.glob("supervised/*/run.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def long_job(tool_call):
    """A tool call, a full context, a phase's end, and then a question."""
    return [
        tool_call,
        says("Wrote one file.", used(90_000, 400)),
        says("GIST-ONE", used(90_100)),
        says("Drafted.\nGOAL_STATUS: phase - drafting is over", used(1000)),
        says("GIST-TWO", used(1100)),
        says("Which title?\nGOAL_STATUS: waiting - I need a title", used(1000)),
    ]


def check_long_job(server, home, workspace):
    assert (workspace / "made.txt").read_text() == "hello"
    assert all(GOAL in sent(server, n) and "no emoji" in sent(server, n) for n in range(6))
    # A gist is asked of the old session, and the next starts from it without the tool call.
    assert ["hello" in sent(server, n) for n in range(6)] == [False, True, True] + [False] * 3
    assert "GIST-ONE" in sent(server, 3)
    assert "Wrote one file." in sent(server, 3)
    assert "GIST-TWO" in sent(server, 5)
    assert "GIST-ONE" not in sent(server, 5)
    records = stored(home)
    assert [r["action"] for r in records if r["type"] == "restarted"] == ["compact", "hand off"]
    sessions = [r["agent_session"] for r in records if r["type"] == "linked"]
    assert len(set(sessions)) == 3
    end = records[-1]
    assert (end["status"], end["steps"], end["agent_session"]) == ("waiting", 3, sessions[-1])
    assert (end["usage"]["input"], end["usage"]["output"]) == (184_200, 60)
    assert end["usage"]["cache_read"] == 400
    assert end["usage"]["cost"] == pytest.approx((183_800 * 2 + 400 * 1 + 60 * 10) / 1e6)


@pytest.fixture
def pi(node_modules, server, tmp_path, monkeypatch):
    """Offline, and with a home folder whose only provider is the test's server."""
    folder = tmp_path / "pi-home" / ".pi" / "agent"
    folder.mkdir(parents=True)
    model = {"id": "m", "cost": {"input": 2, "output": 10, "cacheRead": 1, "cacheWrite": 0}}
    provider = {"baseUrl": server.url, "api": "openai-completions", "apiKey": "none"}
    models = {"providers": {"loopback": provider | {"models": [model]}}}
    (folder / "models.json").write_text(json.dumps(models))
    monkeypatch.setenv("HOME", str(folder.parent.parent))
    monkeypatch.setenv("PI_CODING_AGENT_DIR", str(folder))
    monkeypatch.setenv("PI_OFFLINE", "1")
    return shlex.quote(str(node_modules / ".bin" / "pi")), folder


def test_pi_through_a_compaction_a_handoff_and_a_forgotten_session(pi, server, workspace):
    """Each step starts pi anew, which is slow, so one run holds all that can happen to it."""

    def note(event):
        events.append(event)
        if isinstance(event, Stepped) and "phase" in event.result.text:
            shutil.rmtree(folder / "sessions")  # so that it cannot be asked for a second gist

    (command, folder), events = pi, []
    write = call_piece('{"path": "made.txt", "content": "hello"}', id="call_a", name="write")
    server.responses += long_job(Response([write, chunk("tool_calls"), used(1000), END]))[:4]
    server.responses.append(failure(401, {"error": {"message": "no such account"}}))
    keywords = {"model": "loopback/m", "rules": "no emoji", "context_limit": 100_000}
    options = {"command": command, "thinking": "off"}
    run = supervise("pi", GOAL, cwd=workspace, options=options, on_event=note, **keywords)
    outcome = asyncio.run(run)

    assert (workspace / "made.txt").read_text() == "hello"
    assert Activity("tool", 'write {"path": "made.txt", "content": "hello"}') in events
    assert [e.action for e in events if isinstance(e, Restarted)] == ["compact", "hand off"]
    assert len({e.agent_session for e in events if isinstance(e, Linked)}) == 3
    assert all(GOAL in sent(server, n) and "no emoji" in sent(server, n) for n in range(5))
    assert ["made.txt" in sent(server, n) for n in range(5)] == [False, True, True, False, False]
    assert all(text in sent(server, 3) for text in ("GIST-ONE", "Wrote one file."))
    assert all(text in sent(server, 4) for text in ("GIST-ONE", "Drafted."))
    usage = outcome.usage
    assert (usage.input, usage.cache_read, usage.output) == (182_100, 400, 40)
    assert usage.cost == pytest.approx((181_700 * 2 + 400 * 1 + 40 * 10) / 1e6)
    # pi exits with status 0 when its provider refuses it.
    assert outcome.status == "error"
    assert "no such account" in outcome.reason


@pytest.mark.slow
def test_addenda_acp_through_a_compaction_a_handoff_and_a_resume(server, home, workspace):
    def run(*arguments, **keywords):
        events.clear()
        return asyncio.run(supervise(*arguments, cwd=workspace, on_event=events.append, **keywords))

    events = []
    flags = f"--model chat:m --base-url {server.url} --context-limit 1000000 --prices 2,10,1,0"
    options = {"command": f"{ADDENDA} acp {flags} --approve-writes"}
    server.responses += long_job(calls('write("made.txt", "hello")', used(1000)))
    first = run("acp", GOAL, rules="no emoji", options=options, context_limit=100_000, yolo=True)
    assert first.answer == "Which title?", first
    check_long_job(server, home, workspace)

    # The same session is loaded; its write is refused, and that one tool call ends the step.
    server.responses += [
        calls('write("made.txt", "changed")', used(1000)),
        Response([chunk(content="hm"), 100]),
    ]
    second = run(resume=first.id, message="Call it Q3", max_turns_per_step=1, goal_budget=1)
    assert stored(home)[-2]["result"]["cut_short"]
    assert (second.status, second.agent_session) == ("out of budget", first.agent_session)
    assert "Which title?" in sent(server, 6)
    assert "Call it Q3" in sent(server, 6)
    assert (workspace / "made.txt").read_text() == "hello"
    assert any(isinstance(e, Activity) and "refused without --yolo" in e.text for e in events)
    assert second.usage.cost - first.usage.cost == pytest.approx((1000 * 2 + 10 * 10) / 1e6)


@pytest.mark.slow
def test_our_own_agent(server, home, workspace):
    server.responses += long_job(calls('write("made.txt", "hello")', used(1000)))
    (home / "config.toml").write_text('prices = "2,10,1,0"')  # read by the command alone
    command = ["supervise", "--agent", "addenda", "--goal", GOAL, "--cwd", str(workspace)]
    command += ["--model", "chat:m", "--rules", "no emoji", "--context-limit", "100000"]
    command += ["--agent-option", f"base-url={server.url}", "--agent-option", "builtins=true"]
    shown = in_process(*command)
    assert (shown.returncode, shown.stdout) == (1, "Which title?\n")
    assert "waiting: I need a title" in shown.stderr.splitlines()[-1]
    assert '> write("made.txt"' in shown.stderr
    check_long_job(server, home, workspace)

    events = []
    server.responses += [calls("x = 41", used(1000)), says("It is begun.", used(1000))]
    server.responses += [says("GOAL_STATUS: completed", used(1000))]
    run = supervise(resume="last", cwd=workspace, max_turns_per_step=1, on_event=events.append)
    second = asyncio.run(run)
    assert (second.status, second.steps) == ("completed", 5)
    assert "Which title?" in sent(server, 6)
    assert Activity("tool", "x = 41") in events
    assert not any(isinstance(event, Linked | Restarted) for event in events)
    assert second.usage.cost == pytest.approx(0.3686)  # no prices, so no more


@pytest.mark.slow
def test_the_omp_dialect_with_addenda_as_its_command(server, workspace, make_agent):
    server.responses += [says("Begun."), says("Ended.", used(3000, 400))]
    with make_agent("chat:m", base_url=server.url) as earlier:
        earlier.run("begin")
    options = {"command": ADDENDA, "base-url": server.url, "prices": "2,10,1,0"}
    agent = omp(AgentSettings(cwd=workspace, model="chat:m", options=options))
    asyncio.run(agent.resume(earlier.session_id, Usage()))
    result = asyncio.run(agent.step("[go on]"))
    assert (result.text, result.error, agent.session_id) == ("Ended.", None, earlier.session_id)
    assert all(text in sent(server, 1) for text in ("Begun.", "[go on]"))
    assert (result.usage.input, result.usage.cache_read, result.usage.output) == (3000, 400, 10)
