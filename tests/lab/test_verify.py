import pytest

from addenda import lab
from addenda.errors import ConfigError, JournalError
from tests.support import DONE

pytestmark = pytest.mark.damages_journal


@pytest.fixture
def journal(scripted):
    state = {"cart": {"total": 1, "owner": "ada"}}
    agent, _ = scripted("x = 1", DONE, 'session["memory"]["k"] = 1', DONE, context=state)
    agent.run("first")
    state["cart"]["total"] = 22
    agent.run("second")
    return agent.journal_path


def alter(journal, old, new):
    text = journal.read_text()
    assert old in text
    journal.write_text(text.replace(old, new))


def test_a_sound_journal_passes(journal):
    assert lab.verify(lab.load(journal)) == lab.Verdict(4)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("] = 22", "] = 23", 'promise 1, at t2/i1: the worker\'s session["cart"] is not'),
        ("] = 22", "] = 22.0", "promise 1, at t2/i1"),
        ("] = 22", "][0] = 22", "promise 1, in the section t2: the delta does not fit"),
        ('\\"ada\\"', '\\"bob\\"', "promise 1, at t1/i1"),
        ("\\nsecond", "\\nthird", "promise 2, at t2/i1"),
    ],
)
def test_an_altered_journal_fails_at_the_first_difference(journal, old, new, problem):
    alter(journal, old, new)
    assert lab.verify(lab.load(journal)).problem.startswith(problem)


def test_no_text_of_a_journal_is_executed(journal, tmp_path):
    alter(journal, "] = 22", f"] = open('{tmp_path}/ran', 'w')")
    assert "other than plain data" in lab.verify(lab.load(journal)).problem
    assert not (tmp_path / "ran").exists()


def test_a_corrupted_worker_is_caught_and_then_set_right(scripted):
    agent, _ = scripted('dict.__setitem__(session["env"], "date", 0)', "1", DONE)
    agent.run("go")
    history = lab.load(agent.session_id)
    assert 'at t1/i2: the worker\'s session["env"]' in lab.verify(history).problem
    first, _, last = (e.digest["env"] for e in history.events if hasattr(e, "digest"))
    assert first == last


def test_the_dict_at_any_step_and_the_differences_between_two(journal):
    history = lab.load("last")
    assert "turn" not in history.state("start")
    assert history.state("t1/i2")["symbols"] == {"x": "int"}
    found = {d.path: d for d in lab.differences(history.state("t1"), history.state("end"))}
    total = found['session["cart"]["total"]']
    assert (total.kind, total.old, total.new) == ("changed", 1, 22)
    assert found['session["memory"]["k"]'].kind == "added"
    with pytest.raises(ConfigError, match="no step t7; its last is t2/i2"):
        history.state("t7")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 3', '"format": 99', "has format 99"),
        ('{"type": "routed"', "\0\0\0", "damaged at line 2"),
        ('"turn": 1', '"turn": "one"', "damaged at line 4"),
    ],
)
def test_damage_is_reported_with_its_line(journal, old, new, message):
    alter(journal, old, new)
    with pytest.raises(JournalError, match=message):
        lab.load(journal)
