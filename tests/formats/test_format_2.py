"""What is stored in format 2, in the folder `2`. It is never to be regenerated."""

import shutil
import sys
from pathlib import Path

import pytest

from addenda import events, lab
from tests.support import DONE, results


@pytest.fixture(autouse=True)
def stored(home):
    shutil.copytree(Path(__file__).with_name("2"), home, dirs_exist_ok=True)


def test_a_session_is_verified_replayed_from_its_blob_and_resumed(scripted):
    history = lab.load("stored")
    assert lab.verify(history).ok
    assert {events.SideRequestSent, events.RequestFailed} <= set(map(type, history.events))
    assert [cell.replayed for cell in lab.replay(history) if cell.same] == [
        '(300, "pens: 3\\n", "Yes.")',
        "('ink',)",
    ]
    agent, model = scripted("session['turn']", DONE, session_id="stored")
    agent.run("go on")
    assert results(model)[-1] == "3"


def test_a_batch_runs_nothing_again(home):
    tasks = [lab.Task("sum", "Add 1 and 1.", expect="2")]
    (result,) = lab.run_batch(tasks, pytest.fail, home / "batch").results
    assert (result.outcome, result.answer) == ("passed", "2")


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="3.11 saved the variables")
def test_variables_that_were_saved_by_content_come_back(home, scripted):
    """That session's one cell is in its journal."""
    shutil.copytree(Path(__file__).with_name("2-variables"), home, dirs_exist_ok=True)
    check = "[len(large), alias is rows, double(4), count(), proxy.upper(), kind([]), file.closed]"
    query = "db.execute('select n from t').fetchall()"
    agent, model = scripted(check, query, DONE, session_id="variables")
    agent.run("go on")
    assert results(model)[-2:] == ['[100000, True, 8, 2, "A", "list", True]', "[(7,)]"]
