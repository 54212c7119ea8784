import base64
import json
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from addenda import lab
from addenda.frontends._chat._markdown import settled_length
from addenda.frontends._chat._mentions import dropped_files, mention_of, named_files
from addenda.renderers._instructions import USERS_CELL
from tests.loop.trees import fill, snapshot
from tests.pictures import picture
from tests.servers import END, Response, calls, chunk, says
from tests.support import addenda
from tests.terminal import Terminal

pytestmark = pytest.mark.slow

USAGE = chunk() | {
    "choices": [],
    "usage": {
        "prompt_tokens": 2000,
        "completion_tokens": 100,
        "prompt_tokens_details": {"cached_tokens": 1500},
    },
}
TABLE = "\n\n| a | b |\n|---|---|\n| 1 | " + "w" * 60 + "Z |\n\nend."
HOSTILE = r"print('\x1b]0;owned\x07\x1b[2J\x9b31m\x1b]52;c;aGk=\x07')"


@pytest.fixture
def flags(server, workspace):
    model = ["--model", "chat:m", "--base-url", server.url, "--prices", "1,10,0.1"]
    server.pages["/v1/models"] = {"data": [{"id": "m", "context_length": 20000}]}
    return [*model, "--cwd", workspace]


def held(first, release, rest):
    yield chunk(content=first)
    release.wait(60)
    yield from (chunk(content=rest), chunk("stop"), USAGE, END)


def idle(terminal):
    terminal.wait_until(lambda: "Esc stops" not in terminal.text and terminal.lines[-1] == ">")


def last_sent(server):
    return json.dumps(server.requests[-1].body["messages"])


def test_a_turn_a_permission_a_ctrl_c_and_a_resume(server, flags, closing, workspace, home):
    release = threading.Event()
    server.responses += [
        calls('rows = [1, 2]\nsession["memory"]["n"] = 2\nprint("two rows")', USAGE),
        Response(held("# Found\n\nThere are **two** rows of list<int>", release, ", in all.")),
        calls('shell("echo made > by-shell")["exit_code"]', USAGE),
        says("It is made.", USAGE),
        calls("import time\nprint('tick' + 'ing')\ntime.sleep(100)", USAGE),
        says("Welcome back.", USAGE),
    ]
    chat = closing(Terminal(*flags, "--session-id", "talk", "--approve-commands"))
    chat.wait_for("Ctrl-D leaves")
    chat.enter("count the\\\rrows", "There are two rows of list<int>")  # before the reply is whole
    release.set()
    chat.wait_for("There are two rows of list<int>, in all.")
    idle(chat)
    assert "count the\\nrows" in last_sent(server)
    for line in (
        "  > rows = [1, 2]",
        "  │ two rows",
        '  Δ session["symbols"]["rows"] = "list of 2"',
    ):
        assert line in chat.lines
    assert chat.text.count("There are") == 1
    assert re.fullmatch(
        r"chat:m · context 2k/20k \(10%\) · cache 75% · \$0.0033", chat.lines[-2]
    ), chat.text

    chat.enter("make it", "[y] yes, once")
    assert 'Allow shell("echo made > by-shell")?' in chat.text
    assert not (workspace / "by-shell").exists()
    chat.enter("y", "It is made.")
    assert (workspace / "by-shell").read_text() == "made\n"

    idle(chat)
    chat.enter("wait", "│ ticking")  # live, while the cell runs
    chat.enter("and mind the time", "> and mind the time")
    chat.type("\x03")
    chat.wait_for("! stopped")
    chat.enter("/py sum(rows) + 39", "  42")
    chat.type("\x04")
    assert chat.exit_status() == 0
    hint = shlex.split(chat.raw.decode().rpartition("Go on with: addenda")[2].partition("\x1b")[0])

    again = closing(Terminal(*hint, rows=10, VISUAL="sed -i s/hi/hello/"))
    again.wait_for("It is made.")  # the last turns are shown again
    again.wait_for("cache 75%")
    again.type("\x1b[A")
    again.wait_until(lambda: again.lines[-1] == "> /py sum(rows) + 39")
    again.enter("", "  42")
    again.type("hi\x18\x05")  # through the editor
    again.wait_for("Welcome back.")
    assert server.requests[-1].body["messages"][-1]["content"].endswith("\nhello")
    idle(again)
    again.enter("/py print(*range(50), sep='\\n'); shell('true')", "[y] yes, once")
    assert "cache 75%" in again.lines[-2]  # on so short a screen too
    assert "Allow shell" in again.lines[-7]  # and none of the output parts it from its choices
    assert USERS_CELL in last_sent(server)
    assert "and mind the time" in last_sent(server)
    again.process.kill(signal.SIGTERM)
    assert again.exit_status() == 0
    assert lab.verify(lab.load("talk")).ok
    assert (home / "chat-history.1").stat().st_mode & 0o077 == 0


