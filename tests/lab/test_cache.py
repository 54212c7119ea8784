"""Strategies, simulated caches and their reports, on a real scripted session."""

import csv
import itertools
import json

import attrs
import pytest
from attrs import evolve

from addenda import Agent, events, lab
from addenda.context._messages import Place
from addenda.errors import ConfigError
from addenda.lab import Rules, compare, measure, probe, tune, with_strategy
from addenda.lab._cache._page import as_page
from addenda.lab._cache._recording import prompts_of, recorded, with_state
from addenda.lab._cache._report import answers, findings, tables
from addenda.lab._cache._simulator import Piece, Traffic, Use, common_length
from addenda.loop import Decision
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
from addenda.models._presets import PRESETS
from addenda.models._prices import CACHES, lifetime_name, lifetimes, listed_prices
from tests.servers import failure, says
from tests.support import DONE, in_process, run_prompt

STEPS = 10


def run(model, **options):
    ticks = itertools.count()

    def shop():
        return {"tick": next(ticks), "stock": {f"item{n}": n for n in range(40)}}

    with Agent(model, workspace=None, builtins=False, context=shop, **options) as agent:
        assert agent.run("count").answer == "done"
        return lab.load(agent.session_id, home=options.get("home"))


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
    comparison = compare(history, caches=["anthropic"], sweep=sweep)
    ours = {
        (row.conditions.pause, row.conditions.ttl): row
        for row in comparison.rows
        if row.strategy == "addenda"
    }
    assert ours[600, 300].cached == 0 < ours[600, 3600].cached == ours[1, 300].cached
    assert ours[1, 3600].cost > ours[1, 300].cost
    assert ours[1, 300].folds > 0 == ours[None, None].folds
    assert next(findings(comparison)).startswith("addenda loses on anthropic, ttl ")
    assert comparison.cheapest == ()  # nobody can choose their pauses
    assert comparison.break_evens[0].requests > 1


def spaced(history, seconds):
    """With that long before each request."""
    sent = itertools.accumulate(isinstance(e, events.RequestSent) for e in history.events)
    records = (evolve(r, time=n * seconds) for r, n in zip(history.records, sent, strict=True))
    return evolve(history, records=tuple(records))


@pytest.mark.parametrize(("pause", "flag"), [(1, "as recorded"), (600, "--cache-ttl 1h --fold")])
def test_tuning_names_the_flags_or_says_to_change_nothing(history, pause, flag):
    tuned = tune(spaced(history, pause), caches=["anthropic"])
    assert tuned.cheapest[0].cost == min(row.cost for row in tuned.rows)
    assert next(answers(tuned)).startswith(f"cheapest: {flag}")


def test_only_lifetimes_that_a_provider_offers_are_priced(history):
    tuned = tune(history)
    for name, rules in CACHES.items():
        offered = PRESETS[name].cache_ttls if rules.ttl else {}
        assert {lifetime_name(ttl): ttl for ttl in lifetimes(rules)} == offered
        priced = {row.conditions.ttl for row in tuned.rows if row.cache == name}
        assert priced == {None, *offered.values()}


def test_as_recorded_means_with_the_lifetime_that_the_session_had(history):
    def hour(record):
        if not isinstance(record.event, events.Routed):
            return record
        return evolve(record, event=events.Routed(evolve(record.event.route, cache_seconds=3600)))

    hourly = evolve(history, records=tuple(map(hour, spaced(history, 600).records)))
    found = compare(
        hourly, strategies=["addenda"], caches=["anthropic"], sweep={"ttl": [300, 3600]}
    )
    as_recorded, short, long = (row.cost for row in found.rows)
    assert as_recorded == long < short


def test_handoffs_and_compactions_are_covered_and_can_be_undone():
    actions = iter(["continue"] * 3 + ["hand off"] + ["continue"] * 3 + ["compact"])
    cell, gist = {"code": "print('line ' * 300)"}, {"text": "a gist"}
    model = ScriptedModel([*[cell] * 3, gist, *[cell] * 4, gist, cell, DONE])
    history = run(model, policy=lambda _: Decision(next(actions, "continue"), "chosen"))
    sent = [prompt for n, prompt in enumerate(model.prompts) if n not in (3, 8)]
    assert [request.prompt for request in recorded(history)] == sent
    unfolded = [request.prompt for request in recorded(history, folds=False)]
    assert all(later.extends(earlier) for earlier, later in itertools.pairwise(unfolded))
    assert [run_prompt(p)["tick"] for p in unfolded] == [run_prompt(p)["tick"] for p in sent]
    found = compare(history, caches=["vllm"], sweep={"fold": [1e6], "state": [90]}, workers=1)
    assert (found.requests, found.rows[0].folds, found.rows[-1].folds) == (9, 2, 0)


