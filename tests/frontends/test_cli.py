import json
import re
import shlex
import signal
import subprocess
import sys

import pytest
import typer

from addenda import lab
from addenda.frontends._cli import make_app
from addenda.frontends._config.settings import SETTING_TYPES
from tests.support import addenda, eventually, in_process


@pytest.fixture
def script(tmp_path, workspace):
    def write(*replies):
        (tmp_path / "script.json").write_text(json.dumps(replies))
        return "--model", f"script:{tmp_path}/script.json", "--cwd", str(workspace)

    return write


@pytest.mark.slow
def test_run_then_show_diff_and_verify(script, home):
    cell = {"code": "session['memory']['n'] = 42\nprint('\\x1b[2J[bold]hi')"}
    ran = addenda("run", "go", *script(cell, {"text": "It is 42."}), "--session-id", "s1")
    assert (ran.returncode, ran.stdout) == (0, "It is 42.\n")
    assert "\\x1b[2J[bold]hi" in ran.stderr
    assert "\x1b" not in ran.stderr

    assert "It is 42." in in_process("show", "s1").stdout
    scope = {}
    exec(in_process("show", "s1", "t1/i2", "--dict").stdout, scope)
    assert scope["session"]["memory"] == {"n": 42}
    assert len(json.loads(in_process("show", "s1", "t1/i2", "--request").stdout)["messages"]) == 3
    assert 'session["memory"]["n"] = 42\n' in in_process("diff", "s1", "t1", "end").stdout
    assert "(absent) -> 42" in in_process("diff", "last", "t1", "end", "--values").stdout
    assert in_process("verify", "s1").returncode == 0

    journal = home / "sessions/s1/journal.jsonl"
    journal.write_text(journal.read_text().replace('\\"] = 42', '\\"] = 43'))
    failed = in_process("verify", "s1")
    assert (failed.returncode, 'session["memory"]' in failed.stdout) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "go", "--model", "script:/no/file"], 2, "cannot read the script"),
        (["run", "go", "--model", "chat:m", "--base-url", "nonsense"], 2, "base URL"),
        (["show", "nobody"], 1, "unknown session: nobody"),
    ],
)
def test_bad_input_gets_one_line(arguments, status, message):
    ran = addenda(*arguments)
    assert (ran.returncode, ran.stdout, len(ran.stderr.splitlines())) == (status, "", 1)
    assert message in ran.stderr


@pytest.mark.slow
def test_no_answer_is_a_failure(script):
    ran = addenda("run", "go", *script({"code": "1"}), "--max-steps", 1, "-q")
    assert (ran.returncode, ran.stderr) == (1, "addenda: no answer within 1 steps\n")


@pytest.mark.slow
def test_ctrl_c_ends_with_130_and_a_whole_journal(script, workspace):
    arguments = script({"code": "open('began', 'w')\nwhile True: pass"})
    command = [sys.executable, "-m", "addenda", "run", "go", *arguments]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        eventually((workspace / "began").exists)
        process.send_signal(signal.SIGINT)
        assert b"addenda/" not in process.stderr.read()
    assert process.returncode == 130
    assert "KeyboardInterrupt" in in_process("show", "last").stdout


@pytest.mark.slow
def test_the_demo_says_what_it_is_and_ends_with_the_next_step():
    lines = addenda("demo").stdout.splitlines()
    assert "scripted" in lines[0]
    assert any("a reused prefix" in line for line in lines)
    assert any("each was true" in line for line in lines)
    assert "addenda run" in lines[-1]


@pytest.mark.slow
def test_access_flags_reach_the_sandbox(script, tmp_path):
    (tmp_path / "data").mkdir()
    flags = "--read-only", "--allow-write", tmp_path / "data", "--allow-net", "--timeout", 9
    assert addenda("run", "go", *script({"text": "ok"}), *flags).returncode == 0
    access = lab.load("last").state()["access"]
    assert (access["write"][0], access["network"]) == (str(tmp_path / "data"), True)
    assert access["cell_seconds"] == 9


@pytest.mark.slow
def test_the_language_level_comes_with_a_warning(script):
    ran = addenda("run", "go", *script({"text": "ok"}), "--isolation", "language", "-q")
    assert ran.stderr.startswith("warning: no kernel isolation")


@pytest.mark.slow
def test_the_doctor_tries_the_walls():
    ran = addenda("doctor")
    assert ran.returncode == 0
    assert "isolation      kernel\nread outside   refused" in ran.stdout
    assert "pool           ok\nshell          ok\n" in ran.stdout


@pytest.mark.slow
def test_with_no_model_three_lines_say_how_to_get_one():
    ran = addenda("run", "go")
    assert (ran.returncode, len(ran.stderr.splitlines())) == (2, 3)
    assert "ANTHROPIC_API_KEY" in ran.stderr


def test_every_commands_help_has_an_example_that_it_would_take():
    root = typer.main.get_command(make_app())
    commands = {
        **root.commands,
        **{f"cache {n}": c for n, c in root.commands["cache"].commands.items()},
    }
    for words in ["", *commands]:
        shown = " ".join(in_process(*words.split(), "--help").stdout.split())
        example = shlex.split(shown.partition("Example: addenda ")[2])
        name = " ".join(example[: 2 if example[0] == "cache" else 1])
        assert name.startswith(words)
        commands[name].make_context(name, example[len(name.split()) :])


def flags_by_heading(*words):
    sections = re.findall(r"^(\w.*):\n((?: .*\n)+)", in_process(*words, "--help").stdout, re.M)
    return {name: re.findall(r"^  (?:-\w, )?(--[\w-]+)", rows, re.M) for name, rows in sections}


@pytest.mark.parametrize("command", ["run", "chat", "batch", "acp"])
def test_help_starts_with_the_commands_own_flags_and_ends_with_experiments(command):
    shown = flags_by_heading(command)
    shown.pop("Arguments", None)
    own, *settings = shown.values()
    assert own[-1] == "--help"
    assert settings[0][:2] == ["--model", "--base-url"]
    assert settings[-1] == shown["Experiments"] == ["--dialect", "--rebase", "--strategy"]
    assert sum(map(len, settings)) == len(SETTING_TYPES), "give each setting a heading"


@pytest.mark.slow
def test_tools_shows_only_the_flags_that_change_its_table_and_accepts_the_others(workspace):
    assert flags_by_heading("tools") == {
        "Options": ["--cwd", "--store", "--owner", "--help"],
        "Sandbox and permissions": ["--read-only", "--isolation", "--unconfined-shell"],
        "Tools and extensions": ["--extension", "--builtins"],
    }
    ran = addenda("tools", "--cwd", workspace, "--read-only", "--max-steps", 3, "--no-rebase")
    assert (ran.returncode, "`read(" in ran.stdout, "`write(" in ran.stdout) == (0, True, False)


def test_help_imports_no_command():
    code = "from addenda.frontends._cli import *; make_app(['--help']); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {name for name in loaded if name.startswith(("addenda.", "attr", "rich"))} == {
        "addenda._util",
        "addenda._util.wording",
        "addenda.errors",
        "addenda.frontends",
        "addenda.frontends._cli",
    }


@pytest.mark.slow
def test_an_empty_prompt_is_refused_before_its_goal_is_stored(script, home):
    ran = addenda("run", "", "--goal", "ship it", *script({"text": "ok"}))
    assert (ran.returncode, "the prompt is empty" in ran.stderr) == (2, True)
    assert list(home.rglob("*.jsonl")) == []
