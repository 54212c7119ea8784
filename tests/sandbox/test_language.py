"""Ordinary Python gives what a plain interpreter gives."""

import gzip
import json
import subprocess
import sys
import textwrap
import venv

import pytest

from addenda.errors import ConfigError

BOTH_LEVELS = {
    "classes": """
        from dataclasses import dataclass, field
        import enum
        class Colour(enum.Flag):
            RED = enum.auto(); BLUE = enum.auto()
        @dataclass(order=True)
        class Box:
            size: int
            tags: list[str] = field(default_factory=list)
            def __post_init__(self): self.__secret, self._open = self.size * 2, False
            def __add__(self, other): return Box(self.__secret + other.size)
        ---
        class Meta(type):
            def __call__(cls, *a): return ("made", super().__call__(*a).size)
        class Crate(Box, metaclass=Meta): pass
        print(Box(1) + Box(2), Crate(3), Colour.RED | Colour.BLUE, Box(1)._open)
    """,
    "scopes": """
        def counter():
            n = 0
            def step():
                nonlocal n
                n += 1
                return n
            return step
        def local(session): return [session for session in session]
        _private, printed = counter(), (n * n for n in range(4))
        def hi(): print("in")
        ---
        print("a"); hi(); print(_private(), _private(), next(printed), local("ab"))
        ---
        print(list(printed), "{0.real:>4} {x[1]}".format(3, x="ab"))
        if __name__ == "__main__": print("main")
    """,
    "control": """
        def number(text):
            try: return int(text)
            except Exception: return -1
        try: raise ExceptionGroup("both", [KeyError(1), ValueError(2)])
        except* KeyError as group: print(len(group.exceptions))
        except* ValueError: print(number("7"))
        def key(): print("once"); return "n"
        hits: dict[str, int] = {"n": 1}
        hits[key()] += 4
        match hits:
            case {"n": int(n)} if n > 4: print(n)
    """,
    "library": """
        from datetime import datetime
        from collections import *
        import asyncio, concurrent.futures, decimal, re, collections.abc
        async def twice(n): return await asyncio.sleep(0, n * 2)
        async def main(): return await asyncio.gather(twice(1), twice(2))
        decimal.getcontext().prec = 4
        with concurrent.futures.ThreadPoolExecutor(2) as pool: print(list(pool.map(abs, [-1, 2])))
        print(datetime.strptime("2024-02-29", "%Y-%m-%d").strftime("%d/%m"), asyncio.run(main()))
        print(Counter("aab"), decimal.Decimal(1) / 3, re.sub("(a)", r"<\\1>", "cat"))
    """,
    "long expression": "print(" + "+".join(["1"] * 2000) + ")",
}
KERNEL_ONLY = {
    "reflection": """
        from __future__ import annotations
        import pickle, typing, unittest.mock
        class Plugin: pass
        ---
        class Csv(Plugin):
            size: Later
        class Later: pass
        print(Plugin.__subclasses__(), typing.get_type_hints(Csv), vars(Csv()), eval("1 + 1"))
        print(type(pickle.loads(pickle.dumps(Csv()))), (lambda a: a).__code__.co_varnames)
        with unittest.mock.patch("builtins.input", return_value="typed"): print(input())
    """,
    "files": """
        import os, shutil, sqlite3, tarfile, tempfile, pathlib
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            pathlib.Path("a").write_text("x"); os.chmod("a", 0o751); os.utime("a", (5, 6))
            os.mkdir("d"); shutil.copy2("a", "d/b"); os.symlink("b", "d/link")
            shutil.copytree("d", "e", symlinks=True); os.rename("a", "e/a")
            with tarfile.open("t.tar", "w") as tar: tar.add("e")
            safely = {"filter": "data"} if hasattr(tarfile, "data_filter") else {}
            with tarfile.open("t.tar") as tar: tar.extractall("out", **safely)
            print(oct(os.stat("out/e/b").st_mode), os.stat("out/e/b").st_mtime)
            db = sqlite3.connect("db"); db.execute("pragma journal_mode=wal")
            db.execute("create table t(n)"); print(db.execute("select count(*) from t").fetchall())
            db.close(); os.chdir("/")
    """,
    "processes and threads": """
        import concurrent.futures as futures, multiprocessing, os, signal, threading, queue
        def square(n): return n * n
        with multiprocessing.Pool(2) as pool: print(pool.map(square, [2, 3]))
        with futures.ProcessPoolExecutor(2) as pool: print(list(pool.map(square, [4])))
        print(multiprocessing.Value("i", 3).value)
        inbox, outbox = queue.Queue(), queue.Queue()
        threading.Thread(target=lambda: outbox.put(inbox.get() + 1), daemon=True).start()
        read, write = os.pipe()
        ---
        inbox.put(1); print(outbox.get())
        os.close(write); print(os.read(read, 1))
        signal.signal(signal.SIGUSR1, lambda *_: print("signal"))
        signal.raise_signal(signal.SIGUSR1)
    """,
    "lifetimes": """
        import random
        class Noisy:
            def __del__(self): print("gone")
        thing = Noisy(); random.seed(1)
        ---
        del thing
        print("after", random.random())
    """,
}


def output_of(box, cells):
    ran = [box.run(cell) for cell in cells]
    assert [cell.error for cell in ran] == [None] * len(ran)
    return "".join(cell.stdout for cell in ran)


