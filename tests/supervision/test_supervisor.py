import asyncio
import json
import shlex
import signal
import subprocess
import sys

import pytest

from addenda.errors import ConfigError, JournalError, SessionBusyError
from addenda.loop import Decision
from addenda.models import Usage
from addenda.supervision import (
    Restarted,
    SessionForgotten,
    StepResult,
    _protocol,
    register_agent,
    supervise,
)
from addenda.supervision._protocol import find_marker
from tests.support import alive, eventually

DONE = "GOAL_STATUS: completed"
FULL = StepResult(error="too long", overflowed=True)


class Bare:
    """The protocol and nothing more. It keeps what it was told."""

    def __init__(self, replies):
        self.replies, self.seeds = list(replies), []

    async def step(self, prompt):
        reply = self.replies.pop(0)
        reply = await reply() if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        return StepResult(reply) if isinstance(reply, str) else reply

    async def inject(self, context):
        raise AssertionError("it has no session to add to")

    async def reset(self, seed):
        self.seeds.append(seed)


@pytest.fixture
def run(workspace, monkeypatch):
    monkeypatch.setattr(_protocol, "_KINDS", dict(_protocol._KINDS))

    def run(*replies, **keywords):
        run.agent, events = Bare(replies), []
        register_agent("bare", lambda settings: run.agent)
        start = {} if "resume" in keywords else {"agent": "bare", "goal": "tidy up"}
        keywords = {"cwd": workspace, "on_event": events.append, **start, **keywords}
        outcome = asyncio.run(supervise(**keywords))
        run.restarts = [event.action for event in events if isinstance(event, Restarted)]
        return outcome

    return run


def run_file(home):
    (path,) = home.glob("supervised/*/run.jsonl")
    return path


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("Done.\nGOAL_STATUS: completed", ("completed", "")),
        ("**GOAL_STATUS: Blocked** \u2014 no `disk`\r\n", ("blocked", "no `disk`")),
        ("**Goal status:** `waiting` - which one?\nThanks!", ("waiting", "which one?")),
        ("GOAL_STATUS: failed\nGOAL_STATUS: phase_boundary: next", ("phase", "next")),
        ("Done.\n```\nGOAL_STATUS: complete\n```", ("completed", "")),
        ("```\nGOAL_STATUS: completed\n```\nis what I will write", None),
        ("I will write GOAL_STATUS: completed later", None),
        ("> GOAL_STATUS: completed", None),
        ("GOAL_STATUS: completed | failed", None),
        ("GOAL_STATUS: completely lost", None),
        ("Status: failed", None),
    ],
)
def test_markers(reply, expected):
    marker = find_marker(reply)
    assert (marker and (marker.status, marker.reason)) == expected


@pytest.mark.parametrize("status", ["completed", "failed", "blocked", "waiting"])
def test_a_marker_ends_the_run(run, status):
    unfinished = StepResult(DONE, cut_short=True)
    outcome = run("going", unfinished, f"The end.\nGOAL_STATUS: {status} - why", "never asked for")
    assert (outcome.status, outcome.reason, outcome.answer) == (status, "why", "The end.")
    assert outcome.steps == 3


def test_limits(run):
    assert run("a", "b", goal_budget=2).status == "out of budget"
    assert run("c", "d", resume="last").steps == 4
    assert run(*"aaaaa").status == "stalled"
    paid = StepResult("b", Usage(cost=0.6))
    outcome = run(paid, paid, "never asked for", max_cost=1)
    assert (outcome.status, outcome.usage.cost) == ("out of budget", 1.2)


def test_a_cost_limit_stops_a_run_whose_cost_is_unknown(run):
    unpriced = StepResult("going", Usage(input=1_000_000))
    outcome = run(unpriced, "never asked for", max_cost=0.01)
    assert (outcome.status, outcome.steps) == ("out of budget", 1)
    assert "--max-cost cannot be kept" in outcome.reason


def test_an_overflow_is_compacted_from_the_record_then_handed_off_then_given_up(run):
    outcome = run("first finding", "second finding", FULL, FULL, FULL)
    assert run.restarts == ["compact", "hand off"]
    assert ["first finding" in seed for seed in run.agent.seeds] == [False, True, False]
    assert (outcome.status, outcome.reason) == ("error", "too long")


