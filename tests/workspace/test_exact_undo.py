"""An undo takes back all that the agent did to the files, and nothing that anyone else did."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

import pytest

from addenda import Agent, events, lab
from addenda.errors import JournalError, SandboxError
from addenda.journal._folders import FolderStore
from addenda.journal._lines import AppendOnlyFile
from addenda.models import ScriptedModel
from addenda.workspace import _record
from addenda.workspace._confined import _restoring
from tests.loop.trees import fill, snapshot
from tests.support import DONE, eventually, free_port, in_process, results

GIT = "git -c user.name=n -c user.email=n@example.org"
SERVER = """
import pathlib, socket, sys
server, rows = socket.create_server(("127.0.0.1", int(sys.argv[1]))), pathlib.Path("rows")
rows.write_text("ready")
while client := server.accept()[0]:
    rows.write_text(rows.read_text() + ", row")
    client.sendall(b"saved")
"""


def sh(folder, command):
    return subprocess.check_output(
        command.replace("git", GIT, 1), shell=True, cwd=folder, text=True
    )


def shell(command):
    command = f'git() {{ command {GIT} "$@"; }}; {command}'
    return f"r = shell({command!r}); assert r['exit_code'] == 0, r"


@pytest.fixture
def repository(workspace):
    fill(workspace, {".gitignore": "out/\n.env\n", "out/r.csv": "1,2", ".env": "A=hunter2hunter2"})
    sh(workspace, "git init -qb main .")
    for number in range(3):
        fill(workspace, {"src/a.py": f"a = {number}\n", f"f{number}": ""})
        sh(workspace, "git add .")
        sh(workspace, f"git commit -qm {number}")
    sh(workspace, "git branch feature HEAD~2")
    fill(workspace, {".git/hooks/pre-push": "#!/bin/sh\n"})
    return workspace


@pytest.mark.parametrize(
    "cell",
    [
        "import os; os.rename('out/r.csv', 'r.csv')",
        "import shutil; shutil.rmtree('.git')",
        "write('.env', 'A=1')",
        shell("git clean -fdxq"),
        shell("git reset -q --hard HEAD~2"),
        shell("git checkout -q feature"),
        shell("echo 1 > new; git add .; git commit -qm new; git gc -q --prune=now"),
        shell("find . -mindepth 1 -delete"),
        shell("mv src out/; chmod -R go-r . ; ln .env out/hard; ln -s .env soft; touch f0"),
    ],
)
def test_each_byte_comes_back_and_goes_again(scripted, repository, cell):
    before = snapshot(repository)
    agent, model = scripted(cell, DONE, yolo=True)
    assert agent.run("go").files
    assert "Error" not in results(model)[0]
    after, undone = snapshot(repository), agent.undo()
    assert (snapshot(repository), undone.conflicts, undone.remains) == (before, (), ())
    agent.redo()
    assert snapshot(repository) == after != before
    agent.undo()
    assert sh(repository, "git fsck --no-dangling") == sh(repository, "git status --short") == ""


@pytest.mark.parametrize("steps", [1, 2])
def test_an_edit_that_the_agent_overwrote_comes_back(scripted, repository, steps):
    def user_edits():
        fill(repository, {"f0": "the agent's, and mine"})

    cells = ["write('f0', 'the agent'); user_edits()", shell("git checkout .")]
    agent, _ = scripted(
        *(cells if steps == 2 else ["\n".join(cells)]), DONE, yolo=True, tools=[user_edits]
    )
    agent.run("go")
    assert "f0 (it goes back to your own edit" in agent.undo().remains[0]
    assert (repository / "f0").read_text() == "the agent's, and mine"


def test_a_restored_program_keeps_its_time_and_a_source_does_not(scripted, repository):
    (repository / "f0").chmod(0o755)
    paths = [repository / name for name in ("f0", "out/r.csv", "src/a.py")]
    for path in paths:
        os.utime(path, (1000, 1000))
    agent, _ = scripted(shell("echo 1 | tee f0 out/r.csv src/a.py"), DONE, yolo=True)
    agent.run("go")
    agent.undo()
    assert [path.stat().st_mtime == 1000 for path in paths] == [True, True, False]


def test_a_branch_that_cannot_go_back_is_named_with_its_commit(scripted, repository):
    commit = sh(repository, "git rev-parse --short=12 HEAD").strip()
    agent, _ = scripted(shell("git reset -q --hard HEAD~1"), DONE, yolo=True)
    agent.run("go")
    fill(repository, {"x": ""})
    sh(repository, "git add x")
    assert f"main was at {commit}" in agent.undo().remains[0]


def test_what_the_user_enters_in_the_agents_server_stays(scripted, workspace):
    fill(workspace, {"serve.py": SERVER, "rows": ""})
    port = free_port()
    start = f"start('python serve.py {port}')\nwhile not open('rows').read(): pass"
    agent, _ = scripted(start, DONE, "write('a', '')", DONE, yolo=True, publish=[port])
    agent.run("serve")
    agent.run("write")
    with socket.create_connection(("127.0.0.1", port)) as browser:
        assert browser.recv(9) == b"saved"
    undone = agent.undo()
    assert ([change.path for change in undone.files], undone.conflicts) == (["a"], ("rows",))
    assert (workspace / "rows").read_text() == "ready, row"


@pytest.mark.parametrize("visits", [True, False])
def test_what_the_user_enters_while_a_cell_runs_stays(scripted, workspace, visits):
    fill(workspace, {"serve.py": SERVER, "rows": ""})
    port = free_port()

    def visit() -> None:
        with socket.create_connection(("127.0.0.1", port)) as browser:
            assert browser.recv(9) == b"saved"

    start = f"start('python serve.py {port}')\nwhile not open('rows').read(): pass"
    by_itself = f"import socket; socket.create_connection(('127.0.0.1', {port})).recv(9)"
    work = f"{'visit()' if visits else by_itself}; open('a', 'w').close(); shell('touch b')"
    agent, _ = scripted(start, DONE, work, DONE, yolo=True, publish=[port], tools=[visit])
    agent.run("serve")
    agent.run("work")
    undone = agent.undo()
    assert {"a", "b"} <= {change.path for change in undone.files}
    assert undone.conflicts == (("rows",) if visits else ())
    assert (workspace / "rows").read_text() == ("ready, row" if visits else "ready")


def test_a_workspace_that_was_renamed_is_undone(scripted, repository):
    before = snapshot(repository)
    agent, _ = scripted(shell("rm f0 .env; echo 1 > new"), DONE, yolo=True)
    agent.run("go")
    agent.close()
    renamed = repository.rename(repository.with_name("renamed"))
    assert "files: " in in_process("undo", agent.session_id, "--cwd", renamed).stdout
    assert snapshot(renamed) == before


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    "command",
    [
        "echo 1 > new; git add .; git commit -qm agent",
        "git checkout -qb other",
        "echo 1 > new; git add new",
    ],
)
def test_a_commit_that_the_user_made_since_stays_whole(scripted, repository, command, force):
    agent, _ = scripted(shell(command), DONE, yolo=True)
    agent.run("go")
    sh(repository, "git commit -q --allow-empty -m mine")
    head = sh(repository, "git log --stat")
    agent.undo(force=force)
    assert sh(repository, "git log --stat") == head
    sh(repository, "git fsck")


def test_a_repository_that_the_agent_began_stays_once_the_user_has_committed(scripted, workspace):
    agent, _ = scripted(shell("git init -q ."), DONE, yolo=True)
    agent.run("go")
    sh(workspace, "git commit -q --allow-empty -m mine")
    assert "you have used git since" in agent.undo().remains[0]
    assert "mine" in sh(workspace, "git log")


def test_the_branch_goes_back_though_the_user_has_looked_and_tagged(scripted, repository):
    agent, _ = scripted(shell("git checkout -q feature"), DONE, yolo=True)
    agent.run("go")
    os.utime(repository / "f0", (1, 1))
    index = (repository / ".git/index").read_bytes()
    sh(repository, "git status")
    sh(repository, "git tag mine")
    assert (repository / ".git/index").read_bytes() != index
    assert agent.undo().conflicts == ()
    assert sh(repository, "git status -sb") + sh(repository, "git tag") == "## main\nmine\n"


def save_a_double(path):
    """Save by renaming, with the time that the file had. One case leaves it the same size too."""
    fill(path.parent, {"t": "mine"})
    os.utime(path.parent / "t", ns=(0, path.stat().st_mtime_ns))
    os.replace(path.parent / "t", path)


SAVES = {
    "in place": lambda path: path.write_text("mine"),
    "by renaming": save_a_double,
}


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize(
    ("cell", "is_conflict"),
    [
        ("user()", False),
        ("print(1, file=open('f', 'w')); user()", True),
        ("f = open('f', 'a'); f.write('1'); f.flush(); user()", True),
        ("with open('f', 'a') as f: f.write('1'); f.flush(); user()", True),
        ("write('f', '1'); user()", True),
        ("user(); write('f', 'the agent is later')", False),
    ],
)
def test_what_the_user_saves_while_a_cell_runs_stays(
    scripted, workspace, any_kernel, cell, is_conflict, save
):
    def user():
        SAVES[save](workspace / "f")
        fill(workspace, {"own": "new"})

    fill(workspace, {"f": "old"})
    agent, _ = scripted(f"write('made', '')\n{cell}", DONE, tools=[user])
    agent.run("go")
    assert agent.undo().conflicts == ("f",) * is_conflict
    assert {path: state[1] for path, state in snapshot(workspace).items()} == {
        "f": b"mine",
        "own": b"new",
    }


@pytest.mark.parametrize("opens", ["before the agent", "after it"])
@pytest.mark.parametrize("closes", [False, True])
def test_what_the_user_writes_through_an_open_file_stays(
    scripted, workspace, closing, opens, closes
):
    fill(workspace, {"log": ""})
    agent, _ = scripted("f = open('log', 'a'); print('agent', file=f)", DONE, "1", DONE)
    file = closing((workspace / "log").open("a")) if opens == "before the agent" else None
    agent.run("one")
    file = file or closing((workspace / "log").open("a"))
    print("user", file=file, flush=True)
    agent.run("two")
    if closes:
        file.close()
    assert agent.undo("t1").conflicts == ("log",)
    assert (workspace / "log").read_text() == "agent\nuser\n"


@pytest.mark.parametrize("force", [False, True])
def test_a_database_is_not_put_back_under_the_users_log(scripted, workspace, closing, force):
    sqlite3.connect(workspace / "db").executescript("pragma journal_mode=wal").connection.close()
    cell = (
        "import sqlite3; db = sqlite3.connect('db'); db.execute('create table a (n)'); db.close()"
    )
    agent, _ = scripted(cell, DONE)
    agent.run("go")
    db = closing(contextlib.closing(sqlite3.connect(workspace / "db")))
    db.executescript("create table mine (n)")
    before = snapshot(workspace)
    assert (agent.undo(force=force).conflicts, snapshot(workspace)) == (("db",), before)


@pytest.mark.parametrize(
    ("meanwhile", "place"),
    [("rmdir inbox", "inbox/f"), ("echo mine > inbox/f", "f"), ("rmdir inbox; touch inbox", "f")],
)
def test_a_moved_file_is_always_in_one_of_its_places(scripted, workspace, meanwhile, place):
    fill(workspace, {"inbox/f": "only copy"})
    agent, _ = scripted("import os; os.rename('inbox/f', 'f')", DONE)
    agent.run("go")
    sh(workspace, meanwhile)
    agent.undo()
    assert [p for p, state in snapshot(workspace).items() if b"only copy" in state] == [place]


def test_other_bytes_of_the_same_size_and_time_are_taken_back(scripted, repository):
    os.utime(repository / "out/r.csv", (1, 1))
    again = "print(end='3,4', file=open('out/r.csv', 'w')); os.utime('out/r.csv', (1, 1))"
    agent, _ = scripted("import os; os.remove('out/r.csv')", again, DONE)
    agent.run("go")
    agent.undo()
    assert (repository / "out/r.csv").read_text() == "1,2"


def test_new_files_take_no_room_from_the_old(scripted, workspace, monkeypatch):
    monkeypatch.setenv("ADDENDA_STORE_MB", "8")
    fill(workspace, {"old": "1"})
    agent, _ = scripted(
        "import os; open('new', 'wb').write(os.urandom(5 << 20))", "os.remove('old')", DONE
    )
    assert [change.path for change in agent.run("go").files] == ["new", "old"]


def test_a_guarded_file_comes_back_only_by_a_record_that_is_ours(scripted, workspace, tmp_path):
    fill(workspace, {".mcp.json": "{}"})
    with scripted("import os; os.remove('.mcp.json')", DONE)[0] as agent:
        agent.run("go")
    lab.load(agent.journal_path).export(archive := tmp_path / "s.zip")
    imported = lab.import_session(archive, home=tmp_path / "other")
    with Agent(
        ScriptedModel([]), workspace=workspace, session_id=imported, home=tmp_path / "other"
    ) as there:
        assert ".mcp.json (your tools may run it" in str(there.undo())
    assert os.listdir(workspace) == []
    scripted(session_id=agent.session_id)[0].undo()
    assert os.listdir(workspace) == [".mcp.json"]


def test_a_thread_that_writes_after_its_turn_is_taken_back(scripted, workspace):
    cell = """import os, threading, time
