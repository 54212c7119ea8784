"""Saving variables: what comes back, what it costs, and that no cell can tell it happened."""

import contextlib
import json
import random
import struct
import zlib

import pytest
from PIL import Image

from addenda._util.options import read_options
from addenda.journal._sessions import StoredSession
from addenda.sandbox._options import SandboxKeywords, make_backend, make_repl
from tests.sandbox.test_fuzz import ROUNDS, damaged
from tests.support import DONE, results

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
CRASH = "import os; os._exit(1)"
CRASH_WITH_STANDBY = "import os; os.killpg(0, 9)"
SHOP = "import shop; shop.held = big['data']"
BIG = "bytearray(random.Random({}).randbytes(5 << 20))"


class Session:
    """A REPL that saves after each cell, as an agent's does while its model thinks."""

    def __init__(self, workspace, folder, **options):
        options = read_options(SandboxKeywords, options, "Sandbox")
        self.repl = make_repl(
            make_backend(workspace, options),
            options,
            store=StoredSession.named(folder.id).saved_variables(),
        )
        self.restored, self.steps = self.repl.variables.restore(), 0

    def __call__(self, code):
        self.steps += 1
        cell = self.repl.run(code, f"t1/i{self.steps}")
        self.repl.variables.checkpoint()
        self.repl.digest()  # which waits for the save
        return cell


@pytest.fixture
def folder(home):
    (folder := StoredSession.named("a")).lock().close()
    return folder


@pytest.fixture
def resume(workspace, folder):
    """Ends the session, if there is one, and opens it again."""
    with contextlib.ExitStack() as stack:

        def open_session(**options):
            stack.close()
            stack.callback((session := Session(workspace, folder, **options)).repl.close)
            return session

        yield open_session


def stored_bytes(home):
    return sum(path.stat().st_size for path in home.rglob("*") if path.is_file())


def test_cached_properties_and_dispatchers_come_back(resume):
    resume()(DESCRIPTORS)
    resume()("pass")  # and can be saved again
    cell = resume()("shape.area is shape.area, shape.grow(1), Shape().grow(''), kind([1])")
    assert cell.value == [True, "int", "other", ["other"]]


def test_a_lazy_image_has_the_right_pixels_in_the_next_cell(resume, workspace):
    pixels = random.Random(0).randbytes(300 * 300)
    Image.frombytes("L", (300, 300), pixels).save(workspace / "a.png")
    (run := resume())("import zlib; from PIL import Image; image = Image.open('a.png')")
    assert run("zlib.crc32(image.tobytes())").value == zlib.crc32(pixels)
    assert resume()("zlib.crc32(image.tobytes())").value == zlib.crc32(pixels)


def test_what_pickling_does_reaches_no_cell_even_after_a_rollback(resume, workspace):
    (workspace / "data").write_text("abcdef")
    (run := resume())(
        "class Lazy:\n"
        "    file, loads = open('data', 'rb', 0), 0\n"
        "    def __reduce__(self):\n"
        "        print('loading'); self.loads += 1\n"
        "        return str, (self.file.read(),)\n"
        "lazy = Lazy(); del Lazy"
    )
    assert run("lazy.loads, lazy.file.read(1).decode()").render() == '(0, "a")'
    run(CRASH)
    assert run("lazy.loads, lazy.file.read(1).decode()").value == [0, "b"]


def test_a_lock_ends_when_a_cell_closes_its_file(resume):
    (run := resume())("import fcntl; held = open('lock', 'w'); fcntl.flock(held, fcntl.LOCK_EX)")
    again = "fcntl.flock(open('lock'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    assert "BlockingIOError" in run(again).error
    assert run(f"held.close(); {again}").error is None


def test_a_rollback_outlasts_files_that_a_library_closes_at_a_fork(box):
    box.run(
        "import os; x = 41; font = open(os.__file__)\n"
        "os.register_at_fork(after_in_child=font.close)"
    )
    box.run(CRASH)
    assert box.run("x").value == 41