def test_the_policy_can_be_replaced_and_a_failed_gist_drops_nothing(run):
    def policy(situation):
        return Decision("hand off" if situation.tokens > 50 else "continue", "mine")

    assert run("x" * 400, f"the gist\n{DONE}", DONE, policy=policy).steps == 2
    assert run.agent.seeds[1].endswith("the gist")
    outcome = run("x" * 400, StepResult(error="offline"), policy=policy)
    assert (outcome.reason, run.restarts) == ("offline", [])


def test_a_forgotten_session_is_retried_only_once(run):
    outcome = run("a", SessionForgotten("gone"), SessionForgotten("gone again"), DONE)
    assert (outcome.status, outcome.reason, run.restarts) == ("error", "gone again", ["retry"])


def test_resuming(run, home, tmp_path):
    first = run("Found 7 files.\nGOAL_STATUS: waiting", rules="be brief")
    with pytest.raises(ConfigError, match="only in its own folder"):
        run(resume=first.id, cwd=tmp_path)
    with pytest.raises(ConfigError, match="of the kind bare"):
        run(resume=first.id, agent="pi")
    with pytest.raises(JournalError, match="unknown supervised run"):
        run(resume="nothing")

    async def meanwhile():
        with pytest.raises(SessionBusyError):
            await supervise(resume=first.id)
        return DONE

    path = run_file(home)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b'{"type": "st')
    assert run(meanwhile, resume=first.id, message="keep 3").steps == 2
    assert all(t in run.agent.seeds[0] for t in ("tidy up", "be brief", "7 files", "keep 3"))
    with pytest.raises(ConfigError, match="has completed its goal"):
        run(resume=first.id)
    assert run(DONE, resume=first.id, goal="now sweep").steps == 3
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)

    whole = path.read_bytes()
    for damage, why in [(b'"format": 2', "has format 2"), (b'"format": ', "damaged at line 1")]:
        path.write_bytes(whole.replace(b'"format": 1', damage, 1))
        with pytest.raises(JournalError, match=why):
            run(resume=first.id)


def test_secrets_are_not_stored_or_passed_on(run, home, monkeypatch):
    secrets = [
        "from-the-environment",
        "from-an-option",
        "in-a-command",
        "sk-" + "a1" * 12,
        "u:pass",
    ]
    monkeypatch.setenv("SHOP_TOKEN", secrets[0])
    options = {
        "api-key": secrets[1],
        "command": f"agent --api-key {secrets[2]}",
        "url": f"http://{secrets[4]}@localhost",
    }
    leak = " ".join([*secrets[:4], options["url"]])
    outcome = run(
        f"{leak}\nGOAL_STATUS: phase - {leak}", leak, StepResult(error=leak), options=options
    )
    kept = run_file(home).read_text() + repr(outcome) + run.agent.seeds[1]
    assert [secret for secret in secrets if secret in kept] == []
    assert "[redacted]" in outcome.reason
    with pytest.raises(ConfigError, match="api-key held a secret"):
        run(resume="last")
    assert run(DONE, resume="last", options=options).status == "completed"


@pytest.mark.parametrize(
    ("keywords", "why"),
    [
        ({"agent": "nobody"}, "no kind of agent"),
        ({"goal": " "}, "a goal needs"),
        ({"goal": None}, "give an agent and a goal"),
        ({"cwd": "no/such/folder"}, "not a folder"),
        ({"step_timeout": float("nan")}, "above 0"),
        ({"rules": "x" * 50_000}, "up to 40,000"),
        ({"agent": "acp"}, "needs its command"),
        ({"agent": "pi", "options": {"command": "./no-such-program"}}, "cannot find the program"),
        ({"agent": "pi", "options": {"command": "'pi"}}, "unclosed quote"),
        ({"agent": "addenda", "options": {"colour": "red"}}, "no option 'colour'"),
        ({"agent": "addenda", "options": {"timeout": "soon"}}, "timeout"),
        ({"agent": "script", "options": {"file": __file__}}, "not valid JSON"),
    ],
)
def test_bad_input_stores_nothing(run, home, keywords, why):
    with pytest.raises(ConfigError, match=why):
        run(**keywords)
    assert not (home / "supervised").exists()


def test_the_scripted_kind(run, tmp_path):
    replies = [{"text": "a", "tokens": 95, "limit": 100}, "the gist", DONE]
    (script := tmp_path / "replies.json").write_text(json.dumps(replies), "utf-16")
    assert run(agent="script", options={"file": str(script)}).status == "completed"
    assert run.restarts == ["compact"]


