"""Whatever a worker or a helper sends, garbage costs that process and never the host."""

import contextlib
import json
import os
import random
import signal
import socket
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from addenda.context import to_plain
from addenda.sandbox import _protocol
from addenda.sandbox._host._worker import WorkerProcess
from addenda.sandbox._options import new_repl
from addenda.sandbox._protocol import Garbage, ReportReader, pack_report, receive_report
from addenda.sandbox._reports import read_digest, read_restored, read_save
from tests.mutation import EFFORT
from tests.support import alive, eventually, exact, seen_from_outside, states

ROUNDS = 30 * EFFORT
ODD = (
    *(None, True, 0, -1, 1 << 70, 7**6000, float("nan"), "", "x", "\ud800\0\n", "y" * 20_000),
    *([], {}, ["x"], [[]], [7**6000], {"": None}, {"k": "v"}, {"k": {"k": []}}),
    *(["SystemExit"], ["KeyboardInterrupt"], json.loads('{"k":' * 64 + "1" + "}" * 64)),
    json.loads("[" * 600 + "]" * 600),
)
REPORT = {"value": 1, "shown": "1", "error": "e", "refused": False, "kept": ["k"], "notices": ["n"]}
REPORT |= {"memory": {"k": 1}, "symbols": {"k": "int"}}
SENDERS = """
import os, pickle, socket, time
def say(data): os.write(3, len(data).to_bytes(4) + data)
def call(frame):
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.socket(fileno=os.dup(4)) as calls:
        socket.send_fds(calls, [b"c"], [theirs.fileno()]); theirs.close()
        try: ours.sendall(frame); ours.shutdown(socket.SHUT_WR); ours.recv(1)
        except OSError: pass
"""


