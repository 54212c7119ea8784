"""Child agents, and `ask` with a schema or another model."""

import asyncio
import json
import subprocess
import sys

import pytest

from addenda import events, lab, tool
from addenda.models import Call, Reply, Route, ScriptedModel, Usage
from examples import best_of_n
from tests.loop.trees import fill, snapshot
from tests.models.strict import Say
from tests.support import PID_NAMESPACE, alive, body, eventually, in_process, seen_from_outside

THREADS = "from concurrent.futures import ThreadPoolExecutor\n"
SLEEPER = f"import os, time; write('pid', {PID_NAMESPACE} + f' {{os.getpid()}}'); time.sleep(99)"


class Obedient:
    """Runs a task as a cell, and answers with its result. A reply costs $0.10."""

    def __init__(self):
        self.prompts = []

    async def describe(self):
        return Route("script", "obedient")

    async def stream(self, prompt):
        self.prompts.append(prompt)
        last, usage = prompt.messages[-1], Usage(10, 1, 0, 0, cost=0.1)
        if last.kind != "turn":
            yield Reply(body(last), usage=usage)
            return
        code = body(last).rpartition("]\n")[2]
        call = Call(f"c{len(prompt.messages)}", "python", json.dumps({"code": code}))
        yield Reply(calls=(call,), usage=usage)


@pytest.fixture
def parent(make_agent):
    return lambda **options: make_agent(Obedient(), **options)


def children_of(agent):
    started = lab.load(agent.journal_path).events
    return [lab.load(event.id) for event in started if isinstance(event, events.ChildStarted)]


def test_a_cell_maps_over_data_and_only_results_enter_its_prompt(parent):
    agent = parent()
    one = "lambda n: spawn('print(\"noi\" + \"se\"); finish(n * n)', variables={'n': n})"
    turn = agent.run(f"{THREADS}list(ThreadPoolExecutor().map({one}, [2, 3, 4]))")
    assert turn.answer == "[4, 9, 16]"
    assert turn.usage.cost == pytest.approx(0.5)
    assert "noise" not in str(agent.model.prompts[-1])
    children = children_of(agent)
    assert [lab.verify(child).ok for child in children] == [True] * 3
    assert lab.load("last").path == agent.journal_path
    assert len(in_process("sessions").stdout.splitlines()) == 1
    assert in_process("show", "last").stdout.count("| noise") == 3
    assert lab.inspector_page(lab.load("last")).count('"text": "noise') == 3
    assert [cell.same for cell in lab.replay(lab.load("last"))] == [True]
    agent.close()
    in_process("sessions", "--remove", "last")
    assert not any(child.path.exists() for child in children)


@pytest.mark.slow
def test_a_fork_has_the_prompt_and_variables_and_its_changes_stay_its_own(parent):
    agent = parent()
    agent.run("import numpy as np; big = np.arange(3_000_000); session['memory']['k'] = 1")
    child = "big[0] = 7; finish([int(big[:3].sum()), int(big[-1]), session['memory']['k']])"
    twice = f"[spawn({child!r}, fork=True) for _ in 'ab'], int(big[0])"
    assert agent.run(twice).answer == "([[10, 2999999, 1], [10, 2999999, 1]], 0)"
    asked, first = agent.model.prompts[2:4]
    assert first.extends(asked)
    mapped = "finish('blobs.1' in open('/proc/self/maps').read())"
    assert agent.run(f"spawn({mapped!r}, fork=True)").answer == "True"
    assert all(lab.verify(child).ok for child in children_of(agent))
    assert all(cell.same for cell in lab.replay(children_of(agent)[0]))


@pytest.mark.slow
def test_forks_read_their_parents_prefix_from_the_cache(strict, make_agent):
    cells = [
        f"{THREADS}list(ThreadPoolExecutor().map(lambda _: spawn('go', {f}), 'abc'))"
        for f in (True, False)
    ]
    strict.responses = [
        r for cell in cells for r in (Say(cells=(cell,), thinking="hm"), *[Say("ok")] * 4)
    ]
    agent = make_agent(strict.spec, base_url=strict.url)
    agent.run("fork")
    assert [read >= strict.counts[0][0] for _, read, _ in strict.counts[1:4]] == [True] * 3
    agent.run("fresh")
    assert all(lab.verify(child).ok for child in children_of(agent))


@pytest.mark.slow
def test_fresh_siblings_wait_until_the_first_is_being_answered(parent):
    agent, order = parent(), []
    stream = agent.model.stream

    async def slowly(prompt):
        order.append("asked")
        await asyncio.sleep(0.5 if len(order) == 3 else 0)
        order.append("answered")
        async for part in stream(prompt):
            yield part

    agent.model.stream = slowly
    agent.run(f"{THREADS}list(ThreadPoolExecutor().map(spawn, ['finish(1)'] * 3))")
    assert order[2:4] == ["asked", "answered"]


@pytest.mark.slow
def test_a_child_has_its_parents_walls_advice_and_approver(parent, tmp_path):
    @tool(tag="write")
    def pay(cents):
        return cents

    def no_reading(agent):
        def refuse(proceed, call):
            if call.name == "read":
                raise PermissionError("no reading")
            return proceed(call)

        agent.advise("call_tool", "rule", refuse)

    (outside := tmp_path / "outside").write_text("secret")
    asked = []
    agent = parent(
        tools=[pay], extensions=[no_reading], approve=lambda r: bool(asked.append(r.action))
    )
    for code, why in (
        (f"open({str(outside)!r})", "PermissionError"),
        ("read('a')", "no reading"),
        ("pay(5)", "was refused"),
        ("spawn('spawn(\"1\")')", "only 2 deep"),
    ):
        assert why in agent.run(f"spawn({code!r})").answer
    assert asked == ["pay(5)"]


