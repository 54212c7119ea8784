"""Strategies, simulated caches and their reports, on a real scripted session."""

import csv
import io
import itertools
import json
import threading

import attrs
import pytest
from attrs import evolve

from addenda import Agent, events, lab
from addenda.context._messages import Place
from addenda.errors import ConfigError
from addenda.lab import Rules, compare, measure, probe, tune, with_strategy
from addenda.lab._cache._page import as_page
from addenda.lab._cache._recording import Arm, recorded, with_state
from addenda.lab._cache._report import answers, basis, findings, probe_answer, tables
from addenda.lab._cache._simulator import Piece, Traffic, Use, common_length
from addenda.lab._cache._strategies import STRATEGIES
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
    Usage,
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
    for request, prompt in zip(requests, Arm(strategy, strategy).prompts(requests), strict=True):
        text = "\n".join([prompt.system.text, *(message.text for message in prompt.messages)])
        scope, expected = {}, run_prompt(request.prompt)
        exec(text.rpartition("<state>\n")[2].partition("\n</state>")[0], scope)
        del expected["utilization"]
        assert scope["session"] == expected
        assert "<context" not in text
    assert text.count("<state>\n") == (STEPS if strategy == "snapshots" else 1)


def test_pruning_keeps_the_deltas_and_the_last_results(history):
    *_, prompt = Arm("pruned", "pruned").prompts(recorded(history))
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
        ({"markers": True, "block": 4}, [0, 4, 8]),
    ],
)
def test_each_rule_of_a_cache(rules, cached):
    uses = simulate(["sssss aaaaa", "sssss aabbb", "sssss aaaaa cc"], **rules)
    assert [use.cached for use in uses] == cached


def test_a_cache_without_markers_charges_for_writes_if_its_rules_do():
    requests = ["sss aa", "sss aa bb", "sss aa bb c"]
    assert [use.written for use in simulate(requests, write=2, minimum=6)] == [0, 7, 1]
    assert [use.written for use in simulate(requests)] == [0, 0, 0]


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
    assert "As recorded, entries on anthropic last 1h." in basis(found)


@pytest.mark.slow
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
        ({"strategies": ["builtins:dict"]}, "has no method rewrite"),
        ({"strategies": ["builtins:nothing"]}, "cannot be loaded"),
        ({"strategies": [object()]}, "object has no method rewrite"),
        ({"switches": ["x"]}, "no switch"),
        ({"caches": ["x"]}, "no cache"),
        ({"caches": [{"name": "x"}]}, "must be a lab.Rules"),
        ({"caches": ["vllm", Rules(name="vllm")]}, "two caches are named 'vllm'"),
        ({"caches": [Rules(name="x", block=0)]}, "block of the cache 'x' must be a whole number"),
        ({"caches": [Rules(name="x", read=-1)]}, "read of the cache 'x' must be a number from 0"),
        ({"caches": [Rules(name="x", write=0)]}, "write of"),
        ({"caches": [Rules(name="x", ttl="5m")]}, "ttl of .* not '5m'"),
        ({"caches": [Rules(name="x", dollars=float("nan"))]}, "dollars of"),
        ({"caches": [Rules(name="x", longer=((60, 2),))]}, "ttl of .* not None"),
        ({"caches": [Rules(name="x", ttl=1, longer=(60, 2))]}, "pairs of"),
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


@attrs.define
class Own:
    """A user's strategy, given as an object."""

    rewrite: object


def in_system(step, text):
    return evolve(step.bare, system=evolve(step.bare.system, block=text))


def without_a_delta(step):
    messages = step.prompt.messages
    return evolve(step.prompt, messages=messages[:2] + messages[4:] if messages[5:] else messages)


def without_memory(step):
    del step.state["memory"]
    return in_system(step, json.dumps(step.state))


@pytest.fixture(scope="module")
def noted(tmp_path_factory):
    """A session whose conversation repeats its state, which has text that JSON must escape."""
    note = 'Zoë said "no"\nin C:\\new\t東京 😀'
    cells = [f"session['memory']['note'] = {note!r}; print({note!r})", "1", "2"]
    model = ScriptedModel([*({"code": cell} for cell in cells), DONE])
    return run(model, home=tmp_path_factory.mktemp("home"))


