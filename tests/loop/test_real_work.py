"""What a model needs to be told when it works on a real project."""

import re
import socket

import pytest

from addenda import lab
from tests.support import DONE, results


def test_the_cut_part_of_a_file_can_be_had_as_the_result_says(scripted, workspace):
    (workspace / "long.txt").write_text("".join(f"line {n} of it\n" for n in range(1, 2001)))
    agent, model = scripted("read('long.txt')", "recall('t1/i1')[:21]", "doc('recall')", DONE)
    agent.run("go")
    shown, sliced, doc = results(model)
    last = int(re.search(r"line (\d+) of it\n\[\.\.\. ", shown)[1])
    assert shown.endswith(f'[read("long.txt", line={last + 1}) goes on from the cut]')
    assert (sliced, doc) == ("[long.txt, lines 1-20", "help(recall) describes it.")


def test_a_failed_command_is_shown_though_its_result_is_dropped(scripted):
    cell = "shell('echo fine')\nshell('echo broken; exit 3')\nkept = shell('exit 4')\n1"
    agent, model = scripted(cell, "shell('true')", DONE, yolo=True)
    agent.run("go")
    assert results(model)[0] == "broken\n[exit_code: 3]\n1"
    assert [str(step.place) for step in lab.steps(lab.load("last"), errors=True)] == ["t1/i1"]


def test_a_command_that_meets_a_wall_or_the_clock_is_told_the_way_out(scripted):
    with socket.create_server(("127.0.0.1", 0)) as own:
        connect = f"shell('echo > /dev/tcp/127.0.0.1/{own.getsockname()[1]}')"
        agent, model = scripted(connect, "shell('sleep 9', 0.1)", DONE, yolo=True)
        agent.run("go")
    if "loopback" not in agent.session["access"]:
        pytest.skip("without a loopback of its own, the connection is refused in other words")
    refused, late = results(model)
    assert "--allow-host" in refused
    assert "timeout=" in late


def test_an_edit_that_fails_on_indentation_shows_the_line_that_differs(scripted, workspace):
    (workspace / "a.py").write_text("def f():\n    return 1\n")
    agent, model = scripted("edit('a.py', 'def f():\\n  return 1', '')", DONE)
    agent.run("go")
    assert results(model)[0].endswith('the nearest is line 2: "    return 1"')


def test_a_change_of_line_ends_alone_is_named(scripted, workspace):
    (workspace / "a.txt").write_text("a\n")
    scripted("open('a.txt', 'wb').write(b'a\\r\\n')", DONE)[0].run("go")
    assert lab.load("last").file_diff() == "changed a.txt (only its line ends or its encoding)"


def test_a_survey_is_shown_column_by_column(box):
    frame = "pd.DataFrame({f'Question {n}: ' + 'why ' * 20: [n, 1, 2, 3] for n in range(5)})"
    heading, first, *others = box.run(f"import pandas as pd; {frame}").shown.splitlines()
    assert heading.startswith("DataFrame, 4 rows x 5 columns")
    assert (first, len(others)) == (f"'Question 0: {'why ' * 20}': [0, 1, 2]", 4)


def test_replay_does_not_expect_the_news_that_a_variable_was_not_saved(scripted):
    agent, model = scripted("numbers = (n for n in range(3))", "1", DONE)
    agent.run("go")
    assert "not saved" in "".join(results(model))
    assert [cell.same for cell in lab.replay(lab.load("last"))] == [True, True]