def late():
    while not os.path.exists('go'): time.sleep(0.01)
    open('late', 'w').close()
threading.Thread(target=late).start()"""
    agent, _ = scripted(cell, DONE)
    agent.run("go")
    fill(workspace, {"go": ""})
    eventually((workspace / "late").exists)
    agent.undo()
    assert os.listdir(workspace) == ["go"]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 300_000], ids=["small", "large"])
@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_database_that_stays_open_goes_back_to_any_turn(scripted, workspace, mode, rows):
    def count():
        with sqlite3.connect(workspace / "db") as db:
            found = db.execute("select count(*) from t").fetchone()[0]
        db.close()
        return found

    with sqlite3.connect(workspace / "db") as db:
        db.execute("create table t (n)")
        db.executemany("insert into t values (?)", ([n] for n in range(rows)))
    db.close()
    add = "db.execute('insert into t values (0)'); db.commit()"
    opening = "import sqlite3; db = sqlite3.connect('db')"
    opening += f"; db.execute('pragma journal_mode={mode}').fetchall()"
    by_a_command = shell(f'python -c "{opening}; {add}"')
    before = snapshot(workspace)
    agent, model = scripted(opening, add, DONE, "1", DONE, add, by_a_command, DONE, yolo=True)
    for _ in range(3):
        agent.run("go")
    assert "Error" not in str(results(model))
    assert (agent.undo().conflicts, count()) == ((), rows + 1)
    if mode == "delete":  # under the other, the user's look has moved the log into the database
        assert (agent.undo("t1").conflicts, snapshot(workspace)) == ((), before)


@pytest.mark.parametrize("size", [10, 3 << 20])
def test_a_write_through_a_mapping_is_taken_back(scripted, workspace, size):
    (workspace / "m").write_bytes(bytes(size))
    first = "import mmap\nwith open('m', 'r+b') as f: m = mmap.mmap(f.fileno(), 0)\nm[0] = 1"
    agent, _ = scripted(first, DONE, "m[0] = 2", DONE)
    agent.run("one")
    assert [change.path for change in agent.run("two").files] == ["m"]
    agent.undo()
    assert (workspace / "m").read_bytes() == b"\1" + bytes(size - 1)


@pytest.mark.slow
def test_a_large_file_and_linked_names_come_back(scripted, workspace):
    (workspace / "big").write_bytes(os.urandom(33 << 20))
    fill(workspace, {"a": "old"})
    os.link(workspace / "a", workspace / "b")
    before, time = snapshot(workspace), (workspace / "big").stat().st_mtime_ns
    cell = "import os; os.remove('big'); print('new', file=open('a', 'w')); open('b').read()"
    agent, model = scripted(cell, DONE)
    assert [change.path for change in agent.run("go").files] == ["a", "b", "big"]
    assert "new" in results(model)[0]
    agent.undo()
    assert (snapshot(workspace), (workspace / "big").stat().st_mtime_ns) == (before, time)
    assert (workspace / "a").samefile(workspace / "b")


@pytest.mark.parametrize("options", [{}, {"yolo": True}, {"approve": lambda _: False}])
@pytest.mark.parametrize("cell", ["import os; os.remove('big')", "open('big', 'w')"])
def test_what_cannot_be_kept_is_not_lost_without_a_yes(
    scripted, workspace, monkeypatch, options, cell
):
    monkeypatch.setenv("ADDENDA_STORE_MB", "4")
    (workspace / "big").write_bytes(bytes(3 << 20))
    agent, model = scripted(cell, DONE, **options)
    agent.run("go")
    assert (workspace / "big").stat().st_size == 3 << 20
    assert "it could not be undone" in results(model)[0]


def test_with_a_yes_it_goes_and_what_may_be_its_only_copy_stays(scripted, workspace, monkeypatch):
    monkeypatch.setenv("ADDENDA_STORE_MB", "4")
    for name in ("big", "other"):
        (workspace / name).write_bytes(bytes(3 << 20))
    asked = []
    cell = "import os; os.rename('big', 'moved'); os.remove('other')"
    agent, _ = scripted(cell, DONE, approve=lambda request: not asked.append(request.action))
    agent.run("go")
    assert len(asked) == 1
    assert "with no undo" in asked[0]
    assert "moved (perhaps all that is left" in str(agent.undo())
    assert os.listdir(workspace) == ["moved"]


def test_an_undo_that_met_a_full_disk_is_finished_by_the_next(scripted, workspace, monkeypatch):
    def full(*_):
        raise OSError(28, os.strerror(28))

    agent, _ = scripted("write('a', '1')", DONE, "write('a', '2'); write('b', '')", DONE)
    agent.run("one")
    agent.run("two")
    with monkeypatch.context() as patch:
        patch.setitem(_restoring._ACTIONS, "draft", full)
        with pytest.raises(JournalError, match="undo again"):
            agent.undo()
    assert agent.undo().step == "t2"
    assert {path: state[1] for path, state in snapshot(workspace).items()} == {"a": b"1"}


KILLED = """
import os, signal, sys
from addenda import Agent
from addenda.models import ScriptedModel

