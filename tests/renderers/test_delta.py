import copy
import functools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from addenda import renderers
from addenda.context._state import Assign, applied
from addenda.renderers._dialects._statements import read_changes, read_literal
from addenda.renderers._literals import literal, shorter_than
from tests.support import exact, states, texts, values

render_delta = functools.partial(renderers.render_delta, dialect=1)


def run(before, after):
    scope = {"session": copy.deepcopy(before)}
    exec(render_delta(before, after) or "", scope)
    return scope["session"]


@st.composite
def edited(draw, value):
    """`value` with a few things changed, since two unrelated dicts share too little."""
    if not isinstance(value, dict | list):
        return draw(values) if draw(st.integers(0, 3)) == 0 else value
    items = list(value.items() if isinstance(value, dict) else enumerate(value))
    items = [(key, draw(edited(item))) for key, item in items if draw(st.integers(0, 7))]
    if draw(st.integers(0, 3)) == 0:
        items.insert(draw(st.integers(0, len(items))), (draw(texts), draw(values)))
    return dict(items) if isinstance(value, dict) else [item for _, item in items]


pairs = states.flatmap(lambda state: st.tuples(st.just(state), edited(state) | states))


def restates_a_key(old, new):
    return (
        isinstance(old, dict)
        and isinstance(new, dict)
        and any(
            exact(old[key], False) == exact(new[key], False) or restates_a_key(old[key], new[key])
            for key in old.keys() & new.keys()
        )
    )


@pytest.mark.slow
@settings(max_examples=200)
@given(pairs)
def test_running_a_delta_gives_the_new_dict_and_restates_no_unchanged_key(pair):
    before, after = pair
    result, changes = run(before, after), read_changes(render_delta(before, after) or "")
    assert exact(result, ordered=False) == exact(after, ordered=False)
    assert exact(applied(before, changes)) == exact(result)
    for change in changes:
        if isinstance(change, Assign) and all(isinstance(key, str) for key in change.path):
            parent = before
            for key in change.path[:-1]:
                parent = parent[key]
            assert not restates_a_key(parent, {change.path[-1]: change.value})


@given(st.lists(st.integers(0, 3), max_size=60), st.lists(st.integers(0, 3), max_size=60))
def test_a_lists_delta_is_right_and_never_longer_than_restating_it(old, new):
    old, new = ([f"a rather long item, number {n}" for n in items] for items in (old, new))
    assert run({"x": old}, {"x": new}) == {"x": new}
    assert len(render_delta({"x": old}, {"x": new}) or "") <= len(f'session["x"] = {literal(new)}')


def test_a_list_too_shuffled_to_align_is_still_right():
    old = list(range(3000))
    new = random.Random(1).sample(old, len(old))
    assert run({"x": old}, {"x": new}) == {"x": new}


@pytest.mark.slow
@given(values)
def test_a_literal_is_one_line_and_evaluates_back(value):
    text = literal(value)
    assert len(text.splitlines()) == 1
    assert "</context" not in text.encode().decode()
    assert exact(eval(text)) == exact(read_literal(text)) == exact(value)
    assert (shorter_than(value, len(text)), shorter_than(value, len(text) + 1)) == (False, True)


LONG = "a value long enough to be worth keeping"


@pytest.mark.parametrize(
    ("before", "after", "delta"),
    [
        ({"a": 1, "b": {"x": 1, "y": 2}}, {"b": {"y": 2, "x": 1}, "a": 1}, None),
        ({"a": [float("nan")]}, {"a": [float("nan")]}, None),
        ({"a": 1}, {"a": True}, 'session["a"] = True'),
        ({"a": 1}, {"a": 1.0}, 'session["a"] = 1.0'),
        ({"a": 1}, {"b": "é漢"}, 'del session["a"]\nsession["b"] = "é漢"'),
        ({"a": {"x": 1, "y": 1}}, {"a": {"x": 2, "y": 1}}, 'session["a"]["x"] = 2'),
        ({"a": {"x": 1, "y": 1}}, {"a": {"x": 2, "y": 2}}, 'session["a"] = {"x": 2, "y": 2}'),
        ({"a": {"x": 1}}, {"a": {"x": 2}}, 'session["a"]["x"] = 2'),
        (
            {"a": [{"s": "x", "n": 0}, {"s": LONG, "n": 1}]},
            {"a": [{"s": LONG, "n": 2}]},
            'del session["a"][0]\nsession["a"][0]["n"] = 2',
        ),
        ({"a": [1]}, {"a": [1, 2]}, 'session["a"] = [1, 2]'),
        ({"a": [LONG]}, {"a": [LONG, 2]}, 'session["a"][1:1] = [2]'),
        ({"a": [1, 2, LONG]}, {"a": [LONG]}, 'del session["a"][:2]'),
        ({"a": [{"n": 1, "s": LONG}]}, {"a": [{"n": 2, "s": LONG}]}, 'session["a"][0]["n"] = 2'),
    ],
)
def test_deltas_say_just_what_moved(before, after, delta):
    assert render_delta(before, after) == delta


@pytest.mark.parametrize("end_before", [0, 1])
@pytest.mark.parametrize("start_before", [0, 1])
@pytest.mark.parametrize("end_after", [0, 1])
@pytest.mark.parametrize("start_after", [0, 1])
@pytest.mark.parametrize(
    "item", [str, lambda n: n % 2, lambda n: random.Random(n).randrange(3), lambda n: {"id": n}]
)
def test_a_change_at_either_end_or_both_costs_a_constant(
    item, start_before, end_before, start_after, end_after
):
    before = {"x": [item(n) for n in range(start_before, 1000 + end_before)]}
    after = {"x": [item(n) for n in range(start_after, 1000 + end_after)]}
    assert len(render_delta(before, after) or "") < 80
    assert run(before, after) == after
