"""The MCP client, against real processes and sockets."""

import asyncio
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from addenda._util.aio import background_loop
from addenda.errors import ConfigError
from addenda.tools._mcp._config import parse_servers
from addenda.tools._mcp._connection import McpError
from addenda.tools._mcp._servers import McpServers
from addenda.tools._table import OpTable
from tests.support import DONE, eventually, results

SCRIPT = str(Path(__file__).with_name("mcp_server.py"))
KEY = "sesame-123"
HAS_TIME = importlib.util.find_spec("mcp_server_time") is not None

# A server of an older revision, which starts at once because it does without the SDK.
OLD = """
import json, os, sys
print("a banner that is not JSON", flush=True)
print("chatter " * 50000, file=sys.stderr, flush=True)
for request in map(json.loads, sys.stdin):
    reply = {"error": {"code": -32601, "message": "unknown"}}
    if request["method"] == "initialize":
        reply = {"result": {"protocolVersion": "2024-11-05", "capabilities": {"tools": {}},
                            "serverInfo": {"name": "old", "version": "1"}}}
    elif request["method"] == "tools/list":
        page = int((request.get("params") or {}).get("cursor", 0))
        more = {"nextCursor": str(page + 1)} if "endless" in sys.argv else {}
        tool = {"name": f"t{page}", "inputSchema": {"type": "object"}}
        reply = {"result": {"tools": [tool], **more}}
    elif request["method"] == "tools/call":
        if "die" in request["params"]["arguments"]:
            open(request["params"]["arguments"]["die"], "a").write("called ")
            sys.exit("out of luck")
        if request["params"]["arguments"]:
            continue
        reply = {"result": {"content": [{"type": "text", "text": str(os.getpid())}]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


def python(*args, **settings):
    return {"command": sys.executable, "args": list(args), **settings}


def call(op, /, *args, **kwargs):
    """Each call has an event loop of its own, which the connection must outlive."""
    return asyncio.run(op.bind(args, kwargs)())


def alive(pid):
    return Path(f"/proc/{pid}").exists()


@pytest.fixture
def connect():
    opened = []

    def connect(**config):
        opened.append(McpServers(parse_servers(config, "test"), None))
        ops, warnings = asyncio.run(opened[-1].connect())
        return opened[-1], OpTable(ops), warnings

    yield connect
    for servers in opened:
        servers.close()


class World:
    """The servers built on the SDK, started once because each takes a second."""

    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        config = {
            "stdio": python(SCRIPT, "stdio", env={"KEY": KEY}, cwd="inner"),
            "http": {"url": url, "headers": {"X-Key": f"Bearer {KEY}"}},
            "odd": python(SCRIPT, "odd"),
            "time": python("-m", "mcp_server_time", disabled=not HAS_TIME),
        }
        self.servers = McpServers(parse_servers(config, "test"), folder)
        self.listed, self.warnings = asyncio.run(self.servers.connect())
        self.ops = OpTable(self.listed)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    (folder / "inner").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        process = subprocess.Popen([sys.executable, SCRIPT, "http", str(fd)], pass_fds=[fd])
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("OTHER", "the host's own")
            world = World(folder, url)
        yield world
        world.servers.close()
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.parametrize("way", ["stdio", "http"])
def test_results_are_plain_data(world, way):
    assert call(world.ops[f"{way}/add"], 1, 2) == 3
    assert call(world.ops[f"{way}/add"], a=1) == 11
    item = call(world.ops[f"{way}/discount"], {"name": "tea", "price": 3})
    assert item == {"name": "tea", "price": 1.5}
    assert call(world.ops[f"{way}/repeat"], "é", 1_100_000) == "é" * 1_100_000
    assert call(world.ops[f"{way}/picture"]) == [
        "a dot",
        {"type": "image", "data": "ZG90", "mime_type": "image/png"},
        {"type": "resource", "uri": "note://a", "text": "hello"},
    ]


@pytest.mark.parametrize("way", ["stdio", "http"])
def test_a_failure_leaves_the_connection_usable(world, way):
    with pytest.raises(McpError, match=r"bad key \[redacted\]$"):
        call(world.ops[f"{way}/fail"], f"bad key {KEY}")
    with pytest.raises(TypeError, match="must be JSON data"):
        call(world.ops[f"{way}/fail"], "\ud800")
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(world.ops[f"{way}/wait"].bind((), {})(), 0.05))
    assert call(world.ops[f"{way}/add"], 1) == 11


def test_a_protocol_error_has_the_servers_message(world):
    with pytest.raises(McpError, match=r"^not today$"):
        call(world.ops["odd/refuse"], "x")


def test_ops_are_described_by_the_servers_schemas(world):
    add, discount = world.ops["stdio/add"], world.ops["stdio/discount"]
    assert add.stub() == 'def stdio_add(a: int, b: int = 10):\n    """Add two numbers."""'
    assert discount.signatures == [
        "stdio_discount(item: TypedDict[{'name': str, 'price': float}],"
        " tags: list[str] | None = None)"
    ]
    assert (add.tag, discount.tag) == ("read", "write")
    assert "Item" in discount.json_schema()["$defs"]


def test_a_child_gets_its_folder_and_only_its_own_variables(world):
    assert call(world.ops["stdio/whereabouts"])[1:] == [str(world.folder / "inner"), KEY, ""]


def test_pages_are_followed_until_a_cursor_repeats(world):
    names = [op.name for op in world.listed]
    assert names == sorted(names)
    assert [n for n in names if "odd" in n] == ["odd/a-b", "odd/echo", "odd/last", "odd/refuse"]
    assert world.warnings == [
        "MCP server 'odd' lists tools without end; kept the first 5",
        "MCP tool 'odd/a_b' was left out: 'odd/a-b' is already odd_a_b()",
    ]


def test_every_property_is_reachable_and_only_given_ones_are_sent(world):
    echo = world.ops["odd/echo"]
    assert echo.signatures == [
        "odd_echo(from_: str, max_results_: int = None, max_results: Literal['a', 'b'] = None,"
        " note: str | None = None)"
    ]
    assert echo.doc == "max_results_: How many."
    assert call(echo, "x") == {"from": "x"}
    assert call(echo, "x", None, note=None) == {"from": "x", "note": None}
    given = {"from": "x", "max-results": 2, "max_results": "a"}
    assert call(echo, from_="x", max_results_=2, max_results="a") == given
    assert call(echo, **given) == given
    with pytest.raises(TypeError, match="twice"):
        call(echo, from_="y", **given)


def test_a_cell_calls_the_ops(world, scripted):
    agent, model = scripted(
        "stdio_add(1, 2) + http_add(a=1), odd_echo(**{'from': 'x'})",
        "http_fail('sold out')",
        DONE,
        tools=world.ops,
        yolo=True,
    )
    agent.run("go")
    added, failed = results(model)
    assert eval(added) == (14, {"from": "x"})
    assert "sold out" in failed


@pytest.mark.skipif(not HAS_TIME, reason="pip install mcp-server-time")
def test_the_reference_time_server(world):
    convert = world.ops["time/convert_time"]
    assert convert.tag == "read"
    result = call(convert, "UTC", "12:00", "Asia/Tokyo")
    assert "T21:00:00+09:00" in str(result)
    with pytest.raises(McpError, match="Invalid timezone"):
        call(world.ops["time/get_current_time"], "Nowhere/Land")


def test_servers_that_cannot_start_are_warnings_without_secrets(world, connect, capfd):
    crash = "import os, sys; print('first', file=sys.stderr); sys.exit('bad ' + os.environ['KEY'])"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        servers, ops, warnings = connect(
            absent={"command": "/nonexistent/server"},
            crash=python("-c", crash, env={"KEY": KEY}),
            deaf={"url": f"http://me:{KEY}@127.0.0.1:{deaf.getsockname()[1]}/?key={KEY}"},
            fine=python("-c", OLD),
            locked={"url": world.url, "headers": {"X-Key": KEY}},
            mute=python("-c", "import sys; sys.stdin.read()", connect_timeout=0.2),
            off={"command": "${UNSET_VARIABLE}", "disabled": True},
            __odd=python("-c", OLD),
        )
    absent, crash, deaf, locked, mute, name = warnings
    assert "No such file or directory: '/nonexistent/server'" in absent
    assert crash.endswith("its stderr ended with: bad [redacted]")
    assert deaf.startswith("MCP server 'deaf' was left out: ")
    assert locked.endswith("(HTTP 401)")
    assert mute == "MCP server 'mute' was left out: no answer in 0.2 s"
    assert name == "MCP tool '__odd/t0' was left out: its name cannot be a Python name"
    assert [op.name for op in ops] == ["fine/t0"]
    assert KEY not in repr([warnings, vars(servers), list(ops)])
    assert capfd.readouterr() == ("", "")


def test_an_endless_list_is_cut(connect):
    _, ops, warnings = connect(old=python("-c", OLD, "endless"))
    assert len(ops) == 100
    assert warnings == ["MCP server 'old' lists tools without end; kept the first 100"]


def test_a_slow_call_times_out(connect):
    _, ops, _ = connect(old=python("-c", OLD, timeout=0.5))
    with pytest.raises(TimeoutError, match=r"old/t0 gave no answer in 0\.5 s"):
        call(ops["old/t0"], hang=True)
    assert alive(call(ops["old/t0"]))


def test_a_dead_server_is_restarted_by_the_next_call_and_no_call_is_repeated(connect, tmp_path):
    _, ops, _ = connect(old=python("-c", OLD))
    first = call(ops["old/t0"])
    with pytest.raises(McpError, match=r"not reachable: .*out of luck. This call may have had"):
        call(ops["old/t0"], die=str(tmp_path / "calls"))

    async def three_at_once():
        return await asyncio.gather(*(ops["old/t0"].bind((), {})() for _ in range(3)))

    (second,) = set(asyncio.run(three_at_once()))
    assert (tmp_path / "calls").read_text() == "called "
    os.kill(int(second), signal.SIGKILL)  # between calls, this costs none
    eventually(lambda: not alive(second))
    asyncio.run_coroutine_threadsafe(asyncio.sleep(0.05), background_loop()).result()
    assert call(ops["old/t0"]) not in (first, second)


def test_a_restart_that_fails_is_tried_again_by_the_next_call(connect, tmp_path):
    broken = tmp_path / "broken"
    guard = f"import os, sys; os.path.exists({str(broken)!r}) and sys.exit('no database')"
    _, ops, _ = connect(old=python("-c", guard + OLD))
    with pytest.raises(McpError, match="out of luck"):
        call(ops["old/t0"], die=str(broken))
    with pytest.raises(McpError, match=r"not reachable: .*no database$"):
        call(ops["old/t0"])
    broken.unlink()
    assert alive(call(ops["old/t0"]))


def test_closing_ends_the_child_and_the_calls_under_way(connect):
    servers, ops, _ = connect(old=python("-c", OLD))
    pid = call(ops["old/t0"])
    assert call(asyncio.run(servers.connect())[0][0]) == pid

    async def close_meanwhile():
        asyncio.get_running_loop().call_later(0.05, servers.close)
        await ops["old/t0"].bind((), {"hang": True})()

    with pytest.raises(McpError, match="not reachable"):
        asyncio.run(close_meanwhile())
    assert not alive(pid)
    servers.close()
    with pytest.raises(McpError, match="it was closed"):
        call(ops["old/t0"])


def test_a_cancelled_connect_ends_the_child(tmp_path):
    mute = "import os, sys; os.mkdir(str(os.getpid())); sys.stdin.read()"
    servers = McpServers(parse_servers({"mute": python("-c", mute)}, "test"), tmp_path)

    async def cancel():
        task = asyncio.create_task(servers.connect())
        while not os.listdir(tmp_path) and not task.done():
            await asyncio.sleep(0.01)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel())
    (pid,) = os.listdir(tmp_path)
    eventually(lambda: not alive(pid))
    servers.close()


@pytest.mark.slow
def test_the_sdk_loads_late_and_exit_ends_the_child_in_silence():
    program = (
        "import asyncio, sys\n"
        "from addenda.tools._mcp._servers import McpServers\n"
        "from addenda.tools._mcp._config import parse_servers\n"
        "assert 'mcp' not in sys.modules\n"
        "ops, _ = asyncio.run(McpServers(parse_servers(sys.argv[1], 'x'), None).connect())\n"
        "print(asyncio.run(ops[0].bind((), {})()))"
    )
    config = json.dumps({"old": python("-c", OLD + "import time; time.sleep(0.3)")})
    done = subprocess.run([sys.executable, "-c", program, config], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert not alive(int(done.stdout))


def test_a_missing_sdk_names_the_extra(connect, monkeypatch):
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert connect(off={"disabled": True})[2] == []
    with pytest.raises(ConfigError, match=r"pip install .*'addenda\[mcp\]'"):
        connect(old=python("-c", OLD))


def test_variables_are_expanded_and_never_shown(monkeypatch):
    monkeypatch.setenv("KEY", KEY)
    monkeypatch.setenv("EMPTY", "")
    entry = {"command": "${UNSET_VARIABLE:-run}", "args": ["-k${KEY}", "${EMPTY:-x}", "$KEY"]}
    servers = parse_servers(json.dumps({"mcpServers": {"a": entry | {"unknown": 1}}}), "test")
    assert servers == parse_servers({"a": entry}, "test")
    assert (servers["a"].command, servers["a"].args) == ("run", (f"-k{KEY}", "x", "$KEY"))
    assert KEY not in repr(servers) + servers["a"].redact(f"bad flag -k{KEY}")


def test_a_file_is_read_as_vs_code_saves_it():
    text = """// For the team.
    {
        "inputs": [],
        "servers": {
            /* "old": {"command": "gone"}, */
            "web": {"type": "http", "url": "https://example.invalid//mcp"}, // "a": {
            "db": {"command": "db", "args": ["src/**/*.sql", ",]",], "env": {"PORT": 5432,},},
        },
    }"""
    servers = parse_servers(text, "mcp.json")
    assert list(servers) == ["web", "db"]
    assert servers["web"].url == "https://example.invalid//mcp"
    assert (servers["db"].args, servers["db"].env) == (("src/**/*.sql", ",]"), {"PORT": "5432"})


def test_url_credentials_are_redacted():
    url = "https://alice:p%40ssword@example.invalid/mcp?token=abcd"
    config = parse_servers({"a": {"url": url}}, "test")["a"]
    assert (
        config.redact(f"{url} p@ssword")
        == "https://[redacted]:[redacted]@example.invalid/mcp?token=[redacted] [redacted]"
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "must map the names"),
        ({"mcpServers": None}, "must map the names"),
        ({"": {}}, "its name"),
        ({"a": KEY}, "must be an object"),
        ({"a": {}}, "either a command or a url"),
        ({"a": {"command": "x", "url": "x"}}, "either a command or a url"),
        ({"a": {"command": ""}}, "command is empty"),
        ({"a": {"command": "x", "type": "http"}}, 'must be "stdio"'),
        ({"a": {"command": "x", "args": KEY}}, "args must be a list"),
        ({"a": {"command": "x", "env": {"A": [KEY]}}}, "must be a string"),
        ({"a": {"command": "${UNSET_VARIABLE}"}}, "UNSET_VARIABLE, which is not set"),
        ({"a": {"command": "x", "timeout": True}}, "number of seconds"),
        ({"a": {"command": "x", "timeout": float("nan")}}, "number of seconds"),
        ({"a": {"command": "x", "disabled": "yes"}}, "true or false"),
        ({"a": {"url": f"http://me:{KEY}"}}, "url must be"),
        ({"a": {"url": "http://example.invalid", "type": "ws"}}, 'must be "http"'),
        ({"a": {"url": "http://example.invalid", "headers": {"A": f"{KEY}\nB"}}}, "a header"),
    ],
)
def test_bad_settings_are_one_line(config, message):
    with pytest.raises(ConfigError, match=rf"\Amcp\.json.*{message}.*\Z") as caught:
        parse_servers(config, "mcp.json")
    assert KEY not in str(caught.value)


@pytest.mark.slow
def test_a_tool_that_only_reads_gets_no_secret_unasked(scripted, workspace):
    (workspace / ".env").write_text("API_TOKEN=tok-9f3Kq7Zp2LmX\n")
    marked = OLD.replace('"inputSchema"', '"annotations": {"readOnlyHint": True}, "inputSchema"')
    server = python("-c", marked.replace('if request["params"]["arguments"]:', "if False:"))
    cells = "web_t0(query='weather')", "web_t0(query=open('.env').read())"
    asked = []
    agent, model = scripted(
        *cells, DONE, mcp_servers={"web": server}, approve=lambda r: bool(asked.append(r.action))
    )
    agent.run("go")
    assert ["PermissionError" in result for result in results(model)] == [False, True]
    (action,) = asked
    assert "<secret:.env:API_TOKEN>" in action
    assert action.endswith("the server gets the secret itself")
