"""A file keeps its owner and extended attributes through an edit, and gets them back in an undo."""

import os
import struct
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import pytest

import addenda
from addenda import Agent
from addenda.models import ScriptedModel
from addenda.sandbox._protocol import COPY_METADATA_CALL, METADATA_CALL
from tests.loop.trees import fill
from tests.support import DONE, results

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files to others")

ORIGIN = b"https://example.org/report?token=not-for-the-journal"
ENTRIES = [(1, 6, -1), (2, 4, 4321), (4, 4, -1), (16, 4, -1), (32, 0, -1)]  # user 4321 may read
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in ENTRIES)
CELLS = [
    "shell('rm -r data plain')",
    "shell('mv data moved')",
    "edit('data/a.txt', 'old', 'new')",
    "shell('sed -i s/old/new/ data/a.txt')",
    "shell('echo more >> data/a.txt')",
    "shell('cp data/a.txt copy; rm data/a.txt; mv copy data/a.txt')",
    "shell('chgrp -hR 4000 data plain')",
    "edit('plain', 'old', 'new'); shell('chgrp 4000 plain')",
]


def metadata(root):
    def of(path):
        names, status = os.listxattr(path, follow_symlinks=False), path.lstat()
        attributes = {name: os.getxattr(path, name).hex() for name in names}
        return [status.st_uid, status.st_gid, status.st_mode, attributes]

    return {str(path.relative_to(root)): of(path) for path in root.rglob("*")}


def furnish(root, user):
    fill(root, {"data/a.txt": "old", "plain": "old"})
    (root / "data/link").symlink_to("a.txt")
    try:
        os.setxattr(root / "data", "user.tag", b"red")
        os.setxattr(root / "data/a.txt", "user.xdg.origin.url", ORIGIN)
        os.setxattr(root / "data/a.txt", "system.posix_acl_access", ACL)
    except OSError:
        pytest.skip("this file system has no extended attributes")
    for path in (root / "data", *(root / "data").iterdir()):
        os.lchown(path, user, 2345)
    os.chmod(root / "data", 0o2775)


@pytest.mark.parametrize("cell", CELLS)
def test_an_undo_and_a_redo_bring_them_back(scripted, workspace, cell):
    furnish(workspace, 1234)
    before = metadata(workspace)
    agent, model = scripted(cell, DONE, yolo=True)
    agent.run("go")
    assert "Error" not in results(model)[0]
    after = metadata(workspace)
    assert (agent.undo().remains, metadata(workspace)) == ((), before)
    agent.redo()
    assert metadata(workspace) == after
    agent.undo()
    assert metadata(workspace) == before


@pytest.mark.parametrize("cell", CELLS[2:5])
def test_an_edit_keeps_them(scripted, workspace, cell):
    furnish(workspace, 1234)
    before = metadata(workspace)
    scripted(cell, DONE, yolo=True)[0].run("go")
    assert (workspace / "data/a.txt").read_text() != "old"
    assert metadata(workspace) == before


def test_an_edit_does_not_take_the_folders_default_list_instead(scripted, workspace):
    furnish(workspace, 1234)
    fill(workspace, {"data/b.txt": "old"})
    os.setxattr(workspace / "data", "system.posix_acl_default", ACL)
    before = metadata(workspace)
    scripted("for n in 'ab': edit(f'data/{n}.txt', 'old', 'new')", DONE)[0].run("go")
    assert ((workspace / "data/b.txt").read_text(), metadata(workspace)) == ("new", before)


def test_a_private_file_that_is_moved_over_a_shared_one_stays_private(scripted, workspace):
    furnish(workspace, 1234)
    os.chmod(workspace / "plain", 0o600)
    private = metadata(workspace)["plain"]
    scripted("import os; os.rename('plain', 'data/a.txt')", DONE)[0].run("go")
    assert metadata(workspace)["data/a.txt"] == private


def test_a_group_goes_back_though_the_user_has_added_an_attribute(scripted, workspace):
    furnish(workspace, 1234)
    agent, _ = scripted("import os; os.chown('plain', -1, 4000)", DONE)
    agent.run("go")
    os.setxattr(workspace / "plain", "user.tag", b"mine")
    agent.undo()
    _, group, _, attributes = metadata(workspace)["plain"]
    assert (group, attributes) == (0, {"user.tag": b"mine".hex()})


