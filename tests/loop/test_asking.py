"""What the user is asked, and how long each answer holds. Every server is the test's own."""

import asyncio
import socket
import subprocess
import urllib.request

import pytest

from addenda import events
from addenda.errors import ConfigError, SandboxError
from addenda.frontends._config.agent import make_agent
from addenda.frontends._config.settings import Settings
from addenda.frontends._terminal.approval import read_answer
from addenda.models import ScriptedModel
from tests.loop.trees import snapshot
from tests.sandbox.registry import Registry
from tests.support import DONE, eventually, free_port, in_process, results

pytestmark = pytest.mark.usefixtures("looked_up")


class Attended:
    """An agent as the command line makes it, whose user gives one answer to all questions."""

    def __init__(self, workspace, cells, answer, **flags):
        self.asked, self.answer = [], answer
        self.model = ScriptedModel([*({"code": cell} for cell in cells), DONE])
        self.agent = make_agent(Settings(**flags), workspace, model=self.model, user=self.user)

    async def user(self, request):
        self.asked.append(request)
        return await self.answer() if callable(self.answer) else self.answer

    @property
    def results(self):
        return results(self.model)


@pytest.fixture
def attended(workspace, closing):
    def run(*cells, answer="allow_once", **flags):
        closing((made := Attended(workspace, cells, answer, **flags)).agent)
        made.agent.run("go")
        return made

    return run


@pytest.fixture
def get(closing, tmp_path, monkeypatch):
    """Code that fetches a page from a host that is not allowed."""
    registry = closing(Registry(tmp_path))
    for name in ("SSL_CERT_FILE", "CURL_CA_BUNDLE"):
        monkeypatch.setenv(name, str(registry.authority))
    return f"__import__('httpx').get('{registry.url}/tiny', timeout=60).status_code"


COMMANDS = "import os; shell('touch a'); start('touch b').wait(); os.system('touch c')"


def test_a_command_that_can_be_undone_runs_unasked(attended, workspace):
    done = attended(COMMANDS)
    assert (done.asked, len(list(workspace.iterdir()))) == ([], 3)
    assert "permission" not in done.model.prompts[0].system.instructions
    done.agent.undo()
    assert not list(workspace.iterdir())


@pytest.mark.parametrize(
    "flags",
    [
        {"allow_net": True},
        {"keep_workspace": False},
        {"isolation": "none"},
        {"approve_writes": True},
        {"approve_commands": True},
    ],
    ids=str,
)
def test_any_other_command_asks(attended, workspace, flags):
    done = attended("shell('touch a')", answer="reject_once", **flags)
    assert [request.action for request in done.asked] == ['shell("touch a")']
    assert not list(workspace.iterdir())


def test_the_library_still_asks(scripted):
    agent, model = scripted("shell('true')", DONE)
    agent.run("go")
    assert "nobody to ask" in results(model)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "questions", "in_the_next_session"),
    [("allow_once", 2, 1), ("allow_always", 1, 1), ("allow_in_project", 1, 0)],
)
def test_a_connection_waits_for_an_answer_that_holds_as_it_says(
    attended, get, answer, questions, in_the_next_session, any_kernel
):
    done = attended(f"{get}, {get}", get, "'hosts' in session['access']", answer=answer)
    assert done.results == ["(200, 200)", "200", str(answer != "allow_once")]
    assert len(done.asked) == questions
    assert "whatever cells did on the network" in done.agent.undo().remains
    assert len(attended(get).asked) == in_the_next_session


@pytest.mark.parametrize(("answer", "questions"), [("reject_once", 2), ("reject_always", 1)])
def test_a_host_that_is_refused(attended, get, looked_up, answer, questions):
    done = attended(get, get, answer=answer)
    assert all("the user declined access to index.test" in result for result in done.results)
    assert (len(done.asked), "index.test" in looked_up) == (questions, False)


