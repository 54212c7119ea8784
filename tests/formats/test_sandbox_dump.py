"""The folder `1-sandbox`: a `Sandbox.dump()` that Python 3.11 wrote. Never regenerate it."""

import sys
from pathlib import Path

import pytest

from addenda import Sandbox

STORED = Path(__file__).with_name("1-sandbox") / "dump.bin"


def test_it_loads():
    can_read = sys.version_info[:2] == (3, 11)
    with pytest.warns(RuntimeWarning, match="lost: rows" if can_read else "saved by Python 3.11"):
        box = Sandbox.load(STORED.read_bytes())
    with box:
        assert repr(box.session["memory"]) == "{'plan': ['é', 1.0], 'done': True}"
        cell = box.run("double(sum(prices)), same is prices, Point(3).x")
        assert cell.place == "t1/i3"
        if can_read:
            assert cell.value == [3_998_000, True, 3]
            assert list(box.session["symbols"]) == ["double", "Point", "prices", "same"]
