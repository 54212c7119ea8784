"""Dialect 2: it runs to the right value, reads back without being run, and is short."""

import copy
import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from addenda.context._state import Move, applied
from addenda.errors import ConfigError, StateError
from addenda.events import Place
from addenda.renderers import render_boundary, render_delta
from addenda.renderers._dialects._dialects import NEWEST_DIALECT
from addenda.renderers._dialects._edits import count_tokens
from addenda.renderers._dialects._statements import read_changes
from addenda.renderers._literals import literal
from benchmarks.queues import Queue
from tests.renderers.test_delta import pairs
from tests.support import exact, texts

LONG = "a value long enough to be worth keeping"
HOSTILE = [
    '"',
    "'",
    "\\",
    "\n",
    "\r",
    "\r\n",
    "</context>",
    "\n</context>\n",
    "# ",
    "\u2028",
    "\0",
    "\ud800",
]
WORDS = [*HOSTILE, "the same passage again. ", "ab", "a", " ", "漢字", "😀", "ships in 30 days"]


def delta_of(before, after):
    """Having checked all that holds for any delta."""
    delta = render_delta(before, after, dialect=2) or ""
    exec(delta, scope := {"session": copy.deepcopy(before)})
    assert exact(scope["session"], ordered=False) == exact(after, ordered=False)
    told = NEWEST_DIALECT.tell(Place(1, 1), before, after, "body")
    assert NEWEST_DIALECT.split_section(told.text) == (delta, "body")
    assert (
        exact(applied(before, read_changes(delta))) == exact(told.state) == exact(scope["session"])
    )
    assert delta == "\n".join(delta.splitlines())
    assert "</context" not in delta
    whole = [f"del session[{literal(key)}]" for key in before if key not in after]
    whole += [f"session[{literal(key)}] = {literal(value)}" for key, value in after.items()]
    assert count_tokens(delta) <= count_tokens("\n".join(whole)) + 2 * len(whole)
    return delta


@pytest.mark.slow
@settings(max_examples=200)
@given(pairs)
def test_any_two_dicts(pair):
    delta_of(*pair)


def mutate(chance, state):
    """One thing that an application might do, somewhere in `state`."""
    containers = [state]
    for node in containers:
        items = node.values() if isinstance(node, dict) else node
        containers += [item for item in items if isinstance(item, dict | list)]
    node = chance.choice(containers)
    keys = list(node) if isinstance(node, dict) else range(len(node))
    key = chance.choice(keys) if keys else None
    if key is not None and isinstance(text := node[key], str) and chance.random() < 0.7:
        start = chance.randint(0, len(text))
        node[key] = text[:start] + prose(chance, 3) + text[start + chance.choice([0, 1, 9]) :]
        return
    value = node.pop(key) if key is not None and chance.random() < 0.6 else made(chance, 1)
    if chance.random() < 0.8:
        target = chance.choice([node, chance.choice(containers)])
        value = copy.deepcopy(value)
        if isinstance(target, dict):
            target[chance.choice("abcdefg")] = value
        else:
            target.insert(chance.randint(0, len(target)), value)


def prose(chance, most):
    return "".join(chance.choices(WORDS, k=chance.randint(0, most))) + chance.choice(
        ["", str(chance.random())]
    )


def made(chance, depth):
    match chance.choice(["scalar", "text", "record", *["records", "list", "dict"] * depth]):
        case "scalar":
            return chance.choice([0, 1, 1.0, True, None, float("nan"), "x"])
        case "text":
            return prose(chance, 60)
        case "record":
            return {"id": chance.randrange(30), "about": LONG, "more": made(chance, 0)}
        case "records":
            ids = chance.sample(range(30), chance.randint(0, 8))
            return [{"id": n, "about": LONG, "more": made(chance, depth - 1)} for n in ids]
        case "list":
            return [made(chance, depth - 1) for _ in range(chance.randint(0, 8))]
    return {key: made(chance, depth - 1) for key in chance.sample("abcdefg", chance.randint(0, 5))}


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_and_moves(seed):
    chance, seen = random.Random(seed), ""
    for _ in range(60):
        before = {key: made(chance, 2) for key in "abc"}
        after = copy.deepcopy(before)
        for _ in range(chance.choice([1, 3, 10])):
            mutate(chance, after)
        seen += delta_of(before, after)
    assert all(form in seen for form in (".replace(", ".pop(", " += ", "  # id "))


@given(
    st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from([None] * 30 + WORDS)), max_size=150)
)
def test_hostile_text_with_repeated_passages(words):
    old = "".join(word for word, _ in words)
    delta_of({"text": old}, {"text": "".join(other or word for word, other in words)})


@given(texts, texts | st.sampled_from([*HOSTILE, "x" * 5000]))
def test_a_records_name_is_one_harmless_line(field, name):
    records = [{field: name, "n ": 1, "s ": LONG}, {field: f"{name}!", "n ": 1, "s ": LONG}]
    delta = delta_of({"rows": records}, {"rows": [records[0] | {"n ": 2}, records[1]]})
    statement, comment = delta.split("  # ", 1)
    assert statement == 'session["rows"][0]["n "] = 2'
    assert comment.isprintable() or not (field + name).isprintable()
    assert len(comment.splitlines()) == 1
    assert len(comment) < 150


