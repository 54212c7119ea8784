import asyncio
import contextlib
import os
import resource
import subprocess
from unittest import mock

import anyio
import pytest
from attrs import evolve

from addenda import Agent, events, lab
from addenda.errors import (
    ConfigError,
    JournalError,
    ModelError,
    PromiseError,
    SessionBusyError,
    StateError,
)
from addenda.journal._log import Log
from addenda.models import ScriptedModel
from addenda.renderers._instructions import INTERRUPTED, NEVER_STARTED, NOT_RUN
from tests.loop.trees import recorded
from tests.support import DONE, body, eventually, results, run_prompt, section


def test_a_turn_runs_cells_until_a_reply_has_none(scripted):
    agent, model = scripted("x = 6 * 7", "x", {"text": "42"})
    turn = agent.run("compute")
    assert (turn.answer, turn.stop_reason, turn.steps) == ("42", "answered", 3)
    assert turn.usage.input is None
    assert results(model) == ["[no output]", "42"]


def test_the_step_limit_ends_the_turn_and_the_session_goes_on(scripted):
    agent, _ = scripted("1", "2", {"text": "Half."}, DONE, max_steps=2)
    assert agent.run("go").stop_reason == "max_steps"
    assert agent.run("go on").answer == "done"


def test_after_a_failed_cell_the_rest_are_not_run(scripted):
    agent, model = scripted({"code": ["print(1)", "1 / 0", "print(3)"]}, DONE)
    agent.run("go")
    answers = model.prompts[-1].messages[-3:]
    assert [str(m.place) for m in answers] == ["t1/i1", "t1/i1.2", "t1/i1.3"]
    assert [m.is_error for m in answers] == [False, True, True]
    assert NOT_RUN in answers[2].text


def test_aliases_hold_while_the_host_changes_the_dict(scripted):
    state = {"cart": {"a": 1, "b": 1}}

    def change_all():
        state["cart"] = {"a": 2, "b": 2}

    agent, model = scripted(
        'session["memory"]["todo"] = ["a"]',
        'q = session["memory"]["todo"]; q.append("b"); cart = session["cart"]; change_all()',
        'q, q is session["memory"]["todo"], cart',
        DONE,
        context=state,
        tools=[change_all],
    )
    agent.run("go")
    assert results(model)[-1] == '(["a", "b"], True, {"a": 2, "b": 2})'


def test_the_first_step_repeats_nothing_of_the_boundary(scripted):
    agent, model = scripted("1", DONE, context={"app": 1})
    agent.set_note("page", "hello")
    agent.run("go")
    assert model.prompts[-1].messages[-1].text == "<context i1/>\n1"


def test_a_branch_change_arrives_as_a_delta(scripted, workspace):
    subprocess.run(["git", "init", "-q", "-b", "main", workspace], check=True)
    agent, model = scripted('open(".git/HEAD", "w").write("ref: refs/heads/fix")', DONE)
    agent.run("go")
    assert '"branch": "main"' in model.prompts[-1].system.block
    assert 'session["workspace"]["branch"] = "fix"' in section(model.prompts[-1].messages[-1])


def test_the_anchor_is_the_same_for_every_session(scripted, tmp_path):
    (first, one), (second, other) = scripted(DONE), scripted(DONE, workspace=None, tools=[print])
    first.run("a")
    second.run("b")
    assert one.prompts[0].system.anchor == other.prompts[0].system.anchor


def test_context_may_be_an_async_function(scripted):
    async def context():
        return {"now": ("fresh",)}

    agent, model = scripted('session["now"]', DONE, context=context)
    agent.run("go")
    assert results(model) == ['["fresh"]']


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: 1 / 0, "context failed: ZeroDivisionError"),
        (lambda: {"memory": {}}, "reserved key 'memory'"),
        (lambda: {"a": {"b": object()}}, r'session\["a"\]\["b"\] is of type object'),
        (lambda: [1], "not a mapping"),
        (
            lambda: {"s": 1, "a": {"b": 1, "c": ["x"] * 10**5}},
            r'largest part is session\["a"\]\["c"\],',
        ),
    ],
)
def test_bad_context_names_its_cause_and_loses_nothing(scripted, bad, message):
    sources = [bad, dict, bad, dict]
    agent, model = scripted("print('ran')", DONE, context=lambda: sources.pop(0)())
    for _ in ("before the turn", "after its first cell"):
        with pytest.raises(StateError, match=message):
            agent.run("go")
    assert agent.run("again").answer == "done"
    assert results(model) == ["ran"]
    assert lab.verify(lab.load(agent.session_id)).ok