def die():
    os.kill(os.getpid(), signal.SIGKILL)

replies = [{"code": code} for code in sys.argv[2:]]
Agent(ScriptedModel(replies), session_id="s", workspace=sys.argv[1], tools=[die]).run("go")
"""


@pytest.mark.slow
def test_what_a_cell_did_before_the_host_was_killed_is_taken_back(scripted, repository):
    before, cell = (
        snapshot(repository),
        "import shutil; shutil.rmtree('.git'); write('f0', '1'); die()",
    )
    assert (
        subprocess.run([sys.executable, "-c", KILLED, repository, cell]).returncode
        == -signal.SIGKILL
    )
    undone = scripted(session_id="s")[0].undo()
    assert (snapshot(repository), undone.conflicts) == (before, ())


@pytest.mark.slow
def test_a_killed_host_leaves_no_copy_of_a_child(workspace, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    command = [
        sys.executable,
        "-c",
        KILLED,
        workspace,
        "spawn('t', copy=True)",
        "write('f', ''); die()",
    ]
    assert (
        subprocess.run(command, env=os.environ | {"TMPDIR": str(temp)}).returncode
        == -signal.SIGKILL
    )
    eventually(lambda: not os.listdir(temp))


@pytest.mark.slow
@pytest.mark.parametrize("style", ["path", "finder"])
def test_a_child_in_a_copy_runs_its_own_code_and_its_links_are_adopted(scripted, workspace, style):
    fill(workspace, {"src/shop/__init__.py": "WHO = 'parent'", "packages/ui/x": "parent"})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", workspace / ".venv"], check=True)
    (packages,) = workspace.glob(".venv/lib/*/site-packages")
    installs = {"path": {"shop.pth": f"{workspace}/src\n"}}
    mapping = {"shop": f"{workspace}/src/shop"}
    installs["finder"] = {"__editable___shop_finder.py": f"MAPPING: dict[str, str] = {mapping}\n"}
    fill(packages, installs[style])
    (workspace / "node_modules/@own").mkdir(parents=True)
    (workspace / "node_modules/@own/ui").symlink_to("../../packages/ui")
    child = """write('src/shop/__init__.py', 'WHO = "child"'); write('packages/ui/x', 'child')