@pytest.mark.slow
@pytest.mark.parametrize("lasting", [False, True])
def test_polars_works_after_a_rollback(resume, make_box, lasting):
    run = resume() if lasting else make_box().run
    total = "frames['a'].group_by('k').agg(pl.col('n').sum()).sort('k')['n'].to_list()"
    run(
        "import polars as pl; n = pl.int_range(3_000_000, eager=True)\n"
        "frames = {'a': pl.DataFrame({'k': n % 2, 'n': n})}; rows = frames['a'].iter_rows()"
    )
    expected = [sum(range(start, 3_000_000, 2)) for start in (0, 1)]
    assert run(total).value == expected
    told = run(f"frames.clear(); {CRASH}").notices[0]
    assert "variables are back as they were before this cell" in told
    assert "these variables are lost: rows" in told
    assert run(total).value == expected
    run(CRASH)
    assert run(total).value == expected


@pytest.mark.slow
def test_an_unknown_library_that_needs_its_threads_is_learned(resume, workspace):
    (workspace / "engine.py").write_text(
        "import queue, threading\n"
        "asked, answers = queue.Queue(), queue.Queue()\n"
        "def serve():\n    while True: answers.put(asked.get())\n"
        "threading.Thread(target=serve, daemon=True).start()\n"
        "class Table(list):\n"
        "    def __reduce__(self): asked.put(list(self)); return Table, (answers.get(),)\n"
    )
    (run := resume())("import engine; tables = [engine.Table([1, 2])]")
    run(CRASH)
    assert run("import copy; copy.copy(tables[0])[:]").value == [1, 2]


@pytest.mark.parametrize(
    "doom", ["os.abort()", pytest.param("sum(range(10**13))", marks=pytest.mark.slow)]
)
def test_a_variable_that_wrecks_the_saver_costs_only_itself(resume, doom):
    (run := resume())("import os; before = [1]")
    made = run(f"class Bad:\n    def __reduce__(self): {doom}\nbad = Bad(); after = [2]")
    assert "bad (pickling it hangs or crashes)" in made.render() + run("1").render()
    run = resume()
    assert run("before, after").value == [[1], [2]]
    assert run.restored.lost == ["bad"]


def test_what_cannot_be_saved_is_told_once_in_the_same_result(resume):
    run = resume()
    cell = run("numbers = (n for n in [1])\nwith open('a', 'w') as file: pass")
    assert cell.notices == ("usable, but not saved for a restart: numbers (generator)",)
    assert run("next(numbers)").notices == run("pass").notices == ()
    assert resume()("file.closed, file.name").value == [True, "a"]


def test_a_variable_past_the_stores_room_is_told_and_writes_nothing(resume, home, monkeypatch):
    monkeypatch.setenv("ADDENDA_STORE_MB", "20")
    cell = resume()("import numpy; small = [1]; big = numpy.arange(2_000_000.0)")
    assert cell.notices == ("usable, but not saved for a restart: big (too large)",)
    assert stored_bytes(home) < 100_000
    assert resume()("small").value == [1]


@pytest.mark.slow
def test_arrays_that_fill_most_of_the_memory_are_saved_and_loaded(resume):
    resume(memory_mb=200)("import numpy; big = numpy.arange(16_000_000.0)")
    assert resume(memory_mb=200)("big[-1] += 1; float(big[-1])").value == 16_000_000


def test_only_what_changed_is_written_and_only_what_was_named_is_read(resume, home, workspace):
    (workspace / "spy.py").write_text(
        "class Spy:\n    def __reduce__(self): open('reads', 'a').write('x'); return Spy, ()"
    )
    (run := resume())("import numpy, spy; big = [spy.Spy(), numpy.arange(3e6)]")
    before, reads = stored_bytes(home), (workspace / "reads").read_text()
    run("x = [1]")
    assert (workspace / "reads").read_text() == reads
    run("len(big)")
    assert (workspace / "reads").read_text() == reads + "x"
    assert stored_bytes(home) - before < 10_000
    run("big[1][0] = 7")
    assert 4 << 20 < stored_bytes(home) - before < 5 << 20  # of 24 MB