def test_a_connection_for_one_cell_ends_with_it(attended, closing):
    port = closing(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    opening = (
        "import http.client as h, os\n"
        "c = h.HTTPConnection(os.environ['http_proxy'][7:], timeout=20)\n"
        f"c.set_tunnel('127.0.0.1', {port}); c.connect()"
    )
    assert attended(opening, "c.sock.recv(1)").results[1] == "b''"


@pytest.mark.slow
def test_no_clock_runs_while_the_user_thinks(attended, get):
    async def slowly():
        await asyncio.sleep(2.5)
        return "allow_once"

    command = (
        get.replace("__import__('httpx').get", "curl -sfo /dev/null ")
        .replace("(", "")
        .partition(",")[0]
    )
    assert attended(f"shell({command!r})['exit_code']", answer=slowly, timeout=2).results == ["0"]


@pytest.mark.slow
def test_a_jobs_connection_between_cells_waits_for_the_next(workspace, closing, get):
    command = f'while [ ! -e go ]; do sleep 0.05; done; touch on; python -c "print({get})"'
    done = Attended(workspace, [], "allow_once")
    agent = closing(done.agent)
    asyncio.run(agent.run_cell(f"job = start({command!r})"))
    (workspace / "go").touch()
    eventually((workspace / "on").exists)
    assert done.asked == []
    assert asyncio.run(agent.run_cell("job.wait()['stdout']")).value == "200\n"


def test_stopping_the_turn_withdraws_the_question(workspace, closing, get):
    async def stop_it():
        turn = asyncio.ensure_future(done.agent.arun("go"))
        while not done.asked:
            await asyncio.sleep(0.01)
        turn.cancel()
        await asyncio.wait([turn])
        return turn.cancelled(), len(asyncio.all_tasks())

    done = Attended(workspace, [get], asyncio.Event().wait)
    closing(done.agent)
    assert asyncio.run(stop_it()) == (True, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        "open('{}').read()",
        "read('{}')['text']",
        "shell('cat {}')['stdout']",
        "p = '{}'\nopen(p).read()",
    ],
)
def test_a_path_outside_is_asked_for_before_anything_fails(attended, tmp_path, cell):
    (file := tmp_path / "data.txt").write_text("text")
    computed = f"open({str(tmp_path)[1:]!r}.join(['/', '/data.txt'])).read()"
    done = attended("rows = [1]", cell.format(file), computed, f"rows, {computed}")
    assert done.results[1].startswith("text")
    assert "PermissionError" in done.results[2]  # that yes was for one cell
    assert done.results[-1].startswith('([1], "text")')
    assert [(r.action.partition(" (which restarts")[0], r.once) for r in done.asked] == [
        (f"reading {file}", "for this cell"),
        (f"reading {file}", "for the next cell"),
    ]


@pytest.mark.slow
def test_a_folder_to_write_can_be_kept_listed_and_forgotten(attended, tmp_path, workspace, home):
    (out := tmp_path / "out").mkdir()
    cell = f"lazy = (n for n in [1]); shell('echo a >> {out}/log')['exit_code']"
    done = attended("lazy = (n for n in [1])", cell, answer="allow_in_project")
    assert done.asked[0].action == f"writing in {out} with no undo (which loses the variables lazy)"
    assert attended(cell).asked == []
    assert (out / "log").read_text() == "a\na\n"
    assert not list(workspace.iterdir())
    assert in_process("allowed", "--cwd", workspace).stdout == f"  1  --allow-write {out}\n"
    assert "nothing" in in_process("allowed", "--cwd", out).stdout
    in_process("allowed", "--cwd", workspace, "--forget", "1")
    assert len(attended(cell, answer="reject_once").asked) == 1


@pytest.mark.slow
def test_a_kept_answer_does_not_carry_over_to_other_walls(attended, tmp_path):
    (out := tmp_path / "out").mkdir()
    write = f"open('{out}/a', 'w').close()"
    attended(write, "shell('true')", answer="allow_in_project", approve_commands=True)
    for cell, flags in ((write, {"read_only": True}), ("shell('true')", {"isolation": "none"})):
        assert len(attended(cell, answer="reject_once", **flags).asked) == 1
    assert attended(write, "shell('true')", approve_commands=True).asked == []


def test_a_job_does_not_keep_a_path_that_was_for_one_cell(attended, tmp_path):
    (out := tmp_path / "out").mkdir()
    done = attended(f"start('sleep 50; echo a > {out}/a')", "session['workspace']['jobs']['1']")
    assert '"status": "stopped"' in done.results[1]


def test_paths_that_are_only_mentioned_ask_nothing(attended):
    text = "write('a.py', 'open(\"/etc/shadow\")'); print('/etc/shadow'); a = '/home'"
    text += "; shell('echo see /etc/shadow')"
    assert attended(text).asked == []


def test_an_edit_is_asked_for_as_a_diff(attended, workspace):
    (workspace / "a.txt").write_text(old := "".join(f"line {n}\n" for n in range(60)))
    new = old.replace("line 30", "word 30")
    cell = f"read('a.txt'); write('a.txt', {new!r}); edit('a.txt', 'line 59', 'end')"
    first, second = attended(cell, approve_writes=True).asked
    assert [line for line in first.diff.split("\n")[2:] if line[0] in "+-"] == [
        "-line 30",
        "+word 30",
    ]
    assert second.diff.endswith("-line 59\n+end")


# Commands stream


@pytest.mark.parametrize("call", ["shell({!r})", "start({!r}).wait()"])
def test_a_hanging_command_streams_and_an_interrupt_keeps_what_came(scripted, workspace, call):
    (workspace / ".env").write_text("API_KEY=sk-0123456789abcdefghij\n")
    command = "echo collected; cat .env >&2; sleep 100"
    agent, model = scripted(call.format(command), DONE, yolo=True)

    async def until_it_hangs():
        heard = []
        async for event in (stream := agent.stream("go")):
            heard += [event] if isinstance(event, events.OutputStreamed) else []
            if len(heard) == 2:
                await stream.aclose()
        return heard

    heard = {event.stream: event for event in asyncio.run(until_it_hangs())}
    assert (heard["stdout"].text, heard["stdout"].command) == ("collected\n", command)
    agent.run("go on")
    assert "had printed this]\ncollected\nAPI_KEY=" in results(model)[0]
    assert "0123456789" not in heard["stderr"].text + results(model)[0]


# Publishing a port


