"""Damaged input to each of our parsers gives a result or an `AddendaError`, and loses nothing.

A parser that refused everything would meet that, so sound input must get through too.
"""

import asyncio
import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import typer
from attrs import evolve
from hypothesis import example, given, settings
from hypothesis import strategies as st

from addenda import Agent, lab
from addenda.context._messages import parse_spans
from addenda.errors import AddendaError, JournalError, ModelError
from addenda.events import Place
from addenda.frontends._cli import make_app
from addenda.lab._batch._tasks import ResultsFile
from addenda.models import Call, Message, ModelSettings, Reply, ScriptedModel, Usage, create_model
from addenda.models._refusals import fault_in
from addenda.models._registry import encode_request
from addenda.renderers import render_block, render_delta
from addenda.renderers._dialects._dialects import DIALECT_1
from addenda.renderers._dialects._statements import read_block
from addenda.renderers._replies._reading import Accepted, Expecting, call_ids_of, read_reply
from addenda.supervision import Stepped, StepResult, supervise
from addenda.supervision._kinds._headless import PiEvents
from addenda.supervision._protocol import find_marker, without_markers
from addenda.supervision._run_log import RUN
from tests.models.formats import FORMATS
from tests.models.helpers import PROMPT
from tests.models.strict import Say
from tests.mutation import (
    EFFORT,
    altered,
    as_lines,
    assert_whole_lines_kept,
    damaged_lines,
    rounds,
    scratched,
    scratched_text,
)
from tests.servers import Response

PLACE = Place(1, 1)
STORED = Path(__file__).parent / "formats" / "1" / "sessions"
examples = settings(max_examples=40 * EFFORT)


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=14).map("".join)


@examples
@given(
    made_of(
        *("```python\n", "\n```\n", "```", "~~~", "py", " show", "\n", "\r", " ", "- ", "> ", "x"),
        *("<think>", "</think>", "<!--", "-->", "`", "'''", '"', "\\", "#", "<context", "\ud800"),
    )
)
def test_what_is_kept_of_a_reply_asks_for_the_same_cells(text):
    if isinstance(read := read_reply(Reply(text), PLACE, Expecting(actions="fenced")), Accepted):
        assert read_reply(Reply(read.message.text), PLACE, Expecting(actions="fenced")) == read
        assert len(call_ids_of(read.message, "fenced")) == len(read.actions)


@examples
@given(
    st.lists(
        st.builds(
            Call,
            st.sampled_from(["", "a", "call_1_1_2", "\ud800"]),
            st.just("python"),
            made_of("1", "\n", "\ud800", "\\", '", "n": NaN, "m": "').map(
                '{{"code": "{}"}}'.format
            ),
        ),
        min_size=1,
        max_size=3,
    )
)
@example([Call("call_1_1_2", "python", '{"code": "1"}')] * 2)
@example([Call("\ud800", "python", '{"code": "1", "n": 1e999}')])
def test_every_accepted_call_is_run_and_can_be_sent_back(calls):
    if isinstance(
        read := read_reply(Reply("", tuple(calls)), PLACE, Expecting(actions="native")), Accepted
    ):
        assert len({action.call_id.encode() for action in read.actions}) == len(calls)
        for call in read.message.calls:
            json.loads(call.arguments.encode(), parse_constant=pytest.fail)


@examples
@given(made_of("t1", "t2", "t0", "/i3", "-", "-i5", "-t3", ",", " ", "9" * 9, "٣", ".2"))
def test_a_range_of_steps_reads_back_as_it_is_written(text):
    with contextlib.suppress(AddendaError):
        spans = parse_spans(text)
        assert [parse_spans(str(span))[0] for span in spans] == spans


@pytest.mark.parametrize("text", ["t1", "t2/i3", "t1-t3", "t1/i3-t2/i5"])
def test_a_sound_range_of_steps_is_read(text):
    assert [str(span) for span in parse_spans(text)] == [text]


@examples
@given(made_of("GOAL_STATUS:", " completed", "phase", "\n", "\r", "```", "**", " - ", "x", "|"))
def test_no_marker_is_left_in_what_is_quoted(text):
    assert find_marker(without_markers(text)) is None


@pytest.mark.filterwarnings("ignore:invalid")  # of escapes and numbers, from Python's parser
def test_blocks_and_deltas(refusable):
    before = {"a": [1, 2.5, None, "é\n", *range(9)], "b": {"c": {"d": -1, "e": True}, "f": 0}}
    after = {"a": [1, 2.5, *range(9)], "b": {"c": {"d": float("inf"), "e": True}}, "g": [{}]}
    block, delta = render_block(before), render_delta(before, after)
    state = read_block(block)
    assert state == before
    DIALECT_1.advance(state, Message("user", PLACE, f"<context t1>\n{delta}\n</context>"))
    assert state == after
    for chance in rounds(300):
        with refusable:
            assert isinstance(read_block(scratched_text(chance, block)), dict)
        section = f"<context t1>\n{scratched_text(chance, delta)}\n</context>"
        with refusable:
            DIALECT_1.advance(read_block(block), Message("user", PLACE, section))


