import contextlib
import os
import random
import struct
import zlib

import pytest

from addenda._util.options import read_options
from addenda.sandbox._options import SandboxKeywords, make_backend, make_repl
from tests.sandbox.test_fuzz import ROUNDS, damaged

HEADER = struct.Struct("!32sQQI")
DESCRIPTORS = """
import functools
@functools.singledispatch
def kind(value): return "other"
@kind.register
def _(value: list): return [kind(item) for item in value]
class Shape:
    @functools.cached_property
    def area(self): return super().__repr__() and []
    @functools.singledispatchmethod
    def grow(self, by): return "other"
    @grow.register
    def _(self, by: int): return "int"
shape = Shape()
"""


@pytest.fixture
def slots(tmp_path, closing):
    return [closing(open(tmp_path / name, "w+b", 0)).fileno() for name in "01"]


@pytest.fixture
def session(workspace, slots):
    """Restores the variables, runs a cell and saves them. Gives their place, and the cell."""

    def run(code):
        options = read_options(SandboxKeywords, {"memory_mb": 256}, "Sandbox")
        backend = make_backend(workspace, options)
        with contextlib.closing(make_repl(backend, options, slots)) as repl:
            return repl.restore_variables()[0], repl.run(code, "t1/i1")

    return run


def store(slots, data):
    for fd in slots:
        os.ftruncate(fd, 0)
    os.pwrite(slots[0], data, 0)


def test_cached_properties_and_dispatchers_come_back(session):
    session(DESCRIPTORS)
    session("pass")  # and can be saved again
    _, cell = session("shape.area is shape.area, shape.grow(1), Shape().grow(''), kind([1])")
    assert cell.value == [True, "int", "other", ["other"]]


def test_the_model_is_told_when_another_python_saved_them(session, slots):
    store(slots, HEADER.pack(b"addenda variables 1 3.99", 1, 0, 0))
    after, cell = session("x = 1")
    assert after is None
    assert "saved by Python 3.99, and this is 3." in cell.render()
    assert session("x")[1].render() == "1"


def test_saving_goes_on_after_any_damage(session, slots):
    session(DESCRIPTORS)
    whole, rng = max((os.pread(fd, 1 << 20, 0) for fd in slots), key=len), random.Random(0)
    magic, body = whole[:32], whole[HEADER.size :]
    bodies = [damaged(body, rng) for _ in range(ROUNDS // 10)]
    for data in (
        magic + b"\xff" * 20,
        damaged(whole, rng),
        # With a right checksum, as a cell could write them.
        *(HEADER.pack(magic, 1, len(body), zlib.crc32(body)) + body for body in bodies),
    ):
        store(slots, data)
        assert session("x = 1; x")[1].value == 1
        assert session("x")[1].value == 1
