"""Strategies, simulated caches and their reports, on a real scripted session."""

import csv
import itertools
import json

import pytest
from attrs import evolve

from addenda import Agent, lab
from addenda.context._messages import Place
from addenda.errors import ConfigError
from addenda.lab._cache import Rules, compare, measure, probe, with_strategy
from addenda.lab._cache._recording import recorded, with_state
from addenda.lab._cache._simulator import Traffic, Use
from addenda.lab._cache._switches import prompts_of
from addenda.lab._cache._tokens import Piece, common_length
from addenda.models import (
    Call,
    Message,
    ModelSettings,
    Opaque,
    Prompt,
    Reply,
    ScriptedModel,
    System,
)
from tests.servers import failure, says
from tests.support import DONE, addenda, run_prompt

STEPS = 10


def run(model, **options):
    ticks = itertools.count()

    def shop():
        return {"tick": next(ticks), "stock": {f"item{n}": n for n in range(40)}}

    with Agent(model, workspace=None, builtins=False, context=shop, **options) as agent:
        assert agent.run("count").answer == "done"
        return lab.load(agent.session_id, options.get("home"))


def script():
    def thinking(prompt):
        code = json.dumps({"code": f"print('line {len(prompt.messages)} ' * 60)"})
        call = Call(f"c{len(prompt.messages)}", "python", code)
        return Reply("", (call,), "calls", reasoning="hm " * 30, opaque=Opaque("chat/1", "null"))

    return ScriptedModel([*[thinking] * (STEPS - 1), DONE])


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADDENDA_VOCABULARY", "off")
        return run(script(), home=tmp_path_factory.mktemp("home"))


def rows(history, **options):
    return {row.strategy: row for row in compare(history, **options).rows}


@pytest.mark.parametrize("strategy", ["rerender", "snapshots", "last-message"])
def test_a_rival_shows_the_true_state_and_no_delta(history, strategy):
    requests = recorded(history)
    for request, prompt in zip(requests, prompts_of(requests, strategy, None), strict=True):
        text = "\n".join([prompt.system.text, *(message.text for message in prompt.messages)])
        scope, expected = {}, run_prompt(request.prompt)
        exec(text.rpartition("<state>\n")[2].partition("\n</state>")[0], scope)
        del expected["utilization"]
        assert scope["session"] == expected
        assert "<context" not in text
    assert text.count("<state>\n") == (STEPS if strategy == "snapshots" else 1)


def test_pruning_keeps_the_deltas_and_the_last_results(history):
    *_, prompt = prompts_of(recorded(history), "pruned", None)
    assert run_prompt(prompt) == history.state()
    assert sum("line" in message.text for message in prompt.messages) == 3


class Letters:
    """A token a letter, so that the expected figures can be counted by eye."""

    def pieces(self, prompt):
        texts = [*prompt.system.parts, *(message.text for message in prompt.messages)]
        return [vars(self).setdefault(text, Piece(text, len(text))) for text in texts]

    def shared(self, one, other):
        return common_length(one.content, other.content)


def simulate(requests, times=(0, 1, 2), hindsight=False, **rules):
    prompts = [
        Prompt(System(None, system, "", ""), tuple(Message("user", Place(1), t) for t in texts))
        for system, *texts in map(str.split, requests)
    ]
    traffic = Traffic(prompts, Letters())
    return traffic.simulate(Rules(name="", like="", **rules), times, hindsight=hindsight)


@pytest.mark.parametrize(
    ("rules", "cached"),
    [
        ({}, [0, 7, 10]),
        ({"block": 4}, [0, 4, 8]),
        ({"one_slot": True}, [0, 7, 7]),
        ({"minimum": 8}, [0, 0, 10]),
        ({"ttl": 1}, [0, 7, 7]),
        ({"ttl": 0.5}, [0, 0, 0]),
        ({"markers": True}, [0, 5, 10]),
        ({"markers": True, "minimum": 6}, [0, 0, 10]),
        ({"markers": True, "ttl": 1}, [0, 5, 5]),
    ],
)
def test_each_rule_of_a_cache(rules, cached):
    uses = simulate(["sssss aaaaa", "sssss aabbb", "sssss aaaaa cc"], **rules)
    assert [use.cached for use in uses] == cached


def test_hindsight_writes_only_what_is_read_again():
    requests = ["sss aa X", "sss aa bb Y", "sss aa bb cc Z"]
    assert simulate(requests, markers=True, hindsight=True) == [
        Use(6, 0, 5),
        Use(8, 5, 2),
        Use(10, 7, 0),
    ]
    assert simulate(requests, markers=True)[1] == Use(8, 3, 5)


def test_ours_computes_each_token_once_and_each_switch_breaks_that(history):
    switches = ["clock", "shuffled-tools", "stripped-reasoning"]
    found = rows(history, caches=["llama.cpp"], switches=switches)
    ours = found.pop("addenda")
    assert ours.computed == ours.running_cost[-1] < ours.tokens / 4
    assert len(found) == 7
    assert all(row.computed > ours.computed for row in found.values())
    assert found["addenda + clock"].hit_rate < 0.02


