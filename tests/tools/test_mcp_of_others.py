"""MCP as other clients' files and other people's servers have it."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import DONE, addenda, eventually, results
from tests.tools.test_mcp import OLD, python

SERVER = str(Path(__file__).with_name("mcp_web_server.py"))


@pytest.fixture
def serve(closing):
    def start(kind):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            fd = listener.fileno()
            process = closing(
                subprocess.Popen([sys.executable, SERVER, kind, str(fd)], pass_fds=[fd])
            )
            started.append(process)
            return f"http://127.0.0.1:{listener.getsockname()[1]}"

    started = []
    yield start
    for process in started:
        process.kill()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "path"), [("sse", "sse"), ("http", "mcp")])
def test_instructions_content_and_a_list_that_changes(serve, scripted, kind, path):
    servers = {"web": {"type": kind, "url": f"{serve(kind)}/{path}"}}
    look = "r = web_stock(); r['pens'], r['_content'][0], r['_content'][1]['type']"
    agent, _ = scripted(look, "web_grow()", DONE, DONE, mcp_servers=servers, yolo=True, vision=True)
    turn = agent.run("go")
    assert "Ask for stock first." in agent.model.prompts[0].system.text
    assert results(agent.model)[0].startswith('(3, "Counted today.", "image")')
    assert len(turn.images) == 1
    agent.run("again")
    assert "web_later" in agent.session["tools"]


def test_a_file_of_another_clients(scripted, tmp_path, workspace):
    (workspace / "old.py").write_text(
        OLD.replace(
            '"tools": [tool]', '"tools": [tool, {"name": "either", "inputSchema": ANY}]'
        ).replace("for request", 'ANY = {"anyOf": [{"type": "object"}]}\nfor request')
    )
    entries = {
        "old": python("${workspaceFolder}/old.py", type="stdio"),
        "asks": {"url": "http://127.0.0.1:9/", "headers": {"Key": "${input:api-key}"}},
        "socket": {"type": "ws", "url": "ws://127.0.0.1:9/"},
    }
    (path := tmp_path / "mcp.json").write_text(json.dumps({"inputs": [], "servers": entries}))
    agent, _ = scripted("int(old_t0()) == int(old_either())", DONE, mcp_servers=path, yolo=True)
    agent.run("go")
    assert results(agent.model) == ["True"]
    assert ["input:api-key" in w for w in agent.warnings if "left out" in w] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize("is_registered", [False, True])
def test_a_login_is_kept_private_and_renewed(
    serve, scripted, home, tmp_path, monkeypatch, is_registered
):
    client = None
    if is_registered:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        monkeypatch.setenv("REGISTERED_REDIRECT", f"http://localhost:{port}/callback")
        client = {"clientId": "ours", "clientSecret": "very-secret", "callbackPort": port}
    servers = {"web": {"url": f"{serve('oauth')}/mcp", "oauth": client}}
    agent, _ = scripted(DONE, mcp_servers=servers)
    agent.run("go")
    assert any("run `addenda login web`" in warning for warning in agent.warnings)

    (home / "mcp.json").write_text(json.dumps(servers))
    (browser := tmp_path / "browser").write_text(
        f"#!{sys.executable}\nimport sys, httpx\n"
        "httpx.get(sys.argv[1], follow_redirects=True, trust_env=False)"
    )
    browser.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(browser))
    assert addenda("login", "web").stdout.endswith("web lets us in, and has 2 tools.\n")
    expired = time.time() + 3
    eventually(lambda: time.time() > expired)

    peek = f"import os; os.listdir({str(home / 'mcp-tokens')!r})"
    agent, _ = scripted("web_stock()['pens']", peek, DONE, mcp_servers=servers, yolo=True)
    agent.run("go")
    assert results(agent.model)[0].startswith("3")
    assert "Error" in results(agent.model)[1]
    holders = [p for p in home.rglob("*") if p.is_file() and b"granted-" in p.read_bytes()]
    assert {(p.parent.name, p.stat().st_mode & 0o077) for p in holders} == {("mcp-tokens", 0)}