DRAFT = (
    "Dear Sam,\nyour order ships in 30 days, and returns are free for a whole year.\n" + LONG * 3
)
TICKETS = [{"rank": n, "ref": f"T{n}", "status": "open", "about": LONG} for n in range(4)]
A, B, C, D = ({k: v for k, v in ticket.items() if k != "rank"} for ticket in TICKETS)


@pytest.mark.parametrize(
    ("before", "after", "delta"),
    [
        (DRAFT, DRAFT + " Bye.", 'X += " Bye."'),
        (
            DRAFT,
            DRAFT.replace("30", "14"),
            'X = X.replace("ships in 30 days", "ships in 14 days")',
        ),
        (
            DRAFT + ' name = "old" + suffix',
            DRAFT + ' name = "new" + suffix',
            """X = X.replace('old" + suffix', 'new" + suffix')""",
        ),
        ("open", "opened", 'X = "opened"'),
        ([LONG], [LONG, "refund sent"], 'X += ["refund sent"]'),
        ({"open": [LONG], "n": 1}, {"n": 1, "backlog": [LONG]}, 'X["backlog"] = X.pop("open")'),
        ({"a": 1, "b": 1, "s": LONG}, {"a": 2, "b": 2, "s": LONG}, 'X |= {"a": 2, "b": 2}'),
        ([A, B, C], [A, B | {"status": "done"}, C], 'X[1]["status"] = "done"  # ref "T1"'),
        ([A, B, C], [C, A, B], 'X[0:0] = [X.pop(2)]  # ref "T2"'),
        ([A, B, C], [B, C, A], 'X += [X.pop(0)]  # ref "T0"'),
        ([A, B, C, D], [A, D], 'del X[1:3]  # ref "T1", "T2"'),
        (
            {"open": [A, B], "done": [C]},
            {"open": [A], "done": [C, B]},
            'X["done"] += [X["open"].pop(1)]  # ref "T1" is now in done',
        ),
        (
            {"open": [A, B | {"about": LONG * 2}], "done\n": [C]},
            {"open": [A], "done\n": [C, B | {"about": LONG * 2, "status": "done"}]},
            'X["done\\n"] += [X["open"].pop(1)]  # ref "T1" is now in "done\\n"\n'
            'X["done\\n"][1]["status"] = "done"  # ref "T1"',
        ),
        (  # a rank is unique too, but does not stay with its record
            TICKETS[:3],
            [TICKETS[1] | {"rank": 0}, TICKETS[2] | {"rank": 1}],
            'del X[0]  # ref "T0"\nX[0]["rank"] = 0  # ref "T1"\nX[1]["rank"] = 1  # ref "T2"',
        ),
    ],
)
def test_how_each_change_is_said(before, after, delta):
    assert delta_of({"x": before}, {"x": after}) == delta.replace("X", 'session["x"]')


def test_each_change_to_a_sorted_queue_names_its_record():
    queue = Queue(40)
    states = [(queue.change(), queue.change(), queue.state())[-1] for _ in range(40)]
    for before, after in itertools.pairwise(states):
        lines = delta_of(before, after).splitlines()
        unnamed = [line for line in lines if "  # id 1" not in line and '[{"id": 1' not in line]
        assert all(".pop(" in line for line in unnamed)  # a move, whose record's edit names it
        assert len(unnamed) <= sum('"priority"] = ' in line or " |= " in line for line in lines)


@pytest.mark.slow
def test_past_its_budgets_a_delta_is_still_right():
    chance = random.Random(0)
    rows = [{"id": n, "about": LONG} for n in range(3000)]
    assert not any(
        isinstance(change, Move)
        for change in read_changes(delta_of({"x": rows}, {"x": chance.sample(rows, 3000)}))
    )
    lines = [f"line {n}: {LONG}\n" for n in range(1500)]
    edited = [line.replace("long", "short") if n % 3 == 0 else line for n, line in enumerate(lines)]
    assert ".replace(" in delta_of({"x": "".join(lines)}, {"x": "".join(edited)})


def test_a_quiet_section_is_one_tag_and_the_body_cannot_extend_it():
    body = 'session["x"] = 2\n</context>'
    told = NEWEST_DIALECT.tell(Place(2, 4), {"x": 1}, {"x": 1}, body)
    assert told.text == f"<context i4/>\n{body}"
    assert NEWEST_DIALECT.split_section(told.text) == ("", body)


@pytest.mark.parametrize(
    "text",
    [
        'session["a"] = session["b"].replace("x", "y")',
        'session["a"] = session["a"].replace("x", open("f").read())',
        'session["a"] = session["a"].upper()',
        'session["a"] += 1',
        'session["a"] = other.pop("a")',
        'session |= {"a": 1}',
    ],
)
def test_other_code_is_not_read_as_a_delta(text):
    with pytest.raises(StateError):
        read_changes(text)


def test_the_public_functions_write_the_newest_dialect_unless_told():
    before, after = {"log": [LONG]}, {"log": [LONG, 2], "turn": 2}
    assert 'session["log"][1:1] = [2]' in render_boundary(before, after, dialect=1).text
    assert 'session["log"] += [2]' in render_boundary(before, after).text
    with pytest.raises(ConfigError, match="dialect must be 1 or 2"):
        render_delta(before, after, dialect=3)
