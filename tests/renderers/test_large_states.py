"""Long lists and dicts are copied and compared in bulk, with the same results as short ones."""

import collections
import copy
import datetime
import enum
import functools

import numpy
import pytest

from addenda.context import to_plain
from addenda.context._data import _plain
from addenda.errors import StateError
from addenda.renderers import render_delta
from tests.support import exact

Name = enum.StrEnum("Name", {"A": "a"})


def state(value, shape=list):
    rows = [{"id": n, "v": 1, "tags": ["a", {"b": None}]} for n in range(600)]
    rows[300]["v"] = value
    return {"rows": rows if shape is list else {str(n): row for n, row in enumerate(rows)}}


def nested(levels, width=1):
    return functools.reduce(lambda inner, _: [inner] * width, range(levels), 0)


@pytest.mark.parametrize("dialect", [1, 2])
@pytest.mark.parametrize("shape", [list, dict])
@pytest.mark.parametrize(
    ("old", "new", "written"),
    [
        (1, 1.0, "1.0"),
        (1, True, "True"),
        (0.0, -0.0, "-0.0"),
        (1.0, float("nan"), 'float("nan")'),
        (float("nan"), -float("nan"), None),
        ({"a": 1, "b": 1.0}, {"b": 1.0, "a": 1}, None),
        ([1], (1,), None),
        (1.0, numpy.float64(1), None),
        (1, datetime.date(2020, 1, 2), '"2020-01-02"'),
    ],
)
def test_one_leaf_is_told_exactly(old, new, written, shape, dialect):
    delta = render_delta(state(old, shape), state(new, shape), dialect=dialect)
    place = 300 if shape is list else '"300"'
    expected = written and f'session["rows"][{place}]["v"] = {written}'
    assert (delta and delta.partition("  #")[0]) == expected


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: b"1", r'\[300\]\["v"\] is of type bytes'),
        (lambda: numpy.ones(2), r'\[300\]\["v"\] is of type ndarray'),
        (lambda: {1: 1}, r'\[300\]\["v"\] has a key of type int'),
        (lambda: 1 << 400_000, r'\[300\]\["v"\] is an int of more than'),
        (lambda: nested(62), "more than 64 levels"),
        (lambda: nested(4, width=1000), "past 2,000,000 items"),
        (lambda: ["x" * 10**6] * 1001, "past 1,000,000,000 characters"),
        (lambda: (loop := []).append(loop) or loop, "contains itself"),
    ],
)
def test_a_fault_is_refused_by_its_path(make, why):
    with pytest.raises(StateError, match=why):
        render_delta(state(1), state(make()))


def test_the_limits_are_exact_and_for_each_state_alone(monkeypatch):
    assert render_delta(state(1), state(nested(61)))
    monkeypatch.setattr(_plain, "MAX_ITEMS", 2 + 600 * 7)
    assert render_delta(state(1), state(2))
    with pytest.raises(StateError, match="past 4,202 items"):
        render_delta(state(1), state([2]))


@pytest.mark.parametrize("copier", [to_plain, _plain.copy_plain])
@pytest.mark.parametrize("odd", [1, {"x": [[], {}]}, collections.OrderedDict(a=[1])])
def test_a_copy_shares_no_container(copier, odd):
    given = state(odd)
    given["rows"][5] = dict(reversed(given["rows"][5].items()))
    given["ragged"] = [*copy.deepcopy(given["rows"]), {}, None, [[1]]]

    def containers(value):
        items = value.values() if isinstance(value, dict) else value
        inner = (containers(item) for item in items if isinstance(item, dict | list))
        return {id(value)}.union(*inner)

    copied = copier(given)
    assert exact(copied) == exact(given)
    assert not containers(copied) & containers(given)


def test_a_key_that_only_equals_text_is_converted():
    assert {type(key) for row in to_plain([{"a": 1}] * 99 + [{Name.A: 1}]) for key in row} == {str}