@pytest.mark.parametrize(
    ("setup", "change"),
    [
        ("part = big['data']", "part[0] = 7"),
        ("import numpy; big['data'] = numpy.ones(10**6); view = big['data'][::2]", "view[0] = 7"),
        ("def inner(): big['data'][0] = 7\ndef outer(): inner()", "outer()"),
        ("class A:\n    def go(self): big['data'][0] = 7\na = A()", "a.go()"),
        ("steps = (big['data'].insert(0, 7) for _ in 'a')", "next(steps)"),
        ("pass", "globals()['b' + 'ig']['data'][0] = 7"),
        ("random.held = big['data']", "random.held[0] = 7"),
        ("random.held = big['data']; del random", "import random; random.held[0] = 7"),
        (f"{SHOP}; jobs = [shop.change]", "jobs[0]()"),
        (f"{SHOP}; cart = shop.Cart()", "cart.change()"),
        (f"{SHOP}\ndef go():\n    import shop; shop.change()", "go()"),
    ],
    ids=range(11),
)
def test_a_change_through_another_name_is_saved(resume, workspace, setup, change):
    (workspace / "shop.py").write_text(
        "def change(*_): held[0] = 7\nclass Cart:\n    def change(self): change()"
    )
    (run := resume())(f"import random; big = {{'data': {BIG.format(0)}}}")
    run(setup)
    run(change)
    assert "restarted, and variables are back" in run(CRASH_WITH_STANDBY).notices[0]
    assert run("int(big['data'][0])").value == 7


@pytest.mark.slow
def test_an_undo_keeps_what_an_earlier_turn_changed_through_a_module(scripted, workspace):
    (workspace / "shop.py").write_text(
        "ORDERS = [str(n) * 9 for n in range(80_000)]\ndef add(order): ORDERS.append(order)"
    )
    cells = "import shop; from shop import ORDERS", "shop.add('new')", "z = 1"
    agent, _ = scripted(*(r for cell in cells for r in (cell, DONE)), "finish(ORDERS[-1])")
    for _ in cells:
        agent.run("go")
    agent.undo()
    assert agent.run("which?").value == "new"


def test_variables_go_on_sharing_objects_and_classes(resume):
    (run := resume())(f"import random\nclass Row: pass\nrows = [Row(), {BIG.format(0)}]")
    run("first = rows[0]")
    run("other = Row()")
    assert resume()("first is rows[0], type(other) is type(first) is Row").value == [True, True]


@pytest.mark.slow
def test_past_the_limit_history_goes_before_any_sessions_newest_save(
    resume, workspace, home, monkeypatch
):
    monkeypatch.setenv("ADDENDA_STORE_MB", "24")
    (run := resume())(f"import random; mine = {BIG.format(0)}")
    run.repl.close()
    (other := StoredSession.named("b")).lock().close()
    with contextlib.closing((run := Session(workspace, other)).repl):
        for seed in range(1, 8):
            run(f"import random; data = {BIG.format(seed)}")
    assert stored_bytes(home) < 26 << 20
    assert resume()("len(mine)").value == 5 << 20


def test_blobs_that_have_gone_are_written_again(resume, home):
    (run := resume())(f"import random; big = {BIG.format(0)}")
    for blob in (home / "blobs.1").iterdir():
        blob.unlink()
    run("x = 1")
    assert "could not be saved" in run("x = 2").notices[0]
    run(CRASH_WITH_STANDBY)
    assert run("len(big), x").value == [5 << 20, 2]


def test_a_resume_has_the_folder_back_and_tells_what_else_is_gone(scripted, workspace):
    (workspace / "src").mkdir()
    (workspace / "src" / "shapes.py").write_text("class Square: pass")
    code = (
        "import logging, os, sys, tempfile; sys.path.append(os.path.abspath('src'))\n"
        "import shapes; square = shapes.Square()\n"
        "os.chdir('src'); tempfile.mkstemp(); logging.basicConfig()"
    )
    agent, _ = scripted(code, DONE, session_id="s")
    agent.run("go")
    agent.close()
    agent, model = scripted("os.getcwd(), type(square).__name__", DONE, session_id="s")
    agent.run("again")
    assert results(model)[-1] == f'("{workspace}/src", "Square")'
    told = model.prompts[0].messages[-1].text
    assert "logging" in told
    assert "the files in $TMPDIR are gone" in told


def test_the_model_is_told_when_another_python_saved_them(resume, folder):
    (folder.journal_path.parent / "variables.0").write_bytes(
        HEADER.pack(b"addenda variables 1 3.98", 1, 0, 0)
    )
    run = resume()
    assert run.restored.python == "3.98"
    run("x = 1")
    run.repl.close()
    line = json.loads(
        (path := folder.journal_path.parent / "variables.2.jsonl").read_text().splitlines()[-1]
    )
    path.write_text(json.dumps(line | {"python": "3.99"}))
    (told,) = (run := resume()).repl.variables.not_restored(run.restored, [])
    assert "saved by Python 3.99, and this is 3." in told


