"""The recording proxy, between real clients and a server on loopback."""

import gzip
import http.client
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import pytest

from addenda.errors import ConfigError
from addenda.lab._audit import Recorder, audit, first_break
from tests.lab.test_audit import talk
from tests.models.formats import FORMATS
from tests.models.strict import Say
from tests.servers import Response, Server, failure, says
from tests.support import addenda

BODY = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
KEY = "sk-made-up-for-this-test"


@pytest.fixture
def log(tmp_path):
    return tmp_path / "requests.jsonl"


@pytest.fixture
def problems():
    return []


@pytest.fixture
def recorder(server, log, problems, closing):
    return closing(Recorder(server.url, log, on_problem=problems.append))


def bodies(log):
    return [json.loads(line)["body"] for line in log.read_text().splitlines()]


def test_all_passes_through_but_no_credential_is_written(server, recorder, log):
    server.responses = [failure(429, {"error": "slow"}, retry_after="7")]
    body = {
        "messages": [{"role": "user", "content": f"my keys: {KEY} in-the-query"}],
        "mcp_servers": [{"name": "docs", "authorization_token": "for-the-mcp-server"}],
    }
    raw = json.dumps(body, indent=3).encode()
    url = f"{recorder.url}/messages?key=in-the-query"
    reply = httpx.post(url, content=raw, headers={"authorization": f"Bearer {KEY}"})
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "7")
    assert reply.json() == {"error": "slow"}
    (seen,) = server.requests
    assert (seen.path, seen.raw) == ("/v1/messages?key=in-the-query", raw)
    assert seen.headers["authorization"] == f"Bearer {KEY}"
    assert bodies(log)[0]["messages"][0]["content"] == "my keys: [redacted] [redacted]"
    assert not any(s in log.read_text() for s in (KEY, "in-the-query", "for-the-mcp-server"))
    assert log.stat().st_mode & 0o777 == 0o600


def test_a_reply_streams_and_a_hang_up_reaches_the_server(server, recorder):
    arrived = threading.Event()

    def parts():
        yield b"first\n"
        assert arrived.wait(20)
        yield from [b"more\n", 0.01] * 1000

    server.responses = [Response(parts())]
    with httpx.stream("POST", f"{recorder.url}/chat/completions", json=BODY) as reply:
        assert next(reply.iter_lines()) == "first"
    arrived.set()
    assert server.hung_up.wait(20)


def test_a_reply_that_is_cut_short_arrives_cut_short(server, recorder, problems):
    server.responses = [Response([b"5\r\nfirst\r\n"], headers={"transfer-encoding": "chunked"})]
    with pytest.raises(httpx.RemoteProtocolError):
        httpx.post(f"{recorder.url}/chat/completions", json=BODY)
    assert "cut short" in problems[0]


def test_many_clients_and_ways_of_sending(server, recorder, log, problems):
    server.respond = lambda _: says("ok")
    server.pages["/v1/models"] = {"data": []}
    raw = json.dumps(BODY).encode()
    with httpx.Client(base_url=recorder.url.removesuffix("/v1")) as client:
        assert client.get("/models").json() == {"data": []}
        client.post("/v1/x", content=iter([raw[:9], raw[9:]]))
        client.post("/v1/x", content=gzip.compress(raw), headers={"content-encoding": "gzip"})
        assert client.post("/v1/x", content=b"{oops").is_success
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(lambda _: client.post("/v1/x", json=BODY).is_success, range(24)))
    assert bodies(log) == [BODY] * 26
    assert ["not recorded" in problem for problem in problems] == [True]


@pytest.mark.parametrize(
    ("headers", "status"),
    [({"content-length": str(1 << 30)}, 413), ({"content-length": "x"}, 400), ({"host": "x"}, 400)],
)
def test_a_bad_request_goes_no_further(headers, status, server, recorder):
    connection = http.client.HTTPConnection("127.0.0.1", httpx.URL(recorder.url).port)
    connection.request("POST", "/v1/x", headers=headers)
    assert (connection.getresponse().status, server.requests) == (status, [])
    connection.close()


def test_an_upstream_that_hangs_up_is_a_502(log):
    with Server() as server, Recorder(server.url, log) as recorder:
        server.verify_request = lambda *_: False
        reply = httpx.post(f"{recorder.url}/x", json=BODY)
    assert reply.status_code == 502
    assert "no answer from 127.0.0.1" in reply.json()["error"]["message"]


