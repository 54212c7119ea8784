"""A user's words are never lost, and an older message never comes after a newer one."""

import contextlib

import pytest

from addenda.errors import ModelError
from addenda.events import MessageQueued
from addenda.journal._sessions import StoredSession
from addenda.loop import Decision
from tests.support import DONE, body, in_process


def hand_off_once_at(request):
    numbers = iter(range(1, 999))
    return lambda _: Decision("hand off" if next(numbers) == request else "continue", "chosen")


def said(model):
    return [body(m) for m in model.prompts[-1].messages if m.kind in ("turn", "aside")]


def test_what_is_posted_during_a_handoffs_gist_reaches_the_new_session(scripted, home):
    def gist(_):
        assert in_process("steer", "old", "use tabs").returncode == 0
        assert in_process("note", "old", "editor", "line 40").returncode == 0
        return {"text": "a gist"}

    agent, model = scripted("1", gist, DONE, DONE, session_id="old", policy=hand_off_once_at(2))
    agent.run("go")
    assert agent.session_id != "old"
    assert said(model) == ["use tabs"]
    assert not list(home.glob("sessions/*/inbox/*"))
    agent.run("again")
    assert agent.session["notes"] == {"editor": "line 40"}


def test_a_letter_that_came_too_late_for_the_old_session_is_read_after_a_resume(scripted, home):
    agent, _ = scripted("1", {"text": "a gist"}, DONE, session_id="old", policy=hand_off_once_at(2))
    agent.run("go")
    agent.close()
    StoredSession.named("old").post(MessageQueued("use tabs"))
    (letter,) = home.glob("sessions/*/inbox/*")
    (home / "sessions/old/inbox").mkdir(exist_ok=True)
    letter.rename(home / "sessions/old/inbox" / letter.name)
    agent, model = scripted(DONE, session_id="old")
    agent.run("again")
    assert said(model) == ["use tabs", "again"]


def fail(_):
    raise ModelError("the server is gone")


@pytest.mark.parametrize("through_inbox", [False, True])
@pytest.mark.parametrize(
    ("reply", "options"),
    [
        (lambda _: {"code": "finish(1)"}, {}),
        (lambda _: {"code": "1"}, {"max_steps": 1}),
        (lambda _: {"code": "1"}, {"max_cost": 1}),
        (fail, {}),
    ],
    ids=["finish", "max_steps", "max_cost", "error"],
)
def test_a_steer_in_a_turns_last_step_comes_before_the_next_message(
    scripted, reply, options, through_inbox
):
    def last_step(prompt):
        if through_inbox:
            StoredSession.named(agent.session_id).post(MessageQueued("use tabs"))
        else:
            agent.append("use tabs")
        return reply(prompt)

    agent, model = scripted(last_step, DONE, DONE, **options)
    with contextlib.suppress(ModelError):
        agent.run("go")
    assert len(model.prompts) == 1 + ("max_steps" in options)
    agent.run("no, use spaces")
    assert said(model) == ["go", "use tabs", "no, use spaces"]
