import contextlib
import io
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pydantic
import pytest

from addenda import Agent
from addenda.errors import AddendaError, ConfigError
from addenda.frontends._cli import make_app
from addenda.lab._batch._run import attempt, run_batch
from addenda.lab._batch._tasks import ResultsFile, Task, TaskResult, read_tasks
from addenda.lab._pool import run_all
from addenda.models import ScriptedModel
from tests.servers import calls, failure, says
from tests.support import alive, eventually

USAGE = {"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 10}}
# Its answer is right only in a workspace where it has not run before.
ADD = """\
with open("n", "a") as file: file.write(" {n}")
total = sum(map(int, open("n").read().split()))
print(total)"""


class Adder:
    """A scripted server. It holds one task's second request until it is let go."""

    def __init__(self, server, folder):
        self.hold, self.held, self.go = None, threading.Event(), threading.Event()
        server.respond = self.respond
        (folder / "seed").mkdir()
        (folder / "seed/n").write_text("100")
        tasks = [{"prompt": f"add {n}", "seed": "seed", "expect": 100 + n} for n in (1, 2, 3)]
        tasks.append({"prompt": "add 4", "seed": "seed", "check": "cat n; grep -q 5 n"})
        (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
        self.command = ["batch", "tasks.jsonl", "--model", "chat:m", "--base-url", server.url]
        self.command += ["--prices", "1,10"]

    def respond(self, request):
        messages = request.body["messages"]
        n = int(messages[1]["content"].split()[-1])
        if len(messages) == 2:
            return calls(ADD.format(n=n), USAGE)
        if n == self.hold and not self.held.is_set():
            self.held.set()
            self.go.wait(60)
        return says(messages[-1]["content"].split()[-1], USAGE)

    def run(self, *more):
        """In this process, which has already imported all that it takes."""
        with contextlib.redirect_stdout(out := io.StringIO()):
            make_app()([*self.command, *more], standalone_mode=False)
        return out.getvalue()


@pytest.fixture
def adder(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield (made := Adder(server, tmp_path))
    made.go.set()


@pytest.fixture
def no_pool(monkeypatch):
    """Tasks run in this process, where the pool is not what is tested."""

    def in_turn(function, items, **_):
        yield from enumerate(map(function, items))

    monkeypatch.setattr("addenda.lab._batch._run.run_all", in_turn)


def spawn(closing, *arguments, **options):
    command = [sys.executable, "-m", *map(str, arguments)]
    nowhere = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    process = closing(subprocess.Popen(command, **nowhere | options))
    closing.__self__.callback(process.kill)
    return process


def comparable(report):
    own = ("seconds", "session", "workspace")
    return [{k: v for k, v in row.items() if k not in own} for row in report["results"]]


def assert_right(report):
    assert [row["answer"] for row in report["results"]] == ["101", "102", "103", "104"]
    assert [row["success"] for row in report["results"]] == [True, True, True, False]
    assert report["results"][3]["why"] == "the check failed (exit status 1)\n100 4"
    assert len({row["session"] for row in report["results"]}) == 4
    assert report["summary"]["success_rate"] == 0.75
    assert report["summary"]["usage"]["input"] == 8000
    assert report["summary"]["cost_per_success"] == pytest.approx(8 * 0.0011 / 3)


@pytest.mark.usefixtures("no_pool")  # once the real one has been killed
@pytest.mark.slow
def test_it_resumes_after_kill_9_from_a_clean_workspace(adder, server, closing, tmp_path, capsys):
    adder.hold, results = 3, tmp_path / "tasks.batch/results.jsonl"
    first = spawn(closing, "addenda", *adder.command, "--workers", 1)
    assert adder.held.wait(60)
    eventually(lambda: results.read_text().count("\n") == 2)
    children = Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().split()
    first.kill()
    assert children
    eventually(lambda: not any(map(alive, children)))
    with results.open("a") as file:
        file.write('{"format": 2, "vers')
    server.requests.clear()

    report = json.loads(adder.run("--json"))
    assert_right(report)
    assert len(server.requests) == 4
    assert report["results"][2]["workspace"].endswith("workspaces/3/2")
    assert (tmp_path / "seed/n").read_text() == "100"
    assert json.loads(results.with_name("summary.json").read_text())["passed"] == 3

    assert "3 passed, 1 failed; 75% success, $0.0029 a success" in adder.run()
    assert "0 to run, 4 already done" in capsys.readouterr().err
    assert len(server.requests) == 4


@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_gives_the_local_results(adder, server, closing, tmp_path):
    dask = pytest.importorskip("distributed", reason="needs the dask extra")
    quiet = {"dashboard_address": None, "silence_logs": logging.CRITICAL}
    address = closing(dask.LocalCluster(n_workers=0, host="127.0.0.1", **quiet)).scheduler_address
    flags = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
    flags += ("--no-nanny", "--nthreads", 1, "--local-directory", tmp_path)
    workers = {
        f"Bearer {key}": spawn(
            closing,
            *("distributed.cli.dask_worker", address, *flags),
            env=os.environ | {"ADDENDA_API_KEY": key},
        )
        for key in ("key-of-a", "key-of-b")
    }
    local = json.loads(adder.run("--json", "--out", "local", "--workers", "1"))
    with dask.Client(address) as client:
        client.wait_for_workers(2, timeout=60)
    server.requests.clear()

    def kill_its_worker():
        if adder.held.wait(60):
            key = next(r.headers["authorization"] for r in server.requests if b"add 3" in r.raw)
            workers[key].kill()

    adder.hold = 3
    threading.Thread(target=kill_its_worker, daemon=True).start()
    report = json.loads(adder.run("--json", "--scheduler", address))
    assert_right(report)
    assert comparable(report) == comparable(local)
    assert report["results"][2]["workspace"].endswith("workspaces/3/2")
    assert {r.headers["authorization"] for r in server.requests if b"add 3" in r.raw} == {*workers}
    assert "key-of" not in (tmp_path / "tasks.batch/results.jsonl").read_text()


def test_only_errors_and_edited_tasks_run_again(server, tmp_path, no_pool):
    def run(*tasks):
        url = server.url
        report = run_batch(
            tasks,
            lambda workspace: Agent("chat:m", base_url=url, workspace=workspace),
            tmp_path / "out",
            workers=1,
        )
        return [result.outcome for result in report.results]

    server.responses += [says("1"), failure(400, {"error": "no"}), says("1")]
    kept, broken = Task("../a", "x", expect=2), Task("b", "x")
    assert run(kept, broken, Task("c", "x", expect=2)) == ["failed", "error", "failed"]
    server.responses += [says("1"), says("1")]
    assert run(kept, broken, Task("c", "x", expect=1)) == ["failed", "unjudged", "passed"]
    assert len(server.requests) == 5
    assert sorted(os.listdir(tmp_path / "out/workspaces")) == ["___a", "b", "c"]


def try_one(folder, reply, isolation="kernel", **judge):
    def make(workspace):
        return Agent(ScriptedModel([reply]), workspace=workspace, isolation=isolation)

    return attempt(make, folder, Task("t", "go", **judge))


@pytest.mark.parametrize(
    ("reply", "expect", "success"),
    [
        ({"text": "Paris\n"}, "Paris", True),
        ({"text": "not Paris"}, "Paris", False),
        ({"text": "0.0"}, 0, True),
        ({"code": "finish({'a': [1, None]})"}, {"a": [1, None]}, True),
        ({"code": "finish(True)"}, 1, False),
    ],
)
def test_an_expected_answer(tmp_path, reply, expect, success):
    assert try_one(tmp_path, reply, expect=expect).success is success


@pytest.mark.parametrize("n", [42, 41])
def test_a_record_is_expected_as_its_fields(tmp_path, n):
    def make(workspace):
        model = ScriptedModel([{"code": f"finish({{'n': {n}}})"}])
        return Agent(model, workspace=workspace, output_type=pydantic.create_model("Count", n=int))

    assert attempt(make, tmp_path, Task("t", "go", expect={"n": 42})).success is (n == 42)


def test_a_check_is_confined_and_timed(tmp_path):
    outside, done = tmp_path / "outside", {"text": "done"}
    assert "Permission denied" in try_one(tmp_path, done, check=f"echo > {outside}").why
    assert "timeout" in try_one(tmp_path, done, check="sleep 60", check_timeout=0.1).why
    with pytest.raises(ConfigError, match="needs kernel isolation"):
        try_one(tmp_path, done, "language", check=f"echo > {outside}")
    assert not outside.exists()


def test_a_refused_key_ends_the_batch(server, tmp_path):
    server.responses.append(failure(401, {"error": "bad key"}))
    with pytest.raises(AddendaError, match="401"):
        attempt(
            lambda w: Agent("chat:m", base_url=server.url, workspace=w), tmp_path, Task("a", "x")
        )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_tasks_as_people_save_them(tmp_path, encoding):
    text = '\r\n{"prompt": "café", "check": null}\r\n \r\n{"id": 7, "prompt": "b", "seed": "s"}'
    (path := tmp_path / "t.jsonl").write_bytes(text.encode(encoding))
    assert read_tasks(path) == [Task("1", "café"), Task("7", "b", tmp_path / "s")]


def test_tasks_as_one_json_list(tmp_path):
    (path := tmp_path / "t.json").write_text(json.dumps([{"prompt": "a"}] * 2, indent=1))
    assert read_tasks(path) == [Task("1", "a"), Task("2", "a")]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("{", "line 2: not valid JSON"),
        ("[]", "line 2: a task is one object"),
        ('{"prompt": "a", "expect": NaN}', 'line 2: "expect" must be'),
        ('{"prompt": "a", "seed": "~\\u0000"}', 'line 2: "seed" holds a character'),
        ('{"prompt": " "}', 'line 2: "prompt" must be text'),
        ('{"prompt": "a", "expected": 1}', "line 2: 'expected' is none of"),
        ('{"prompt": "a", "check_timeout": "1"}', 'line 2: "check_timeout" must be'),
        ('{"prompt": "a", "id": 1}', "several tasks have the id '1'"),
        ('{"prompt": "a", "seed": "none"}', "is not a folder"),
        ('{"prompt": "a", "seed": "."}', "holds the results folder"),
    ],
)
def test_a_bad_task_is_refused_before_any_runs(tmp_path, line, said):
    (path := tmp_path / "t.jsonl").write_text('{"prompt": "a"}\n' + line)
    with pytest.raises(ConfigError, match=said):
        run_batch(read_tasks(path), Agent, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_results_are_never_mixed_or_overwritten(tmp_path):
    results, path = ResultsFile(tmp_path, {"model": "a"}), tmp_path / "results.jsonl"
    results.add(TaskResult(id="1", digest=""))
    with pytest.raises(AddendaError, match="busy"):
        ResultsFile(tmp_path, {"model": "a"})
    results.close()
    ours = path.read_text().replace('"a"', '"b"')
    for text, said in [
        (path.read_text(), "holds results for"),
        ('{"format": 3}\n', "has format 3"),
        ("somebody's own file", "line 1, is no result"),
        (ours.replace("\n", "\r") * 2, "line 1, is no result"),
        (ours.replace('"success": null', '"success": "no"').strip(), "line 1, is no result"),
    ]:
        path.write_text(text)
        with pytest.raises(ConfigError, match=said):
            ResultsFile(tmp_path, {"model": "b"})
        assert path.read_bytes() == text.encode()


def test_a_local_worker_that_dies_is_replaced(tmp_path, monkeypatch):
    def square(n):
        if n == 2 and not (mark := tmp_path / "died").exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return n * n

    assert sorted(run_all(square, range(4), workers=1)) == [(0, 0), (1, 1), (2, 4), (3, 9)]
    assert (tmp_path / "died").exists()
    monkeypatch.setattr("addenda.lab._pool._MAX_DEATHS", 1)
    with pytest.raises(AddendaError, match="a worker died"):
        list(run_all(os._exit, [1]))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ConfigError, match=r"pip install .*'addenda\[dask\]'"):
        list(run_all(abs, [1], scheduler="unused"))


@pytest.mark.parametrize("address", ["", "foo://127.0.0.1:1", "127.0.0.1", "127.0.0.1:99999"])
def test_a_malformed_address_is_refused(address):
    pytest.importorskip("distributed", reason="needs the dask extra")
    with pytest.raises(ConfigError, match="Dask scheduler"):
        list(run_all(abs, [1], scheduler=address))


@pytest.mark.slow
def test_results_are_not_reported_for_a_model_that_a_variable_has_changed(
    adder, no_pool, monkeypatch
):
    del adder.command[2:4]
    monkeypatch.setenv("ADDENDA_MODEL", "chat:m")
    adder.run()
    monkeypatch.setenv("ADDENDA_MODEL", "chat:other")
    with pytest.raises(AddendaError, match="holds results for"):
        adder.run()


@pytest.mark.slow
def test_a_task_runs_again_once_its_seed_has_changed(tmp_path):
    def make_agent(workspace):
        return Agent(ScriptedModel([{"code": "finish(open('n').read())"}]), workspace=workspace)

    def result():
        tasks = [Task("a", "Read it.", seed=tmp_path / "seed")]
        return run_batch(tasks, make_agent, tmp_path / "out", workers=1).results[0]

    (tmp_path / "seed").mkdir()
    (tmp_path / "seed/n").write_text("1")
    first = result()
    (tmp_path / "seed/n").touch()
    assert result().session == first.session
    (tmp_path / "seed/n").write_text("2")
    assert (first.answer, result().answer) == ("1", "2")
