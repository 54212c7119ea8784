"""`Agent.subscribe`, and the events at the start and the end of every request."""

import asyncio
import logging

import pytest

from addenda import events, lab
from addenda.errors import ConfigError, ModelError
from tests.servers import calls, failure, says
from tests.support import DONE

OF_REQUESTS = (
    events.RequestSent
    | events.ReplyReceived
    | events.SideRequestSent
    | events.Completed
    | events.RequestFailed
)


def test_a_listener_lasts_across_turns_and_between_them_until_it_is_stopped(scripted):
    agent, _ = scripted(DONE, DONE, DONE)
    heard = []
    stop = agent.subscribe(heard.append)
    agent.run("one")
    agent.set_note("editor", "line 40")
    agent.run("two")
    stop()
    agent.run("three")
    assert [event.turn for event in heard if isinstance(event, events.TurnEnded)] == [1, 2]
    assert events.NoteSet("editor", "line 40") in heard


def test_a_listener_that_raises_is_dropped_and_the_turn_goes_on(scripted):
    agent, _ = scripted("1", DONE)
    agent.subscribe(lambda event: 1 / 0)
    assert agent.run("go").answer == "done"
    assert agent.warnings == [
        "a listener raised ZeroDivisionError, and was dropped: division by zero"
    ]


def test_an_extension_that_fails_leaves_no_listener(scripted):
    heard = []
    agent, _ = scripted(DONE, extensions=[lambda agent: (agent.subscribe(heard.append), 1 / 0)])
    agent.run("go")
    assert heard == []


def test_an_async_listener_is_refused(scripted):
    with pytest.raises(ConfigError, match="on_event takes async ones"):
        scripted()[0].subscribe(asyncio.sleep)


def test_each_request_has_a_start_and_an_end(server, make_agent):
    refusal = failure(400, {"error": {"message": "unknown model"}})
    server.responses = [calls("ask('why')"), says("aside"), refusal, refusal, says("a gist")]
    agent, heard = make_agent("chat:m", base_url=server.url), []
    agent.subscribe(heard.append)
    with pytest.raises(ModelError):
        agent.run("go")
    with pytest.raises(ModelError):
        asyncio.run(agent.complete("a question"))
    asyncio.run(agent.fold())
    told = [event for event in heard if isinstance(event, OF_REQUESTS)]
    assert [(type(event).__name__, getattr(event, "request", 0)) for event in told] == [
        *[("RequestSent", 0), ("ReplyReceived", 0)],
        *[("SideRequestSent", 1), ("Completed", 1)],
        *[("RequestSent", 0), ("RequestFailed", 0)],
        *[("SideRequestSent", 2), ("RequestFailed", 2)],
        *[("SideRequestSent", 3), ("Completed", 3)],
    ]
    assert [e for e in lab.load(agent.session_id).events if isinstance(e, OF_REQUESTS)] == told


def test_an_exception_that_is_passed_over_leaves_a_debug_line(scripted, caplog):
    agent, _ = scripted(DONE)
    (inbox := agent.journal_path.with_name("inbox")).mkdir()
    (inbox / "1.1").write_text("not a letter")
    with caplog.at_level(logging.DEBUG, "addenda"):
        agent.run("go")
    assert any("JSONDecodeError" in record.getMessage() for record in caplog.records)
