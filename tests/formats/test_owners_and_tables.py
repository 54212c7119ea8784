"""The folders `1-owners` and `1-tables`: one session of the owner "ada", in each kind of store.

It has a variable, a letter and a call that waits. Never regenerate them.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

from addenda import lab, open_store, tool
from tests.servers import says

HERE = Path(__file__).parent


@pytest.fixture
def stored(any_store, home, request):
    if any_store == "folders":
        shutil.copytree(HERE / "1-owners", home, dirs_exist_ok=True)
        return HERE / "1-owners"
    request.getfixturevalue("postgres").query((HERE / "1-tables/dump.sql").read_text(), any_store)
    return HERE / "1-tables"


def test_it_opens_whole_and_goes_on_with_the_same_bytes(stored, server, make_agent):
    paid = []

    @tool(tag="write")
    def pay(cents: int) -> None:
        paid.append(cents)

    assert [(each.id, each.owner) for each in open_store().sessions()] == [("shop", "ada")]
    assert lab.verify(open_store().load("shop", owner="ada")).ok
    server.responses = [says("Paid.")]
    options = {"session_id": "shop", "owner": "ada", "workspace": None, "builtins": False}
    agent = make_agent("vllm:m", base_url=server.url, tools=[pay], **options)
    assert agent.decide(agent.pending[0].id, True).answer == "Paid."
    assert paid == [250]
    last, sent = json.loads((stored / "last-request.json").read_bytes()), server.requests[0].body
    assert sent["messages"][: len(last["messages"])] == last["messages"]
    assert "a letter" in json.dumps(sent)
    if sys.version_info[:2] == (3, 11):  # which saved it
        assert agent.get("prices") == [250, 1.0]
