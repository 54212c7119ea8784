"""Dialect 2 in a running session, and in the views of a stored one."""

import itertools

import pytest

from addenda import lab
from addenda.errors import ConfigError
from addenda.loop import Decision
from tests.support import DONE, exact, in_process, results, run_prompt, section

DRAFT = "Dear Sam, your order ships in 30 days. " + "Returns are free for a whole year. " * 9


def sections(model):
    return [section(m) for m in model.prompts[-1].messages if m.kind == "result"]


@pytest.mark.slow
def test_utilization_moves_within_a_turn_only_when_it_matters(scripted):
    cells = ["print('word ' * 100)"] * 60
    agent, model = scripted(
        *cells, DONE, DONE, context_limit=40_000, fold_above=10_000, policy=go_on
    )
    agent.run("go")
    stated = [run_prompt(prompt)["utilization"] for prompt in model.prompts]
    moves = [(old, new) for old, new in itertools.pairwise(stated) if old != new]
    assert 3 < len(moves) == sum(map(bool, sections(model))) < 8
    for old, new in moves:
        assert new["tokens"] - old["tokens"] >= 2000 or ("hint" in new) != ("hint" in old)
    assert 10_000 < next(each["tokens"] for each in stated if "hint" in each) < 10_300
    tokens = agent.tokens
    agent.run("again")
    assert agent.session["utilization"]["tokens"] == tokens


def go_on(_):
    return Decision("continue", "chosen")


def test_a_session_keeps_its_dialect(scripted):
    agent, _ = scripted("1", DONE, dialect=1, session_id="s")
    agent.run("go")
    agent.close()
    agent, model = scripted("2", DONE, session_id="s")
    agent.run("go")
    assert [text.startswith('session["utilization"]') for text in sections(model)] == [True, True]
    with pytest.raises(ConfigError, match="dialect must be 1 or 2"):
        scripted(dialect="2")


def test_a_move_between_memory_and_the_applications_keys(scripted):
    state, seen = {"sent": []}, []

    def send(draft):
        state["sent"].append(draft)

    def take():
        return state["sent"].pop()

    cells = [
        f"session['memory']['draft'] = {DRAFT!r}",
        "send(session['memory'].pop('draft'))",
        "session['memory']['back'] = take()",
        "pass",
    ]

    def saw(session):
        seen.append(exact(session))

    agent, model = scripted(
        *(f"saw(session)\n{c}" for c in cells), DONE, context=state, tools=[saw, send, take]
    )
    agent.run("go")
    assert [".pop(" in text for text in sections(model)] == [False, True, True, False]
    assert seen == [exact(run_prompt(prompt)) for prompt in model.prompts[:-1]]


def test_symbols_leave_out_loop_variables_and_closed_files(scripted):
    first = (
        "total = 0\nfor i, (a, b) in enumerate([(1, 2)]): total += a\nwith open('f', 'w') as f: 0"
    )
    agent, model = scripted(
        first, "print(list(session['symbols']))", "a = [b]", "for total in []: 0", DONE
    )
    agent.run("go")
    assert results(model)[1] == "['total']"
    assert agent.session["symbols"] == {"total": "int", "a": "list of 1"}


@pytest.mark.parametrize("dialect", [1, 2])
def test_the_views_show_a_strings_edit_as_an_edit(scripted, dialect):
    edit = "session['memory']['draft'] = session['memory']['draft'].replace('30', '14')"
    agent, _ = scripted(f"session['memory']['draft'] = {DRAFT!r}", edit, DONE, dialect=dialect)
    agent.run("go")
    name = agent.session_id
    shown = [
        in_process("diff", name, "t1/i2", "end").stdout,
        in_process("diff", name, "t1/i2", "end", "--values").stdout,
        in_process("blame", name, "memory.draft").stdout.split("t1/i2")[1],
    ]
    for text in shown:
        assert "in 30 days" in text
        assert "in 14 days" in text
        assert "Returns are free" not in text
    assert lab.blame(lab.load(name), "memory.draft")[-1].value == DRAFT.replace("30", "14")


def test_blame_sees_what_was_moved_away(scripted):
    cells = [f"session['memory']['a'] = {DRAFT!r}", "m = session['memory']; m['b'] = m.pop('a')"]
    agent, _ = scripted(*cells, DONE)
    agent.run("go")
    last = lab.blame(lab.load(agent.session_id), "memory.a")[-1]
    assert (last.present, last.place) == (False, "t1/i2")
    assert last.statements == ('session["memory"]["b"] = session["memory"].pop("a")',)
