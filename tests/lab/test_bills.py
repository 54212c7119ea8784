"""Logs that hold a provider's counts: each format is read, and each miss gets its cause."""

import contextlib
import csv
import gzip
import json
import sqlite3
import tracemalloc
from collections import Counter
from datetime import UTC, datetime

import pytest
from attrs import evolve, frozen

from addenda.lab import audit
from addenda.lab._audit import _log, spending, spending_by, what_if
from addenda.models import Prices
from tests.servers import calls, says
from tests.support import in_process

CLAUDE, START = "claude-sonnet-4-5", 1_780_000_000
DOLLARS = {"input": 3, "output": 15, "cacheRead": 0.3, "cacheWrite": 3.75}  # for a million


@frozen
class Counts:
    """One request, as its provider counted it."""

    second: int
    read: int
    written: int
    fresh: int = 10
    model: str = CLAUDE
    before: tuple = ()  # lines of pi's that come first

    @property
    def total(self):
        return self.read + self.written + self.fresh

    @property
    def time(self):
        return datetime.fromtimestamp(START + self.second, UTC).isoformat()

    @property
    def of_anthropic(self):
        cache = {"cache_read_input_tokens": self.read, "cache_creation_input_tokens": self.written}
        return {"input_tokens": self.fresh, "output_tokens": 50, **cache}


# The third comes after a long pause, and reads nothing.
EXPIRY = [Counts(0, 0, 5000), Counts(20, 5000, 1000), Counts(900, 0, 7000), Counts(910, 7000, 500)]


def pi(series, session="a"):
    yield {"type": "session", "id": session, "timestamp": series[0].time}
    for each in series:
        yield from ({"timestamp": each.time, **line} for line in each.before)
        usage = {"input": each.fresh, "output": 50}
        usage |= {"cacheRead": each.read, "cacheWrite": each.written}
        cost = {part: tokens * DOLLARS[part] / 1e6 for part, tokens in usage.items()}
        usage["cost"] = cost | {"total": sum(cost.values())}
        reply = {"role": "assistant", "model": each.model, "usage": usage, "content": "café"}
        reply["timestamp"] = (START + each.second) * 1000
        yield {"type": "message", "timestamp": each.time, "message": reply}


def claude_code(series, session="s"):
    """A reply has a line for each of its blocks, and only the last has the final counts."""
    yield {"type": "summary", "summary": "Earlier work"}
    for number, each in enumerate(series):
        line = {"sessionId": session, "timestamp": each.time, "version": "2.1.0"}
        yield line | {"type": "user", "message": {"content": [{"type": "tool_result"}]}}
        for output in (1, 50):
            usage = each.of_anthropic | {"output_tokens": output}
            reply = {"id": f"msg_{number}", "model": each.model, "usage": usage}
            yield line | {"type": "assistant", "message": reply}


def codex(series, session="a"):
    """Each count is repeated, as it is when the rate limits are reported."""
    yield {"type": "session_meta", "payload": {"id": session, "forked_from_id": "a"}}
    for number, each in enumerate(series):
        yield {"type": "turn_context", "payload": {"model": each.model, "effort": "low"}}
        last = {"input_tokens": each.total, "cached_input_tokens": each.read, "output_tokens": 50}
        last["cache_write_input_tokens"] = each.written
        info = {"last_token_usage": last, "total_token_usage": {"input_tokens": number}}
        payload = {"type": "token_count", "info": info}
        yield from [{"type": "event_msg", "timestamp": each.time, "payload": payload}] * 2


def litellm(series):
    for each in series:
        usage = each.of_anthropic | {"prompt_tokens": each.total, "completion_tokens": 50}
        yield {
            "call_type": "acompletion",
            "session_id": "s",
            "model": each.model,
            "startTime": START + each.second,
            "metadata": {"usage_object": usage},
        }


