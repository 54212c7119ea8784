"""What a journal keeps of tool calls: enough to replay them, no bulk, and no key."""

import json
import subprocess
import sys

import pytest

from addenda import events, lab
from tests.support import DONE, in_process, results

COUNT = "sum(len(read(path)['text'].splitlines()) for path in find('*.txt', limit=9999)['paths'])"


def rows(count: int = 50_000):
    return [{"id": number, "name": f"customer {number}", "due": 1.5} for number in range(count)]


def replayed(agent):
    agent.close()
    return list(lab.replay(lab.load(agent.session_id)))


def everything_in(home):
    files = (path for path in home.rglob("*") if path.is_file())
    return b"".join(path.read_bytes() for path in files if not path.name.startswith("variables"))


@pytest.mark.slow
@pytest.mark.parametrize("files", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_cell_that_reads_10_mb_adds_under_100_kb(scripted, workspace, files):
    for number in range(files):
        (workspace / f"{number}.txt").write_text(f"{number:99}\n" * (100_000 // files))
    agent, model = scripted(DONE, COUNT, DONE)
    agent.run("hello")
    before = agent.journal_path.stat().st_size
    agent.run("count the lines")
    assert results(model) == ["100000"]
    assert agent.journal_path.stat().st_size - before < 100_000


@pytest.mark.slow
def test_a_result_of_50_000_rows_is_replayed_exactly(scripted, home):
    agent, _ = scripted("len(all := rows()), all[-1], all[28_900]", DONE, tools=[rows])
    agent.run("go")
    assert agent.journal_path.stat().st_size < 100_000
    (cell,) = replayed(agent)
    assert cell.same
    assert cell.replayed.startswith('(50000, {"id": 49999')
    fork = lab.load(agent.session_id).fork()
    assert in_process("sessions", "--remove", agent.session_id).returncode == 0
    assert [cell.same for cell in lab.replay(lab.load(fork))] == [True]
    assert in_process("sessions", "--remove", fork).returncode == 0
    assert not list((home / "blobs.1").iterdir())


def test_replay_says_when_a_result_has_left_the_store(scripted, home):
    agent, _ = scripted("len(rows(500))", DONE, tools=[rows])
    agent.run("go")
    for blob in (home / "blobs.1").iterdir():
        blob.unlink()
    (cell,) = replayed(agent)
    assert "this result of rows() is not in the blob store" in cell.replayed
    assert lab.verify(lab.load(agent.session_id)).ok


def test_a_key_that_the_model_never_saw_is_stored_nowhere(scripted, workspace, home, monkeypatch):
    def echo(text: str):
        return text * 300

    def refuse(text: str):
        raise ValueError(text)

    (workspace / ".env").write_text("DATABASE_PASSWORD=correct-horse-battery\n")
    cell = """
text = read(".env")["text"]
grep("PASSWORD", ".env"), shell("cat .env"), echo(text)
try: refuse(text)
except ValueError: print(len(text))"""
    agent, model = scripted(cell, DONE, tools=[echo, refuse], yolo=True)
    agent.run("go")
    assert results(model) == ["40"]
    agent.close()
    assert b"correct-horse" not in everything_in(home)


def test_listeners_get_all_of_a_result(scripted, workspace):
    (workspace / "a.txt").write_text("the whole text")
    agent, _ = scripted("read('a.txt') and None", DONE)
    heard = []
    agent.run("go", on_event=heard.append)
    (ended,) = (event for event in heard if isinstance(event, events.ToolEnded))
    assert "the whole text" in ended.result


class NoSuchRow(KeyError):
    pass


@pytest.mark.parametrize(
    ("error", "caught"),
    [
        (json.JSONDecodeError("no value", "", 0), "ValueError"),
        (NoSuchRow("id"), "LookupError"),
        (FileNotFoundError(2, "gone", "a.txt"), "OSError"),
        (PermissionError("the database refused"), "PermissionError"),
    ],
)
def test_a_tools_exception_is_replayed_as_the_cell_met_it(scripted, error, caught):
    def fail():
        raise error

    handled = f"try: fail()\nexcept {caught} as e: print(type(e).__name__, e, e.args)"
    agent, model = scripted(handled, "fail()", DONE, tools=[fail])
    agent.run("go")
    assert results(model)[0].startswith(type(error).__name__)
    assert [cell.same for cell in replayed(agent)] == [True, True]


@pytest.mark.slow
def test_reading_a_journal_imports_neither_an_agent_nor_a_sandbox(scripted):
    agent, _ = scripted("1", DONE)
    agent.run("go")
    code = f"""
import sys
from addenda import lab
assert lab.verify(lab.load({agent.session_id!r})).ok
print([name for name in sys.modules if name.startswith(("addenda.loop", "addenda.sandbox"))])"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