@pytest.mark.parametrize("kind", FORMATS)
def test_streams_from_a_server(kind, closing):
    server, whole = closing(kind()), []
    server.responses = [lambda parts: whole.extend(parts) or parts, Say("Text.", ("1", "2"), "Hm.")]
    model = create_model(server.spec, ModelSettings(base_url=server.url, api_key="k"))

    async def ask():
        *_, reply = [part async for part in model.stream(PROMPT)]
        assert {type(text) for text in (reply.text, reply.reasoning)} == {str}
        assert all(n is None or 0 <= n < 2**63 for n in (reply.usage.input, reply.usage.cost))
        if isinstance(read := read_reply(reply, PLACE, Expecting(actions="native")), Accepted):
            later = evolve(PROMPT, messages=(*PROMPT.messages, read.message))
            json.loads(encode_request(await model.describe(), later), parse_constant=pytest.fail)

    async def campaign():
        await ask()
        events = [part for part in whole if isinstance(part, dict)]
        server.respond = lambda _: response
        for chance in rounds(40):
            body = b"".join(b"data: %s\n" % as_lines(event) for event in altered(chance, events))
            response = Response([scratched(chance, body) if chance.random() < 0.2 else body])
            with contextlib.suppress(ModelError):
                await ask()

    asyncio.run(campaign())


def test_error_bodies():
    body = [{"error": {"type": "invalid_request_error", "code": 400, "message": "too long"}}]
    for chance in rounds(300):
        text = json.dumps(altered(chance, body)[0])
        wait = scratched_text(chance, chance.choice(["12", "Wed, 21 Oct 2099 07:28:00 +0100"]))
        status = chance.choice([None, 400, 429])
        error = fault_in(chance.choice([text, scratched_text(chance, text)]), status, {
            "retry-after": wait
        })  # fmt: skip
        assert len(str(error)) < 2100
        assert 0 <= (error.retry_after or 0) < float("inf")


@pytest.mark.parametrize(
    "command",
    ["verify", "show", "show --dict", "blame memory", "replay", "inspect", "cache compare"],
)
def test_journals_in_the_lab(command, home, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    main, words = typer.main.get_command(make_app()), command.split()
    words.insert(2 if words[0] == "cache" else 1, "first")
    shutil.copytree(STORED, home / "sessions")
    real = (path := home / "sessions/first/journal.jsonl").read_bytes()
    assert not main(words, standalone_mode=False)
    for chance in rounds(3):
        path.write_bytes(data := damaged_lines(chance, real))
        with contextlib.suppress(AddendaError):
            main(words, standalone_mode=False)
        assert path.read_bytes() == data


def test_resumed_journals(home, refusable):
    lines = (STORED / "first/journal.jsonl").read_bytes().splitlines(keepends=True)
    (path := home / "sessions/first/journal.jsonl").parent.mkdir(parents=True)

    def resume():
        model = ScriptedModel([{"code": "1"}, {"text": "done"}] * 9)
        with Agent(model, session_id="first", workspace=None) as agent:
            return agent.run("go on")

    path.write_bytes(b"".join(lines[:-3]))
    assert resume().answer == "done"
    for chance in rounds(8):
        path.write_bytes(data := damaged_lines(chance, b"".join(lines[: -chance.randint(3, 40)])))
        with refusable:
            resume()
        assert_whole_lines_kept(path, data)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (b'{"type": "said", "time": 1, "text": "' + b"x" * 9000, "it is longer than"),
        (b'{"type": "said", "time": 1798209726000, "text": ""}', "its time is no date"),
        (b'{"type": "turn_started", "time": 1, "text": "", "turn": 1%s}' % (b"0" * 30), "invalid"),
    ],
    ids=["huge line", "time", "huge number"],
)
def test_a_last_record_past_a_limit_is_refused_and_kept(line, said, home, monkeypatch):
    monkeypatch.setattr("addenda.journal._lines.MAX_LINE_BYTES", 9000)
    shutil.copytree(STORED, home / "sessions")
    path = home / "sessions/second/journal.jsonl"
    path.write_bytes(data := path.read_bytes() + line)
    with pytest.raises(JournalError, match=f"damaged at line 12: {said}"):
        Agent(ScriptedModel([]), session_id="second", workspace=None)
    assert path.read_bytes() == data


def test_no_record_is_written_that_could_not_be_read(monkeypatch, tmp_path, closing):
    monkeypatch.setattr("addenda.journal._lines.MAX_LINE_BYTES", 9000)
    file = closing(contextlib.closing(RUN.lock(tmp_path / "run.jsonl")))
    with pytest.raises(JournalError, match="takes no record above"):
        file.append(Stepped("work", StepResult("x" * 9000)), 0)
    assert file.path.read_bytes() == b""