@pytest.mark.slow
def test_children_spend_their_parents_money(parent):
    agent = parent(max_cost=1)
    turn = agent.run("while True: spawn('1')")
    assert (turn.stop_reason, turn.usage.cost) == ("max_cost", pytest.approx(1.1, abs=0.11))


def test_a_failure_is_an_exception_and_a_schema_is_kept_to(parent):
    agent, schema = parent(), {"type": "object", "required": ["n"]}
    assert agent.run(f"spawn('finish(dict(n=1))', schema={schema})").answer == '{"n": 1}'
    failed = agent.run(f"spawn('finish([])', schema={schema})").answer
    assert "RuntimeError" in failed
    assert "stopped as bad_replies" in failed
    assert "not a JSON Schema" in agent.run("spawn('1', schema={'type': 'thing'})").answer


def test_cancelling_the_parent_ends_its_children(parent, workspace):
    agent = parent()

    async def main():
        running = asyncio.ensure_future(agent.arun(f"spawn({SLEEPER!r})"))
        await asyncio.to_thread(eventually, (workspace / "pid").exists)
        (pid,) = seen_from_outside(*(workspace / "pid").read_text().split())
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)
        return pid

    pid = asyncio.run(main())
    eventually(lambda: not alive(pid))
    kinds = [type(event) for event in lab.load(agent.journal_path).events]
    assert kinds.index(events.ChildEnded) < kinds.index(events.CellEnded)
    assert agent.usage.cost == pytest.approx(0.2)


@pytest.mark.slow
def test_killing_the_host_leaves_no_child(workspace):
    host = "import sys; from addenda import Agent; from addenda.models import ScriptedModel as M\n"
    host += "Agent(M([{'code': 'spawn(\"go\")'}, {'code': sys.argv[1]}])).run('go')"
    with subprocess.Popen([sys.executable, "-c", host, SLEEPER], cwd=workspace) as process:
        eventually((workspace / "pid").exists, 60)
        (pid,) = seen_from_outside(*(workspace / "pid").read_text().split())
        process.kill()
    eventually(lambda: not alive(pid))


@pytest.mark.slow
def test_a_copy_is_looked_at_adopted_and_undone(parent, workspace):
    fill(workspace, {"a.py": "x = 1\n", ".gitignore": "data/\n", "data/rows": "7"})
    before, agent = snapshot(workspace), parent()
    work = "edit('a.py', '1', open('data/rows').read()); write('new/b', '')"
    escape = f"write({str(workspace / 'a.py')!r}, '')"
    assert "PermissionError" in agent.run(f"spawn({escape!r}, copy=True)['value']").answer
    other = f"{work}; write('a.py', '')"
    said = agent.run(f"one, two = (spawn(w, copy=True) for w in {work, other}); print(one['diff'])")
    assert "-x = 1\n+x = 7" in said.answer
    assert snapshot(workspace) == before
    assert [c.path for c in agent.run("adopt(one['id'])").files] == ["a.py", "new", "new/b"]
    assert "these changed here too: ['a.py']" in agent.run("adopt(two['id'])").answer
    agent.undo("t3")
    assert snapshot(workspace) == before


@pytest.mark.slow
def test_best_of_n_adopts_the_fork_that_passes(make_agent, workspace):
    guesses = iter([1, 42, 3])

    def guess(prompt):
        if prompt.messages[-1].kind == "turn":
            return {"code": f"write('answer', '{next(guesses)}')"}
        return {"text": "Tried."}

    agent = make_agent(ScriptedModel([guess] * 6), extensions=[best_of_n.setup])
    agent.set_goal("find the answer", check="grep -qx 42 answer")
    assert "+42" in agent.command("/best 3")
    assert ((workspace / "answer").read_text(), agent.goal.status) == ("42", "complete")


def test_ask_takes_a_schema_and_an_allowed_model(parent):
    replies = ["Sure!", '```json\n{"urgent": true}\n```', "a child's answer"]
    small = ScriptedModel({"text": text} for text in replies)
    agent = parent(allow_models={"small": small})
    schema = {"properties": {"urgent": {"$ref": "#/$defs/b"}}, "$defs": {"b": {"type": "boolean"}}}
    assert agent.run(f"ask('Is it?', {schema}, 'small')").answer == '{"urgent": True}'
    assert "not JSON" in small.prompts[1].messages[0].text
    assert "a child's answer" in agent.run("spawn('go', model='small')").answer
    assert agent.session["access"]["models"] == ["small"]
    assert "allowed are: small" in agent.run("ask('Is it?', model='openai:big')").answer


def test_a_schema_fetches_nothing_and_runs_no_regex(parent, server):
    agent = parent(allow_models={"m": ScriptedModel([{"text": f'"{"a" * 40}!"'}] * 3)})
    slow = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$"}
    assert "aaa!" in agent.run(f"ask('?', {slow}, 'm')").answer
    server.pages["/v1/schema"] = {"type": "string"}
    assert (
        "cannot be followed"
        in agent.run(f"ask('?', {{'$ref': '{server.url}/schema'}}, 'm')").answer
    )
