import asyncio
import dataclasses
import gc
import threading
import time

import pytest

from addenda.errors import ConfigError, SandboxError
from addenda.sandbox import _protocol, off_the_clock
from tests.support import exact


@dataclasses.dataclass
class Row:
    cells: tuple


def echo(*args, **kwargs):
    """Gives back what it got."""
    return Row((args, kwargs))


async def later(n):
    return await asyncio.sleep(0, n + 1)


def test_sync_and_async_tools_take_and_give_data(make_box):
    box = make_box(tools=[echo, later])
    assert box.run("echo(1, k={2}), later(1)").value == [{"cells": [[1], {"k": [2]}]}, 2]
    awkward = '[7**9000, float("nan"), -0.0, "\\ud83d\\ude00"]'
    assert exact(box.run(f"echo(*{awkward})['cells'][0]").value) == exact(eval(awkward))
    assert "Gives back" in box.run("help(echo)").stdout
    assert "TypeError: echo(): argument[0] is of type object" in box.run("echo(object())").error


def test_async_tools_run_on_the_callers_loop(make_box):
    async def which_loop():
        return id(asyncio.get_running_loop())

    async def main():
        return (await make_box(tools=[which_loop]).arun("which_loop()")).value, await which_loop()

    theirs, ours = asyncio.run(main())
    assert theirs == ours


def test_several_calls_are_served_at_once(make_box):
    box = make_box(tools={"meet": threading.Barrier(8, timeout=20).wait})
    code = (
        "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "sorted(Pool(8).map(lambda _: meet(), range(8)))"
    )
    assert box.run(code).value == list(range(8))


class OutOfStock(LookupError):
    pass


@pytest.mark.parametrize(
    ("error", "caught_as", "seen"),
    [
        (KeyError("sku"), "KeyError", ["KeyError", "'sku'"]),
        (OutOfStock("no pens"), "LookupError", ["OutOfStock", "no pens"]),
        (
            FileNotFoundError(2, "gone", "f"),
            "OSError",
            ["FileNotFoundError", "[Errno 2] gone: 'f'"],
        ),
        (SystemExit(1), "Exception", ["SystemExit", "1"]),
    ],
)
def test_a_tools_exception_is_an_ordinary_one(make_box, error, caught_as, seen):
    def fail():
        raise error

    code = f"try: fail()\nexcept {caught_as} as e: seen = type(e).__name__, str(e)\nseen"
    assert make_box(tools=[fail]).run(code).value == seen


@pytest.mark.slow
def test_waiting_for_a_person_does_not_count_against_the_cell(make_box):
    def approve():
        with off_the_clock():
            time.sleep(1)

    assert make_box(tools=[approve], timeout=0.6).run("approve()").status == "ok"


@pytest.mark.slow
def test_a_hanging_tool_is_cut_short_and_its_late_answer_goes_nowhere(make_box):
    release, cancelled = threading.Event(), threading.Event()

    async def forever():
        try:
            await asyncio.sleep(99)
        finally:
            cancelled.set()

    box = make_box(tools={"hang": release.wait, "forever": forever, "later": later}, timeout=0.3)
    assert "cut short, with unknown effects: hang()" in box.run("hang()").notices[-1]
    release.set()
    assert box.run("forever()").status == "timeout"
    assert cancelled.wait(10)
    assert box.run("later(1)").value == 2


def test_a_tool_that_fails_after_it_was_cut_short_prints_nothing(make_box, caplog):
    async def forever():
        try:
            await asyncio.sleep(99)
        finally:
            raise OSError("while cleaning up")

    box = make_box(tools=[forever, later], timeout=0.3)
    assert (box.run("forever()").status, box.run("later(1)").value) == ("timeout", 2)
    gc.collect()
    assert "never retrieved" not in caplog.text


def test_a_cell_may_reuse_a_tools_name_and_is_told_once(make_box):
    box = make_box(tools=[later])
    assert "tools.later" in box.run("def later(): return 'mine'").notices[0]
    cell = box.run("later(), tools.later(1)")
    assert (cell.value, cell.notices) == (["mine", 2], ())


def test_a_tool_cannot_run_a_cell_in_its_own_sandbox(make_box):
    async def own_async():
        return await box.arun("1")

    other = make_box(tools={"back": lambda: box.run("1")})
    tools = {"own": lambda: box.run("1"), "other": lambda code: other.run(code).render()}
    box = make_box(tools=tools | {"own_async": own_async}, timeout=20)
    for code in ("own()", "own_async()", "other('back()')"):
        assert "SandboxError: a cell cannot be run from a tool" in box.run(code).render()
    with pytest.raises(SandboxError, match="callback of the same sandbox"):
        box.run("print(1)", on_output=lambda *_: box.run("1"))
    assert box.run("other('2')").value == "2"


def test_calls_at_once_share_one_allowance_for_their_arguments(make_box, monkeypatch):
    monkeypatch.setattr(_protocol, "MAX_MESSAGE_BYTES", 25_000)
    running, counts = [], []

    def hold(text):
        running.append(text)
        time.sleep(0.02)
        counts.append(len(running))
        running.pop()

    code = (
        "import concurrent.futures as f; list(f.ThreadPoolExecutor(8).map(hold, ['x' * 9999] * 8))"
    )
    assert make_box(tools=[hold]).run(code).error is None
    assert (len(counts), max(counts) <= 2) == (8, True)


def test_two_tools_cannot_share_a_name(make_box):
    with pytest.raises(ConfigError, match="both named find_terms"):
        make_box(tools={"find-terms": echo, "find/terms": echo})
