"""Dead deltas are dropped when that pays, and `keep_warm` renews a cache while cells run."""

import asyncio
import random

import pytest
from attrs import evolve

from addenda import events, lab
from addenda.models import Reply, Route, ScriptedModel, Usage
from addenda.models._prices import CACHES
from tests.models.formats import Messages, Responses
from tests.models.helpers import stored
from tests.models.strict import Say
from tests.support import DONE, eventually, exact, in_process, run_prompt

PRICES = "2,10,0.1,2.5"


def prices(seed=None):
    """About 1,500 tokens, of which every number is new each time."""
    chance = random.Random(seed)
    return {"prices": {f"item{n}": chance.randrange(1000, 9000) for n in range(200)}}


def rebases(agent):
    return [e for e in stored(agent, events.BreakDeclared) if e.cause == "rebase"]


@pytest.fixture
def on_messages(closing, make_agent):
    def make(says, server=None, **options):
        server = server or closing(Messages())
        server.responses += says
        options = {"workspace": None, "context": prices, "prices": PRICES, **options}
        return make_agent(server.spec, base_url=server.url, **options), server

    return make


@pytest.mark.slow
@pytest.mark.parametrize("wire", [Messages, Responses])
def test_on_a_strict_server_a_rebase_costs_less_and_keeps_the_steps(on_messages, closing, wire):
    says = [*(Say(cells=(f"print('step', {n})",)) for n in range(20)), Say("done")]
    kept, _ = on_messages(says, closing(wire()), rebase=False)
    agent, server = on_messages(says, closing(wire()))
    without, turn = kept.run("go"), agent.run("go")
    assert turn.usage.cost < 0.85 * without.usage.cost
    assert rebases(kept) == []
    assert all("tokens of dead deltas cost more" in made.reason for made in rebases(agent))
    assert all(f"step {n}" in server.requests[-1].raw.decode() for n in range(20))
    # Each rebase found the entry that the last one left, so the cached part went on growing.
    reads = [read for _, read, _ in server.counts]
    assert reads[-1] > reads[len(reads) // 2] > reads[2] - 2000
    assert lab.load(agent.journal_path).request() == server.requests[-1].raw


def test_it_waits_for_the_turns_end_where_signed_reasoning_would_be_lost(on_messages):
    thinking = [Say(cells=("1",), thinking="Hm.")] * 8
    agent, server = on_messages([*thinking, Say("done", thinking="Hm."), Say("again")])
    agent.run("go")
    assert rebases(agent) == []
    assert agent.run("more").answer == "again"  # so the server found no signature that is void
    assert len(rebases(agent)) == 1
    assert len(server.requests[-1].raw) < len(server.requests[-2].raw) / 2


@pytest.mark.parametrize(("dialect", "made"), [(2, 1), (1, 0)])
def test_a_resume_after_the_cache_has_expired_is_a_free_moment(on_messages, clock, dialect, made):
    state = prices(0)
    options = {"context": state, "session_id": "s", "dialect": dialect}
    agent, server = on_messages([Say("one"), Say("two"), Say("three")], **options)
    agent.run("one")
    state |= prices(1)
    agent.run("two")
    agent.close()
    clock.advance(600)
    agent, _ = on_messages([], server, **options | {"dialect": 2})
    agent.run("three")
    assert ["the cache had expired" in event.reason for event in rebases(agent)] == [True] * made
    assert lab.load("s").prompt().system.dialect == dialect


@pytest.mark.slow
def test_deltas_that_are_all_alive_are_left_alone(on_messages):
    log = []

    def context():
        log.append(f"event {len(log)}: " + " ".join(map(str, prices()["prices"].values()))[:400])
        return {"log": log}

    agent, _ = on_messages([*[Say(cells=("1",))] * 20, Say("done")], context=context)
    agent.run("go")
    assert rebases(agent) == []


@pytest.mark.slow
def test_where_reads_are_free_a_rebase_only_takes_the_place_of_a_gist(scripted):
    seen = []
    cells = ["saw(session)"] * 14

    def saw(session):
        seen.append(exact(session))

    agent, model = scripted(*cells, DONE, context=prices, context_limit=12_000, tools=[saw])
    assert agent.run("go").answer == "done"
    assert {event.reason.split()[-1] for event in rebases(agent)} == {"gist"}
    assert stored(agent, events.Folded) == []
    assert seen == [exact(run_prompt(prompt)) for prompt in model.prompts[:-1]]
    assert not any("hint" in run_prompt(prompt)["utilization"] for prompt in model.prompts)


@pytest.mark.slow
def test_the_lab_reads_a_session_with_rebases_and_a_fold(on_messages):
    says = [Say(cells=(code,)) for code in ["1"] * 9 + ["fold('t1/i2-i7', 'gist')", "2"]]
    agent, _ = on_messages([*says, Say("done")])
    agent.run("go")
    history = lab.load(agent.journal_path)
    assert len(rebases(agent)) > 1
    assert len(lab.blame(history, "prices.item7")) >= 10
    assert history.state("t1/i5")["prices"] != history.state("t1/i6")["prices"]
    assert "cost more to keep" in in_process("show", agent.session_id).stdout
    rows = {row.strategy: row for row in lab.compare(history, caches=["anthropic"]).rows}
    assert rows["addenda"].tokens < 0.7 * rows["pruned"].tokens
    assert rows["snapshots"].hit_rate > 0.6  # its own history is not rewritten by our rebases


class ShortLived(ScriptedModel):
    """Its cache lasts for a second. A step costs a dollar, and a renewal a quarter."""

    renewals = 0

    async def describe(self):
        return Route("anthropic", "claude-sonnet-5-6", cache_seconds=1)

    async def stream(self, prompt):
        if prompt.max_output:
            assert prompt == self.prompts[-1]
            self.renewals += 1
            yield Reply("cut", stop="length", usage=Usage(2000, 2000, 0, 1, 0.25))
            return
        async for part in super().stream(prompt):
            yield evolve(part, usage=Usage(2000, 0, 2000, 9, 1.0)) if type(part) is Reply else part


@pytest.fixture
def run_a_long_cell(make_agent, clock):
    """Takes a turn whose cell lasts for longer than any number of renewals that could follow."""
    clock.skip_waits()

    async def wait():
        for _ in range(1000):
            await asyncio.sleep(0)

    return lambda model, **options: make_agent(model, tools=[wait], **options).run("go")


@pytest.mark.parametrize(
    ("options", "renewals", "cost"),
    [({}, 0, 2.0), ({"keep_warm": True, "max_cost": 1.2}, 1, 1.25)],
)
def test_a_renewal_is_counted_and_keeps_to_the_cost_limit(run_a_long_cell, options, renewals, cost):
    model = ShortLived([{"code": "wait()"}, DONE])
    turn = run_a_long_cell(model, **options)
    assert (model.renewals, turn.usage.cost) == (renewals, cost)


def test_renewals_end_once_a_write_would_have_been_cheaper(run_a_long_cell, monkeypatch):
    rules = evolve(CACHES["anthropic"], ttl=1, read=0.5)
    monkeypatch.setattr("addenda.loop._requests.rules_for", lambda *_: rules)
    model = ShortLived([{"code": "wait()"}, DONE])
    assert run_a_long_cell(model, keep_warm=True).answer == "done"
    assert model.renewals == 1


@pytest.mark.slow
@pytest.mark.parametrize("wire", [Messages, Responses])
def test_a_renewal_hits_a_strict_servers_cache(on_messages, closing, monkeypatch, workspace, wire):
    rules = evolve(CACHES["anthropic"], ttl=2)
    monkeypatch.setattr("addenda.loop._requests.rules_for", lambda *_: rules)
    server = closing(wire())

    def approve(_):
        eventually(lambda: len(server.requests) == 2)
        return False

    says = [*[Say(cells=("shell('true')",))] * 2, Say("done")]  # the renewal's cell must not run
    agent, _ = on_messages(says, server, keep_warm=True, approve=approve, workspace=workspace)
    assert agent.run("go").answer == "done"
    (total, _, _), (_, read, written), _ = server.counts
    assert (read, written) == (total, 0)
    assert 16 in server.requests[1].body.values()