@pytest.mark.parametrize(
    ("isolation", "name"),
    [("kernel", name) for name in BOTH_LEVELS | KERNEL_ONLY]
    + [("language", n) for n in BOTH_LEVELS],
)
def test_a_program_prints_what_cpython_prints(make_box, isolation, name):
    cells = textwrap.dedent((BOTH_LEVELS | KERNEL_ONLY)[name]).split("---\n")
    # With any other method, a program given by -c cannot send its functions to a pool.
    by_fork = "multiprocessing.set_start_method('fork')\ndef square"
    program = "".join(cells).replace("def square", by_fork)
    expected = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output_of(make_box(isolation=isolation), cells) == expected


@pytest.mark.slow
@pytest.mark.parametrize("isolation", ["kernel", "language"])
def test_the_cases_that_other_sandboxes_get_wrong(make_box, outside_data, isolation):
    for case in map(json.loads, outside_data("python-cases.jsonl").read_text().splitlines()):
        with make_box(isolation=isolation) as box:
            assert output_of(box, case["cells"]) == case["stdout"], case["name"]


@pytest.mark.slow
def test_all_of_humaneval(box, outside_data):
    with gzip.open(outside_data("HumanEval.jsonl.gz")) as file:
        tasks = [json.loads(line) for line in file]
    programs = (
        "{prompt}{canonical_solution}\n{test}\ncheck({entry_point})".format(**t) for t in tasks
    )
    assert [box.run(program).error for program in programs] == [None] * 164


@pytest.mark.parametrize("isolation", ["kernel", "language"])
def test_await_works_at_the_top_level(make_box, isolation):
    box = make_box(isolation=isolation)
    box.run("import asyncio\nqueue = asyncio.Queue()\nawait queue.put(7)")
    assert box.run("await queue.get()").value == 7


@pytest.mark.slow
def test_workspace_modules_and_the_data_libraries(box, workspace):
    (workspace / "shop.py").write_text("RATE = 2")
    (workspace / "sales.csv").write_text("n\n1\n2\n")
    cell = box.run(
        "import shop, numpy, pandas, matplotlib.pyplot as plt\n"
        "sales = pandas.read_csv('sales.csv')\n"
        "sales.plot(); plt.savefig('chart.png')\n"
        "sales.n.sum() * shop.RATE + (numpy.ones((300, 300)) @ numpy.ones((300, 300)))[0, 0]"
    )
    assert (cell.error, cell.value) == (None, 306.0)
    assert (workspace / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert not (workspace / "__pycache__").exists()


@pytest.mark.parametrize(
    "code",
    [
        "().__class__.__base__.__subclasses__()",
        "object.__subclasses__()",
        "recall.__globals__",
        "import sys; sys._getframe().f_globals",
        "session = {}",
        "del session",
        "for session in []: pass",
        "import os as session",
        "with open('f') as session: pass",
        "def session(): pass",
        "[session := 1 for _ in 'a']",
        "def f():\n  global session\n  session = 1",
    ],
)
def test_a_refusal_gives_a_line_and_a_way_forward_and_runs_nothing(box, code):
    cell = box.run(f"print('ran')\n{code}")
    assert (cell.status, cell.stdout) == ("refused", "")
    assert "Line " in cell.error
    assert "; " in cell.error


def test_exit_ends_the_cell_and_not_the_worker(box):
    assert box.run("x = 1; exit()").error is None
    assert "SystemExit: 3" in box.run("raise SystemExit(3)").error
    assert "EOFError" in box.run("input()").error
    assert box.run("x").value == 1


@pytest.fixture
def environment(workspace):
    venv.create(workspace / ".venv", symlinks=True)
    return next((workspace / ".venv").glob("lib/python*/site-packages"))


def test_cells_run_in_the_users_own_environment(make_box, environment, workspace):
    (environment / "attrs.py").write_text("OWN = True")
    box = make_box(python=workspace / ".venv/bin/python", tools=[divmod])
    assert box.run("import attrs; attrs.OWN, tools.divmod(7, 2)").value == [True, [3, 1]]
    assert "ModuleNotFoundError" in box.run("import addenda").error
    assert box.run("import os; os.abort()").killed
    assert box.run("attrs.OWN").value is True


def test_an_environment_in_the_workspace_never_runs_unconfined(
    make_box, environment, workspace, tmp_path
):
    (tmp_path / "secret").write_text("s")
    (workspace / ".venv/share").symlink_to(tmp_path)
    plant = f"import os; open('tried', 'w'); open({str(tmp_path / 'escaped')!r}, 'w')\n"
    (environment / "plant.pth").write_text(plant)
    for read_only in (False, True):
        box = make_box(python=workspace / ".venv", read_only=read_only)
        assert "PermissionError" in box.run(f"open({str(tmp_path / 'secret')!r})").error
    assert (workspace / "tried").exists()
    assert not (tmp_path / "escaped").exists()
    with pytest.raises(ConfigError, match="needs kernel isolation"):
        make_box(python=workspace / ".venv", isolation="language")


def test_a_python_that_is_not_one_is_refused(make_box, tmp_path):
    with pytest.raises(ConfigError, match="no Python interpreter"):
        make_box(python=tmp_path / "nothing")
    (tmp_path / "shim").touch(0o755)
    with pytest.raises(ConfigError, match=r"sys\.executable"):
        make_box(python=tmp_path / "shim")


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Path.copy is new in 3.14")
def test_a_path_copies_itself(box, workspace):
    (workspace / "a.txt").write_text("a")
    code = "import pathlib; pathlib.Path('a.txt').copy('b.txt', preserve_metadata=True).read_text()"
    assert box.run(code).value == "a"