def mutated(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutated(copy[key], rng)
    return copy


def damaged(data, rng):
    at = rng.randrange(len(data))
    return data[:at] + rng.choice([b"", rng.randbytes(1), b"\xff" * 8]) + data[at + 1 :]


def frames(message):
    """Mostly whole frames with a wrong part, and some that are damaged as bytes."""
    rng = random.Random(0)
    for _ in range(ROUNDS):
        frame = pack_report(mutated(message, rng))
        yield damaged(frame, rng) if rng.random() < 0.25 else frame


def parsed(message):
    """Those of its `frames` that the channel lets through."""
    for frame in frames(message):
        with contextlib.suppress(Garbage):
            if (fields := ReportReader().feed(frame)) is not None:
                yield fields


@pytest.fixture
def make_repl(workspace, closing):
    return lambda: closing(contextlib.closing(new_repl(workspace)))


@settings(max_examples=ROUNDS)
@given(states, st.integers(1, 5000))
def test_a_message_arrives_whole_in_pieces_of_any_size(state, size):
    frame, reader = pack_report(state), ReportReader()
    *early, last = (reader.feed(frame[at : at + size]) for at in range(0, len(frame), size))
    assert (set(early) - {None}, exact(last)) == (set(), exact(state))


@pytest.mark.parametrize("item", [0, [], {}, ',[{\\"'])
def test_items_are_counted_before_they_are_built(monkeypatch, item):
    fits, too_many = (pack_report({"": [item] * count}) for count in (98, 101))
    monkeypatch.setattr(_protocol, "MAX_MESSAGE_ITEMS", 100)
    assert ReportReader().feed(fits) == {"": [item] * 98}
    with pytest.raises(Garbage):
        ReportReader().feed(too_many)


def test_a_trickle_cannot_hold_the_host():
    def trickle():
        with theirs, contextlib.suppress(OSError):
            for _ in range(3000):
                theirs.send(b"\1")
                time.sleep(0.01)

    ours, theirs = socket.socketpair()
    threading.Thread(target=trickle).start()
    ours.settimeout(0.1)
    with ours, pytest.raises(TimeoutError):
        receive_report(ours)


def test_plain_garbage_kills_the_worker_and_its_variables_come_back(box):
    box.run(SENDERS)
    for garbage in (
        "os.write(3, b'\\xff' * 9)",
        "say(b'not json')",
        "say(b'[' * 100_000)",
        "say(b'{\"error\": 5}')",
        "say(b'{\"value\": ' + b'9' * 10**6 + b'}')",
        "say(b'{\"value\": ' + b'[' * 99 + b']' * 99 + b'}')",
        "say(pickle.dumps(print))",
        "os.write(4, b'x')",
    ):
        cell = box.run(f"{garbage}; time.sleep(60)")
        assert (cell.status, "garbled" in cell.error) == ("crashed", True), garbage


@pytest.mark.slow
def test_forged_reports(box):
    box.run(SENDERS)
    for frame in frames(REPORT):
        cell = box.run(f"os.write(3, {frame!r}); os._exit(1)")
        assert len(cell.render()) < 50_000
        to_plain([cell.value]), to_plain(box.session["memory"]), to_plain(box.session["symbols"])
        if not cell.killed:  # it was believed, and the next cell finds the worker gone
            box.run(SENDERS)
        assert box.run(f"{SENDERS}\n1").value == 1


def test_forged_tool_calls(make_box):
    box, threads = make_box(tools={"take": lambda *_, **__: 1}), threading.active_count()
    box.run(SENDERS)
    for frame in frames({"name": "take", "args": [1, [2]], "kwargs": {"k": 1}}):
        assert box.run(f"call({frame!r}); take()").value == 1
    eventually(lambda: threading.active_count() <= threads)


def test_forged_digests_and_restorations_stay_small():
    for fields in parsed({"digest": {"id": "abc", "memory": "def"}}):
        with contextlib.suppress(Garbage):
            assert len(json.dumps(read_digest(fields, {"id": 1}))) < 1000
    for fields in parsed({"after": "t1/i1", "lost": ["x", "y"], "python": "3.9"}):
        assert len(repr(read_restored(fields, None))) < 1000
    for fields in parsed({"index": "", "blobs": ["a"], "unsaved": {"x": "why"}}):
        with contextlib.suppress(Garbage):
            assert len(repr(read_save(fields).unsaved)) < 1000


@pytest.mark.slow
def test_forged_greetings(make_repl, monkeypatch):
    repl, meet = make_repl(), WorkerProcess._meet
    greetings = frames({"pid": 1, "cells": 1, "python": "3", "closed_files": True})

    def meet_a_forger(process, seconds):
        monkeypatch.setattr(WorkerProcess, "_meet", meet)
        process._channel.close()
        process._channel, theirs = socket.socketpair()
        with theirs:
            theirs.sendall(greeting)
        return meet(process, seconds)

    for greeting in list(greetings)[: ROUNDS // 3]:  # noqa: B007
        repl.run("x = 1", "t1/i1")
        monkeypatch.setattr(WorkerProcess, "_meet", meet_a_forger)
        assert repl.run("import os; os.abort()", "t1/i2").killed
        assert repl.run("1", "t1/i3").value == 1


def test_forged_helper_reports(make_repl, monkeypatch):
    helper, kinds = make_repl().backend.make_helper(str, ()), set()
    for fields in parsed({"failure": ["Odd", ["KeyError"], ["why"]]}):
        monkeypatch.setattr(helper, "_exchange", lambda *_, fields=fields: fields)
        with pytest.raises(Exception) as raised:  # noqa: PT011
            helper.call("os:getpid", (), threading.Event())
        kinds.add(raised.type)
    assert RuntimeError in kinds
    assert not kinds & {TypeError, ValueError, KeyError, Garbage}


def test_a_helper_that_was_killed_while_idle_is_replaced(make_repl, closing):
    repl = make_repl()
    helper = closing(contextlib.closing(repl.backend.make_helper(lambda: repl.instance, ())))

    def namespace_and_pid():
        calls = ("os:readlink", ["/proc/self/ns/pid"]), ("os:getpid", [])
        return [helper.call(*call, threading.Event()) for call in calls]

    (pid,) = seen_from_outside(*namespace_and_pid())
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not alive(pid))
    assert seen_from_outside(*namespace_and_pid()) != [pid]