def otlp(series):
    """Spans are exported as they end, with the agent's own, which holds their sums."""

    def span(each, operation):
        counts = {"input_tokens": each.total, "cache_read.input_tokens": each.read}
        counts |= {"cache_creation.input_tokens": each.written, "output_tokens": 50}
        values = {f"usage.{name}": {"intValue": str(n)} for name, n in counts.items()}
        values["operation.name"] = {"stringValue": operation}
        values["request.model"] = {"stringValue": each.model}
        return {
            "traceId": "t",
            "startTimeUnixNano": str((START + each.second) * 10**9),
            "attributes": [{"key": f"gen_ai.{key}", "value": v} for key, v in values.items()],
        }

    spans = [*(span(each, "chat") for each in reversed(series)), span(series[0], "invoke_agent")]
    yield {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def opencode(series, session="a"):
    for each in series:
        tokens = {"input": each.fresh, "output": 30, "reasoning": 20}
        tokens["cache"] = {"read": each.read, "write": each.written}
        message = {"role": "assistant", "sessionID": session, "modelID": each.model}
        yield message | {"tokens": tokens, "time": {"created": (START + each.second) * 1000}}


def langfuse(series):
    """The newest comes first, and one that only groups the others has no model."""
    generations = [{"id": "all", "usageDetails": {}, "input": "hi", "startTime": series[0].time}]
    for each in series:
        counts = {"input": each.fresh, "output": 50, "total": each.total + 50}
        counts |= {"input_cached_tokens": each.read, "cache_creation_input_tokens": each.written}
        facts = {"id": each.time, "startTime": each.time, "model": each.model}
        generations.insert(0, facts | {"usageDetails": counts})
    yield {"observations": [each | {"type": "GENERATION", "traceId": "t"} for each in generations]}


def journal(series, session="a"):
    yield {"type": "session_started", "time": START, "id": session}
    for each in series:
        yield {"type": "routed", "time": START, "route": {"model": each.model}}
        usage = {"input": each.total, "cache_read": each.read, "cache_write": each.written}
        reply = {"usage": usage | {"output": 50}}
        yield {"type": "reply_received", "time": START + each.second, "reply": reply}


def as_text(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


@pytest.fixture
def write(tmp_path):
    def write(lines):
        (tmp_path / "log.jsonl").write_text(as_text(lines), "utf-8")
        return tmp_path / "log.jsonl"

    return write


def losses(report):
    return [(finding.broken.cause, finding.broken.tokens) for finding in report.findings]


@pytest.mark.parametrize(
    "form", [pi, claude_code, codex, litellm, otlp, opencode, langfuse, journal]
)
def test_each_format_gives_the_same_bill(form, write):
    report = audit(write(form(EXPIRY)))
    assert (report.requests, report.conversations, report.skipped) == (4, 1, {})
    assert losses(report) == [("expired", 6010)]
    assert report.cost == pytest.approx(6010 * (3.75 - 0.3) / 1e6)
    assert report.paid == pytest.approx((40 * 3 + 200 * 15 + 12_000 * 0.3 + 13_500 * 3.75) / 1e6)
    assert report.hit_rate == 12_000 / 25_540
    whole, reasoning = spending(report), 80 * (form is opencode)
    assert list(whole.tokens.values()) == [200 - reasoning, reasoning, 40, 13_500, 12_000]
    assert whole.dollars["cache writes"] == pytest.approx(13_500 * 3.75 / 1e6)
    for rows in ([whole], *spending_by(report).values()):
        assert sum(row.total for row in rows) == pytest.approx(report.paid)
    assert what_if(report, {})[0].dollars == pytest.approx(report.paid)


@pytest.mark.parametrize("form", [pi, claude_code, codex, opencode, journal])
def test_history_that_a_fork_has_copied_is_paid_once(form, write):
    whole = audit(write(form(EXPIRY)))
    report = audit(write([*form(EXPIRY[:2], "a"), *form(EXPIRY, "b"), *form(EXPIRY[:3], "c")]))
    assert (report.paid, losses(report)) == (whole.paid, losses(whole))
    assert list(report.skipped.values()) == [5]
    assert [(row.name, row.requests) for row in spending_by(report)["session"]] == [
        ("b", 2),
        ("a", 2),
    ]


def test_what_cannot_be_read_in_a_folder_is_named_and_the_rest_is_read(tmp_path):
    first, second, *rest = as_text(pi(EXPIRY)).splitlines(True)
    (tmp_path / "a.jsonl").write_text(
        "".join([first[:30], first, second, first[:9], second, *rest])
    )
    (tmp_path / "b.jsonl.gz").write_bytes(b"\x1f\x8b" + bytes(40))
    (tmp_path / "c.txt").touch()
    report = audit(tmp_path)
    assert (report.requests, losses(report)) == (4, [("expired", 6010)])
    assert list(report.first_skipped.values()) == ["a.jsonl, line 1", "b.jsonl.gz", "c.txt"]
    assert "Skipped 2 (the first is a.jsonl" in in_process("cache", "audit", tmp_path).stdout


def test_opencodes_database(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "opencode.db")) as db, db:
        db.execute("create table message (id, session_id, data)")
        rows = [(n, "a", json.dumps(line)) for n, line in enumerate(opencode(EXPIRY))]
        db.executemany("insert into message values (?, ?, ?)", rows)
    assert losses(audit(tmp_path)) == [("expired", 6010)]


def test_a_session_of_ours_is_audited_by_its_id_with_its_children(server, make_agent):
    usage = {"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 10}}
    server.responses = [calls("spawn('a').wait()", usage), *[says("done", usage)] * 2]
    agent = make_agent("chat:m", base_url=server.url, prices=Prices(1, 2), workspace=None)
    agent.run("go")
    report = audit(agent.session_id)
    assert (report.requests, report.paid) == (3, pytest.approx(agent.usage.cost))


def test_pis_renewals_are_paid_for_and_keep_the_cache_alive(write):
    counts = {"cacheRead": 6000, "cost": {"total": 0.5}}
    renewal = {"type": "usage", "kind": "cache_warm", "usage": counts, "id": "b", "parentId": None}
    report = audit(write(pi([*EXPIRY[:2], evolve(EXPIRY[2], before=(renewal,))])))
    assert (losses(report), report.conversations) == ([("unexplained", 6010)], 1)
    assert report.paid == pytest.approx(audit(write(pi(EXPIRY[:3]))).paid + 0.5)


def test_a_write_for_an_hour_has_not_expired_after_ten_minutes(write):
    lines = list(pi(EXPIRY))
    lines[2]["message"]["usage"]["cacheWrite1h"] = 1000
    assert losses(audit(write(lines))) == [("unexplained", 6010)]


def test_a_request_that_read_most_of_its_prompt_has_not_expired(write):
    assert losses(audit(write(pi([*EXPIRY[:2], Counts(900, 4000, 3000)])))) == [
        ("unexplained", 2010)
    ]


def test_codex_names_a_users_message_in_two_ways(write):
    for payload in (
        {"type": "user_message"},
        {"type": "item_completed", "item": {"type": "UserMessage"}},
    ):
        first, *rest = codex(EXPIRY)
        report = audit(write([first, {"type": "event_msg", "payload": payload}, *rest]))
        assert report.series[0].after == ("user message",)


def test_the_messages_of_openinference_are_compared_within_each_agent(write):
    def span(second, *texts):
        facts = {"openinference.span.kind": "LLM", "session.id": "s"}
        for n, (role, text) in enumerate(
            zip(("system", "user", "assistant", "user"), texts, strict=False)
        ):
            facts |= {
                f"llm.input_messages.{n}.message.{k}": v
                for k, v in (("role", role), ("content", text))
            }
        return {"name": "chat", "start_time": START + second, "attributes": facts}

    spans = [span(2, "At 10:02", "a", "b", "c"), span(1, "Search.", "x"), span(0, "At 10:01", "a")]
    report = audit(write(spans))
    assert (report.conversations, losses(report)[0][0], len(report.findings)) == (2, "timestamp", 1)


MISS = Counts(40, 0, 7000)
CAUSES = {
    "changed model": evolve(MISS, model="claude-opus-4-5"),
    "changed setting": evolve(
        MISS, before=({"type": "thinking_level_change", "thinkingLevel": "high"},)
    ),
    "compaction": evolve(MISS, written=5000, before=({"type": "compaction"},)),
    "edited history": evolve(
        MISS, before=({"type": "label", "id": "b"}, {"type": "label", "parentId": "a"})
    ),
    "expired": evolve(MISS, second=400),
    "unexplained": MISS,
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_miss_gets_the_cause_that_the_log_shows_and_no_guess(cause, write):
    assert losses(audit(write(pi([*EXPIRY[:2], CAUSES[cause]])))) == [
        (cause, min(6010, CAUSES[cause].total))
    ]


def test_a_prompt_that_was_never_written_lacks_a_marker(write):
    report = audit(write(pi([Counts(0, 0, 0, 5000), Counts(9, 0, 0, 6000)])))
    assert losses(report) == [("missing marker", 5000)]
    assert report.cost == pytest.approx(5000 * (3 - 0.3) / 1e6, rel=0.01)


def test_rounding_and_a_prompt_too_short_to_cache_are_no_miss(write):
    assert losses(audit(write(pi([Counts(0, 0, 5000), Counts(9, 4900, 900)])))) == []
    assert losses(audit(write(pi([Counts(0, 0, 0, 600), Counts(9, 0, 0, 700)])))) == []


def test_a_subagent_is_another_conversation_and_a_resume_is_not_paid_twice(write):
    lines = list(claude_code(EXPIRY[:2]))
    side = json.loads(as_text([list(claude_code([Counts(5, 0, 3000)]))]).replace("msg_", "side_"))
    side = [line | {"isSidechain": True, "agentId": "x"} for line in side[1:]]
    resumed = [line | {"sessionId": "next"} for line in lines[1:]]
    report = audit(write([*lines[:4], *side, *lines[4:], *resumed]))
    assert (report.requests, report.conversations, report.findings) == (3, 2, ())


TEXT = as_text(pi(EXPIRY))
SAVED = {
    "gzip": {"log.jsonl.gz": gzip.compress(TEXT.encode())},
    "gzip without its end": {"log.jsonl.gz": gzip.compress(TEXT.encode() + b"\n" * 99)[:-8]},
    "zstd": {"log.jsonl.zst": _log.zstd.compress(TEXT.encode())},
    "a BOM and CRLF": {"log.jsonl": TEXT.replace("\n", "\r\n").encode("utf-8-sig")},
    "a torn last line": {"log.jsonl": (TEXT + TEXT.splitlines()[1][:70]).encode()},
    "a folder": {
        "day/2.jsonl": "".join(TEXT.splitlines(True)[:3]).encode(),
        "day/10.jsonl.gz": gzip.compress("".join(TEXT.splitlines(True)[3:]).encode()),
        "notes.txt": b"not a log",
    },
}


@pytest.mark.parametrize("way", SAVED)
def test_a_log_reads_alike_however_it_was_saved(way, write, tmp_path):
    folder = tmp_path / "saved"
    (folder / "day").mkdir(parents=True)
    for name, data in SAVED[way].items():
        (folder / name).write_bytes(data)
    found = audit(folder if way == "a folder" else folder / next(iter(SAVED[way])))
    clean = audit(write(pi(EXPIRY)))
    assert (losses(found), found.paid, found.requests) == (losses(clean), clean.paid, 4)


def test_memory_does_not_follow_the_size_of_the_log(write):
    def peak(filler):
        output = {"type": "message", "message": {"role": "toolResult", "content": "x" * 10_000}}
        log = write(pi([evolve(each, before=(output,) * filler) for each in EXPIRY]))
        tracemalloc.start()
        try:
            audit(log)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(250) < 2 * peak(25) + 100_000


def test_the_command_leads_with_the_bill_and_holds_a_hit_rate(write):
    log = write(pi(EXPIRY))
    shown = in_process("cache", "audit", log)
    assert " ".join(shown.stdout.split()).startswith(
        "Paid $0.0573: cache writes $0.0506 (88%), cache reads $0.0036 (6%), output $0.0030 (5%), "
        "new input $0.0001 (0%). "
        "1 request lost the cache (expired): about 6,010 tokens lost ($0.0207). By simulation, "
    )
    rates = ("0.4", "46", "0.5", "48")
    statuses = [in_process("cache", "audit", log, "--fail-under", r).returncode for r in rates]
    assert (shown.returncode, statuses) == (1, [0, 0, 1, 1])


def test_a_logs_text_stays_text_in_the_terminal_and_the_csv(write, tmp_path):
    model, table = "=cmd|'\x1b[2J[bold]", tmp_path / "requests.csv"
    log = write(pi([*EXPIRY[:2], evolve(MISS, model=model)]))
    shown = in_process("cache", "audit", log, "--csv", table).stdout
    assert ("\x1b" in shown, "[bold]" in shown) == (False, True)
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["model"] for row in rows] == [CLAUDE, CLAUDE, f"'{model}"]
    assert [row["lost_tokens"] for row in rows] == ["", "", "6010"]
    assert in_process("cache", "audit", log, "--html", log).returncode == 2
    assert audit(log).requests == 3


def outcomes(*arguments):
    found = json.loads(in_process("cache", "compare", *arguments, "--json").stdout)
    return {each["settings"]: each for each in found["outcomes"]}


def test_compare_prices_other_settings_as_differences_from_the_bill(write):
    found = outcomes(write(pi(EXPIRY)), "--sweep", "ttl=1h", "--sweep", "fold=100k")
    paid = found["as it was paid"]["dollars"]
    for unchanged in ("a prompt that only grows", "a fold above 100,000 tokens"):
        assert found[unchanged]["dollars"] == paid
    warm, long = found["renewals of the cache"], found["a lifetime of 1h"]
    assert warm["hit_rate"] == long["hit_rate"] == pytest.approx(18_010 / 25_540)
    renewals = 2 * (6010 * 0.3 + 15) / 1e6
    assert warm["dollars"] == pytest.approx(paid + renewals - 6010 * (3.75 - 0.3) / 1e6, rel=0.01)


def test_a_real_session_of_pi(outside_data):
    log = outside_data("pi-session.jsonl.gz")
    report = audit(log)
    assert (report.requests, round(report.paid, 2)) == (453, 30.33)
    causes = Counter(finding.broken.cause for finding in report.findings)
    assert causes == {"unexplained": 29, "changed setting": 4, "expired": 4}
    finding = json.loads(in_process("cache", "audit", log, "--json").stdout)["finding"]
    assert "28 came first after a user message" in finding
    assert "a clock in the system prompt" in finding
    avoidable = sum(each.cost for each in report.findings if each.broken.cause != "expired")
    grows = outcomes(log)["a prompt that only grows"]["dollars"]
    assert grows == pytest.approx(report.paid - avoidable, rel=0.001)
