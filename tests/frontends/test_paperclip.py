"""The real adapter's `execute` launches the real command. The model and the task API are mocks."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from addenda.frontends._paperclip import _task_api
from addenda.frontends._paperclip._flags import allow_only, model_spec, parse
from addenda.frontends._paperclip._stream import EventStream, disguise_json
from addenda.loop import Decision
from tests.servers import Response, calls, chunk, failure, says
from tests.support import DONE, addenda, eventually, results

KEY = "pcp-0123456789abcdef"


@pytest.fixture(autouse=True)
def no_paperclip(monkeypatch):
    for name in [name for name in os.environ if name.startswith("PAPERCLIP_")]:
        monkeypatch.delenv(name)


class Adapter:
    def __init__(self, driver, workspace, server):
        self.driver = driver
        self.extra = ["--base-url", server.url, "--prices", "2,10,0.5,2.5"]
        self.config = {
            "command": str(Path(sys.executable).with_name("addenda")),
            "cwd": str(workspace),
            "model": "gateway/big/model",
            "promptTemplate": "Count the stock.",
        }

    def start(self, session=None, extra=(), **config):
        config = self.config | {"extraArgs": [*self.extra, *extra]} | config
        request = {"config": config, "sessionParams": session}
        print(json.dumps(request), file=self.driver.stdin, flush=True)
        return json.loads(self.driver.stdout.readline())["pid"]

    def result(self):
        self.launches = 1
        while "pid" in (said := json.loads(self.driver.stdout.readline())):
            self.launches += 1
        return said | {"events": [json.loads(line) for line in said["stdout"].splitlines()]}

    def execute(self, *arguments, **config):
        self.start(*arguments, **config)
        return self.result()


@pytest.fixture
def adapter(node_modules, workspace, server):
    command = ["node", node_modules.with_name("paperclip.js")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, encoding="utf-8") as driver:
        yield Adapter(driver, workspace, server)


class TaskServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), TaskHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages, self.requests, self.headers = {}, [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class TaskHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append((self.command, self.path, json.loads(raw or "null")))
        self.server.headers.append(self.headers)
        status, page = self.server.pages.get(self.path, (200, {}))
        self.send_response(status)
        self.send_header("location", "/api/moved")
        self.end_headers()
        self.wfile.write(page if isinstance(page, bytes) else json.dumps(page).encode())

    do_POST = do_PATCH = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def tasks(closing):
    return closing(TaskServer())


def used(prompt, output, cached=0):
    details = {"prompt_tokens_details": {"cached_tokens": cached}}
    return {
        "choices": [],
        "usage": {"prompt_tokens": prompt, "completion_tokens": output} | details,
    }


def thinking(thought, response):
    return Response([chunk(reasoning_content=thought), *response.parts])


def totals(result):
    usage = result["usage"]
    counts = usage["inputTokens"], usage["outputTokens"], usage["cachedInputTokens"]
    return (*counts, round(result["costUsd"] * 1e6))


def test_a_run_and_a_resume_each_report_their_own_sums(adapter, server, workspace, home, tasks):
    (workspace / "AGENTS.md").write_text("Count in dozens.")
    tasks.pages["/api/issues/SHOP-7"] = 200, {"title": "Count", "config": {"key": KEY}}
    server.responses = [
        thinking("Fetch it.", calls("stock = 41\npaperclip_task('SHOP-7')", used(2000, 100))),
        calls("import os\nprint(ask('Is it so?'), dict(os.environ))", used(3000, 50, 2000)),
        says("It is.", used(500, 10)),
        calls("paperclip_update('Counted.', 'done', 'SHOP-7')"),  # a reply with no figures
        says("41 cafés.", used(4000, 20, 3000)),
    ]
    first = adapter.execute(
        promptTemplate="--count the stock of {{agent.name}}",
        env={"PAPERCLIP_API_URL": tasks.url, "PAPERCLIP_API_KEY": KEY},
        thinking="high",
        **dict.fromkeys(["smol", "slow", "plan", "profile", "skills"], "x"),
        **dict.fromkeys(["noLsp", "noPty", "noSkills", "allowHome", "advisor"], True),
        configFiles=["a.yml", "b.yml"],
        maxTimeSec=600,
    )
    assert (first["exitCode"], first["errorMessage"], first["summary"]) == (0, None, "41 cafés.")
    assert (first["provider"], first["model"]) == ("chat", "big/model")
    assert totals(first) == (4500, 180, 5000, 4500 * 2 + 180 * 10 + 5000 // 2)
    assert first["events"][0] == {"type": "session", "id": first["sessionId"]}
    assert [first["stdout"].count(text) for text in ("Fetch it.", "41 caf")] == [1, 1]
    [warning] = [line for line in first["stderr"].splitlines() if "ignored" in line]
    assert warning.count("--") == 10
    sent = server.requests[0]
    assert (sent.body["model"], sent.body["reasoning_effort"]) == ("big/model", "high")
    assert b"--count the stock of Ada" in sent.raw
    assert b"Count in dozens." in sent.raw

    done = {"status": "done", "comment": "Counted."}
    assert tasks.requests[-1] == ("PATCH", "/api/issues/SHOP-7", done)
    signed = {(h["authorization"], h["x-paperclip-run-id"]) for h in tasks.headers}
    assert signed == {(f"Bearer {KEY}", "run-1")}
    stored = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    assert KEY not in repr([first, server.requests, stored])

    flood = "\N{GRINNING FACE}" * 200_000  # twice that is more than the adapter keeps
    server.responses = [
        thinking(flood, calls("stock += 1", used(5000, 30, 4000))),
        thinking(flood, calls("finish(f'{stock} now')", used(6000, 40, 5000))),
    ]
    second = adapter.execute(first["sessionParams"])
    assert len(second["stdout"]) > 4 << 20
    assert (second["sessionId"], second["summary"]) == (first["sessionId"], "42 now")
    assert (second["model"], second["clearSession"]) == ("big/model", False)
    assert totals(second) == (2000, 70, 9000, 2000 * 2 + 70 * 10 + 9000 // 2)


def test_only_a_stale_session_is_dropped(adapter, server, workspace, tmp_path, home):
    (workspace / "AGENTS.md").write_text("Count in dozens.")
    (home / "init.py").write_text("def setup(agent): print('missing', 'session', 'file')")
    folder = {"sessionDir": str(tmp_path / "kept")}
    server.responses = [
        thinking("Secretly.", says("Trying.\n```python\nopen('a', 'w')\n```", used(2000, 10))),
        says("Afresh.", used(2100, 10)),
    ]
    fresh = adapter.execute(
        {"sessionId": "gone", "cwd": str(workspace)},
        ["--actions", "fenced"],
        **dict.fromkeys(["noTools", "noRules", "noExtensions", "hideThinking"], True),
        **folder,
    )
    assert (fresh["exitCode"], fresh["clearSession"], adapter.launches) == (0, True, 2)
    assert (fresh["summary"], totals(fresh)) == ("Afresh.", (4100, 20, 0, 8400))
    assert fresh["stderr"].count("addenda: unknown session: gone\n") == 1
    assert (tmp_path / "kept" / "sessions" / fresh["sessionId"]).is_dir()
    assert '"text": "Trying."' in fresh["stdout"]
    assert "Secretly" not in fresh["stdout"]
    assert "file" not in fresh["stderr"]
    assert not any(text in server.requests[0].raw for text in (b"dozens", b"def shell"))
    assert not (workspace / "a").exists()

    server.responses = [
        thinking("Hm.", says("```python\nprint('missing key in session')\n```", used(3000, 5))),
        failure(400, {"error": {"message": "conversation not found"}}),
    ]
    failed = adapter.execute(fresh["sessionParams"], **folder)
    assert (failed["exitCode"], failed["clearSession"], adapter.launches) == (1, False, 1)
    assert failed["errorMessage"].endswith("conversation not found")
    assert (failed["sessionId"], totals(failed)) == (fresh["sessionId"], (3000, 5, 0, 6050))
    assert failed["summary"] == "(no answer)"
    [cell] = [event for event in failed["events"] if event["type"] == "tool_execution_end"]
    assert cell["result"]["content"][0]["text"].strip() == "missing key in session"
    assert "missing session file" in failed["stderr"].replace("\u2060", "")

    mistyped = adapter.execute(fresh["sessionParams"], ["--no-session"], **folder)
    assert (mistyped["exitCode"], mistyped["sessionId"]) == (2, fresh["sessionId"])
    assert "--no-session" in mistyped["errorMessage"]
    assert adapter.launches == 1


def test_sigterm_and_a_limit_fail_the_run_and_keep_the_session(adapter, server, workspace):
    server.responses = [
        calls("kept = 'yes'", used(2000, 10)),
        calls("import time\nopen('started', 'w').close()\ntime.sleep(100)", used(3000, 10)),
    ]
    group = adapter.start()
    eventually((workspace / "started").exists, 90)
    os.killpg(group, signal.SIGTERM)  # as the adapter does at its timeout
    stopped = adapter.result()
    assert (stopped["exitCode"], stopped["errorMessage"]) == (143, "stopped by SIGTERM")
    assert totals(stopped) == (5000, 20, 0, 10200)
    assert "Traceback" not in stopped["stderr"]

    server.responses = [calls("kept * 2", used(4000, 10))]
    limited = adapter.execute(stopped["sessionParams"], ["--max-steps", "1"])
    assert (limited["exitCode"], limited["errorMessage"]) == (1, "no answer within 1 steps")
    assert limited["sessionId"] == stopped["sessionId"]
    assert "yesyes" in limited["stdout"]


@pytest.mark.slow
def test_a_session_folder_does_not_open_the_settings_to_cells(home, tmp_path):
    run = addenda("--print", "--session-dir", tmp_path, "--model", "script:x", "hi", cwd=home)
    assert run.returncode == 2
    assert "may not write addenda's own settings" in json.loads(run.stdout.splitlines()[0])["error"]


@pytest.mark.parametrize("prompt", ["-", "--", "- a list", "--fix", "--model=x fails\nWhy?", "-hi"])
def test_a_prompt_may_start_with_a_dash(prompt):
    launch = parse(["--mode", "json", "--print", "--yolo", prompt])
    assert (launch.prompt, launch.settings.yolo) == (prompt, True)


def test_flags_are_translated():
    launch = parse(["--print", "go", "--thinking", "off", "--tools", "Read, bash", "--yolo"])
    assert (launch.prompt, launch.settings.effort, launch.tools) == ("go", None, {"read", "shell"})
    assert parse(["--thinking", "low", "--effort", "max", "go"]).settings.effort == "max"
    names = ["openrouter/a/b", "google/g", "ollama/q:7b", "omniroute/auto/x:y", "script:a/b.json"]
    specs = ["openrouter:a/b", "gemini:g", "ollama:q:7b", "chat:auto/x:y", "script:a/b.json"]
    assert list(map(model_spec, names)) == specs


def test_disguised_json_keeps_its_value():
    text = "UNKNOWN \\unknown\not found, could not find, \x0expired, no such missing session"
    line = disguise_json(json.dumps(text).encode())
    assert json.loads(line) == text
    assert not any(word in line.lower() for word in (b"unknown", b"found", b"expired", b"such"))


def test_after_a_handoff_the_successor_is_the_session(scripted):
    actions = iter(["continue", "hand off"])
    agent, _ = scripted(
        "1", DONE, DONE, session_id="s", policy=lambda _: Decision(next(actions, "continue"), "why")
    )
    stream = EventStream(out := io.BytesIO(), None)
    stream.start(agent.session_id, "go")
    stream.end(agent.run("go", on_event=stream).answer)
    ids = [e["id"] for e in map(json.loads, out.getvalue().splitlines()) if e["type"] == "session"]
    assert ids[0] == "s" != agent.session_id == ids[-1]


def test_a_list_of_tools_switches_the_others_off(scripted):
    agent, model = scripted("ls()", "find()", DONE, extensions=[allow_only(frozenset({"ls"}))])
    agent.run("go")
    listed, found = results(model)
    assert "entries" in listed
    assert "the user has switched find off" in found
    assert (
        "switched off: adopt, ask, edit, find, grep, read, shell, spawn, start, write."
        in model.prompts[0].system.text
    )


def test_the_task_api(scripted, tasks, monkeypatch):
    variables = {"API_URL": f"{tasks.url}/api/", "API_KEY": f"{KEY}\n", "TASK_ID": "t-1"}
    for name, value in (variables | {"WAKE_REASON": "issue_assigned"}).items():
        monkeypatch.setenv(f"PAPERCLIP_{name}", value)
    tasks.pages = {
        "/api/issues/t-1": (200, {"title": "Count"}),
        "/api/issues/t-1/comments": (200, [{"body": "Soon, please."}]),
        "/api/issues/t-2/checkout": (409, {"error": f"not for {KEY}"}),
        "/api/old": (307, {}),
        "/api/page": (200, b"<html>"),
    }
    outcomes = {
        "paperclip_task()": "Soon, please.",
        "paperclip_update('Half done.')": "",
        "paperclip_update('Done.', 'finished')": "TypeError",
        "paperclip_api('POST', '/api/issues/t-2/checkout', {})": '"not for [redacted]',
        "paperclip_api('GET', '/api/old')": "with 307",
        "paperclip_api('GET', '/api/page')": "is not JSON",
        f"paperclip_api('GET', '{tasks.url}/api/issues')": "is not a path",
        "paperclip_api('POST', '/api/issues/../release', {})": "is not a path",
        "paperclip_api('PATCH', '/api/agents/me', {})": "needs the user's permission",
        "paperclip_api('DELETE', '/api/issues/t-1')": "needs the user's permission",
    }
    agent, model = scripted(*outcomes, DONE, extensions=[_task_api.setup])
    agent.run("go")
    for result, expected in zip(results(model), outcomes.values(), strict=True):
        assert expected in result
    assert tasks.requests == [
        ("GET", "/api/issues/t-1", None),
        ("GET", "/api/issues/t-1/comments", None),
        ("POST", "/api/issues/t-1/comments", {"body": "Half done."}),
        ("POST", "/api/issues/t-2/checkout", {}),
        ("GET", "/api/old", None),
        ("GET", "/api/page", None),
    ]
    assert "task_id=t-1 wake_reason=issue_assigned" in model.prompts[0].messages[0].text
    assert KEY not in agent.journal_path.read_text()


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({}, ""),
        ({"TASK_ID": "t-1"}, "cannot be fetched without"),
        ({"API_KEY": KEY, "API_URL": "paperclip"}, "PAPERCLIP_API_URL must look like"),
        ({"API_KEY": f"{KEY}\nmore"}, "cannot be sent in a header"),
    ],
)
def test_the_task_api_stays_off_without_its_variables(
    scripted, tasks, monkeypatch, variables, warning
):
    for name, value in ({"API_URL": tasks.url} | variables).items():
        monkeypatch.setenv(f"PAPERCLIP_{name}", value)
    agent, _ = scripted(extensions=[_task_api.setup])
    assert "paperclip_task" not in agent.tools
    assert [warning in text and KEY not in text for text in agent.warnings] == [True] * bool(
        warning
    )