import os, shop
os.symlink(os.path.abspath('src'), 'link')
command = 'python -c "import shop; print(shop.WHO)"; cat node_modules/@own/ui/x'
finish([shop.WHO, *shell(command)['stdout'].split()])"""
    parent = "r = spawn('t', copy=True, schema={'type': 'array'}); adopt(r['id']); r['value']"
    agent, model = scripted(parent, child, DONE, yolo=True, python=workspace / ".venv")
    agent.run("go")
    assert results(model)[-1] == '["child", "child", "child"]'
    assert (workspace / "link").readlink() == workspace / "src"


def test_only_what_cells_read_or_change_is_stored_and_replay_has_it(scripted, workspace, home):
    fill(workspace, {"read": "was read", "changed": "was changed", "unseen": "never seen"})
    cell = "import os; print(open('changed', 'r+').read(), open('read').read(), ls())"
    with scripted(cell, "os.remove('changed')", DONE)[0] as agent:
        agent.run("go")
    stored = b"".join(path.read_bytes() for path in (home / "blobs.1").iterdir())
    assert [text in stored for text in (b"was read", b"was changed", b"never seen")] == [1, 1, 0]
    fill(workspace, {"read": "other", "unseen": "now longer than before"})
    history = lab.load(agent.journal_path)
    assert [cell.same for cell in lab.replay(history)] == [True, True]
    with pytest.warns(UserWarning, match="never read unseen"):
        history.fork("t1/i1", files=(copy := workspace.with_name("copy")))
    assert {path: state[1] for path, state in snapshot(copy).items()} == {
        "read": b"was read",
        "changed": b"was changed",
        "unseen": b"now longer than before",
    }


def test_ignored_files_and_the_repository_are_in_no_export(scripted, repository, tmp_path):
    fill(repository, {"out/r.csv": "private rows"})
    with scripted(shell("rm -r out .git .env"), DONE, yolo=True)[0] as agent:
        agent.run("go")
    lab.load(agent.journal_path).export(archive := tmp_path / "s.zip")
    with zipfile.ZipFile(archive) as opened:
        held = b"".join(map(opened.read, opened.namelist()))
    assert not [text for text in (b"private rows", b"hunter2", b"repositoryformat") if text in held]
    with tempfile.TemporaryDirectory() as other, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADDENDA_HOME", other)
        imported = in_process("import", archive).stdout.strip()
        with Agent(ScriptedModel([]), workspace=repository, session_id=imported) as there:
            assert "not in this store" in there.undo().remains[0]
    assert not Path(repository, ".git").exists()


def test_with_no_kernel_walls_the_file_tools_are_known_and_guarded(scripted, repository):
    before = snapshot(repository)
    cells = "write('out/r.csv', ''); write('new/deep/f', '')", "write('.git/hooks/pre-commit', '')"
    agent, model = scripted(*cells, DONE, isolation="language")
    agent.run("go")
    assert "was refused: git may run it" in results(model)[1]
    assert (agent.undo().conflicts, snapshot(repository)) == ((), before)


def test_a_file_that_the_user_saved_after_any_reading_is_not_overwritten(scripted, workspace):
    def meanwhile(_):
        fill(workspace, {"f": "old, and the user's line"})
        return {"code": "write('f', text + '!')"}

    fill(workspace, {"f": "old"})
    agent, model = scripted("text = open('f').read()", DONE, meanwhile, DONE)
    agent.run("one")
    agent.run("two")
    assert "read it again" in results(model)[-1]
    assert (workspace / "f").read_text() == "old, and the user's line"


@pytest.mark.parametrize("fault", [SandboxError, JournalError])
def test_undo_works_after_a_turn_that_could_not_open_the_record(
    scripted, workspace, monkeypatch, fault
):
    def fail(*_, **__):
        raise fault("it is gone")

    (workspace / "notes").write_text("keep me")
    agent, _ = scripted("import os; os.remove('notes')", DONE)
    with monkeypatch.context() as patch:
        if fault is SandboxError:
            patch.setattr("addenda.workspace._workspace.Workspace.knows_writes", property(fail))
        else:
            patch.setattr(_record.FileRecord, "_remember_secrets", fail)
        with pytest.raises(fault):
            agent.run("go")
    assert [change.path for change in agent.run("go").files] == ["notes"]
    agent.undo()
    assert (workspace / "notes").read_text() == "keep me"


@contextlib.contextmanager
def disk_full_after(lines, monkeypatch):
    """Lets the journal take this many more lines, and then nothing. Yields those it refused."""

    def append(file, line):
        if file.path.name == "journal.jsonl" and next(count) >= lines:
            refused.append(line)
            raise JournalError(os.strerror(28))
        write(file, line)

    count, refused = itertools.count(), []
    write, write_blob = AppendOnlyFile.append, FolderStore._write
    with monkeypatch.context() as patch, contextlib.suppress(JournalError):
        patch.setattr(AppendOnlyFile, "append", append)
        patch.setattr(FolderStore, "_write", lambda *given: not refused and write_blob(*given))
        yield refused


@pytest.mark.slow
@pytest.mark.parametrize("has_old_ledger", [False, True])
def test_undo_is_whole_wherever_a_full_disk_stopped_an_earlier_turn(
    make_agent, workspace, monkeypatch, has_old_ledger
):
    def remove(_):
        return {"code": f"import os; os.remove({to_remove.pop()!r})"} if to_remove else DONE

    for lines in itertools.count():
        for name in "abc":
            (workspace / name).write_text(f"{name} {lines}")
        before, name = snapshot(workspace), f"s{lines}"
        if has_old_ledger:
            to_remove = ["a"]
            with monkeypatch.context() as patch:
                patch.setattr(_record, "ended_ledgers", lambda *_, **__: [])
                with make_agent(ScriptedModel([remove] * 4), session_id=name) as first:
                    first.run("a")
        with make_agent(ScriptedModel([remove] * 4), session_id=name) as agent:
            to_remove = ["b"]
            with disk_full_after(lines, monkeypatch) as refused:
                agent.run("b")
            to_remove = ["c"]
            assert "c" in [change.path for change in agent.run("c").files], lines
            agent.undo()
            assert (workspace / "c").exists(), lines
            while snapshot(workspace) != before:
                agent.undo()
        assert lab.verify(lab.load(name)).problem is None
        if not refused:
            break


async def cancel_and_close(agent, once):
    turn = asyncio.ensure_future(agent.arun("go"))
    assert await asyncio.to_thread(once.wait, 10)
    turn.cancel()
    await asyncio.wait([turn])
    await agent.aclose()


def test_closing_while_a_cancelled_turn_starts_its_first_look(scripted, monkeypatch):
    def slowly(thread):
        if thread.name == "addenda-files":
            starting.set()
            time.sleep(0.3)
        start(thread)

    starting, start = threading.Event(), threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", slowly)
    agent, _ = scripted(DONE, session_id="s")
    asyncio.run(cancel_and_close(agent, once=starting))
    assert scripted(DONE, session_id="s")[0].run("go on").stop_reason == "answered"


def test_closing_waits_for_a_cancelled_turn_that_is_recording_old_writes(scripted, monkeypatch):
    def slowly(*arguments):
        started.set()
        time.sleep(0.2)
        return store_writes(*arguments)

    with monkeypatch.context() as patch:  # so that its ledger is left, as after a full disk
        patch.setattr(_record, "ended_ledgers", lambda *_, **__: [])
        with scripted("open('new', 'w').close()", DONE, session_id="s")[0] as first:
            first.run("go")
    started, store_writes = threading.Event(), _record.store_writes
    monkeypatch.setattr(_record, "store_writes", slowly)
    agent, _ = scripted(DONE, session_id="s")
    asyncio.run(cancel_and_close(agent, once=started))
    changed = [e for e in lab.load("s").events if isinstance(e, events.FilesChanged)]
    assert [c.path for e in changed if e.by == "agent" for c in e.changes] == ["new"]
