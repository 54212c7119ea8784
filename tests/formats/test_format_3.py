"""The folder `3`: a session with a mended message, probes and constraints. Never regenerate it."""

import json
import shutil
from pathlib import Path

import pytest

from addenda import events, lab
from tests.servers import says

STORED = Path(__file__).with_name("3")


@pytest.fixture(autouse=True)
def stored(home):
    shutil.copytree(STORED, home, dirs_exist_ok=True)


def test_it_opens_whole():
    history = lab.load("mended")
    assert lab.verify(history).ok
    assert events.Mended in map(type, history.events)
    assert history.request() == (STORED / "last-request.json").read_bytes()


def test_it_resumes_with_the_same_bytes(server, make_agent):
    server.responses = [says("ok")]
    make_agent("vllm:m-3b", base_url=server.url, session_id="mended").run("go on")
    last, sent = json.loads((STORED / "last-request.json").read_bytes()), server.requests[0].body
    *messages, first_words = last["messages"]
    assert (sent["tools"], sent["messages"][: len(messages)]) == (last["tools"], messages)
    assert sent["messages"][len(messages)]["content"].startswith(first_words["content"])