@pytest.mark.slow
def test_saving_goes_on_after_any_damage(resume, folder):
    (run := resume())(DESCRIPTORS)
    run.repl.close()
    path, rng = folder.journal_path.parent / "variables.2.jsonl", random.Random(0)
    whole = path.read_bytes().splitlines()[-1]
    for _ in range(ROUNDS // 10):
        path.write_bytes(damaged(whole, rng))
        assert resume()("x = 1; x").value == 1
        run = resume()
        assert run("x").value == 1
        run.repl.close()


PROXY = """
class Proxy:
    __slots__ = ("inner", "__dict__")
    def __init__(self, inner): self.inner, self.note = inner, "kept"
    def __getattr__(self, name): return getattr(self.inner, name)
import http
proxy = Proxy(http.HTTPMethod.GET)
"""
DATABASE = """
import sqlite3
db = sqlite3.connect(":memory:"); db.row_factory = sqlite3.Row
db.executescript("pragma foreign_keys = on; create table t(n); insert into t values (7)")
"""


def test_an_object_that_forwards_its_attributes_comes_back(resume):
    resume()(PROXY)
    assert resume()("[proxy.lower(), proxy.note]").value == ["get", "kept"]


def test_a_database_in_memory_comes_back_with_its_settings(resume):
    resume()(DATABASE)
    query = "dict(db.execute('select * from t, pragma_foreign_keys').fetchone())"
    for _ in range(2):  # since one that was restored must be saved in its turn
        assert resume()(query).value == {"n": 7, "foreign_keys": 1}


@pytest.mark.parametrize(
    "change",
    [
        "db.execute('insert into t values (8)')",
        "db.create_function('size', 1, len)",
        "db.execute('create temp table u(n)')",
        "db = sqlite3.connect('a.db')",
    ],
)
def test_a_database_that_would_come_back_different_is_said_not_to_be_saved(resume, change):
    cell = resume()(f"{DATABASE}{change}")
    assert "usable, but not saved for a restart: db (Connection)" in cell.notices


@pytest.mark.slow
def test_a_long_text_is_saved_without_a_copy_and_costs_no_other_variable(resume):
    run = resume(memory_mb=200)
    run("x = 41; text = 'é' * 120_000_000")
    assert (cell := run("len(text)")).value == 120_000_000
    assert cell.notices == ()
    assert resume(memory_mb=1000)("text == 'é' * 120_000_000").value is True
    run = resume(memory_mb=200)
    assert run("x").value == 41
    assert run.repl.variables.not_restored(run.restored, []) == [
        "these variables are lost: text",
        "the largest did not fit in the memory limit",
    ]


def test_a_mapped_file_and_the_environment_come_back_as_themselves(resume):
    setup = "import numpy as np, os; from os import environ\n"
    cell = resume()(f"{setup}m = np.lib.format.open_memmap('m.npy', 'w+', int, (3,)); part = m[1:]")
    assert "usable, but not saved for a restart: part (memmap)" in cell.notices
    changed = resume()("m[1] = 2; m.flush(); [np.load('m.npy').tolist(), environ is os.environ]")
    assert changed.value == [[0, 2, 0], True]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("a = np.zeros(9); row = a[:3]; other = np.ones(3)", ["a", "row"]),
        ("grid = np.arange(6).reshape(2, 3); parts = {'top': grid[0]}", ["grid", "parts"]),
        ("a = np.zeros(9); same = a; alone = np.arange(6).reshape(2, 3)", []),
        ("import pandas; df = pandas.DataFrame({'n': [1, 2]}); top = df[:1]", []),
    ],
)
def test_the_model_is_told_of_views_that_came_back_as_copies(resume, code, named):
    resume()(f"import numpy as np; {code}")
    session = resume()
    told = "; ".join(session.repl.variables.not_restored(session.restored, []))
    assert list(session.restored.unshared) == named
    assert (f"copies, so make them again, in {', '.join(named)}" in told) == bool(named)