SERVE = (
    "import http.server as h, socket, threading\n"
    "class Server(h.HTTPServer): address_family = socket.{family}\n"
    "for port in {ports}:\n"
    "    server = Server(({host!r}, port), h.SimpleHTTPRequestHandler)\n"
    "    threading.Thread(target=server.serve_forever, daemon=True).start()"
)


@pytest.mark.parametrize(("family", "host"), [("AF_INET", "0.0.0.0"), ("AF_INET6", "::1")])
def test_a_published_port_opens_and_no_other(make_box, workspace, family, host, any_kernel):
    (workspace / "page").write_text("hello")
    port, other = free_port(), free_port()
    box = make_box(publish=[port])
    if "Errno" in (
        box.run(SERVE.format(ports=[port, other], family=family, host=host)).error or ""
    ):
        pytest.skip("this kernel has no IPv6")
    assert urllib.request.urlopen(f"http://127.0.0.1:{port}/page").read() == b"hello"
    for address in (("127.0.0.1", other), ("127.0.0.2", port)):
        with socket.socket() as client, pytest.raises(ConnectionRefusedError):
            client.connect(address)
    assert box.session["access"]["published_ports"] == [port]
    box.close()
    make_box(publish=port)


def test_a_port_that_cannot_be_published_says_why(make_box, closing, monkeypatch):
    taken = closing(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    for port, why in ((taken, "already in use"), (0, "from 1 to 65535"), ("80", "a number")):
        with pytest.raises(ConfigError, match=why):
            make_box(publish=[port])
    with pytest.raises(SandboxError, match="language isolation"):
        make_box(publish=[free_port()], isolation="language")


# A repository that lies outside the workspace


def git(folder, *words):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@a.test", *words]
    return subprocess.check_output(command, cwd=folder, text=True, stderr=subprocess.STDOUT)


def test_a_commit_in_a_linked_worktree_works_and_is_undone(attended, workspace, tmp_path):
    git(tmp_path, "init", "-q", "main")
    git(main := tmp_path / "main", "commit", "--allow-empty", "-m", "first")
    git(main, "worktree", "add", "-b", "side", workspace)
    before = {path: path.read_bytes() for path in (main / ".git").rglob("*") if path.is_file()}
    hook = "import os; os.system('echo x > $(git rev-parse --git-common-dir)/hooks/pre-commit')"
    done = attended(
        "shell('echo a > a; git add a; git commit -qm second')['exit_code']",
        hook,
        answer="reject_once",
    )
    assert done.results[0] == "0"
    assert [request.key for request in done.asked] == [f"write {main}/.git/hooks/pre-commit"]
    assert git(main, "log", "--format=%s", "side") == "second\nfirst\n"
    assert done.agent.undo().remains == ()
    assert {p: p.read_bytes() for p in (main / ".git").rglob("*") if p.is_file()} == before
    done.agent.redo()
    git(main, "commit", "--allow-empty", "-m", "the user's")
    done.agent.undo()
    assert git(main, "log", "--format=%s", "--all") == "the user's\nfirst\n"
    assert "error" not in git(main, "fsck")


@pytest.mark.parametrize(
    "wreck",
    [
        "rm -rf $(git rev-parse --git-common-dir)",
        "git worktree remove --force .",
        "git branch -D other; rm .git",
    ],
)
def test_a_worktrees_repository_comes_back_though_the_way_to_it_is_gone(
    scripted, workspace, tmp_path, wreck
):
    git(tmp_path, "init", "-q", "main")
    git(main := tmp_path / "main", "commit", "--allow-empty", "-m", "first")
    git(main, "branch", "other")
    git(main, "worktree", "add", "-b", "side", workspace)
    before = snapshot(main), snapshot(workspace)
    with scripted(f"shell({wreck!r})", DONE, yolo=True, session_id="s")[0] as agent:
        agent.run("go")
    assert (snapshot(main), snapshot(workspace)) != before
    assert scripted(session_id="s")[0].undo().remains == ()
    assert (snapshot(main), snapshot(workspace)) == before


def test_a_commit_from_a_subfolder_asks_once_and_is_undone(closing, tmp_path):
    git(tmp_path, "init", "-q", "main")
    git(main := tmp_path / "main", "commit", "--allow-empty", "-m", "first")
    (web := main / "web").mkdir()
    before, cell = snapshot(main), "shell('echo a > a; git add a; git commit -qm b')['exit_code']"
    done = Attended(web, [cell], "allow_always")
    closing(done.agent).run("go")
    assert (done.results, [r.action for r in done.asked]) == (["0"], [f"writing in {main}/.git"])
    assert (done.agent.undo().remains, snapshot(main)) == ((), before)


def test_the_words_of_a_refusal_reach_the_model(attended, get):
    done = attended(get, answer=read_answer("no, use the copy in data/"))
    assert "no, use the copy in data/" in done.model.prompts[-1].messages[-1].text


def test_the_interfaces_can_be_listed_with_the_network_allowed(make_box):
    assert (
        "lo"
        in make_box(allow_net=True)
        .run("import socket; [n for _, n in socket.if_nameindex()]")
        .value
    )
