"""Long sessions that the first release stored, one on each wire. They are never to be regenerated.

Each has a note, variables, a fold, a handoff, and then another fold.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

from addenda import events, lab
from tests.models.strict import Say, without
from tests.support import in_process

same_python = pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="3.11 saved the variables")


@pytest.fixture(autouse=True)
def stored(home):
    shutil.copytree(Path(__file__).with_name("1-each-wire"), home, dirs_exist_ok=True)


@pytest.fixture
def name(strict):
    strict.check = lambda *_: None  # another server issued the reasoning that is sent back
    return type(strict).__name__.lower()


def price(item: str) -> float:
    """What one costs."""
    return 1.5


@pytest.fixture
def go_on(strict, make_agent):
    def run(session_id, code):
        strict.responses = [Say("", (code,)), Say("done")]
        options = {"base_url": strict.url, "session_id": session_id, "tools": [price]}
        with make_agent(strict.spec, **options) as agent:
            assert agent.run("go on").answer == "done"
        history = lab.load(session_id)
        assert lab.verify(history).ok
        return [e.result for e in history.events if isinstance(e, events.CellEnded)][-1]

    return run


def split(body):
    """The bytes up to the end of the last message, and those after it. Cache markers may move."""
    fields = without(json.loads(body))
    listed = "input" if "input" in fields else "messages"
    text = json.dumps(fields | {listed: [*fields[listed], "END"]})
    return text.split(', "END"')


def test_the_next_request_extends_the_last_one(name, strict, go_on):
    before = lab.load(name)
    last = before.request()  # which checks the bytes against the hash of those that were sent
    assert go_on(name, "session['notes'], session['memory']") == (
        '({"till": "it is closed"}, {"kept": 1.5, "sum": 3})'
    )
    (start, end), (later_start, later_end) = split(last), split(strict.requests[0].raw)
    assert later_start.startswith(start)
    assert later_end == end
    added = lab.load(name).events[len(before.events) :]
    assert not [event for event in added if isinstance(event, events.BreakDeclared)]


@same_python
def test_the_variables_come_back_in_a_fork_too(name, go_on):
    assert go_on(lab.load(name).fork(), "double(sum(rows))") == "6"
    assert go_on(name, "double(sum(rows))") == "6"


def test_a_fork_from_before_the_handoff_goes_on(name, go_on):
    assert go_on(lab.load(name).fork("t2"), "session['memory']") == '{"kept": 1.5}'


def test_the_lab_reads_them(name):
    assert lab.verify(lab.load(name)) == lab.Verdict(10)
    assert "There are three pens." in in_process("show", name, "t2/i1").stdout
    assert "t3/i1" in in_process("blame", name, "memory.sum").stdout
    assert [cell.same for cell in lab.replay(lab.load(name))] == [True] * 7


def test_only_new_lines_are_added_and_the_first_states_the_new_format(name, go_on):
    path = lab.load(name).path
    before = path.read_bytes()
    go_on(name, "1")
    assert path.read_bytes().startswith(before)
    first = json.loads(path.read_bytes()[len(before) :].splitlines()[0])
    assert (first["type"], first["format"]) == ("format_raised", 3)