@pytest.mark.parametrize(
    ("rewrite", "lack"),
    [
        (lambda step: step.bare, r"session\["),
        (lambda step: in_system(step, step.prompt.system.block), r"session\["),
        (lambda step: in_system(step, step.snapshots[0]), r"session\["),
        (lambda step: in_system(step, str(hash(step.snapshot))), r"session\["),
        (without_a_delta, r'session\["memory"\]\["note"\]'),
        (without_memory, r'session\["memory"\]\["note"\]'),
    ],
    ids=["none", "no deltas", "stale", "a hash", "a lost delta", "a part"],
)
def test_a_strategy_that_does_not_convey_the_state_is_not_priced(noted, rewrite, lack):
    with pytest.raises(ConfigError, match=f"Own does not convey the state: at t1.* {lack}"):
        compare(noted, strategies=["addenda", Own(rewrite)])


def test_nothing_is_sent_for_a_strategy_without_state_but_a_session_may_try_it(history, server):
    settings, stateless = ModelSettings(base_url=server.url), Own(lambda step: step.bare)
    with pytest.raises(ConfigError, match="does not convey"):
        measure(history, "chat:m", settings, strategies=["addenda", stateless])
    with pytest.raises(ConfigError, match="does not convey"):
        probe("chat:m", settings, strategies=["addenda", stateless])
    assert server.requests == []
    assert run(with_strategy(script(), stateless)).route().strategy == "Own"


@pytest.mark.parametrize("write", [json.dumps, repr, ascii, lambda s: json.dumps(s, indent=2)])
def test_the_state_may_be_conveyed_in_any_format(noted, write):
    found = rows(noted, strategies=[Own(lambda step: in_system(step, write(step.state)))])
    assert found["Own"].tokens > 0


@pytest.mark.parametrize("name", [name for name in STRATEGIES if name != "addenda"])
def test_a_built_in_rival_passes_the_check_and_costs_the_same_as_an_object(noted, name):
    found = rows(noted, strategies=[name, STRATEGIES[name], STRATEGIES[name]()])
    assert len(found) == 3
    assert len({row.cost for row in found.values()}) == 1


@pytest.mark.slow
def test_each_run_of_an_object_starts_afresh_in_any_process(history):
    class Growing:
        name, calls = "addenda", 0

        def rewrite(self, step):
            self.calls += 1
            return in_system(step, step.snapshot + " pad" * self.calls)

    for workers in (None, 1):
        options = {"caches": ["vllm"], "sweep": {"pause": [1, 2]}, "workers": workers}
        found = compare(history, strategies=[Growing()], **options).rows
        assert [(row.strategy, row.cost) for row in found] == [("addenda 2", found[0].cost)] * 3


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda step: 1 / 0, "failed: ZeroDivisionError"),
        (lambda step: step.snapshot, "must return a Prompt"),
        (lambda step: in_system(step, step.state), "must return a Prompt"),
        (lambda step: evolve(in_system(step, step.snapshot), messages=()), "must return a Prompt"),
        (threading.Lock(), "cannot be copied; give its class"),
    ],
)
def test_a_faulty_strategy_is_named(history, rewrite, message):
    with pytest.raises(ConfigError, match=f"the strategy Own {message}"):
        compare(history, strategies=[Own(rewrite)])


def test_the_report_says_who_leaves_out_conversation(history):
    said = "Part of the conversation is left out by pruned. "
    assert sum(line.startswith(said) for line in compare(history).assumptions) == 1


