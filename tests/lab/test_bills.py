"""Logs that hold a provider's counts: each format is read, and each miss gets its cause."""

import csv
import gzip
import json
import tracemalloc
from collections import Counter
from datetime import UTC, datetime

import pytest
from attrs import evolve, frozen

from addenda.lab import audit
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


def claude_code(series):
    """A reply has a line for each of its blocks, and only the last has the final counts."""
    yield {"type": "summary", "summary": "Earlier work"}
    for number, each in enumerate(series):
        line = {"sessionId": "s", "timestamp": each.time, "version": "2.1.0"}
        yield line | {"type": "user", "message": {"content": [{"type": "tool_result"}]}}
        for output in (1, 50):
            usage = each.of_anthropic | {"output_tokens": output}
            reply = {"id": f"msg_{number}", "model": each.model, "usage": usage}
            yield line | {"type": "assistant", "message": reply}


def codex(series):
    """Each count is repeated, as it is when the rate limits are reported."""
    yield {"type": "session_meta", "payload": {"id": "s"}}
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


@pytest.mark.parametrize("form", [pi, claude_code, codex, litellm, otlp])
def test_each_format_gives_the_same_bill(form, write):
    report = audit(write(form(EXPIRY)))
    assert (report.requests, report.conversations, report.skipped) == (4, 1, {})
    assert losses(report) == [("expired", 6010)]
    assert report.cost == pytest.approx(6010 * (3.75 - 0.3) / 1e6)
    assert report.paid == pytest.approx((40 * 3 + 200 * 15 + 12_000 * 0.3 + 13_500 * 3.75) / 1e6)
    assert report.hit_rate == 12_000 / 25_540


MISS = Counts(40, 0, 7000)
CAUSES = {
    "changed model": evolve(MISS, model="claude-opus-4-5"),
    "changed setting": evolve(
        MISS, before=({"type": "thinking_level_change", "thinkingLevel": "high"},)
    ),
    "compaction": evolve(MISS, before=({"type": "compaction"},)),
    "edited history": evolve(
        MISS, before=({"type": "label", "id": "b"}, {"type": "label", "parentId": "a"})
    ),
    "expired": evolve(MISS, second=400),
    "unexplained": MISS,
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_miss_gets_the_cause_that_the_log_shows_and_no_guess(cause, write):
    assert losses(audit(write(pi([*EXPIRY[:2], CAUSES[cause]])))) == [(cause, 6010)]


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


def test_the_command_leads_with_its_finding_and_holds_a_hit_rate(write):
    log = write(pi(EXPIRY))
    shown = in_process("cache", "audit", log)
    assert " ".join(shown.stdout.split()).startswith(
        "1 request lost the cache (expired): about 6,010 tokens lost ($0.0207). Use the longer"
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
    return found, {each["settings"]: each for each in found["outcomes"]}


def test_compare_prices_other_settings_for_such_a_log(write):
    found, by_name = outcomes(write(pi(EXPIRY)), "--sweep", "ttl=1h", "--sweep", "fold=100k")
    paid, grows = by_name["as it was paid"], by_name["a prompt that only grows"]
    assert grows["dollars"] == pytest.approx(paid["dollars"], rel=0.01)
    assert abs(found["error"]) < 0.01
    warm, long = by_name["that, with keep_warm"], by_name["that, with a lifetime of 1h"]
    assert warm["hit_rate"] == long["hit_rate"] == pytest.approx(18_030 / 25_540)
    assert (warm["extra_requests"], warm["dollars"] < paid["dollars"]) == (2, True)


def test_a_real_session_of_pi(outside_data):
    log = outside_data("pi-session.jsonl.gz")
    report = audit(log)
    assert (report.requests, round(report.paid, 2)) == (453, 30.33)
    causes = Counter(finding.broken.cause for finding in report.findings)
    assert causes == {"unexplained": 29, "changed setting": 4, "expired": 4}
    finding = json.loads(in_process("cache", "audit", log, "--json").stdout)["finding"]
    assert "28 came first after a user message" in finding
    assert "a clock in the system prompt" in finding
    assert abs(outcomes(log)[0]["error_where_explained"]) < 0.001