def test_those_that_the_user_has_set_since_stay(scripted, workspace):
    furnish(workspace, 1234)
    agent, _ = scripted("edit('plain', 'old', 'new'); edit('data/a.txt', 'old', 'new')", DONE)
    agent.run("go")
    for name in ("plain", "data/a.txt"):
        os.setxattr(workspace / name, "user.tag", b"mine")
    wanted = metadata(workspace)
    agent.undo()
    assert ((workspace / "plain").read_text(), metadata(workspace)) == ("old", wanted)


def test_the_journal_neither_holds_them_nor_is_believed_about_them(workspace, tmp_path):
    furnish(workspace, 1234)
    options = {"workspace": workspace, "home": tmp_path / "own", "yolo": True, "session_id": "s"}
    script = [{"code": "shell('rm data/a.txt plain')"}, {"text": "Done."}]
    with Agent(ScriptedModel(script), **options) as agent:
        agent.run("go")
    (journal,) = (tmp_path / "own").rglob("journal.jsonl")
    text = journal.read_text()
    assert ORIGIN.hex() not in text
    planted = '"metadata": {"user": 7, "group": 7, "folder_bits": 0, "attributes": {}}, '
    honest = '"path": "plain", "before": {'
    assert honest in text
    journal.write_text(text.replace(honest, honest + planted))
    with Agent(ScriptedModel([]), **options) as agent:
        agent.undo()
    assert (workspace / "plain").stat().st_uid == 0


def test_a_cell_cannot_make_a_wardens_calls(scripted, workspace):
    furnish(workspace, 1234)
    before = metadata(workspace)
    calls = {METADATA_CALL: ["data/a.txt"], COPY_METADATA_CALL: ["data/a.txt", "plain"]}
    cell = f"""
import os, socket
from addenda.context._data._parcels import Parcel
from addenda.sandbox._protocol import CALLS_FD, ask_host
with socket.socket(fileno=os.dup(CALLS_FD)) as host:
    for name, paths in {calls}.items():
        arguments = Parcel({{"args": [*map(os.path.abspath, paths)], "kwargs": {{}}}})
        print(ask_host(host, name, arguments, ""))
"""
    agent, model = scripted(cell, DONE)
    agent.run("go")
    assert (results(model)[0].count("there is no tool named"), metadata(workspace)) == (2, before)


AS_A_USER = """
import sys
from addenda import Agent
from addenda.models import ScriptedModel
model = ScriptedModel([{"code": sys.argv[1]}, {"text": "Done."}])
with Agent(model, workspace="work", yolo=True) as agent:
    assert agent.run("go").files, model.prompts[-1].messages[-1].text
    input("ran\\n")
    print(*agent.undo().remains)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "is_linked"),
    [(CELLS[0], False), (CELLS[2], False), (CELLS[3], False), (CELLS[2], True), (CELLS[4], True)],
)
def test_an_ordinary_users_sandbox_sees_no_other_group_and_yet_keeps_it(cell, is_linked):
    paths = [str(Path(addenda.__file__).parents[1]), sysconfig.get_path("purelib")]
    user = {"user": 1234, "group": 1234, "extra_groups": [2345], "text": True}
    with tempfile.TemporaryDirectory() as folder:
        furnish(work := Path(folder, "work"), 1234)
        for path in (folder, work):
            os.chown(path, 1234, 1234)
        if is_linked:
            os.link(work / "data/a.txt", Path(folder, "outside"))
        os.chmod(work / "data", 0o775 if is_linked else 0o2775)  # which gives new files its group
        before, python = metadata(work), "/usr/bin/python3"
        user |= {"cwd": folder, "env": {"HOME": folder, "PYTHONPATH": ":".join(paths)}}
        if subprocess.call(["/usr/bin/env", python, "-c", "import addenda.loop._agent"], **user):
            pytest.skip("that user can reach no Python that runs this checkout")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([python, "-c", AS_A_USER, cell], **user, **pipes) as host:
            assert host.stdout.readline() == "ran\n"
            after, (remains, _) = metadata(work), host.communicate("\n")
        is_removal = "rm -r" in cell
        assert after == ({} if is_removal else before)
        before["plain"][:2] = [1234, 1234] if is_removal else [0, 0]  # it was root's
        assert (metadata(work), "not its owner" in remains) == (before, is_removal)