# A stand-in for an agent that hangs: it notes a SIGTERM, and leaves only if there is an `obey`.
# It waits for the end of its input, since a stop before the pipes are attached has no grace period.
HANGS = """
trap 'echo >asked; [ -e obey ] && exit' TERM
cat >/dev/null
echo 'not JSON'; echo '{"type": "session", "id": "s1"}'
echo '{"type": "message_end", "message": {"role": "assistant", "usage": {"input": 7, "output": 1}}}'
(trap '' TERM; exec sleep 100) & echo $$ $! >pids.new; mv pids.new pids
while :; do wait; done
"""


def sh(script):
    return shlex.join(["sh", "-c", script])


def test_a_timeout_asks_first_and_then_kills(run, workspace):
    async def slow():
        cancellations = []
        for _ in range(2):
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                cancellations.append("cancelled")
        return StepResult(" ".join(cancellations), Usage(input=5))

    outcome = run(slow, step_timeout=0.01, grace=0.01)
    assert (outcome.status, outcome.usage.input) == ("timed out", 5)

    async def interrupted():
        options = {"command": sh(HANGS)}
        task = asyncio.create_task(supervise("pi", "x", cwd=workspace, options=options, grace=100))
        for name in ("pids", "asked"):  # the second cancellation ends the grace period
            await asyncio.to_thread(eventually, (workspace / name).exists)
            task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(interrupted())
    eventually(lambda: not any(map(alive, (workspace / "pids").read_text().split())))


@pytest.mark.slow
def test_sigterm_stops_the_agent_and_keeps_what_it_used(home, workspace):
    (workspace / "obey").touch()
    command = [sys.executable, "-m", "addenda", "supervise", "--agent", "omp", "--goal", "x"]
    command += ["--cwd", workspace, "--agent-option", f"command={sh(HANGS)}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        eventually((workspace / "pids").exists, 60)
        process.send_signal(signal.SIGTERM)
        assert "interrupted after 1 step: 7 in" in process.communicate()[1]
    assert process.returncode == 143
    end = json.loads(run_file(home).read_text().splitlines()[-1])
    assert (end["status"], end["agent_session"]) == ("interrupted", "s1")
    eventually(lambda: not any(map(alive, (workspace / "pids").read_text().split())))


@pytest.mark.parametrize("kind", ["pi", "acp"])
def test_an_agent_that_dies_is_quoted(run, kind):
    outcome = run(agent=kind, options={"command": sh("echo hello; echo no licence >&2; exit 3")})
    assert (outcome.status, outcome.reason) == ("error", "sh ended with status 3: no licence")


def canned(*answers):
    """A stand-in for an ACP agent: it answers each request in turn, and keeps what it was sent."""
    hello = {"result": {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}}
    lines = (json.dumps({"jsonrpc": "2.0", "id": n} | a) for n, a in enumerate([hello, *answers]))
    replies = (f'read -r line; printf "%s\\n" "$line" >>sent; echo {shlex.quote(x)}' for x in lines)
    return {"command": sh("; ".join([*replies, "cat >>sent"]))}


def test_an_acp_agent_is_given_its_model_and_may_forget_its_session(run, workspace):
    choice = {"type": "select", "id": "llm", "name": "Model", "category": "model"}
    choices = {"configOptions": [choice | {"currentValue": "small", "options": []}]}
    turn = [{"result": choices}, {"result": {"stopReason": "end_turn"}}]
    options = canned({"result": {"sessionId": "one"} | choices}, *turn)
    assert run(agent="acp", options=options, model="large", goal_budget=1).agent_session == "one"

    gone = {"error": {"code": -32002, "message": "Resource not found"}}
    options = canned(gone, {"result": {"sessionId": "two"} | choices}, *turn)
    assert run(resume="last", options=options).agent_session == "two"
    assert run.restarts == ["retry"]
    *_, load, _, choose, prompt = map(json.loads, (workspace / "sent").read_text().splitlines())
    assert (load["method"], load["params"]["sessionId"]) == ("session/load", "one")
    assert (choose["params"]["configId"], choose["params"]["value"]) == ("llm", "large")
    assert "tidy up" in prompt["params"]["prompt"][0]["text"]
