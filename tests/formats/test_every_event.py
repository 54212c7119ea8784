"""The folder `2-every-event`: a session with images, a child, an undo, a rebase and waiting calls.

Beside it are its export, a tracker's dump and a recorded log with usage. None is to be regenerated.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

from addenda import Tracker, events, lab
from tests.servers import calls, says

STORED = Path(__file__).with_name("2-every-event")


@pytest.fixture(params=["in place", "imported"])
def history(request, home):
    if request.param == "in place":
        shutil.copytree(STORED, home, dirs_exist_ok=True)
    else:
        lab.import_session(STORED / "shop.addenda")
    return lab.load("shop")


def test_it_opens_whole(history):
    assert lab.verify(history).ok
    assert {events.Rebased, events.Undone, events.ImagesDropped, events.ChildEnded} <= set(
        map(type, history.events)
    )
    assert history.prompt().messages[-3].images[0].data.startswith(b"\x89PNG")
    assert history.file_diff().splitlines()[-2:] == ["-first", "+third"]
    assert "within 14 days" in history.state()["policy"]


def test_it_resumes_with_the_same_bytes(history, server, make_agent):
    server.responses += [calls("total, given, 'wrong' in dir()"), says("Done.")]
    agent = make_agent("chat:m", base_url=server.url, session_id="shop", vision=True)
    agent.run("go on")
    last, sent = json.loads((STORED / "last-request.json").read_bytes()), server.requests[-1].body
    assert sent | {"messages": sent["messages"][: len(last["messages"])]} == last
    if sys.version_info[:2] == (3, 11):  # which saved the variables
        assert sent["messages"][-1]["content"].endswith("(3, [1, 2], False)")


def test_its_last_turn_is_undone_with_its_file(home, scripted, workspace):
    shutil.copytree(STORED, home, dirs_exist_ok=True)
    journal = home / "sessions/shop/journal.jsonl"
    moved = journal.read_text().replace('"root": "/tmp/shop"', f'"root": "{workspace}"')
    journal.write_text(moved)
    (workspace / "notes.txt").write_text("third")
    agent, _ = scripted(session_id="shop")
    agent.undo()
    assert (workspace / "notes.txt").read_text() == "first\n"
    assert lab.verify(lab.load("shop")).ok


def test_its_call_still_waits_and_its_child_is_there(home, scripted):
    shutil.copytree(STORED, home, dirs_exist_ok=True)
    agent, _ = scripted(session_id="shop")
    assert [request.action for request in agent.pending] == ["pay(7)"]
    (child,) = (e for e in lab.load("shop").events if isinstance(e, events.ChildEnded))
    assert lab.verify(lab.load(child.id)).requests == 1


def test_a_tracker_goes_on():
    tracker = Tracker.load((STORED / "tracker.json").read_text())
    assert tracker.state == {"cart": ["pen", "ink"]}
    history = ['<context t1>\nsession["cart"] += ["ink"]\n</context>']
    assert tracker.known(history) == tracker.state
    history.append(tracker.update({"cart": []}, history))
    assert Tracker.load(tracker.dump()).known(history) == {"cart": []}


def test_a_tracker_of_format_2_knows_its_sections():
    folder = STORED.with_name("2-tracker")
    tracker = Tracker.load((folder / "tracker.json").read_text())
    history = json.loads((folder / "history.json").read_text())
    assert tracker.update({"cart": ["pen", "ink"]}, history) == "<context t1/>"


def test_a_recorded_log_gives_its_usage():
    (finding,) = lab.audit(STORED / "recorded.jsonl").findings
    assert (finding.broken.cause, finding.broken.tokens) == ("unexplained", 2000)
