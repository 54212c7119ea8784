"""A sandbox by itself: its dump, loading that, and `async with`. The secret here is made up."""

import asyncio
import base64
import hashlib
import json
import os
import pickle
import threading

import pytest

from addenda import Sandbox, Tracker
from addenda.errors import SandboxError, StateError
from addenda.sandbox._repl import Repl

SECRET = "zq8Vt3xk-Wm5rT9/pLd2+Hs7bYc4nJf6"
BIG = "import random; big = bytearray(random.Random(1).randbytes(5 << 20))"
EMPTY = {"cells": 0, "memory": "{}", "symbols": {}, "save": None, "blobs": []}


@pytest.fixture
def load(workspace, closing):
    return lambda data, **options: closing(Sandbox.load(data, workspace, **options))


def signed(fields, version=1):
    rest = json.dumps(fields).encode() + b"\n"
    return f"addenda sandbox {version} {hashlib.sha256(rest).hexdigest()}\n".encode() + rest


def test_the_dict_comes_back_as_it_was(make_box, load):
    context = {"orders": [{"id": 1}]}
    box = make_box(context=context)
    box.run("a = 1\nb = twin = [2]\nfor i in range(3): pass\norders = session['orders']")
    box.run("del a; a = 3; notes = session['memory']; notes.update(z=-0.0, a=float('nan'))")
    tracker, again = Tracker(box.session), load(box.dump(), context=context)
    assert repr(again.session) == repr(box.session)
    assert tracker.update(again.session, []) == "<context t0/>"
    cell = again.run("notes['n'] = i; [a, b is twin, orders is session['orders']]")
    assert (cell.value, cell.place, cell.notices) == ([3, True, True], "t1/i3", ())
    assert again.session["memory"]["n"] == 2


def test_options_are_the_loaders_own(make_box, load, workspace):
    data = make_box(timeout=77, variables={"kept": 1, "replaced": 1}).dump()
    assert str(workspace).encode() not in data
    again = load(data, variables={"replaced": 2})
    assert again.session["access"]["cell_seconds"] == 120
    assert again.run("kept, replaced").value == [1, 2]


def test_an_unused_sandbox_loads_and_a_closed_one_has_no_dump(box, load):
    assert load(box.dump()).run("1").place == "t1/i1"
    box.close()
    with pytest.raises(SandboxError, match="closed"):
        box.dump()


@pytest.mark.slow
def test_each_dump_is_whole_and_a_crash_loses_nothing(box, load):
    box.run(f"{BIG}; import numpy; array = numpy.arange(1e6)")
    box.dump()
    again = load(load(box.dump()).dump())
    for each in (box, again):
        each.run(  # a library's thread leaves it no standby, so it relies on its own save
            "import ctypes; c = ctypes.CDLL(None)\n"
            "c.pthread_create(ctypes.byref(ctypes.c_ulong()), None, c.pause, None); del c"
        )
        assert each.run("import os; os._exit(1)").status == "crashed"
        assert each.run("len(big), int(array[-1])").value == [5 << 20, 999_999]


def test_what_cannot_be_saved_is_named(box, load):
    box.run("rows = (n for n in [1]); kept = 1")
    with pytest.warns(RuntimeWarning, match=r"rows \(generator\)"):
        data = box.dump()
    assert "rows (generator)" in box.run("next(rows)").render()
    with pytest.warns(RuntimeWarning, match="lost: rows"):
        again = load(data)
    assert list(again.session["symbols"]) == ["kept"]
    assert "lost: rows" in again.run("kept").render()
    assert not again.run("kept").notices


def test_secrets_stay_in_the_workspace(make_box, load, workspace):
    (workspace / ".env").write_text(f"DB_PASSWORD={SECRET}\n")
    box = make_box()
    box.run("key = open('.env').read(); long = key * 999; session['memory']['k'] = key; n = 1")
    data = box.dump()
    index = base64.b64decode(json.loads(data.split(b"\n")[1])["save"]["index"])
    assert SECRET.encode() not in data + index
    assert load(data).run("key == open('.env').read() and long == key * 999").value is True
    with pytest.warns(RuntimeWarning, match="lost: key, long"), Sandbox.load(data) as elsewhere:
        assert elsewhere.get("n") == 1


@pytest.mark.parametrize("isolation", ["language", "none"])
def test_variables_need_kernel_isolation(box, load, isolation):
    box.run("x = 1; session['memory']['k'] = 2")
    with pytest.warns(RuntimeWarning, match="only under kernel isolation.*lost: x"):
        again = load(box.dump(), isolation=isolation)
    assert (again.session["symbols"], again.session["memory"]) == ({}, {"k": 2})
    assert "NameError" in again.run("x").error


def test_a_strangers_pickle_runs_only_inside_the_walls(box, load, workspace, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "made"

    class Makes:
        def __init__(self, path):
            self.path = str(path)

        def __reduce__(self):
            return os.mkdir, (self.path,)

    box.run("x = 1")
    fields = json.loads(box.dump().split(b"\n")[1])
    index = pickle.dumps([Makes(workspace / "made"), Makes(outside)])
    fields["save"]["index"] = base64.b64encode(index).decode()
    with pytest.warns(RuntimeWarning, match="no variable could be restored.*lost: x"):
        assert load(signed(fields)).run("1 + 1").value == 2
    assert ((workspace / "made").exists(), outside.exists()) == (True, False)


@pytest.mark.parametrize(
    ("data", "why"),
    [
        ("text", "must be bytes"),
        (b"", "does not start"),
        (signed(EMPTY)[:-2], "cut short or changed"),
        (signed(EMPTY, version=2), "newer addenda"),
        (signed([]), "fields"),
        (signed(EMPTY | {"cells": -1}), "fields"),
        (signed(EMPTY | {"memory": "[]"}), "fields"),
        (signed(EMPTY | {"memory": "print(1)"}), ""),
        (signed(EMPTY | {"symbols": {"x": "x" * 501}}), "fields"),
        (signed(EMPTY | {"save": {"python": "any", "index": ""}}), "fields"),
        (signed(EMPTY | {"blobs": [1 << 40]}), "sizes"),
    ],
    ids=range(11),
)
def test_damaged_data_is_refused(data, why):
    with pytest.raises(StateError, match=f"not a sandbox that can be loaded: .*{why}"):
        Sandbox.load(data)


def test_async_with_starts_and_closes_off_the_loop(monkeypatch):
    threads = {}

    def watch(name):
        real = getattr(Repl, name)

        def watched(repl):
            threads[name] = threading.current_thread()
            return real(repl)

        monkeypatch.setattr(Repl, name, watched)

    async def use():
        async with Sandbox() as box:
            assert list(threads) == ["_open_process"]
            assert (await box.arun("session['memory']")).value == {}
        with pytest.raises(SandboxError, match="closed"):
            await box.arun("1")

    watch("_open_process")
    watch("close")
    asyncio.run(use())
    assert len(threads) == 2
    assert threading.current_thread() not in threads.values()


def test_in_a_loop_it_starts_when_first_used(make_box):
    async def use():
        assert make_box().session["symbols"] == {}
        assert (await make_box().arun("list(session)")).value[-1] == "memory"

    asyncio.run(use())
