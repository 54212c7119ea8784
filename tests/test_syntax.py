"""A parse survives another that starts in its middle, as one on another thread may."""

import ast
import gc

from addenda.renderers._dialects._statements import read_literal


def test_a_parse_that_is_overlapped_by_another():
    rows, overlaps = [[n] for n in range(5000)], []
    text = repr(rows)

    def parse_once(phase, _):
        if not overlaps:
            overlaps.append(ast.parse("[[1]]"))

    gc.collect()
    gc.callbacks.append(parse_once)
    try:
        assert read_literal(text) == rows
    finally:
        gc.callbacks.remove(parse_once)
    assert overlaps