def test_commands_and_hostile_text_on_a_narrow_terminal_without_colour(
    server, flags, closing, home
):
    (home / "init.py").write_text(
        "def setup(agent):\n"
        "    agent.add_command('leave', lambda _: exit(3))\n"
        "    agent.add_command('shout', lambda words: words.upper() + '\\x1b]0;owned\\x07')\n"
    )
    server.responses += [
        calls(HOSTILE + "\nsession['memory']['a'] = 1"),
        says("\x1b]0;owned\x07 <http://x/%1B%5D0;owned%07> &#x202e; " + "word " * 20 + TABLE),
    ]
    chat = closing(Terminal(*flags, "--session-id", "first", columns=34, NO_COLOR="1"))
    chat.wait_for("leaves")
    chat.enter("go", "end.")
    assert "aGk=" in chat.text.partition("│")[0]  # the end of the cell's long line
    assert "Z" in chat.text
    chat.type("/sho")
    chat.wait_for("/shout")
    chat.type("\t")
    chat.wait_for("> /shout")
    chat.enter(" it", "  IT")
    chat.enter("/diff", 'session["memory"]["a"] = 1', times=2)
    chat.enter("/goal ship it", "active: ship it")
    chat.enter("/leave", "/leave failed")
    chat.enter("/nope", "no command /nope")
    chat.enter("/fork t9", "no step t9")
    chat.enter("/fork", "this is now")
    chat.enter("/session", '"memory": {"a": 1}')
    chat.type("/quit\r")
    assert chat.exit_status() == 0
    assert r"\x1b]0;owned" in chat.text
    assert not re.search(b"\x1b\\]|\x07|\x1b\\[2J|\xc2\x9b|\xe2\x80\xae", chat.raw)
    colours = [
        int(n) for codes in re.findall(rb"\x1b\[([\d;]+)m", chat.raw) for n in codes.split(b";")
    ]
    assert max(colours) < 30
    assert lab.load("last").path.parent.name != "first"


def test_through_pipes_each_line_is_a_message(server, flags):
    server.responses += [calls("6 * 7"), says("**42**"), says("a path")]
    lines = "\ufeffmultiply\r\n\r\n/py 1 + 1\r\n/nope\r\n/etc is what?\r\n/help\r\n"
    ran = addenda(*flags, input=lines)
    assert ran.stdout.startswith("**42**\n2\na path\n")
    for name in ("model", "usage", "goal", "note", "fold", "session", "diff", "fork", "py"):
        assert f"\n/{name} " in ran.stdout
    assert (ran.returncode, "\x1b" in ran.stdout + ran.stderr) == (1, False)
    assert "there is no command /nope" in ran.stderr
    assert server.requests[0].body["messages"][-1]["content"].endswith("\nmultiply")


