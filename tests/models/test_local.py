"""`local:`, with a stand-in for llama-server."""

import asyncio
import json
import os
import signal
import subprocess
import sys

import pytest

from addenda import events
from addenda.errors import ConfigError, ModelError
from addenda.models import create_model
from tests.models.helpers import parts_of, stored
from tests.support import alive, eventually

FAKE = """\
import http.server, json, os, sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
key = os.environ["LLAMA_API_KEY"]
with open(sys.argv[0] + ".json", "w") as file:
    json.dump(flags | {"pid": os.getpid(), "key": key}, file)
if "--fail" in flags:
    sys.exit("starting\\nerror loading model: bad magic\\nexiting")
print("loading tensors", flush=True)
loading = [1]

class Handler(http.server.BaseHTTPRequestHandler):
    def answer(self, status, body):
        self.send_response(status if self.headers["authorization"] == "Bearer " + key else 401)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())
    def do_GET(self):
        if loading and loading.pop():
            return self.answer(503, {"error": {"message": "Loading model"}})
        self.answer(200, {"default_generation_settings": {"n_ctx": 8192}})
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.answer(200, {"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}]})
    def log_message(self, *_):
        pass

http.server.HTTPServer((flags["--host"], int(flags["--port"])), Handler).serve_forever()
"""


@pytest.fixture
def started(tmp_path, monkeypatch):
    """How the stand-in was last started."""
    program = tmp_path / "llama server"
    program.write_text(f"#!{sys.executable} -S\n{FAKE}")
    program.chmod(0o700)
    (tmp_path / "tiny.gguf").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMA_SERVER", str(program))
    monkeypatch.delenv("ADDENDA_LLAMA_ARGS", raising=False)
    return lambda: json.loads(program.with_suffix(".json").read_text())


def test_it_starts_shows_progress_and_stops_on_close(started, make_agent, monkeypatch, tmp_path):
    monkeypatch.setattr("addenda.models._local._model._PROGRESS_SECONDS", 0)
    agent = make_agent("local:tiny.gguf")
    assert agent.run("go").answer == "hi"
    said = [event.text for event in stored(agent, events.Said)]
    assert said == ["starting llama-server with tiny.gguf", "loading tensors"]
    assert agent.session["routing"] == {"provider": "local", "model": "tiny.gguf"}
    assert agent.session["utilization"]["limit"] == 8192
    server = started()
    assert (server["--host"], server["--model"]) == ("127.0.0.1", str(tmp_path / "tiny.gguf"))
    assert server["key"] not in agent.journal_path.read_text()
    assert alive(server["pid"])
    agent.close()
    assert not alive(server["pid"])


def test_a_server_that_died_is_started_again(started, request):
    model = create_model("local:owner/name:Q4_K_M")
    request.addfinalizer(model.close)
    parts_of(model)
    assert started()["--hf-repo"] == "owner/name:Q4_K_M"
    os.kill(pid := started()["pid"], signal.SIGKILL)
    eventually(lambda: not alive(pid))
    assert parts_of(model)[-1].text == "hi"


@pytest.mark.slow
def test_no_server_outlives_a_killed_host(started):
    code = (
        "import asyncio; from addenda.models import create_model\n"
        "model = create_model('local:tiny.gguf')\n"
        "asyncio.run(model.describe()); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as host:
        host.stdout.readline()
        pid = started()["pid"]
        assert alive(pid)
        host.kill()
    eventually(lambda: not alive(pid))


def test_a_server_that_cannot_start_says_why(started, monkeypatch):
    monkeypatch.setenv("ADDENDA_LLAMA_ARGS", "--fail now")
    with pytest.raises(ModelError, match=r"tiny\.gguf: error loading model: bad magic$"):
        asyncio.run(create_model("local:tiny.gguf").describe())


@pytest.mark.parametrize(
    ("name", "variables", "message"),
    [
        ("models/absent.gguf", {}, "neither a GGUF file nor"),
        ("~no-such-user/tiny.gguf", {}, "neither a GGUF file nor"),
        ("tiny.gguf", {"LLAMA_SERVER": "no-such-program"}, "install llama.cpp"),
        ("tiny.gguf", {"ADDENDA_LLAMA_ARGS": "--alias 'open"}, "ADDENDA_LLAMA_ARGS"),
    ],
)
def test_mistakes_are_named(started, monkeypatch, name, variables, message):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=message):
        create_model(f"local:{name}")