def table_in(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


OWN = """
from attrs import evolve
from addenda import lab

RULES = lab.Rules(name="@mine", ttl=60, longer=[[600, 2]], read=0.5, dollars=1)

class Last:
    def rewrite(self, step):
        system = evolve(step.bare.system, anchor="", instructions="", block=step.snapshot)
        return evolve(step.bare, system=system, messages=[step.bare.messages[-1]])
"""


def test_the_command_reports_on_a_users_own_strategy_and_rules(history, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "=<b>.py").write_text(OWN, "utf-16", newline="\r\n")
    name = "=<b>.py:Last"
    flags = ["--strategy", "addenda", "--strategy", name, "--csv", "a.csv", "--html", "a.html"]
    done = in_process("cache", "compare", history.path, *flags, "--cache", "=<b>.py:RULES")
    assert f"cheapest: {name} ($" in done.stdout, done.stderr
    assert f"conversation is left out by {name}" in done.stdout
    table = table_in((tmp_path / "a.csv").read_text())
    assert [(row["cache"], row["strategy"]) for row in table] == [
        ("'@mine", "addenda"),
        ("'@mine", f"'{name}"),
    ]
    assert table[0]["command"].endswith("--cache '=<b>.py:RULES'")
    page = (tmp_path / "a.html").read_text()
    assert page.count("<svg") == 1
    assert "<b>" not in page


def test_a_saved_row_keeps_format_1_and_is_enough_to_make_it_again(history):
    mine = Rules(name="mine", ttl=60, longer=((600, 2),), read=0.2, output=3, dollars=1)
    sweep = {"ttl": [600], "pause": [100], "state": [90]}
    text = lab.as_csv(compare(history, strategies=["rerender"], caches=[mine], sweep=sweep))
    assert text.startswith(
        "format,source,cache,strategy,ttl,pause,fold,state,churn,tokens,cached,written,computed,"
        "hit_rate,cost,dollars,relative,folds,predicted_cached,first_token_seconds,"
    )
    as_recorded, row = table_in(text)
    assert (row["format"], as_recorded["lifetime"], row["lifetime"]) == ("1", "60", "600")
    assert (row["session"], row["requests"]) == (history.path.parent.name, str(STEPS))
    again = compare(
        history,
        strategies=[row["strategy"]],
        caches=[Rules(**json.loads(row["rules"]))],
        sweep={name: [float(row[name])] for name in ("ttl", "pause", "state", "churn")},
    )
    assert again.rows[-1].cost == float(row["cost"]) != float(as_recorded["cost"])


def test_the_headline_of_a_sweep_counts_the_losses_on_its_page(history):
    arms = ["addenda", "last-message"]
    found = compare(history, strategies=arms, caches=["llama.cpp"], sweep={"pause": range(11)})
    costs = [100, 150, 100, 100, *[100, 60] * 9, 100, 99.9]
    found = evolve(found, rows=tuple(map(lambda r, c: evolve(r, cost=c), found.rows, costs)))
    assert list(answers(found)) == [
        "addenda loses in 10 of 12 simulated cases: to last-message in 10",
        "cheapest as recorded: addenda (100 tokens, 33% less than last-message), on llama.cpp",
    ]
    winners = [row[-1] for row in list(tables(found))[-1].rows]
    assert winners == ["addenda", "a tie", *["last-message"] * 10]
    assert next(findings(found)) == (
        "addenda loses on llama.cpp, pause 1: last-message costs 40% less than it does."
    )
    close = evolve(found, rows=found.rows[:2] + found.rows[-2:])
    assert next(findings(close)).endswith("costs 0.10% less than it does.")
    tied = evolve(found, rows=found.rows[:4])
    assert next(answers(tied)) == "addenda is cheapest in all 2 simulated cases, but ties in 1"


def test_the_terminal_and_the_page_are_headed_by_the_losses_in_the_table(history, tmp_path):
    flags = ["--sweep", "state=50,2000", "--sweep", "churn=0,1", "--cache", "anthropic"]
    files = ["--csv", tmp_path / "a.csv", "--html", tmp_path / "a.html"]
    shown = in_process("cache", "compare", history.path, *flags, *files).stdout
    costs = [float(row["cost"]) for row in table_in((tmp_path / "a.csv").read_text())]
    lost = sum(min(costs[n : n + 5]) < costs[n] for n in range(0, len(costs), 5))
    headline = f"addenda loses in {lost} of 5 simulated cases"
    assert f"\n\n{headline}" in shown
    assert f'class="lead"><div>{headline}' in (tmp_path / "a.html").read_text()


def test_a_measured_loss_comes_before_a_simulated_win(history):
    def trial(name, cached, error=None):
        return lab.Trial(name, (), (Usage(100, cached, 0, 1),), (0.1,), error)

    found = compare(history, strategies=["addenda", "rerender", "pruned"], caches=["llama.cpp"])
    trials = trial("addenda", 0), trial("rerender", 50), trial("pruned", 99, "too long")
    live = lab.Measurement("chat:m", CACHES["vllm"], "its own", trials)
    measured, simulated = answers(found, live)
    assert measured.startswith("fewest tokens computed: rerender (50, 50% less than addenda)")
    assert simulated.startswith("cheapest in simulation: addenda")
    last = table_in(lab.as_csv(found, live))[-1]
    assert (last["source"], last["requests"], last["error"]) == ("measured", "1", "too long")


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
        return " ".join(shown[shown.index("\ncheapest") :].split()).partition(", on ")[0]

    assert headline("--sweep", "fold=16k,32k").startswith("cheapest settings for addenda:")
    assert headline("--switch", "clock").endswith("less than rerender)")


def test_the_page_has_every_chart_with_whole_labels(history):
    found = compare(history, strategies=["addenda"], caches=["vllm"], sweep={"pause": [1, 2]})
    label = "a strategy with a very long name"
    rows = [evolve(r, cache=f"c{n}", strategy=label) for n in range(60) for r in found.rows]
    page = as_page(evolve(found, rows=tuple(rows)))
    assert page.partition("Simulated sweeps")[2].count(f">{label}<") == 60


def test_the_command_asks_before_it_sends(history, server):
    flags = ["cache", "compare", history.path, "--strategy", "addenda", "--live"]
    flags += ["--model", "chat:m", "--base-url", server.url]
    refused = in_process(*flags)
    assert (refused.returncode, server.requests) == (2, [])
    assert f"{STEPS} requests" in refused.stderr
    server.responses = [says("x")] * STEPS
    (trial,) = json.loads(in_process(*flags, "--yes", "--json").stdout)["live"]["trials"]
    assert [usage["cache_read"] for usage in trial["reported"]] == [None] * STEPS


@pytest.mark.slow
def test_the_probe_asks_before_it_sends(server):
    refused = in_process("cache", "probe", "--model", "chat:m", "--base-url", server.url)
    assert (refused.returncode, server.requests) == (2, [])
    assert "To send to chat:m: 100 requests" in refused.stderr


def test_the_probe_saves_each_answer_with_its_settings(server, tmp_path):
    server.responses = [says("=1+1\r,x")] * 4
    flags = ["--deltas", "1", "--trials", "2", "--strategy", "rerender", "--yes"]
    command = ["cache", "probe", "--model", "chat:m", "--base-url", server.url, *flags, "--csv"]
    (path := tmp_path / "a.csv").write_text("mine")
    assert (in_process(*command, path).returncode, server.requests) == (2, [])
    path.unlink()
    assert "rerender was right 0 of 4 times" in in_process(*command, path).stdout
    table = table_in(text := path.read_bytes().decode())
    assert [row["trial"] for row in table] == ["0", "0", "1", "1"]
    settings = {"model": "chat:m", "state": "stock", "deltas": "1", "max_output_tokens": "1024"}
    assert table[0].items() >= (settings | {"reply": "'=1+1\r,x", "verdict": "other"}).items()
    assert "--trials 2" in table[0]["command"]
    assert server.url not in text


def test_the_probes_headline_says_where_deltas_lose():
    right = {("addenda", 1): 20, ("rerender", 1): 20, ("addenda", 10): 18, ("rerender", 10): 19}
    right |= {("addenda", 50): 5, ("rerender", 50): 20}
    given = [
        lab.Answer(name, depth, "k", 1, "", "right" if n < count else "stale")
        for (name, depth), count in right.items()
        for n in range(20)
    ]
    assert list(probe_answer(given)) == [
        "addenda loses after 10 deltas: 18 of 20 right, against 19 for rerender; "
        "the intervals overlap, so more --trials may differ",
        "addenda loses after 50 deltas: 5 of 20 right, against 20 for rerender",
    ]
    assert next(probe_answer(given[:40])).startswith("addenda was right 20 of 20 times, and no")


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