def test_run_takes_piped_input(server, flags):
    server.responses += [says("ok")] * 3
    command = [sys.executable, "-m", "addenda", "run", *map(str, flags)]
    subprocess.run([*command, "explain"], input="é\r\nb".encode("utf-16"), check=True)
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "late"], **pipes) as late:
        assert late.stderr.readline() == b"addenda: reading stdin until it is closed\n"
        late.communicate(b"slow", timeout=60)
    alone = subprocess.run([*command, "alone"], stdin=subprocess.DEVNULL, timeout=60)
    assert (alone.returncode, late.returncode) == (0, 0)
    asked = {
        r.body["messages"][-1]["content"].partition("</context>\n")[2] for r in server.requests
    }
    assert asked == {"explain\n\né\nb", "late\n\nslow", "alone"}
    refused = subprocess.run(command, input=b"\x89PNG\0\0\x01", capture_output=True)
    assert (refused.returncode, refused.stderr) == (2, b"addenda: the piped input is not text\n")


@pytest.mark.parametrize(
    ("settled", "rest"),
    [
        ("", "one\n\n"),
        ("one\n\n", "two"),
        ("", "- item\n\n  more of it"),
        ("a\n\n", "````md\n```py\n\nx\n```\n\nstill inside"),
        ("```\n\ncode\n```\n\n", "after"),
    ],
)
def test_only_whole_blocks_of_markdown_are_printed(settled, rest):
    assert settled_length(settled + rest) == len(settled)


def test_a_refused_path_is_granted_then_and_there(server, flags, closing, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "rates.txt").write_text("seven")
    reading = f"open({str(outside)!r}).read()"
    server.responses += [calls("kept = 1"), calls(f"kept, {reading}"), says("Read.")]
    chat = closing(Terminal(*flags))
    chat.wait_for("Ctrl-D leaves")
    chat.enter("read it", "[y] yes, for this cell")
    assert "Allow reading" in chat.text
    chat.enter("a", "Read.")
    assert '(1, "seven")' in chat.text
    assert 'session[\\"access\\"][\\"read\\"]' in last_sent(server)


def test_images_are_attached_by_their_paths_or_by_a_flag(server, flags, workspace):
    for name, colour in (("a b.png", "red"), ("c.JPG", "blue")):
        (workspace / name).write_bytes(picture(colour=colour))
    (workspace / "cut.png").write_bytes(b"\x89PNG")
    lines = [f"what's in {workspace}/a\\ b.png?", "'a b.png' or (c.JPG), not gone.png", "cut.png"]
    server.responses = [says("ok")] * 4
    chat = addenda("chat", *flags, "--vision", input="\n".join(lines))
    assert (
        addenda("run", "look", *flags, "--vision", "--image", workspace / "c.JPG").returncode == 0
    )
    assert [request.raw.count(b";base64,") for request in server.requests] == [1, 3, 3, 1]
    assert "not attached" in chat.stderr


def test_a_wrecked_repository_is_shown_and_undone(server, flags, closing, workspace):
    fill(workspace, {"src/a.py": "x = 1\n", "README": "Read me.\n"})
    git = (
        "git init -q . && git add . && git -c user.name=n -c user.email=n@example.com commit -qm m"
    )
    subprocess.run(f"{git} && chmod +x src/a.py && ln -s README link", shell=True, cwd=workspace)
    before = snapshot(workspace)
    server.responses += [calls("shell('rm -r src link; echo gone > README')"), says("Tidied.")]
    chat = closing(Terminal(*flags, "--yolo"))
    chat.wait_for("Ctrl-D leaves")
    chat.enter("tidy up", "± files: changed README; removed link, src/a.py")
    idle(chat)
    chat.enter("/diff", "-x = 1", times=2)
    assert {"  -Read me.", "  +gone", "  removed link (a link to README)"} <= set(chat.lines)
    idle(chat)
    chat.enter("/undo", "back to before t1")
    chat.wait_until(lambda: chat.lines[-1] == "> tidy up")
    assert snapshot(workspace) == before


