"""A text or a list that has had many patches is stated whole again."""

import copy
import random

import pytest

from addenda import Agent, Tracker, lab
from addenda.models import ScriptedModel
from addenda.renderers import render_delta
from tests.renderers.test_tracker import run, statements
from tests.support import exact


def policy(number, clauses=8):
    lines = [f"Clause {n} of the policy allows {100 + n} days." for n in range(clauses)]
    return " ".join([f"A refund takes {number} hours.", *lines])


def deltas(states):
    tracker, sections = Tracker(states[0]), []
    for state in states[1:]:
        sections.append(tracker.update(state, sections))
        assert exact(run(tracker.system, sections), ordered=False) == exact(state, ordered=False)
    return [statements(section) for section in sections]


@pytest.mark.parametrize(
    "holding",
    [lambda text: {"policy": text}, lambda text: {"pages": [{"id": 1, "text": text}, "x" * 9000]}],
)
def test_an_often_edited_text_is_restated_and_then_patched_again(holding):
    found = deltas([holding(policy(number)) for number in range(500, 509)])
    assert [".replace(" in delta for delta in found] == [True, True, True, False] * 2


def test_a_longer_text_takes_more_patches():
    found = deltas([{"policy": policy(number, clauses=200)} for number in range(500, 540)])
    assert all(".replace(" in delta for delta in found)


def test_assignments_to_keys_and_appends_are_never_restated():
    states = [
        {"stock": {"pens": n, "ink": 3, "clips": 4}, "log": [*range(n)], "text": "word " * (n + 20)}
        for n in range(5, 40)
    ]
    assert deltas(states) == list(map(render_delta, states, states[1:]))


@pytest.mark.parametrize("seed", range(20))
def test_restated_lists_stay_true_among_moves(seed):
    chance = random.Random(seed)
    tickets = [{"id": n, "about": policy(n, 0) * 2, "tags": [n, "new"]} for n in range(9)]
    states = [{"todo": tickets[:4], "teams": {"red": tickets[4:7], "blue": tickets[7:]}}]
    for _ in range(40):
        state = copy.deepcopy(states[-1])
        lists = [state["todo"], *state["teams"].values()]
        for _ in range(chance.randint(1, 3)):
            source, target = chance.choice([each for each in lists if each]), chance.choice(lists)
            ticket = source.pop(chance.randrange(len(source)))
            target.insert(chance.randint(0, len(target)), ticket)
            if chance.random() < 0.5:
                ticket["about"] = policy(chance.randrange(999), 0) + ticket["about"][-24:]
                ticket["tags"][0] += 1
        states.append(state)
    assert deltas(states) != [delta or "" for delta in map(render_delta, states, states[1:])]


def test_an_agent_restates_too_and_keeps_count_across_a_resume():
    session, state = None, {}
    for number in range(500, 505):
        state["policy"] = policy(number)
        model = ScriptedModel([{"text": "Noted."}])
        with Agent(model, workspace=None, context=state, session_id=session) as agent:
            agent.run("Look.")
        session = agent.session_id
    history = lab.load(session)
    turns = [message.text for message in history.prompt().messages if message.kind == "turn"]
    assert [".replace(" in text for text in turns[1:]] == [True, True, True, False]
    assert policy(504) in turns[-1]


def test_a_record_that_is_moved_and_edited_is_named_once_and_briefly():
    queue = [{"id": f"9cc9af4e-c954-6b43-9f9d-01298a44{n:04}", "score": n} for n in range(9)]
    after = [queue[7] | {"score": -1}, *queue[:7], queue[8]]
    assert render_delta({"queue": queue}, {"queue": after}).splitlines() == [
        'session["queue"][0:0] = [session["queue"].pop(7)]',
        'session["queue"][0]["score"] = -1  # id "9cc9...0007"',
    ]