@pytest.mark.parametrize("result", [None, StepResult(tokens=1.5), StepResult(usage=Usage(10**30))])
def test_a_wrong_result_of_an_agent_leaves_its_run_readable(result, tmp_path):
    agent = mock.Mock(["step", "inject", "reset"])
    agent.step = mock.AsyncMock(side_effect=[result, StepResult("GOAL_STATUS: completed")])
    agent.inject = agent.reset = mock.AsyncMock()
    keywords = {"cwd": tmp_path, "kinds": {"odd": lambda _: agent}}
    assert "the agent's step gave" in asyncio.run(supervise("odd", "goal", **keywords)).reason
    assert asyncio.run(supervise(resume="last", **keywords)).status == "completed"


def test_supervised_runs(home, tmp_path, refusable):
    used = {"usage": {"input": 5, "cost": 0.1}, "tokens": 950, "limit": 1000}
    replies = [{"text": "a", **used}, "gist", "GOAL_STATUS: waiting - why"]
    (script := tmp_path / "script.json").write_text(json.dumps(replies))
    asyncio.run(supervise("script", "goal", cwd=tmp_path, options={"file": str(script)}))
    (path,) = home.glob("supervised/*/run.jsonl")
    real = path.read_bytes()
    for chance in rounds(20):
        path.write_bytes(data := damaged_lines(chance, real))
        script.write_text(json.dumps(chance.choice([replies, altered(chance, replies)])))
        with refusable:
            asyncio.run(supervise(resume="last", cwd=tmp_path))
        assert_whole_lines_kept(path, data)


def test_events_of_pi_can_be_stored_and_read_again():
    usage = {"input": 9, "output": 2, "cacheRead": 1, "cacheWrite": 0, "cost": {"total": 0.1}}
    message = {"role": "assistant", "content": [{"type": "text", "text": "a"}], "usage": usage}
    real = as_lines(
        {"type": "session", "id": "s"},
        {"type": "message_end", "message": message | {"stopReason": "toolUse"}},
        {"type": "tool_execution_start", "toolName": "write", "args": {"path": "a"}},
        {"type": "message_end", "message": message | {"stopReason": "error", "errorMessage": "e"}},
    )
    for chance in rounds(200):
        events = PiEvents(id)
        for line in damaged_lines(chance, real).split(b"\n"):
            events.read(line)
        step = Stepped("work", events.result)
        assert RUN.decode(json.loads(RUN.encode(step, 0))) == (0, step)
        assert "\0" not in (events.session_id or "")  # it becomes an argument


def test_batch_results(tmp_path, refusable):
    with contextlib.closing(ResultsFile(tmp_path, {})) as results:
        for name in "ab":
            results.add(
                lab.TaskResult(id=name, digest="", usage=Usage(1, cost=0.1), stop_reason="x")
            )
    real = (path := tmp_path / "results.jsonl").read_bytes()
    with contextlib.closing(ResultsFile(tmp_path, {})) as results:
        assert list(results.latest) == ["a", "b"]
    for chance in rounds(100):
        path.write_bytes(data := damaged_lines(chance, real))
        with refusable, contextlib.closing(ResultsFile(tmp_path, {})) as results:
            results.report(results.latest)
        assert_whole_lines_kept(path, data)


def test_batch_tasks(tmp_path, refusable):
    task = {"id": 1, "prompt": "a", "seed": "s", "expect": [1], "check": "c", "check_timeout": 1}
    (tmp_path / "s").mkdir()
    (path := tmp_path / "tasks.jsonl").write_bytes(as_lines(task))
    assert [task.prompt for task in lab.read_tasks(path)] == ["a"]
    for chance in rounds(100):
        path.write_bytes(damaged_lines(chance, as_lines(task)))
        with refusable:
            assert all(task.digest for task in lab.read_tasks(path))


def test_audit_logs(tmp_path, refusable):
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "r"}]}
    step = [
        {"role": "assistant", "content": [thought, call]},
        {"role": "user", "content": [result]},
    ]
    body = {"model": "m", "system": "At 10:01.", "tools": [{"name": "f"}], "tool_choice": {}}
    entries = [
        {
            "startedDateTime": f"2030-01-0{n + 1}T00:00Z",
            "body": body | {"messages": [{"role": "user", "content": "go"}, *step * n]},
        }
        for n in range(3)
    ]
    har = {"log": {"entries": entries}}
    for chance in rounds(100):
        real = as_lines(*chance.choice([entries, [har]]))
        (path := tmp_path / "log").write_bytes(damaged_lines(chance, real))
        with refusable:
            assert lab.audit(path).requests > 0