def test_bad_arguments_are_refused_and_change_nothing(server, log):
    for upstream in ("no-scheme/v1", server.url.replace("//", f"//me:{KEY}@")):
        with pytest.raises(ConfigError, match="upstream") as raised:
            Recorder(upstream, log)
        assert KEY not in str(raised.value)
    with pytest.raises(ConfigError, match="cannot listen"):
        Recorder(server.url, log, port=server.server_port)
    assert not log.exists()
    log.write_text("half a line")
    with pytest.raises(ConfigError, match="whole line"):
        Recorder(server.url, log)
    assert log.read_text() == "half a line"


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.__name__)
def test_addenda_itself_breaks_nothing(kind, log, closing, make_agent):
    server = closing(kind())
    server.responses = [Say("", ("x = 1", "x"), "hm"), Say("", ("x + 1",)), Say("2"), Say("again")]
    agent = make_agent(server.spec, base_url=closing(Recorder(server.url, log)).url)
    assert [agent.run("count").answer, agent.run("more").answer] == ["2", "again"]
    report = audit(log)
    assert (report.requests, report.conversations, report.findings) == (4, 1, ())
    assert [first_break(*pair) for pair in pairwise(bodies(log))] == [None] * 3


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.__name__)
def test_each_replys_usage_and_timing_are_kept_but_not_its_words(kind, log, closing, make_agent):
    server = closing(kind())
    server.responses = [Say("a private answer")]
    turn = make_agent(server.spec, base_url=closing(Recorder(server.url, log)).url).run("go")
    line, (request,) = json.loads(log.read_text()), audit(log).series
    assert (line["status"], 0 <= line["first_byte_seconds"] <= line["seconds"]) == (200, True)
    assert request.counted
    assert (request.usage.input, request.usage.output) == (turn.usage.input, turn.usage.output)
    assert "a private answer" not in log.read_text()


def test_the_plugin_asserts_that_any_agents_requests_only_grew(server, growing_requests):
    def send(*conversations):
        with growing_requests(server.url) as url:
            for texts in conversations:
                httpx.post(f"{url}/chat/completions", json=talk(*texts)).raise_for_status()

    server.respond = lambda _: says("ok")
    send("q", "qar")
    with pytest.raises(pytest.fail.Exception, match=r"breaks at \$.messages\[2\]"):
        send("q", "qar", "qaRbs")
    with pytest.raises(pytest.fail.Exception, match="none was checked"):
        send("q")


def completion(request):
    """A scripted model that takes four steps."""
    step = sum(message["role"] == "assistant" for message in request.body["messages"])
    code = f"print('row {step} ' * 50)" if step < 3 else "final_answer(42)"
    message = {"role": "assistant", "content": f"Thought: step {step}.\n<code>\n{code}\n</code>"}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    return failure(200, {"choices": choices, "usage": {"prompt_tokens": 1, "completion_tokens": 1}})


@pytest.mark.slow
def test_a_smolagents_agent_is_recorded_and_audited(server, log):
    smolagents = pytest.importorskip("smolagents", reason="smolagents is not installed")
    server.respond = completion

    def prune(step, agent):
        for old in agent.memory.steps[1:]:
            old.observations = "[pruned]"

    command = [sys.executable, "-m", "addenda", "cache", "record", "--json", "--out", log]
    with subprocess.Popen([*command, "--upstream", server.url], stdout=subprocess.PIPE) as proxy:
        try:
            url = json.loads(proxy.stdout.readline())["url"]
            model = smolagents.OpenAIModel("gpt-4o", api_base=url, api_key=KEY)
            assert smolagents.CodeAgent([], model, verbosity_level=-1).run("Count rows.") == 42
            untouched = audit(log)
            pruning = smolagents.CodeAgent([], model, verbosity_level=-1, step_callbacks=[prune])
            assert pruning.run("Count them again.") == 42
        finally:
            proxy.terminate()
    assert proxy.returncode == 0
    assert (untouched.requests, untouched.conversations, untouched.findings) == (4, 1, ())
    assert bodies(log) == [request.body for request in server.requests]
    assert KEY not in log.read_text()
    audited = addenda("cache", "audit", log, "--json")
    found = [finding["broken"] for finding in json.loads(audited.stdout)["findings"]]
    assert audited.returncode == 1
    assert [(broken["cause"], broken["path"]) for broken in found] == [
        ("edited history", f"$.messages[{index}].content[0].text") for index in (3, 5)
    ]