def test_a_days_habits(server, flags, closing, workspace, tmp_path):
    fill(workspace, {"src/parser.py": "one\ntwo\n", ".env": "A=1"})
    (dropped := tmp_path / "it's a note.txt").write_text("dropped words")
    command = "pytest " + " ".join(f"tests/test_{n}.py" for n in range(9))
    server.responses += [
        calls("edit('src/parser.py', 'two', 'three'); shell('echo collect''ing; sleep 100')"),
        says(f"Run this:\n\n```sh\n{command}\n```\n\n- or `{command} -x` now"),
    ]
    chat = closing(Terminal(*flags, "--session-id", "day"))
    chat.wait_for("Ctrl-D leaves")
    chat.type("mend @spar")
    chat.wait_for("src/parser.py")
    chat.type(f"\r\x1b[200~{dropped.as_uri()}\x1b[201~\r")
    chat.wait_for("│ collecting")
    chat.type("\x1b")
    chat.wait_for("! stopped")
    assert "one\\ntwo" in last_sent(server)
    assert "dropped words" in last_sent(server)
    assert {"  │ collecting", "  ± changed src/parser.py", "    -two", "    +three"} <= {
        *chat.lines
    }
    assert b"\x1b[32m+three" in chat.raw
    chat.enter("!echo {x} $((6 * 7))", "{x} 42")
    chat.enter("how?", "Run this:")
    idle(chat)
    assert "had printed this]\\ncollecting" in last_sent(server)
    plain = re.sub(r"\x1b\[[0-9;]*m", "", chat.raw.decode())
    assert f"{command}\r\n" in plain
    assert f"or {command} -x now" in plain
    assert "Allow" not in chat.text
    chat.type("\x04")
    assert chat.exit_status() == 0

    again = closing(Terminal("--resume", *flags))
    again.wait_for("mend @src/parser.py")
    again.enter("", "session day")


def test_a_dev_server_opens_in_a_browser(server, flags, closing, workspace, browser):
    (workspace / "index.html").write_text("<h1>Shop</h1>")
    taken = closing(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    server.responses += [calls(f"start('python -m http.server {taken}')"), says("It runs.")]
    chat = closing(Terminal(*flags))
    chat.wait_for("Ctrl-D leaves")
    chat.enter("serve", f"/publish {taken} opens it")
    chat.enter("/publish", "open http://127.0.0.1:")
    page = closing(browser.new_page())
    page.goto(re.search(r"open (http://\S+)", chat.text)[1])  # on another port, as that is taken
    assert page.inner_text("h1") == "Shop"


@pytest.mark.parametrize(
    ("terminal", "sign"),
    [
        ({"TERM": "xterm-kitty"}, b"\x1b_Ga=T"),
        ({"TERM_PROGRAM": "WezTerm"}, b"\x1b]1337;"),
        ({}, None),
    ],
)
def test_a_picture_is_drawn_or_named(flags, closing, workspace, tmp_path, terminal, sign):
    (workspace / "a.png").write_bytes(picture())
    chat = closing(Terminal(*flags, columns=200, TMUX="", TMPDIR=str(tmp_path), **terminal))
    chat.wait_for("Ctrl-D leaves")
    chat.enter("/py display('a.png')", "shown: PNG")
    if sign:
        assert base64.b64encode(picture())[:40] in chat.raw.partition(sign)[2]
    else:
        assert Path(re.search(r"the picture is in (\S+)", chat.text)[1]).read_bytes() == picture()


def test_run_streams_a_command(server, flags, closing):
    server.responses += [calls("shell('echo collect''ing; sleep 100')")]
    run = closing(Terminal("run", "go", *flags))
    run.wait_for("  : collecting")
    run.type("\x03")
    assert run.exit_status() == 130
    assert "  | collecting" in run.lines


@pytest.mark.parametrize(
    "form",
    [
        str,
        shlex.quote,
        '"{}"'.format,
        lambda p: re.sub(r"([ '(])", r"\\\1", p),
        lambda p: f"{Path(p).as_uri()}\n",
    ],
)
def test_each_form_of_a_dropped_file(tmp_path, form):
    (file := tmp_path / "it's (10.15\u202fAM) ü.png").touch()
    assert dropped_files(form(str(file))) == [file]
    assert list(named_files(f"see {mention_of(str(file))}, please", Path())) == [(file, True)]
    assert dropped_files(f"cat {form(str(file))}") == []
