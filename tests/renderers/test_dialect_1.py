"""Dialect 1's golden bytes, as the first release wrote them. They are never to be changed."""

import json
from pathlib import Path

import pytest

from addenda.events import Place
from addenda.models import Message
from addenda.renderers._dialects._dialects import DIALECT_1
from tests.support import exact

CASES = json.loads(Path(__file__).with_name("dialect_1.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_it_writes_and_reads_the_same_bytes(case):
    before, after = eval(case["before"]), eval(case["after"])
    place = Place(2) if case["opens_turn"] else Place(2, 3)
    told = DIALECT_1.tell(place, before, after, "said", opens_turn=case["opens_turn"])
    assert DIALECT_1.render_block(before) == case["block"]
    assert told.text == case["message"]

    state = DIALECT_1.read_block(case["block"])
    DIALECT_1.advance(state, Message("user", place, case["message"]))
    assert exact(state, ordered=False) == exact(after, ordered=False)
