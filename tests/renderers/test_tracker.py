import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from addenda import Tracker
from addenda.errors import ConfigError, StateError
from tests.support import SECTION, exact, states


def run(system, sections):
    scope = {}
    exec(next(line for line in system.split("\n") if line.startswith("session = ")), scope)
    for section in sections:
        exec(SECTION.fullmatch(section)[1] or "", scope)
    return scope["session"]


@given(states, st.lists(states, max_size=4))
def test_its_prompt_is_true_and_a_loaded_one_writes_the_same_bytes(first, later):
    tracker, sections = Tracker(first), []
    for state in later:
        loaded = Tracker.load(tracker.dump())
        sections.append(tracker.update(state))
        assert (loaded.update(state), loaded.system) == (sections[-1], tracker.system)
        assert exact(run(tracker.system, sections)) == exact(tracker.state)
        assert exact(tracker.state, ordered=False) == exact(state, ordered=False)


def test_it_keeps_every_key_and_sees_changes_made_in_place():
    state = {"notes": {"a": 1, "b": 1}, "turn": 0, "goal": {"id": 7}, "tools": [], "memory": None}
    tracker = Tracker(state)
    state["notes"]["a"] = 2
    sections = [tracker.update(state), tracker.update(state)]
    assert sections == ['<context t1>\nsession["notes"]["a"] = 2\n</context>', "<context t2/>"]
    assert exact(run(tracker.system, sections)) == exact(state)


def test_it_says_when_a_fresh_block_is_shorter_than_its_deltas():
    state = {f"item{n}": 0 for n in range(20)}
    tracker, said = Tracker(state), []
    for count in range(1, 30):
        tracker.update(state | {"item3": count})
        said.append(Tracker.load(tracker.dump()).fresh_is_shorter)
    assert said == sorted(said)
    assert 10 < said.index(True) < 20


def test_a_state_that_is_refused_moves_nothing():
    tracker = Tracker({"a": 1})
    with pytest.raises(StateError, match=r'session\["a"\] is of type object'):
        tracker.update({"a": object()})
    assert tracker.update({"a": 1}) == "<context t1/>"


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        ({"format": 2}, "needs a newer addenda"),
        ({"state": "print(1)"}, "other than plain data"),
        ({"state": "[]"}, "must be a mapping"),
        ({"updates": None}, "lacks the fields"),
    ],
)
def test_a_damaged_dump_is_refused(damage, why):
    with pytest.raises(StateError, match=why):
        Tracker.load(json.dumps(json.loads(Tracker({}).dump()) | damage))


def test_format_1_loads():
    dumped = (
        '{"format": 1, "dialect": 2, "system": "s", "state": "{\\"n\\": 1.0}", "updates": 3, '
        '"stated_tokens": 9}'
    )
    assert Tracker.load(dumped).update({"n": 1}) == '<context t4>\nsession["n"] = 1\n</context>'


def test_a_sandbox_gives_such_a_loop_the_live_dict(make_box):
    state = {"notes": [{"id": 1, "text": "x " * 50}, {"id": 2, "text": " y" * 50}]}
    box = make_box(context=state)
    tracker = Tracker(box.session)
    assert box.run("second = session['notes'][1]; session['memory']['n'] = 1").error is None
    state["notes"].reverse()
    state["notes"][0]["text"] += "!"
    sections = [tracker.update(box.session)]
    assert box.run("second['text'][-2:]").value == "y!"
    assert box.run("session").value == run(tracker.system, sections)
    assert "read-only" in box.run("session['notes'].pop()").error
    state["symbols"] = 1
    with pytest.raises(StateError, match="reserved key 'symbols'"):
        box.run("1")
    with pytest.raises(ConfigError, match="context must be a mapping"):
        make_box(context=3)
