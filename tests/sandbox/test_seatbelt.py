"""The back end for macOS. On Linux, `sandbox_exec` stands in for Seatbelt itself."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from addenda.errors import ConfigError, SandboxError
from addenda.sandbox._host import _proof, _seatbelt
from addenda.sandbox._host._walled import SeatbeltBackend
from addenda.sandbox._protocol import Walls
from addenda.sandbox._walls import _landlock, _tree
from tests.sandbox import sandbox_exec
from tests.support import DONE, results
from tests.workspace.test_exact_undo import fill, sh, snapshot


@pytest.fixture
def unproven(monkeypatch, tmp_path):
    if sys.platform == "linux":
        if _landlock.abi() < 4:
            pytest.skip("nono needs Landlock 4 to keep to ports")
        program = tmp_path / "sandbox-exec"
        program.write_text(f'#!/bin/sh\nexec {sys.executable} {sandbox_exec.__file__} "$@"')
        program.chmod(0o700)
        monkeypatch.setattr(_seatbelt, "PROGRAM", str(program))
        monkeypatch.setattr(_landlock, "abi", lambda: 0)
        for module in ("_protocol", "_host._wardens"):
            monkeypatch.setattr(f"addenda.sandbox.{module}.LOSES_SENT_SOCKETS", True)


@pytest.fixture
def mac(unproven, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setattr(_proof, "_proven", {(SeatbeltBackend, "none")})


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it is about the stand-in")
def test_the_proof_finds_the_walls_that_the_stand_in_lacks(unproven, make_box):
    with pytest.raises(SandboxError, match="here: chmod outside, guarded file, guarded link"):
        make_box()


@pytest.mark.slow
def test_cells_have_real_libraries_and_pools_and_come_back(mac, make_box, tmp_path, closing):
    (tmp_path / "secret").touch()
    allowed, other = (closing(socket.create_server(("127.0.0.1", 0))).getsockname() for _ in "ab")
    box = make_box(allow_hosts=[f"127.0.0.1:{allowed[1]}"])
    assert box.run("import pandas; n = int(pandas.Series([1, 2]).sum()); n").value == 3
    assert "PermissionError" in box.run(f"open({str(tmp_path / 'secret')!r})").error
    assert box.run(f"import socket; socket.create_connection({allowed}).close()").error is None
    assert "PermissionError" in box.run(f"socket.create_connection({other})").error
    assert "use the `shell` tool" in box.run("import subprocess; subprocess.run('true')").error
    pool = "import multiprocessing as m\nwith m.get_context('spawn').Pool(1) as p:"
    pool += " r = p.map(abs, [-n])"
    assert box.run(f"{pool}\nr").value == [3]
    assert box.run("n = 0; import os; os.abort()").killed
    assert box.run("n").value == 3


@pytest.mark.slow
def test_an_undo_brings_all_back_once_the_user_agrees(mac, scripted, workspace):
    fill(workspace, {".gitignore": "data/\n", "data/raw": "1", "a": "old", "b": "old", "c": "old"})
    sh(workspace, "git init -q . && git add . && git commit -qm one")
    cell = "open('a', 'w').write('new'); write('b', 'new'); "
    cell += "shell('rm -r data .git/objects; ln -s a l')"
    agent, model = scripted("1", DONE, f"read('b'); {cell}['exit_code']", DONE, yolo=True)
    agent.run("one")
    fill(workspace, {"c": "the user's"})
    before = snapshot(workspace)
    agent.run("two")
    assert results(model)[-1] == "0"
    assert list(agent.session["workspace"]["user_edits"]) == ["c"]
    fill(workspace, {"own": "mine"})
    assert {"a", "l"} <= set(agent.undo().conflicts)
    assert (workspace / "b").read_text() == "old"
    agent.redo()
    assert agent.undo("t2", force=True).conflicts == ()
    (workspace / "own").unlink()
    assert snapshot(workspace) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["threading.Thread", "multiprocessing.get_context('fork').Process"]
)
def test_what_writes_between_cells_can_be_undone(mac, scripted, workspace, kind):
    fill(workspace, {"a": "old"})
    os.mkfifo(workspace / "go")
    late = "lambda: (open('go').read(), os.remove('a'), open('go', 'w').close())"
    agent, _ = scripted(
        f"import multiprocessing, os, threading; {kind}(target={late}).start()", DONE
    )
    agent.run("go")
    (workspace / "go").write_text("")
    (workspace / "go").read_text()
    agent.undo(force=True)
    assert (workspace / "a").read_text() == "old"


@pytest.mark.slow
def test_old_bytes_outlast_a_host_that_dies(mac, scripted, workspace, home):
    fill(workspace, {"a": "old"})
    if not (pid := os.fork()):
        die = lambda: os._exit(0)  # noqa: E731
        die.__name__ = "die"
        scripted("import os; os.remove('a'); die()", tools=[die], session_id="s")[0].run("go")
    os.waitpid(pid, 0)
    assert not (workspace / "a").exists()
    agent, _ = scripted(session_id="s")
    agent.undo(force=True)
    assert (workspace / "a").read_text() == "old"
    agent.close()
    assert not list(home.rglob("clones"))


@pytest.mark.parametrize("can_clone", [False, True])
def test_a_file_too_large_for_the_store(mac, scripted, workspace, monkeypatch, can_clone):
    def clone(source, target):
        return can_clone and target.write_bytes(os.pread(source, 1 << 30, 0))

    monkeypatch.setenv("ADDENDA_STORE_MB", "2")
    monkeypatch.setattr("addenda.workspace._clones._is_cloned", clone)
    (workspace / "big").write_bytes(data := os.urandom(3 << 20))
    agent, _ = scripted("import os; os.remove('big')", DONE)
    if can_clone:
        agent.run("go")
        holder = Path(agent.warnings[-1].rpartition(" in ")[2])
    else:
        with pytest.raises(ConfigError, match="big could not be undone"):
            agent.run("go")
        holder = workspace
    assert (holder / "big").read_bytes() == data


def may_write(rules, path):
    """Judge a write as Seatbelt is documented to: the last rule that fits decides."""

    def fits(kind, *values):
        match kind:
            case "require-all" | "require-any":
                return (all if kind == "require-all" else any)(fits(*each) for each in values)
            case "require-not":
                return not fits(*values[0])
            case "regex":
                return values[0].search(path)
        return path == values[0] or (kind == "subpath" and path.startswith(f"{values[0]}/"))

    about_writes = (rule for rule in reversed(rules) if "file-write*" in rule)
    fitting = (r for r in about_writes if any(fits(*f) for f in r if isinstance(f, list)))
    return next(fitting, ["deny"])[0] == "allow"


def test_the_profile_guards_what_the_broker_does(tmp_path):
    (root := tmp_path / 'a "b" \\ é').mkdir()
    sh(root, "git init -q . && git config core.hooksPath tools/git")
    roots = (str(root), f"{root}/.envrc")
    walls = Walls(0, (), roots, False, guarded=roots)
    rules = sandbox_exec.parse(_seatbelt.profile(walls, "/t", [], []))
    free = ["a.py", ".git/index", ".git/refs/heads/main", ".gitignore", ".envrc", ".addenda-venv/a"]
    free += ["node_modules/a/.vscode/settings.json", "src/hooks/a", "config"]
    guarded = [".git", ".git/config", "sub/.GIT/hooks/a", ".git/modules/m/config", "tools/git/a"]
    guarded += [".vscode", ".claude/settings.json", "sub/.envrc", "a.code-workspace"]
    assert [name for name in free + guarded if may_write(rules, f"{root}/{name}")] == free
    assert not may_write(rules, f"{root}-not/a")
    assert not re.search("mDNS|remote ip", _seatbelt.profile(walls, "/t", [], []))


def test_ps_gives_the_tree_where_there_is_no_proc():
    code = "held = b'x' * (100 << 20); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        (found,) = (process for process in _tree.listed_by_ps() if process.pid == child.pid)
        child.communicate(b"\n")
    assert (found.parent, found.resident >> 20 in range(100, 150)) == (os.getpid(), True)