def test_caches_with_the_same_figures_share_a_table(history):
    found = compare(history, caches=["vllm", "anthropic", evolve(CACHES["vllm"], name="twin")])
    assert [(table.title, table.headings[4]) for table in tables(found)] == [
        ("Simulated on vllm and twin", "cost in tokens"),
        ("Simulated on anthropic", "cost in $"),
    ]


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
        ({"sweep": {"ttl": [600]}}, "no cache offers a ttl of 10m: anthropic has 5m and 1h"),
        ({"sweep": {"fold": [0]}}, "from 1 to"),
        ({"sweep": {"x": [1]}}, "cannot be swept"),
        ({"sweep": {"churn": [float("nan")]}}, "from 0 to 1"),
        ({"sweep": {"ttl": range(99), "pause": range(99)}}, "the most is"),
    ],
)
def test_bad_choices_are_refused(history, options, message):
    with pytest.raises(ConfigError, match=message):
        compare(history, **options)


def test_the_command_reports_on_a_users_own_strategy(history, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = "class Stateless:\r\n    def rewrite(self, step):\r\n        return step.bare\r\n"
    (tmp_path / "=<b>.py").write_text(source, "utf-16")
    name = "=<b>.py:Stateless"
    flags = ["--strategy", "addenda", "--strategy", name, "--csv", "a.csv", "--html", "a.html"]
    done = in_process("cache", "compare", history.path, *flags)
    assert f"cheapest: {name} ($" in done.stdout, done.stderr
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


def test_a_report_overwrites_only_a_report(history, tmp_path):
    notes, flags = tmp_path / "notes.txt", ["--strategy", "addenda", "--cache", "vllm"]
    notes.write_text("mine")
    for kind in ("html", "csv"):
        command = ["cache", "compare", history.path, *flags, f"--{kind}"]
        assert in_process(*command, notes).returncode == 2
        assert [in_process(*command, tmp_path / kind).returncode for _ in "12"] == [0, 0]
    assert notes.read_text() == "mine"


def test_the_headline_says_what_it_is_about(history):
    def headline(*flags):
        strategies = "--strategy", "addenda", "--strategy", "rerender", "--cache", "anthropic"
        shown = in_process("cache", "compare", history.path, *strategies, *flags).stdout
        return " ".join(shown[shown.index("cheapest") :].split()).partition(", on ")[0]

    assert headline("--sweep", "fold=16k,32k").startswith("cheapest settings for addenda:")
    assert headline("--switch", "clock").endswith("less than rerender)")


def test_the_page_has_every_chart_with_whole_labels(history):
    found = compare(history, strategies=["addenda"], caches=["vllm"], sweep={"pause": [1, 2]})
    label = "a strategy with a very long name"
    rows = [evolve(r, cache=f"c{n}", strategy=label) for n in range(60) for r in found.rows]
    page = as_page(evolve(found, rows=tuple(rows)))
    assert page.partition("Simulated sweeps")[2].count(f">{label} ") == 60


def test_the_command_asks_before_it_sends(history, server):
    flags = ["cache", "compare", history.path, "--strategy", "addenda", "--live"]
    flags += ["--model", "chat:m", "--base-url", server.url]
    refused = in_process(*flags)
    assert (refused.returncode, server.requests) == (2, [])
    assert f"{STEPS} requests" in refused.stderr
    server.responses = [says("x")] * STEPS
    (trial,) = json.loads(in_process(*flags, "--yes", "--json").stdout)["live"]["trials"]
    assert [usage["cache_read"] for usage in trial["reported"]] == [None] * STEPS


def test_the_probe_asks_before_it_sends(server):
    refused = in_process("cache", "probe", "--model", "chat:m", "--base-url", server.url)
    assert (refused.returncode, server.requests) == (2, [])
    assert "To send to chat:m: 100 requests" in refused.stderr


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


@pytest.mark.parametrize("spec", ["anthropic:claude-sonnet-5-6", "openai:gpt-6.2-sol"])
def test_a_simulated_cache_charges_the_listed_prices_of_its_model(spec):
    provider, model = spec.split(":")
    rules, listed = CACHES[provider], listed_prices(provider, model)
    charged = [rules.dollars * share for share in (1, rules.output, rules.read, rules.write)]
    assert charged == pytest.approx(list(attrs.astuple(listed)))
