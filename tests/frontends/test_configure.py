import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from addenda.errors import ConfigError
from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import Settings
from addenda.models import ScriptedModel
from tests.support import DONE, addenda, in_process


@pytest.fixture
def configured(workspace, closing):
    return lambda **flags: closing(
        make_agent(Settings(**flags), workspace, model=ScriptedModel([DONE]))
    )


def access(agent):
    agent.run("go")
    return agent.session["access"]


def test_flags_beat_the_environment_which_beats_the_file(configured, home, monkeypatch):
    (home / "config.toml").write_text(
        "timeout = 1\nmemory-mb = 100\nallow_net = true\n", "utf-8-sig"
    )
    monkeypatch.setenv("ADDENDA_TIMEOUT", "2")
    monkeypatch.setenv("ADDENDA_ALLOW_NET", "false")
    found = access(configured(timeout=3))
    assert (found["cell_seconds"], found["network"], found["memory_mb"]) == (3, False, 100)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timeout =", "not valid TOML"),
        ("timeuot = 1", "'timeuot', which is no"),
        ("yolo = 'maybe'", "yolo: "),
    ],
)
def test_bad_settings_name_their_file(configured, home, text, message):
    (home / "config.toml").write_text(text)
    with pytest.raises(ConfigError, match=f"config.toml.*{message}"):
        configured()


def command(name):
    return f"def setup(agent): agent.add_command({name!r}, str.upper)"


def test_extensions_load_from_the_user_and_from_entry_points(
    configured, home, tmp_path, monkeypatch
):
    (home / "init.py").write_text(command("mine"))
    (tmp_path / "plug_in.py").write_text(command("theirs"))
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1")
    (tmp_path / "plug-1.dist-info/entry_points.txt").write_text(
        "[addenda.extensions]\np = plug_in\nq = gone"
    )
    monkeypatch.syspath_prepend(tmp_path)
    agent = configured()
    assert (agent.command("/mine a"), agent.command("/theirs b")) == ("A", "B")
    assert "the extension q was left out: ModuleNotFoundError" in agent.warnings[0]


def test_a_projects_files_count_only_as_they_were_trusted(configured, workspace):
    (workspace / ".addenda").mkdir()
    (workspace / ".addenda/init.py").write_text(command("project"))
    (workspace / ".addenda/config.toml").write_text("allow_net = true")

    def in_force():
        agent = configured()
        return "project" in agent.commands, access(agent)["network"], bool(agent.warnings)

    assert in_force() == (False, False, True)
    assert in_process("trust", "--cwd", workspace).returncode == 0
    assert in_force() == (True, True, False)
    (workspace / ".addenda/init.py").write_text(command("project") + "\n# edited")
    assert in_force() == (False, False, True)


@pytest.mark.slow
def test_a_terminal_is_asked_for_permission(tmp_path, workspace):
    (tmp_path / "s.json").write_text(json.dumps([{"code": "shell('touch made')"}, DONE]))
    ours, theirs = pty.openpty()
    run = [sys.executable, "-m", "addenda", "run", "go", "--model", f"script:{tmp_path}/s.json"]
    with subprocess.Popen(
        [*run, "--approve-commands"], cwd=workspace, stdin=theirs, stderr=theirs, stdout=theirs
    ) as process:
        seen = b""
        while b"[y] yes, once" not in seen:
            seen += os.read(ours, 4096)
        os.write(ours, b"y\n")
    os.close(ours)
    os.close(theirs)
    assert b'Allow shell("touch made")?' in seen
    assert (process.returncode, (workspace / "made").exists()) == (0, True)


@pytest.mark.slow
def test_the_manuals_reference_is_the_op_tables(workspace):
    manual = (Path(__file__).parents[2] / "docs/reference/tools.md").read_text()
    assert addenda("tools", "--cwd", workspace).stdout in manual


@pytest.mark.slow
def test_the_users_mcp_servers_become_functions_in_cells(home, workspace, closing):
    pytest.importorskip("mcp_server_time")
    clock = {"command": sys.executable, "args": ["-m", "mcp_server_time"]}
    servers = {"clock": clock, "broken": {"command": "/no/such/program"}}
    (home / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    model = ScriptedModel([{"code": "finish(clock_get_current_time('Asia/Tokyo'))"}])
    agent = closing(make_agent(Settings(yolo=True), workspace, model=model))
    assert "+09:00" in agent.run("go").answer
    assert "broken" in agent.warnings[0]
    listed = in_process("tools", "--cwd", workspace)
    assert ("clock_get_current_time(" in listed.stdout, "broken" in listed.stderr) == (True, True)


def test_an_extension_is_read_by_its_coding_line(home, workspace):
    source = "# coding: cp1251\ndef setup(agent): agent.add_command('hi', lambda _: 'привет')"
    (home / "init.py").write_text(source, "cp1251")
    with make_agent(Settings(), workspace, model=ScriptedModel([])) as agent:
        assert agent.command("/hi") == "привет"
