import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import os
import sqlite3
import subprocess
import sys
import tracemalloc
import uuid
from pathlib import PurePosixPath

import attrs
import numpy
import pydantic
import pytest

from addenda.context import current_map, register_converter, static_map, to_plain
from addenda.context._goal import stated
from addenda.errors import StateError
from addenda.loop import Goal
from tests.support import exact


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int
    tags: tuple


@attrs.frozen
class Line:
    start: Point


class Order(pydantic.BaseModel):
    day: datetime.date


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        ((1, (2,)), [1, [2]]),
        ({10, 9, "b", "a"}, [9, 10, "a", "b"]),
        (datetime.datetime(2026, 1, 2, 3, 4), "2026-01-02T03:04:00"),
        (decimal.Decimal("1.10"), "1.10"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (PurePosixPath("/a/b"), "/a/b"),
        ({Colour.RED: Colour.RED}, {"red": "red"}),
        (enum.IntEnum("Size", "S").S, 1),
        (Line(Point(1, ("t",))), {"start": {"x": 1, "tags": ["t"]}}),
        (Order(day="2026-01-02"), {"day": "2026-01-02"}),
        (collections.Counter("aa"), {"a": 2}),
        ([numpy.int64(3), numpy.float32(0.5), numpy.bool_(True)], [3, 0.5, True]),
        (numpy.timedelta64(5 * 10**9, "ns"), "0:00:05"),
        (numpy.datetime64(1, "ns"), "1970-01-01T00:00:00.000000001"),
    ],
)
def test_everyday_types_become_plain_data(value, plain):
    assert exact(to_plain(value)) == exact(plain)


def _cyclic():
    ring = {"next": []}
    ring["next"].append(ring)
    return ring


def _row(query):
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        return db.execute(query).fetchone()


def _nested(depth, width=1):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": [0, object()]}, r'^state\["a"\]\[1\] is of type object'),
        (lambda: {"a": b"x"}, r'state\["a"\] is of type bytes'),
        (lambda: {"a": {1: 2}}, r'state\["a"\] has a key of type int'),
        (lambda: {"/a": 1, PurePosixPath("/a"): 2}, "two keys"),
        (_cyclic, r'state\["next"\]\[0\] contains itself'),
        (lambda: _nested(100_000), "nested more than 64"),
        (lambda: _nested(50, width=2), "past 10,000 items"),
        (lambda: 1 << 500_000, "bits"),
        (lambda: [["x" * 300_000] * 60] * 60, "past 1,000,000,000 characters"),
        (lambda: _row("select 1 as id, 2 as id"), "two columns named 'id'"),
        (lambda: {"key": pydantic.SecretStr("hunter2")}, "SecretStr"),
    ],
)
def test_anything_else_is_refused_by_path(make, message):
    with pytest.raises(StateError, match=message):
        to_plain(make(), "state", max_items=10_000)


@pytest.mark.parametrize(
    "part", ["x" * 300_000, {"x" * 300_000: 1}, [7**100_000]], ids=["text", "key", "int"]
)
def test_a_context_that_repeats_one_large_part_is_refused_unwritten(scripted, part):
    agent, _ = scripted(context={"small": 1, "pages": [part] * 600}, workspace=None)
    tracemalloc.start()
    try:
        with pytest.raises(StateError, match=r'about \d\d,\d+,\d+ tokens.* session\["pages"\],'):
            agent.run("go")
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_a_type_can_be_taught():
    class Money:
        cents = 250

    register_converter(Money, lambda money: (money.cents, "EUR"))
    assert to_plain({"price": Money()}) == {"price": [250, "EUR"]}


def test_text_is_the_same_under_any_hash_seed():
    code = (
        "from addenda.renderers import render_block\n"
        "print(render_block({'s': {'x', 'y', 'zz', ('a', 1), frozenset('pqrs'), frozenset('pt')}}))"
    )
    texts = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": s}
        )
        for s in "123"
    }
    assert len(texts) == 1


STATE = {
    "utilization": {"tokens": 5},
    "zoo": 1,
    "goal": {"id": 7, "objective": "win"},
    "cart": {"id": 9},
    "env": {"host": {"clock": "12:00"}, "date": "2026-01-02"},
    "warnings": [],
    "memory": {},
    "turn": 2,
    "id": "s",
}


def test_the_projection_orders_keys_and_drops_the_clock_and_internal_ids():
    static = {"id": "s", "env": {"date": "2026-01-02"}, "memory": {}, "cart": {"id": 9}, "zoo": 1}
    assert exact(static_map(STATE)) == exact(static)
    turn = {"turn": 2, "goal": {"objective": "win"}, "utilization": {"tokens": 5}}
    assert exact(current_map(STATE)) == exact(static | turn)


def test_a_goal_is_stated_as_data():
    goal = current_map({"goal": stated(Goal("win", budget=9))})["goal"]
    assert goal == {"objective": "win", "status": "active", "budget": 9}
