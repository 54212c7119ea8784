import asyncio
import json

import pytest

from addenda import events, lab
from addenda.context._window import estimate_tokens
from addenda.errors import ConfigError, ModelError
from addenda.loop import Decision
from addenda.models import Call, Opaque, Reply, ScriptedModel
from addenda.renderers import render_prompt
from addenda.renderers._instructions import GIST_FOLLOWS
from tests.support import DONE, addenda, asks_for_gist, body, results, run_prompt

GIST = {"text": "I was counting."}


def wants_gist(prompt):
    return asks_for_gist(prompt.messages[-1].text)


def with_gists(*replies, gist=GIST):
    """A model that plays `replies`, and writes a gist whenever it is asked for one."""
    rest = ({"code": r} if isinstance(r, str) else r for r in replies)

    def answer(prompt):
        reply = gist if wants_gist(prompt) else next(rest)
        return reply(prompt) if callable(reply) else reply

    return ScriptedModel([answer] * 9999)


def stored(agent, kind):
    return [event for event in lab.load(agent.journal_path).events if isinstance(event, kind)]


def signed(code):
    return Reply(calls=(Call("c", "python", json.dumps({"code": code})),), opaque=Opaque("w", "[]"))


def test_a_fold_leaves_the_gist_and_the_net_delta_and_keeps_the_prefix(scripted):
    cells = [
        "a = 1",
        "session['memory']['k'] = 1; print('noise')",
        "session['memory']['k'] = 2",
        "b = 1",
    ]
    cells += ["fold('t1/i2-i3', 'k is set')", "history('t1/i2')[0]['result']"]
    agent, model = scripted(*map(signed, cells), DONE)
    agent.run("go")
    before, after = model.prompts[4], model.prompts[5]
    assert (after.system, after.messages[:3]) == (before.system, before.messages[:3])
    gist = after.messages[3].text
    assert gist.startswith('<context t1/i2-i3>\nsession["memory"]["k"] = 2\n')
    assert gist.endswith("k is set")
    assert "noise" not in render_prompt(after)
    assert [bool(m.opaque) for m in after.messages if m.calls] == [True, False, False]
    assert results(model)[-1] == "noise"
    (declared,) = stored(agent, events.BreakDeclared)
    assert (declared.cause, declared.tokens > 0) == ("fold", True)
    assert lab.verify(lab.load(agent.session_id)).ok


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("fold('t1', 'g')", "not settled"),
        ("fold('t1/i5', 'g')", "not settled"),
        ("fold('t1/i2', 'g')", "already one gist"),
        ("fold('t1/i3-i1', 'g')", "not a run of steps"),
        ("fold('t0', 'g')", "no step in t0"),
        ("fold(['t1/i4'], ' ')", "a gist needs"),
    ],
)
def test_a_fold_that_cannot_be_is_an_error_in_the_cell(scripted, call, error):
    agent, model = scripted("1", "2", "fold('t1/i1, t1/i2', 'g')", "4", call, DONE)
    agent.run("go")
    assert error in results(model)[-1]


def test_a_large_fold_rebases_and_the_users_request_survives(scripted):
    noise = "x = session['memory']['k'] = 1; print('z' * 9000)"
    agent, model = scripted(noise, noise, "fold('t1/i1-i2', 'the gist')", "x", DONE)
    agent.set_note("app", "a note")
    agent.run("my exact words")
    after = model.prompts[3]
    assert '"memory": {"k": 1}' in after.system.block
    assert 'session["notes"] = {"app": "a note"}' in after.messages[0].text
    assert body(after.messages[0]) == f"my exact words\n\n{GIST_FOLLOWS}\nthe gist"
    assert [e.cause for e in stored(agent, events.BreakDeclared)] == ["rebase"]
    assert lab.verify(lab.load(agent.session_id)).ok


def test_the_user_can_fold(make_agent):
    agent = make_agent(model := with_gists("print('z' * 5000)", DONE, DONE, DONE))
    agent.run("one")
    agent.run("two")
    assert "tokens freed" in agent.command("/fold t2 it was brief")
    agent.command("/fold")
    agent.run("three")
    assert "zzz" not in render_prompt(model.prompts[-1])


@pytest.mark.slow
def test_a_thousand_steps_in_eight_thousand_tokens(make_agent):
    plant = [
        "session['memory']['code'] = 'alpha'",
        "kept = 'beta'",
        "print('the word is', 'gam' + 'ma')",
    ]
    work = (f"total = {n}; print('line of output ' * {n % 40})" for n in range(994))
    recall = "session['memory']['code'], kept, history(contains='word is gamma')[0]['result']"
    model = with_gists(
        *plant, *work, f"found = {recall}", "update_goal('complete'); finish(found)", "1"
    )
    agent = make_agent(model, context_limit=8000, checkpoint=False)
    agent.set_goal("count", budget=1000)
    turn = agent.run("count, then report")
    assert (turn.value, turn.steps) == (["alpha", "beta", "the word is gamma"], 999)
    assert agent.goal.status == "complete"
    prompts = model.prompts
    assert max(estimate_tokens(render_prompt(prompt)) for prompt in prompts[::7]) <= 8000
    assert max(event.tokens for event in stored(agent, events.RequestSent)) <= 8000
    asked = [n for n, prompt in enumerate(prompts) if wants_gist(prompt)]
    assert len(asked) > 10
    assert all(prompts[n].extends(prompts[n - 1]) for n in asked)
    assert "count, then report" in prompts[-1].messages[0].text
    assert any("hint" in run_prompt(prompt)["utilization"] for prompt in prompts[: asked[0]])
    assert len(stored(agent, events.Decided)) == 999
    assert lab.verify(lab.load(agent.session_id)).ok


