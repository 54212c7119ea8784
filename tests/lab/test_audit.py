"""Planted causes are found at their paths, and honest traffic is left alone."""

import copy
import json
import os
import random
import sys

import pytest

from addenda.errors import ConfigError
from addenda.lab._audit import _log, about_deltas, audit, first_break, what_if, where_it_went
from addenda.models._protocol import Prices
from tests.support import addenda

WIRES = ("messages", "responses", "chat")
SCHEMA = {"type": "object", "properties": {"path": {}, "line": {}}}


def request(wire, steps, task="a", system="Be brief.", tools=("read", "edit"), **how):
    """`results` replaces some steps' results, and `forget` drops their reasoning."""
    items = [{"role": "user", "content": how.get("question", f"Do task {task}.")}]
    for step in range(steps):
        call, thought = f"{task}_{step}", f"thought {task} {step}"
        result = how.get("results", {}).get(step, f"result {step} " * 20)
        thinks = step not in how.get("forget", ())
        if wire == "messages":
            thinking = [{"type": "thinking", "thinking": thought, "signature": "s"}] * thinks
            use = {"type": "tool_use", "id": call, "name": "read", "input": {}}
            answer = {"type": "tool_result", "tool_use_id": call, "content": result}
            items += [{"role": "assistant", "content": [*thinking, use]}]
            items += [{"role": "user", "content": [answer]}]
        elif wire == "responses":
            items += [{"type": "reasoning", "encrypted_content": thought}] * thinks
            items += [{"type": "function_call", "call_id": call, "name": "read", "arguments": "{}"}]
            items += [{"type": "function_call_output", "call_id": call, "output": result}]
        else:
            calls = [{"id": call, "function": {"name": "read", "arguments": "{}"}}]
            reasoning = {"reasoning_content": thought} if thinks else {}
            items += [{"role": "assistant", "content": None, "tool_calls": calls, **reasoning}]
            items += [{"role": "tool", "tool_call_id": call, "content": result}]
    body = {"model": how.get("model", "claude-sonnet-5-6")}
    schema = how.get("schema", SCHEMA)
    if wire == "messages":
        listed = [{"name": name, "input_schema": schema} for name in tools]
        return body | {"system": system, "tools": listed, "messages": items}
    listed = [{"name": name, "parameters": schema} for name in tools]
    if wire == "responses":
        return body | {"instructions": system, "tools": listed, "input": items}
    listed = [{"type": "function", "function": tool} for tool in listed]
    return body | {"tools": listed, "messages": [{"role": "system", "content": system}, *items]}


def talk(*texts, system="Be brief."):
    turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    return {"model": "m", "system": system, "messages": turns}


def interleaved(conversations, seed=0):
    turns = [requests for requests in map(list, conversations) for _ in requests]
    random.Random(seed).shuffle(turns)
    return [requests.pop(0) for requests in turns]


@pytest.fixture
def write(tmp_path):
    def write(entries):
        path = tmp_path / "log.jsonl"
        path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
        return path

    return write


SYSTEM_PATHS = ("$.system", "$.instructions", "$.messages[0].content")
CLOCKED = {"system": "It is 2026-03-01T10:00:07Z. Be brief."}
PLANTED = {
    "timestamp": ({"system": "It is 2026-03-01T10:00:41Z. Be brief."}, SYSTEM_PATHS),
    "changed system prompt": ({"system": "It is 2026-03-01T10:00:07Z. Be kind."}, SYSTEM_PATHS),
    "tool order": ({"tools": ("edit", "read")}, ("$.tools[0]",) * 3),
    "changed tools": ({"tools": ("read", "edit", "new")}, ("$.tools[2]",) * 3),
    "changed model": ({"model": "claude-opus-5-6"}, ("$.model",) * 3),
    "key order": (
        {"schema": {"type": "object", "properties": {"line": {}, "path": {}}}},
        tuple(
            f"$.tools[0].{p}.properties"
            for p in ("input_schema", "parameters", "function.parameters")
        ),
    ),
    "edited history": (
        {"results": {1: "[pruned]"}},
        ("$.messages[4].content[0].content", "$.input[6].output", "$.messages[5].content"),
    ),
    "dropped reasoning": (
        {"forget": (0, 1)},
        ("$.messages[1].content[0]", "$.input[1]", "$.messages[2].reasoning_content"),
    ),
}


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("cause", PLANTED)
def test_a_planted_cause_is_found_at_its_path_among_other_conversations(wire, cause, write):
    change, paths = PLANTED[cause]
    planted = [request(wire, n, **CLOCKED | (change if n >= 4 else {})) for n in range(7)]
    others = [[request(wire, n, task, **CLOCKED) for n in range(7)] for task in "bcdefg"]
    log = interleaved([planted, *others])
    report = audit(write(log))
    (found,) = report.findings
    assert (found.broken.cause, found.broken.path) == (cause, paths[WIRES.index(wire)])
    assert [found.earlier, found.later] == [f"line {log.index(planted[n]) + 1}" for n in (3, 4)]
    assert (report.requests, report.conversations) == (49, 7)


