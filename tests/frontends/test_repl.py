import pytest

from addenda import lab
from addenda.renderers import render_prompt
from tests.support import DONE, addenda
from tests.terminal import Terminal

pytestmark = pytest.mark.slow


def test_the_person_is_shown_what_a_model_is_sent(workspace):
    typed = (
        "def double(n):\n    return 2 * n\n\n"
        "double(21)\n"
        "ask('Which colour?')\nblue\n"
        "/say It is 42.\n"
        "Thanks\n"
    )
    ran = addenda("repl", "--cwd", workspace, "--task", "Double 21.", input=typed)
    assert ran.returncode == 0, ran.stderr
    history = lab.load("last")
    assert ran.stdout.startswith(render_prompt(history.prompt("t1/i1")))
    told = [m.text for m in history.prompt().messages if m.role != "assistant"]
    assert [text in ran.stdout for text in told] == [True] * 5
    assert [text.rpartition("\n")[2] for text in told[2:]] == ["42", "blue", "Thanks"]
    assert lab.verify(history).ok


def test_a_stored_step_has_its_prompt_its_variables_and_its_files(scripted, workspace, closing):
    agent, model = scripted(
        "n = 1; write('a.txt', 'first')",
        "n = 2; write('a.txt', 'second'); session['memory']['late'] = True",
        DONE,
    )
    agent.run("go")
    agent.close()
    journal = agent.journal_path.read_bytes()
    ran = addenda(
        "repl", "last", "t1/i2", input="m = n; print(n, open('a.txt').read(), session['memory'])\n"
    )
    shown, _, result = ran.stdout.rpartition("\n=== tool ===\n")
    assert shown == render_prompt(model.prompts[1])
    assert result == '<context t1/i2>\nsession["symbols"]["m"] = "int"\n</context>\n1 first {}\n'

    terminal = closing(Terminal("repl", "last"))
    terminal.wait_for(">>>")
    terminal.enter("for i in range(n):\rwrite('a.txt', 'mine')\r", "<context i4/>")
    terminal.enter("import time; open('mark', 'w').close(); time.sleep(100)", "sleep(100)")
    terminal.wait_until(lambda: terminal.type("\x03") or terminal.lines[-1] == ">>>")
    terminal.enter("i + 40", "\n41")
    terminal.type("\x04")
    assert terminal.exit_status() == 0
    assert (workspace / "a.txt").read_text() == "second"
    assert agent.journal_path.read_bytes() == journal


def test_a_session_can_be_undone_and_taken_up_again(workspace):
    typed = "kept = 1\n/say Done.\nagain\nwrite('a.txt', 'x'); gone = 2\n/say Done.\n/undo\n"
    assert "back to before t2" in addenda("repl", "--cwd", workspace, input=typed).stderr
    assert not (workspace / "a.txt").exists()
    goal = ("--goal", "Make a.txt.", "--check", "test -e a.txt")
    typed = "update_goal('complete')\nprint(kept, 'gone' in dir())\n"
    ran = addenda("repl", "--cwd", workspace, "--continue", *goal, input=typed)
    assert "the goal is not complete" in ran.stdout
    assert ran.stdout.endswith("\n1 False\n")
