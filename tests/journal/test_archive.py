"""Exporting a session as one file, and importing a file that may be a stranger's."""

import json
import stat
import zipfile

import pytest

from addenda import Defer, lab
from addenda.errors import ConfigError, JournalError
from addenda.loop import Decision
from tests.pictures import showing
from tests.support import DONE, body, in_process, results


@pytest.fixture
def exported(scripted, tmp_path):
    """A session with a variable, an image and a call that waits, from another machine."""
    cells = f"rows = [1, 2]\n{showing(9)}", "shell('echo hi')"
    options = {"home": tmp_path / "there", "approve": lambda _: Defer(), "vision": True}
    agent, _ = scripted(*cells, session_id="s", **options)
    agent.run("go")
    agent.close()
    lab.load(agent.journal_path).export(path := tmp_path / "s.addenda")
    return path


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def test_it_goes_on_here_with_the_same_prompt(exported, scripted, tmp_path):
    assert stat.S_IMODE(exported.stat().st_mode) == 0o600
    assert in_process("import", exported).stdout == "s\n"
    before = lab.load("s", home=tmp_path / "there").prompt()
    agent, model = scripted("rows", DONE, session_id="s", vision=True)
    assert agent.pending == ()
    agent.run("more")
    prompt = model.prompts[0]
    assert (prompt.system, prompt.messages[: len(before.messages)]) == (
        before.system,
        before.messages,
    )
    assert prompt.messages[2].images[0].data == before.messages[2].images[0].data
    assert "the session was imported" in body(prompt.messages[-2])
    assert results(model)[-1] == "[1, 2]"

    assert "already exists" in in_process("import", exported).stderr
    assert in_process("import", exported, "--session-id", "t").stdout == "t\n"
    assert scripted(session_id="t")[0].get("rows") == [1, 2]


def test_an_import_mends_the_blobs_that_are_damaged_here(exported, scripted, home):
    lab.import_session(exported)
    for blob in (home / "blobs.1").iterdir():
        blob.write_bytes(b"damaged")
    lab.import_session(exported, session_id="t")
    assert scripted(session_id="t")[0].get("rows") == [1, 2]


@pytest.mark.slow
def test_its_variables_are_never_loaded_outside_the_walls(exported, scripted):
    lab.import_session(exported)
    with scripted("more = 1", DONE, session_id="s")[0] as walled:
        walled.run("save them again")
    for session_id in (lab.load("s").fork(), "s"):
        agent, model = scripted(DONE, session_id=session_id, isolation="none")
        agent.run("go")
        assert agent.session["symbols"] == {}
        assert "restored only under kernel isolation" in body(model.prompts[0].messages[-1])


def test_a_chain_of_handoffs_travels_whole(scripted, tmp_path):
    decisions = iter([Decision("continue", "")] * 2 + [Decision("hand off", "asked")])
    agent, _ = scripted(
        *("x = 1", "y = 2", {"text": "The gist."}, DONE),
        policy=lambda _: next(decisions, Decision("continue", "")),
        session_id="first",
    )
    agent.run("go")
    agent.close()
    assert agent.session_id != "first"
    assert in_process("export", "first", path := tmp_path / "out").returncode == 0
    assert lab.import_session(path, home=tmp_path / "new") == agent.session_id
    assert lab.load("first", home=tmp_path / "new").events == lab.load("first").events


def test_no_name_in_it_becomes_a_path(exported, home, tmp_path):
    names = ["../../../escaped", "s/../../../escaped", f"{tmp_path}/escaped", "blobs/../../escaped"]
    lab.import_session(rewritten(exported, lambda m: m.update(dict.fromkeys(names, b"x"))))
    assert not list(tmp_path.parent.rglob("escaped"))
    assert not list(home.glob("import-*"))


def manifest(**fields):
    text = json.dumps({"format": 1, "sessions": ["s"]} | fields)
    return lambda members: members.update({"addenda-session.json": text})


def appended(line):
    return lambda members: members.update({"s/journal.jsonl": members["s/journal.jsonl"] + line})


HANDED_OFF = b'{"type": "handed_off", "time": 1, "to": "mine", "reason": ""}\n'


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (manifest(format=2), "it has format 2"),
        (manifest(sessions=["../s"]), "cannot be a session id"),
        (manifest(sessions=["other"]), "journal of other is missing"),
        (lambda members: members.clear(), "not an exported session"),
        (appended(b"nonsense\n{}\n"), "damaged"),
        (appended(HANDED_OFF), "names the session 'mine'"),
        (lambda members: members.update({"blobs/big": bytes(9 << 20)}), "ADDENDA_STORE_MB"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused_and_leaves_nothing(exported, home, monkeypatch, change, why):
    monkeypatch.setenv("ADDENDA_STORE_MB", "8")
    with pytest.raises((JournalError, ConfigError), match=why):
        lab.import_session(rewritten(exported, change))
    assert not list(home.iterdir())


def test_other_files_are_neither_read_nor_overwritten(exported, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert "not a zip file" in in_process("import", notes).stderr
    assert "No such file" in in_process("import", tmp_path / "gone").stderr
    lab.import_session(exported)
    assert "is not an exported session" in in_process("export", "s", notes).stderr
    assert notes.read_text() == "mine"
    assert in_process("export", "s", exported).returncode == 0