EVERY_STEP = {
    "a clock": lambda n: {"system": f"Now: Mon, March 2, 2026 9:{n:02} AM"},
    "a clock in the question": lambda n: {"question": f"[{1772000000 + n}] Do it."},
    "tools that flip": lambda n: {"tools": ("read", "edit")[:: (-1) ** n]},
    "an id": lambda n: {"system": f"Trace {n}23e4567-e89b-12d3-a456-426614174000"},
}


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("habit", EVERY_STEP)
def test_a_habit_breaks_every_request(wire, habit, write):
    talks = [[request(wire, n, task, **EVERY_STEP[habit](n)) for n in range(6)] for task in "abc"]
    report = audit(write(interleaved(talks)))
    (cause,) = {found.broken.cause for found in report.findings}
    assert cause == {"tools that flip": "tool order", "an id": "random id"}.get(habit, "timestamp")
    assert len(report.findings) == 15


@pytest.mark.parametrize("wire", WIRES)
def test_keeping_only_the_last_result_breaks_each_request(wire, write):
    log = [request(wire, n, results=dict.fromkeys(range(n - 1), "gone")) for n in range(6)]
    assert [found.later for found in audit(write(log)).findings] == [
        f"line {n}" for n in range(3, 7)
    ]


@pytest.mark.parametrize(
    "log",
    [
        [talk("q +state"), talk("q", "a", "r +state")],
        [talk("q", "a", "r +state"), talk("q", "a", "r", "b", "s +state")],
        [talk("q", "a", "r", "b", "s"), talk("r", "b", "s", "c", "t")],
        [talk("q", "a", "r", "b", "s"), talk("a summary", "b", "s", "c", "t")],
        [talk("q", "a", "r", "b", "s"), talk("q", "a", "edited", "b", "s", "c", "t")],
        [talk("q"), talk("q", "a", "r"), talk("q", "a", "gone", "b", "s")],
    ],
    ids=["first state", "last state", "window", "summary", "middle", "end"],
)
def test_rewritten_history_is_a_break(log, write):
    assert [found.broken.cause for found in audit(write(log)).findings] == ["edited history"]


START = [talk("q"), talk("q", "a", "r"), talk("q", "a", "r", "b", "s")]
HONEST = {
    "retries": [*START, START[2], START[1], START[0]],
    "another question": [*START, talk("q", "a", "R"), talk("q", "a", "R", "b", "s")],
    "another reply": [*START, talk("q", "A", "r"), talk("q", "A", "r", "b", "s")],
    "a branch whose start is missing": [*START, talk("q", "a", "R", "B", "S", "C", "T")],
    "a gap": [START[0], talk("q", "a", "r", "b", "s", "c", "t")],
    "one question, two prompts": [
        talk("q"),
        talk("q", system="B"),
        talk("q", "a", "r", system="B"),
    ],
    "shared examples": [talk("x", "y", "q1"), talk("x", "y", "q2"), talk("x", "y", "q3", "a", "r")],
    "shared examples, two prompts": [talk("x", "y", "q1"), talk("x", "y", "q2", system="B")],
    "two models": [START[2], START[2] | {"model": "other"}],
    "the same small talk": [
        talk(task, *["ok", "go on"] * n) for n in range(4) for task in ("one", "two", "three")
    ],
    "joined midway": [talk("one", "a", "r", "b", "s"), talk("two", "c", "r", "d", "s", "e", "t")],
    "shared examples, retried": [*[talk("x", "y", "q1")] * 2, talk("x", "y", "q2", "a", "r")],
    "a prefill": [talk("q", "{"), talk("q2", "{")],
}