def test_tool_calls_are_journaled_with_arguments_results_and_timings(scripted):
    def halve(n: int, *, exact: bool = False) -> tuple:
        if exact and n % 2:
            raise ValueError("odd")
        return divmod(n, 2)

    agent, model = scripted("halve(5)", "halve(5, exact=True)", DONE, tools=[halve])
    agent.run("go")
    stored = lab.load(agent.session_id).events
    started = [e.arguments for e in stored if isinstance(e, events.ToolStarted)]
    ended = [(e.result, e.error, e.seconds >= 0) for e in stored if isinstance(e, events.ToolEnded)]
    assert started == ["5", "5, exact=True"]
    assert ended == [("[2, 1]", None, True), (None, "ValueError: odd", True)]
    assert "def halve(n: int, *, exact: bool = False) -> tuple" in model.prompts[0].system.text


def test_the_stream_gives_typed_events_in_order(scripted):
    agent, _ = scripted("print('hi')", DONE)

    async def collect():
        return [type(event).__name__ async for event in agent.stream("go")]

    assert " ".join(asyncio.run(collect())) == (
        "Routed PromptFrozen TurnStarted MessageAdded Decided RequestSent ReplyReceived "
        "MessageAdded FilesFound CellStarted OutputStreamed CellEnded MessageAdded "
        "Decided RequestSent TextStreamed ReplyReceived MessageAdded TurnEnded"
    )


def test_run_works_inside_a_running_event_loop(scripted):
    agent, _ = scripted("1", DONE)

    async def notebook_cell():
        return agent.run("go").answer

    assert asyncio.run(notebook_cell()) == "done"


def test_closing_the_stream_stops_the_cell_and_keeps_the_session(scripted):
    agent, model = scripted({"code": ["x = 1\nprint(x)\nwhile True: pass", "2"]}, "x", DONE)

    async def walk_away():
        async with contextlib.aclosing(agent.stream("go")) as stream:
            async for event in stream:
                if isinstance(event, events.OutputStreamed):
                    with pytest.raises(SessionBusyError):
                        await agent.arun("me too")
                    break

    asyncio.run(walk_away())
    agent.run("again")
    stopped, skipped, after = results(model)
    assert ("KeyboardInterrupt" in stopped, skipped, after) == (True, NOT_RUN, "1")


@pytest.mark.damages_journal
def test_a_request_that_does_not_extend_the_last_is_never_sent(scripted):
    agent, model = scripted("1", DONE, DONE)
    with mock.patch.object(Log, "record", autospec=True, side_effect=Log.record) as record:
        agent.run("go")
    log, first = record.call_args.args[0], model.prompts[-1].messages[0]
    log.record(events.Mended(0, evolve(first, text=f"{first.text} away")))
    with pytest.raises(PromiseError, match="does not extend the one before it"):
        agent.run("again")
    assert len(model.prompts) == 2
    assert "no declared break" in lab.verify(lab.load(agent.journal_path)).problem

    log.record(events.BreakDeclared("fold", 0))
    assert agent.run("again").answer == "done"
    assert body(model.prompts[2].messages[0]) == "go away"


@pytest.mark.parametrize("history", [[], [{"role": "user", "content": "Hello."}]])
def test_an_agent_that_was_closed_unused_can_still_be_read(scripted, history):
    agent, _ = scripted(history=history)
    agent.close()
    assert (agent.messages, agent.pending, agent.goal, agent.session) == (history, (), None, {})


def test_a_script_that_runs_out_is_an_error(scripted):
    with pytest.raises(ModelError, match="run out after 1 replies"):
        scripted("1")[0].run("go")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "no model is configured"),
        ({"model": "gpt"}, "known kind.*chat"),
        ({"workspace": "/no/such/place"}, "/no/such/place does not exist"),
        ({"session_id": "../x"}, "cannot be a session id"),
        ({"max_steps": 0}, "max_steps"),
        ({"timeout": float("nan")}, "timeout"),
        ({"session_id": 42}, "cannot be a session id"),
        ({"tools": [5]}, "has no @tool"),
        ({"context": 5}, "context must be"),
        ({"tools": [lambda: 1]}, "with a name"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_stored(options, message, home):
    with pytest.raises(ConfigError, match=message):
        Agent(**{"model": ScriptedModel([]), "workspace": None, **options})
    assert not list(home.glob("sessions/*"))


def test_a_session_without_a_turn_leaves_nothing_behind(scripted, home):
    agent, _ = scripted()
    with agent, pytest.raises(ConfigError, match="blank"):
        agent.run(" ")
    assert not list((home / "sessions").iterdir())


def test_all_turns_share_one_event_loop(scripted):
    loops = []

    async def note_loop():
        loops.append(asyncio.get_running_loop())

    agent, _ = scripted("note_loop()", DONE, "note_loop()", DONE, tools=[note_loop])
    agent.run("one")
    agent.run("two")
    assert loops[0] is loops[1]


def test_an_alias_of_a_row_never_becomes_another_row(scripted):
    state = {"rows": [{"id": 1}, {"id": 2}]}
    agent, model = scripted('row = session["rows"][0]', DONE, "row", DONE, context=state)
    agent.run("one")
    state["rows"] = [{"id": 2, "n": 5}]
    agent.run("two")
    assert results(model)[-1] == '{"id": 1}'


def test_a_full_disk_in_mid_step_leaves_no_call_without_a_result(scripted):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (agent.journal_path.stat().st_size + 9, usual[1]))

    agent, model = scripted({"code": ["fill_disk()", "2"]}, DONE, tools=[fill_disk])
    try:
        with pytest.raises(JournalError, match="cannot write"):
            agent.run("go")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    agent.run("again")
    assert results(model) == [INTERRUPTED, NEVER_STARTED]
    assert lab.verify(lab.load(agent.session_id)).ok