def test_sweeps_and_where_ours_loses(history):
    sweep = {"pause": [1, 600], "ttl": [300, 3600], "fold": [2000], "churn": [0]}
    comparison = compare(history, caches=["anthropic"], sweep=sweep, workers=1)
    ours = {(g[0].conditions.pause, g[0].conditions.ttl): g[0] for g in comparison.groups()}
    assert ours[600, 300].cached == 0 < ours[600, 3600].cached == ours[1, 300].cached
    assert ours[1, 3600].cost > ours[1, 300].cost
    assert ours[1, 300].folds > 0 == ours[None, None].folds
    assert ours[1, 300] in [loser for loser, _ in comparison.losses()]
    assert comparison.break_evens[0].requests > 1


def test_a_swept_state_has_the_churn_asked_for(history):
    tables = [run_prompt(r.prompt)["app"] for r in with_state(recorded(history), 900, 0.1)]
    assert len(tables[0]) == 100
    assert {sum(a[k] != b[k] for k in a) for a, b in itertools.pairwise(tables)} == {10}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategies": ["best"]}, "no strategy"),
        ({"strategies": ["missing.py:X"]}, "cannot read"),
        ({"strategies": ["builtins:dict"]}, "cannot be loaded"),
        ({"switches": ["x"]}, "no switch"),
        ({"caches": ["x"]}, "no cache"),
        ({"sweep": {"x": [1]}}, "cannot be swept"),
        ({"sweep": {"churn": [float("nan")]}}, "from 0 to 1"),
        ({"sweep": {"ttl": range(99), "pause": range(99)}}, "the most is"),
    ],
)
def test_bad_choices_are_refused(history, options, message):
    with pytest.raises(ConfigError, match=message):
        compare(history, **options)


def test_the_command_reports_on_a_users_own_strategy(history, tmp_path):
    source = "class Stateless:\r\n    def rewrite(self, step):\r\n        return step.bare\r\n"
    (tmp_path / "=<b>.py").write_text(source, "utf-16")
    name = "=<b>.py:Stateless"
    flags = ["--strategy", "addenda", "--strategy", name, "--csv", "a.csv", "--html", "a.html"]
    done = addenda("cache", "compare", history.path, *flags, cwd=tmp_path)
    assert f"addenda does not win on vllm, as recorded: {name} costs" in done.stdout, done.stderr
    table = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [row["strategy"] for row in table] == ["addenda", f"'{name}"] * 4
    page = (tmp_path / "a.html").read_text()
    assert page.count("<svg") == 4
    assert "<b>" not in page


def test_live_arms_start_cold_and_nothing_goes_unconfirmed(history, server):
    settings, bills = ModelSettings(base_url=server.url), []
    assert measure(history, "chat:m", settings, confirm=bills.append) is None
    assert (bills[0].requests, server.requests) == (5 * STEPS, [])

    usage = {"prompt_tokens": 10, "completion_tokens": 1, "prompt_cache_hit_tokens": 7}
    server.responses = [says("x", {"usage": usage})] * (4 * STEPS - 1)
    server.responses.append(failure(400, {"error": {"message": "too long"}}))
    live = measure(history, "chat:m", settings, strategies=["addenda", "rerender"], repeats=2)
    marks = [request.body["messages"][0]["content"][:16] for request in server.requests]
    assert [len(list(run)) for _, run in itertools.groupby(marks)] == [STEPS] * 4
    assert len(set(marks)) == 4
    assert [trial.computed for trial in live.trials] == [3 * STEPS] * 3 + [3 * (STEPS - 1)]
    assert "too long" in live.trials[-1].error


def test_the_command_asks_before_it_sends(history, server):
    flags = ["cache", "compare", history.path, "--strategy", "addenda", "--live"]
    flags += ["--model", "chat:m", "--base-url", server.url]
    refused = addenda(*flags)
    assert (refused.returncode, server.requests) == (2, [])
    assert f"{STEPS} requests" in refused.stderr
    server.responses = [says("x")] * STEPS
    (trial,) = json.loads(addenda(*flags, "--yes", "--json").stdout)["live"]["trials"]
    assert [usage["cache_read"] for usage in trial["reported"]] == [None] * STEPS


def test_a_session_under_a_rival_is_marked_and_rewritten():
    model = script()
    route = run(with_strategy(model, "rerender")).route()
    assert (route.strategy, route.wire) == ("rerender", None)
    assert len({prompt.system.block for prompt in model.prompts}) == STEPS
    assert not any(message.opaque for message in model.prompts[-1].messages)


@pytest.mark.parametrize(("reads_deltas", "verdict"), [(True, "right"), (False, "stale")])
def test_the_probe_tells_tracking_from_reading_the_block(reads_deltas, verdict):
    def answer(prompt):
        state = run_prompt(prompt if reads_deltas else evolve(prompt, messages=()))
        return {"text": str(state["stock"][prompt.messages[-1].text.split('"')[-2]])}

    answers = probe(ScriptedModel([answer] * 10), trials=1, strategies=["addenda"])
    assert {answer.deltas for answer in answers} == {1, 10, 50}
    assert {answer.verdict for answer in answers} == {verdict}