@pytest.mark.parametrize("case", HONEST)
def test_honest_traffic_has_no_break(case, write):
    assert audit(write(HONEST[case])).findings == ()


@pytest.mark.parametrize("seed", range(8))
def test_random_trees_of_conversations_have_no_break(seed, write):
    """Few words, so that unrelated conversations look much alike."""
    chance, sent = random.Random(seed), []
    for _ in range(150):
        system, texts = chance.choice(sent) if sent and chance.random() < 0.9 else ("", ())
        kept = texts[: chance.choice([len(texts), chance.randrange(len(texts) + 1) | 1])]
        more = chance.choices("abc", k=2 if kept else 1)
        sent.append((system or chance.choice("ST"), (*kept, *more)))
    assert audit(write([talk(*texts, system=system) for system, texts in sent])).findings == ()


def test_markers_may_move():
    earlier, later = request("messages", 1), request("messages", 2)
    marked, marker = copy.deepcopy(earlier), {"cache_control": {"type": "ephemeral"}}
    marked["system"] = [{"type": "text", "text": earlier["system"], **marker}]
    marked["tools"][-1] |= marker
    result = marked["messages"][-1]["content"][0]
    result["content"] = [{"type": "text", "text": result["content"], **marker}]
    assert first_break(marked | marker, later | {"max_tokens": 9, "stream": True}) is None


def test_a_break_reads_well():
    broken = first_break(talk("q", system="At 10:01 sharp"), talk("q", system="At 10:02 sharp"))
    assert str(broken).splitlines() == [
        "the prefix breaks at $.system (likely cause: timestamp; about 5 tokens lost)",
        "  was: 'At 10:01 sharp'",
        "  now: 'At 10:02 sharp'",
    ]
    assert first_break(START[1], START[0]).path == "$.messages[1].content"
    assert first_break(START[0], START[1] | {"thinking": {"type": "adaptive"}}).path == "$.thinking"
    thought = talk("q", "<think>hm</think>a", "r")
    assert first_break(thought, START[2]).cause == "dropped reasoning"
    with pytest.raises(ConfigError, match="messages"):
        first_break({}, {})


def test_the_loss_is_the_rest_of_the_old_prompt_at_the_price_of_a_miss(write):
    long = "x" * 3500
    log = [talk(long, system="10:01"), talk(long, "a", long * 9, system="10:02")]
    assert audit(write(log)).cost is None
    report = audit(write(log), prices=Prices(4, 20, 1, 5))
    assert (report.tokens, report.cost) == (1002, pytest.approx(1002 * 4e-6))
    listed = audit(write([body | {"model": "claude-sonnet-5-6"} for body in log]))
    assert listed.cost == pytest.approx(1002 * 2.4e-6)


LONG = "Follow these rules. " * 400


def causes(report):
    return [finding.broken.cause for finding in report.findings]


def test_tools_that_litellm_keeps_apart_are_compared_too(write):
    def payload(body):
        settings = {"tools": body.pop("tools")}
        return body | {"call_type": "acompletion", "model_parameters": settings}

    bodies = [request("chat", 1), request("chat", 2, tools=("edit", "read"))]
    assert causes(audit(write(map(payload, bodies)))) == ["tool order"]


def test_claude_codes_billing_line_is_named_once_and_hides_no_break(write):
    def billed(n):
        line = f"x-anthropic-billing-header: cc_version=2.1.0; cch={n:05x};"
        texts = line, "Be kind." if n > 2 else "Be brief."
        return request("messages", n, system=[{"type": "text", "text": text} for text in texts])

    report = audit(write(map(billed, range(5))))
    assert [(f.later, f.broken.path) for f in report.findings] == [("line 4", "$.system[1].text")]
    assert ["billing line" in note for note in report.notes] == [True]


