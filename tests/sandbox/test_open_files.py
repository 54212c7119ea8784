"""Files that cells leave open, against what CPython leaves of the same code."""

import bz2
import gzip
import subprocess
import sys
import time
import zipfile

import pytest

from addenda.loop._insides import attend
from addenda.sandbox import _repl
from tests.support import DONE

KEEPER = "import gzip\nlog = gzip.open('module.gz', 'wt')\nplain = open('module.txt', 'w')"
LEFT_OPEN = """
import atexit, bz2, csv, dbm.dumb, gzip, keeper, logging.handlers, tempfile, threading, zipfile
f = open('plain.txt', 'w'); f.write('text')
held = [open(f'{n}.bin', 'wb') for n in range(2)]; held[1].write(b'bytes')
rows = csv.writer(open('rows.csv', 'w', newline='')); rows.writerow([1, 'é'])
g = gzip.open('text.gz', 'wt'); g.write('zipped')
b = bz2.open('bytes.bz2', 'wb'); b.write(b'zipped')
z = zipfile.ZipFile('a.zip', 'w'); z.writestr('in', 'archived')
keeper.log.write('kept'); keeper.plain.write('kept')
db = dbm.dumb.open('db'); db['k'] = 'v'; db['k'] = 'longer'
scratch = tempfile.NamedTemporaryFile(dir='.')
target = logging.FileHandler('app.log')
logging.getLogger().addHandler(logging.handlers.MemoryHandler(99, target=target))
logging.warning('logged')
atexit.register(f.write, ' and more'); atexit.register(print, 'x' * 200_000)
threading.Timer(0.3, held[0].write, [b'late']).start()
"""
FOOTER = """
class Report:
    def __init__(self): self.file = open('report', 'w')
    def __del__(self): self.file.write(END); self.file.close()
report = Report(); END = 'end'
"""


def contents(folder):
    def opened(path):
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                return archive.read("in")
        unpack = {".gz": gzip.decompress, ".bz2": bz2.decompress}.get(path.suffix, bytes)
        return unpack(path.read_bytes())

    return {path.name: opened(path) for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("more", ["", FOOTER], ids=["plain", "with a class"])
@pytest.mark.parametrize("how", ["kernel", "none", "after a rollback"])
def test_closing_leaves_what_cpython_leaves(make_box, workspace, tmp_path, more, how):
    (script := tmp_path / "script").mkdir()
    for folder in (script, workspace):
        (folder / "keeper.py").write_text(KEEPER)
    subprocess.run(
        [sys.executable, "-Bc", LEFT_OPEN + more], cwd=script, check=True, capture_output=True
    )
    box = make_box(isolation="none" if how == "none" else "kernel")
    if how == "after a rollback":
        box.run("x = 1")
        assert box.run("import os; os._exit(1)").killed
    assert box.run(LEFT_OPEN + more).error is None
    box.close()
    expected = contents(script) | {"text.gz": b"zipped", "module.gz": b"kept"}
    assert contents(workspace) == expected | {"module.txt": b"kept", "plain.txt": b"text and more"}


def test_what_was_written_is_on_disk_when_each_cell_ends(box, workspace):
    cells = {
        "import io; held = [open('a', 'wb')]; held[0].write(b'1')": "1",
        "held[0].write(b'2'); 1 / 0": "12",
        "text = io.TextIOWrapper(held[0]); text.write('3')": "123",
        "text.close(); again = open('a', 'a'); again.write('4')": "1234",
        "import os; os._exit(1)": "1234",
        "again.write('5')": "12345",
    }
    for code, expected in cells.items():
        box.run(code)
        assert (workspace / "a").read_text() == expected


def test_a_file_that_cannot_be_flushed_is_named(make_box):
    cell = make_box(max_file_mb=1).run("f = open('a', 'w'); f.seek(1 << 20); f.write('x')")
    assert cell.notices == ("a is still open, and could not be written: [Errno 27] File too large",)


def test_objects_are_searched_only_when_a_file_is_newly_open_for_writing(box):
    box.run(
        "import gc, os; searches = []; every = gc.get_objects; source = open(os.__file__)\n"
        "gc.get_objects = lambda: searches.append(1) or every()"
    )
    assert box.run("f = open('a', 'w'); len(searches)").value == 0
    box.run("f.write('x')")
    assert box.run("len(searches)").value == 1


@pytest.mark.parametrize(
    "hang",
    [
        "atexit.register(time.sleep, 99)",
        "threading.Thread(target=time.sleep, args=[99]).start()",
        "class Stuck:\n    def __del__(self): sum(range(10**13))\nstuck = Stuck()",
    ],
    ids=["handler", "thread", "finalizer"],
)
def test_nothing_hangs_a_close(box, workspace, monkeypatch, hang):
    monkeypatch.setattr(_repl, "_EXIT_SECONDS", 0.5)
    box.run(f"import atexit, gzip, threading, time; g = gzip.open('a.gz', 'wb')\n{hang}")
    box.run("g.write(b'zipped')")
    started = time.monotonic()
    with pytest.warns(RuntimeWarning, match="still busy, so files .* may be incomplete"):
        box.close()
    assert time.monotonic() - started < 20
    assert contents(workspace) == {"a.gz": b"zipped"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("threading.Thread(target=time.sleep, args=[99]).start()", "still busy"),
        ("atexit.register(open, 'missing/summary', 'w')", "FileNotFoundError.*missing/summary"),
    ],
)
def test_an_exit_that_left_work_undone_is_reported(scripted, code, said):
    agent, _ = scripted(f"import atexit, threading, time; {code}", DONE)
    agent.run("go")
    with pytest.warns(RuntimeWarning, match=said):
        agent.close()


def test_a_new_grant_completes_the_files_of_the_old_worker(scripted, workspace, tmp_path):
    async def user(request):
        return "allow_once"

    (tmp_path / "data").touch()
    cell = "import gzip; g = gzip.open('a.gz', 'wb'); g.write(b'zipped'); x = 1; open('../data')"
    agent, _ = scripted(cell, "finish(x)", DONE)
    assert attend(agent, user).run("go").value == 1
    assert contents(workspace) == {"a.gz": b"zipped"}


def test_the_offer_of_a_folder_to_write_says_that_it_has_no_undo(scripted, tmp_path):
    async def user(request):
        asked.append(request.action)
        return "reject_once"

    asked = []
    (tmp_path / "out").mkdir()
    attend(scripted("open('../out/new', 'w')", DONE)[0], user).run("go")
    assert asked == [f"writing in {tmp_path}/out with no undo"]
