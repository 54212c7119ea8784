"""Streams that never end, or that hold what no server should send."""

import itertools
import json

import pytest

from addenda.errors import ModelError
from addenda.models import Prices, Usage
from tests.models.helpers import ask, counted
from tests.servers import END, Response, call_piece, chunk


def event(content):
    return f"data: {json.dumps(chunk(content=content), ensure_ascii=False)}\r\n\r\n".encode()


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr("addenda.models._wires._http.MAX_EVENT_BYTES", 1 << 18)
    monkeypatch.setattr("addenda.models._wires._http.MAX_STREAM_BYTES", 1 << 20)


@pytest.mark.parametrize(
    ("part", "status", "said"),
    [
        (b"x" * 999, 200, "an event of more"),
        (b"data: x\r\n" * 99, 200, "an event of more"),
        (event("x" * 999), 200, "a stream of more than 1 MB"),
        (b"x" * 999, 500, "a body of more"),
    ],
    ids=["line", "event", "stream", "error"],
)
def test_what_never_ends_is_refused(server, small_limits, part, status, said):
    with pytest.raises(ModelError, match=said) as caught:
        ask(server, Response(itertools.repeat(part), status), "chat:m")
    assert caught.value.fault == "refused"


def test_calls_without_end_are_refused(server):
    calls = (call_piece("{}", index, name="python") for index in itertools.count())
    with pytest.raises(ModelError, match="more than 1,000 tool calls"):
        ask(server, Response(calls), "chat:m")


def test_events_are_utf_8_and_may_follow_a_byte_order_mark(server):
    headers = {"content-type": "text/event-stream; charset=ISO-8859-1"}
    parts = [b"\xef\xbb\xbf", event("é"), event("!"), chunk("stop"), END]
    assert ask(server, Response(parts, 200, headers), "chat:m").text == "é!"


@pytest.mark.parametrize("figure", [10**400, -1, float("nan")], ids=["huge", "negative", "nan"])
def test_an_absurd_figure_is_unknown(server, figure):
    response = counted(prompt_tokens=9, completion_tokens=figure, cost=figure)
    assert ask(server, response, "chat:m", prices=Prices(1, 1)).usage == Usage(9)


def test_no_nan_is_kept_to_be_sent_back(server):
    details = [{"type": "t", "text": "a", "n": float("nan")}]
    reply = ask(server, Response([chunk("stop", reasoning_details=details), END]), "chat:m")
    kept = json.loads(reply.opaque.data)["fields"]["reasoning_details"]
    assert kept == [{"type": "t", "text": "a", "n": None}]