@pytest.mark.slow
def test_a_flood_near_the_limit_is_capped_and_the_names_outlive_the_compaction(make_agent):
    filler = ["print('x' * 1500)"] * 10
    cells = [
        "rows = [1, 2]\ndef score(rows): return sum(rows)",
        *filler,
        "print('z' * 2_000_000)",
        *filler,
    ]
    model = with_gists(*cells, "score(rows), len(recall('t1/i12'))", DONE)
    agent = make_agent(model, context_limit=8000)
    agent.run("my task")
    assert "(3, 2000001)" in results(model)
    assert '"score": "def(rows)"' in model.prompts[-1].system.block


def test_a_prefix_that_cannot_fit_is_named_and_nothing_is_sent(make_agent):
    agent = make_agent(model := with_gists(DONE), context_limit=4000, instructions="word " * 3000)
    turn = agent.run("go")
    assert (turn.stop_reason, model.prompts) == ("context_full", [])
    assert "the system text (tools, instructions and the dict) takes" in turn.error


def test_a_summariser_that_returns_nothing_is_tried_three_times_and_history_is_kept(make_agent):
    model = with_gists(*["print('x' * 1500)"] * 30, gist={"text": ""})
    agent = make_agent(model, context_limit=8000)
    turn = agent.run("go")
    assert (turn.stop_reason, sum(map(wants_gist, model.prompts))) == ("context_full", 3)
    assert len(lab.load(agent.session_id).prompt().messages) == 2 * turn.steps + 1


def test_a_request_too_large_for_the_window_does_not_kill_the_session(make_agent):
    agent = make_agent(with_gists(DONE), context_limit=8000)
    assert agent.run("word " * 20_000).stop_reason == "context_full"
    assert agent.run("never mind").answer == "done"


def overflow(_):
    raise ModelError("prompt is too long", "overflow")


@pytest.mark.parametrize(("refusals", "decided"), [(1, ["compact"]), (2, ["compact", "hand off"])])
def test_an_overflow_from_the_provider_leads_to_compaction_then_handoff(
    make_agent, refusals, decided
):
    agent = make_agent(
        with_gists(*["print('x' * 2000)"] * 30, *[overflow] * refusals, DONE), session_id="s"
    )
    assert agent.run("go").answer == "done"
    decisions = [e.action for e in lab.load("s").events if isinstance(e, events.Decided)]
    assert [action for action in decisions if action != "continue"] == decided


def test_a_provider_that_always_overflows_is_not_asked_for_ever(make_agent):
    assert make_agent(ScriptedModel([overflow] * 99)).run("go").stop_reason == "context_full"


@pytest.mark.slow
def test_a_handoff_keeps_the_sandbox_and_the_totals_and_resume_follows_it(make_agent, home):
    actions = iter(["continue", "hand off"])

    def policy(situation):
        return Decision(next(actions, "continue"), "a new phase")

    model = with_gists(
        "lazy = iter([7, 8]); x = session['memory']['m'] = 1", "y = next(lazy)", DONE
    )
    with make_agent(model, session_id="s", policy=policy) as agent:
        agent.set_note("app", "a note")
        agent.run("my task")
        assert agent.session["id"] == agent.session_id != "s"
        assert "my task" in model.prompts[-1].messages[0].text
    manifest = json.loads((home / "sessions/s/handoff.json").read_text())
    assert (manifest["to"], manifest["reason"]) == (agent.session_id, "a new phase")

    resumed = make_agent(
        with_gists("finish([x, y, session['notes'], len(history('t1/i1'))])"), session_id="s"
    )
    assert asyncio.run(resumed.arun("again")).value == [1, 7, {"app": "a note"}, 1]
    assert (resumed.session_id, resumed.session["turn"]) == (agent.session_id, 2)
    assert [lab.verify(lab.load(name)).ok for name in ("s", agent.session_id)] == [True, True]
    resumed.close()
    addenda("sessions", "--remove", agent.session_id)
    assert not list((home / "sessions").iterdir())


def test_removing_notes_that_filled_the_window_lets_the_session_go_on(make_agent):
    agent = make_agent(with_gists(DONE), context_limit=8000)
    for text, stop in (("word " * 790, "context_full"), ("", "answered")):
        for app in "abcdef":
            agent.set_note(app, text)
        assert agent.run("go").stop_reason == stop


def test_an_unfinished_task_outlives_a_fold_in_a_later_turn(make_agent):
    agent = make_agent(model := with_gists("print('x' * 5000)", DONE, DONE), max_steps=1)
    agent.run("the real task")
    agent.command("/fold")
    agent.run("go on")
    assert "the real task" in model.prompts[-1].messages[0].text


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "compactions"), [(4000, range(1, 5)), (10, range(5, 7))])
def test_a_threshold_of_ones_own_is_stated_and_kept(make_agent, threshold, compactions):
    cells = iter([{"code": "print('word ' * 100)"}] * 28 + [DONE])

    def reply(prompt):
        return {"text": "A gist."} if wants_gist(prompt) else next(cells)

    agent = make_agent(ScriptedModel([reply] * 60), fold_above=threshold, context_limit=200_000)
    seen = []
    assert agent.run("go", on_event=seen.append).answer == "done"
    assert agent.session["utilization"]["fold_above"] == threshold
    assert sum(isinstance(event, events.Folded) for event in seen) in compactions
    assert max(e.tokens for e in seen if isinstance(e, events.RequestSent)) <= 4400
    assert lab.verify(lab.load("last")).ok


def test_a_policys_unknown_action_is_refused_before_it_reaches_the_journal(scripted):
    agent, _ = scripted(DONE, policy=lambda _: Decision("handoff", "a misspelling"))
    with pytest.raises(ConfigError, match="needs one of 'continue', 'compact', 'hand off'"):
        agent.run("go")