def test_the_users_own_cell_is_told_journaled_and_blamed(scripted, make_agent):
    agent, model = scripted("x + 1", DONE, session_id="s")
    assert asyncio.run(agent.run_cell("x = 41; session['memory']['by'] = 'me'; x")).value == 41
    agent.run("go")
    assert run_prompt(model.prompts[0])["memory"] == {"by": "me"}
    assert results(model)[-1] == "42"
    places = [asyncio.run(agent.run_cell(code)).place for code in ("x = 1", "1 / 0")]
    assert places == ["t1/i2.2", "t1/i2.3"]
    agent.close()

    resumed = make_agent(ScriptedModel([{"code": "x"}, DONE]), session_id="s")
    resumed.run("again")
    history = lab.load("s")
    assert lab.verify(history).ok
    assert results(resumed.model)[-1] == "1"
    assert [cell.same for cell in lab.replay(history)] == [True] * 5
    assert [(e.place, e.who) for e in lab.blame(history, "memory.by")] == [("t0/i1", "user")]


def test_a_listener_sees_how_a_cancelled_turn_ended(scripted):
    agent, _ = scripted("import time; print('on'); time.sleep(100)")
    seen = []

    async def cancel_in_the_cell():
        def listen(event):
            seen.append(event)
            if isinstance(event, events.OutputStreamed):
                task.cancel()

        task = asyncio.ensure_future(agent.arun("go", on_event=listen))
        await asyncio.gather(task, return_exceptions=True)
        return task.cancelled()

    assert asyncio.run(cancel_in_the_cell())
    assert seen[-1].stop_reason == "cancelled"


def test_an_anyio_cancel_scope_stops_a_cell_and_absorbs_its_own_cancellation(scripted, workspace):
    agent, _ = scripted("import time; open('on', 'w').close(); time.sleep(100)", DONE)

    async def cancel_then_go_on():
        async with anyio.create_task_group() as group:
            group.start_soon(agent.arun, "go")
            await anyio.to_thread.run_sync(eventually, (workspace / "on").exists)
            group.cancel_scope.cancel()
        with anyio.move_on_after(0.3):
            await agent.run_cell("time.sleep(100)")
        return (await agent.arun("again")).answer

    assert asyncio.run(cancel_then_go_on()) == "done"


def test_a_listener_may_be_async_and_a_wrong_keyword_gets_a_hint(scripted):
    seen = []

    async def listen(event):
        seen.append(event)

    scripted(DONE)[0].run("go", on_event=listen)
    assert seen[-1].answer == "done"
    with pytest.raises(TypeError, match="did you mean tools"):
        scripted(tool=[])
    with pytest.raises(ConfigError, match="yolo=True"):
        scripted(approve=True)


def test_no_ignore_file_holds_up_the_copy_of_the_workspace(scripted, workspace):
    (deep := workspace.joinpath(*"a" * 40)).mkdir(parents=True)
    (deep / ".env.local").write_text("KEY=1")
    (workspace / "a" / ".gitignore").write_text("**/a/" * 20 + "b\n")
    os.mkfifo(workspace / ".gitignore")
    agent, _ = scripted(DONE)
    agent.run("go")
    assert max(recorded(agent), key=len) == "/".join("a" * 40)


def test_an_output_type_that_cannot_be_checked_is_refused(scripted):
    with pytest.raises(ConfigError, match="output_type must be a type"):
        scripted(output_type={"type": "object"})