def test_a_clock_on_top_of_one_shot_requests_loses_what_they_share(write):
    log = [talk(f"question {n}", system=f"It is 10:0{n}. {LONG}") for n in range(3)]
    report = audit(write(log))
    assert (causes(report), report.conversations) == (["timestamp"] * 2, 3)
    assert all(2000 < finding.broken.tokens < 2400 for finding in report.findings)


def test_a_request_to_claude_without_a_marker_caches_nothing(write):
    log = [request("messages", n, system=LONG) for n in range(3)]
    assert causes(audit(write(log))) == ["missing marker"] * 2
    marked = [body | {"cache_control": {"type": "ephemeral"}} for body in log]
    assert causes(audit(write(marked))) == []


BROKEN = [request("chat", n, system=f"Café \x1b[2J 10:0{n}") for n in range(3)]
LINES = [json.dumps(body, ensure_ascii=False) for body in BROKEN]


def har(bodies):
    entries = [
        {
            "startedDateTime": f"2026-01-01T10:00:0{n}Z",
            "request": {"url": "http://h/v1/chat/completions", "postData": {"text": body}},
        }
        for n, body in enumerate(bodies)
    ]
    return {"log": {"version": "1.2", "entries": entries[::-1]}}


FORMS = {
    "Windows": "\r\n\r\n".join(LINES).encode("utf-8-sig"),
    "UTF-16": "\n".join(LINES).encode("utf-16"),
    "wrapped": "\n".join(json.dumps({"request": {"body": line}}) for line in LINES).encode(),
    "an array": json.dumps(BROKEN, indent=1).encode(),
    "jq": "\n".join(json.dumps(body, indent=1) for body in BROKEN).encode(),
    "HAR": json.dumps(har([*LINES, "a=1"]), indent=1).encode("utf-8-sig"),
    "HAR on a line": json.dumps(har(LINES)).encode(),
    "still being written": "\n".join([*LINES, LINES[0][:50]]).encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_log_reads_alike(form, write, tmp_path):
    (tmp_path / "other").write_bytes(FORMS[form])
    found = [finding.broken for finding in audit(tmp_path / "other").findings]
    assert found == [finding.broken for finding in audit(write(BROKEN)).findings]
    assert len(found) == 2


def test_bytes_that_are_not_utf_8_cost_only_their_own_characters(write, tmp_path):
    (tmp_path / "other").write_bytes("\n".join(LINES).encode("cp1252"))
    found = [repr(finding.broken) for finding in audit(tmp_path / "other").findings]
    clean = [repr(finding.broken) for finding in audit(write(BROKEN)).findings]
    assert found == [broken.replace("é", "\N{REPLACEMENT CHARACTER}") for broken in clean] != []


def stating(way, steps=8):
    """Requests that carry a state in one of three ways, with what a perfect cache would count."""
    orders, said, before = [{"id": n, "total": n} for n in range(150)], [], ""
    for step in range(steps):
        orders[step]["total"] += 1000
        state, question = json.dumps(orders), f"What of order {step}?"
        last = question if way == "system" else f"{state}\n{question}"
        body = talk(*said, last, system=state if way == "system" else "Be brief.")
        text = json.dumps([body["system"], *body["messages"]])
        details = {"cached_tokens": len(os.path.commonprefix([before, text])) // 4}  # noqa: RUF071
        usage = {"prompt_tokens": len(text) // 4, "prompt_tokens_details": details}
        yield {"body": body | {"model": "local"}, "usage": usage, "framework": "Agents/Python"}
        said, before = [*said, last if way == "each message" else question, f"It is {step}."], text


@pytest.mark.parametrize("way", ["system", "last message", "each message"])
def test_a_state_that_is_written_again_is_found_and_priced_as_deltas(way, write):
    lines = list(stating(way))
    found = about_deltas(audit(write(lines), prices=Prices(1, 1, 0.1)))
    size = lines[0]["usage"]["prompt_tokens"]
    assert found.part.path == ("$.system" if way == "system" else "$.messages[14].content")
    assert found.saved_tokens == pytest.approx(7 * size, rel=0.12)
    assert found.saved_dollars > 0
    assert "addenda.adapters.openai_agents adds" in found.text


def test_where_nothing_is_written_again_deltas_save_nothing(write):
    assert about_deltas(audit(write(START))).text.startswith("Deltas would save nothing")


@pytest.mark.parametrize(
    ("read", "causes_found"), [(0, ["unexplained"]), (9000, ["timestamp"]), (10_000, [])]
)
def test_a_break_is_blamed_only_if_the_counts_agree(write, read, causes_found):
    def line(clock, *more, cached):
        body = talk("word " * 9000, "ok", f"It is {clock}.", *more) | {"model": "gpt-5"}
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        return {"body": body, "usage": {"prompt_tokens": 10_000 + len(more), **details}}

    lines = [line("10:01", cached=0), line("10:02", "fine", "next", cached=read)]
    assert causes(audit(write(lines))) == causes_found


def test_the_sums_hold_all_that_was_billed_and_no_estimate(write):
    def line(body, cached, **more):
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        usage = None if cached is None else {"prompt_tokens": 10_000.0, **details}
        return {"body": body | {"model": "gpt-5"}, "usage": usage, **more}

    first, second = talk("word " * 9000), talk("word " * 9000, "ok", "next")
    lines = [line(first, 0), line(second, None, status=529), line(second, None), line(second, 9999)]
    lines.append(line({"input": "x", "previous_response_id": "r"}, 0))
    report = audit(write(lines), prices=Prices(1, 1, 0))
    assert (report.hit_rate, report.paid) == (9999 / 30_000, pytest.approx(0.020001))
    assert report.skipped == {"the request failed": 1}
    assert what_if(report, {})[0].dollars == pytest.approx(report.paid)
    assert ", without 1 request of no known price" in where_it_went(report)


def test_a_key_beside_a_break_is_in_no_excerpt():
    key = "ghp_" + "a1" * 18
    broken = first_break(*(talk("x", system=f"TOKEN={key} at {n}") for n in "12"))
    assert (broken.before, broken.after) == (f"…{'*' * 36} at 1", f"…{'*' * 36} at 2")


def test_what_cannot_be_audited_is_counted(write):
    counted = {"path": "/v1/messages/count_tokens", "body": START[1]}
    report = audit(write([START[0], counted, 3, {"input": "x", "previous_response_id": "r"}]))
    assert report.skipped == {"not a request to a model": 2, "its history is kept by the server": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no request"),
        ("a,b\n", "line 1.: not JSON"),
        ("SQLite format 3\0", "cannot read the log"),
        ('\n{\n"log": oops}', "line 3.: not JSON"),
        (
            "[" * 50_000,
            "nested too deeply" + ("|not JSON" if sys.version_info >= (3, 14) else ""),
        ),
        ('{"addenda_record": 2}', "newer addenda"),
        (" " * 70_000, "larger than"),
    ],
    ids=range(7),
)
def test_a_bad_log_is_refused(text, message, tmp_path, monkeypatch):
    monkeypatch.setattr(_log, "MAX_CHARS", 60_000)
    (tmp_path / "log").write_text(text)
    with pytest.raises(ConfigError, match=message):
        audit(tmp_path / "log")


@pytest.mark.slow
def test_the_command_reports_and_sets_its_status(write, tmp_path):
    shown = addenda("cache", "audit", write(BROKEN))
    assert shown.returncode == 1
    assert "timestamp at $.messages[0].content\n  line 2, after line 1" in shown.stdout
    assert "+ 'Café \\x1b[2J 10:01'" in shown.stdout
    assert "\x1b" not in shown.stdout
    piped = addenda("cache", "audit", "/dev/stdin", "--json", input=write(START).read_text())
    assert (piped.returncode, json.loads(piped.stdout)["compared"]) == (0, 2)
    missing = addenda("cache", "audit", tmp_path / "missing")
    assert (missing.returncode, missing.stderr.count("\n")) == (2, 1)
