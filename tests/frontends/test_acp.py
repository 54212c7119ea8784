"""`addenda acp` as a real process, driven by the official client SDK."""

import asyncio
import base64
import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import acp
import pytest
from acp import schema

from addenda.loop import Decision
from tests.frontends.editor import Editor
from tests.pictures import decoded, picture, showing
from tests.servers import END, Response, calls, chunk, failure, says
from tests.support import addenda, alive, eventually

pytestmark = pytest.mark.slow

USAGE = {
    "choices": [],
    "usage": {
        "prompt_tokens": 1000,
        "completion_tokens": 50,
        "prompt_tokens_details": {"cached_tokens": 600},
    },
}
SPIN = "import time\nprint('spinning', flush=True)\nwhile True: time.sleep(0.01)"
EXTENSION = '''
import os, sys
from addenda import tool

def setup(agent):
    print("noise from setup")

    @tool(tag="execute")
    def deploy(target: str) -> str:
        """Deploy."""
        os.write(1, b"noise from a tool\\n")
        return target + sys.stdin.read()

    async def ship(_):
        """Ask first."""
        return str(await agent.request_permission("ship", "ship it"))

    agent.add_tools(deploy)
    agent.add_command("ship", ship)
'''


def command(server, *flags):
    model = ["--model", "chat:m", "--base-url", server.url, "--max-retries", "1"]
    return [sys.executable, "-m", "addenda", "acp", *model, *map(str, flags)]


@pytest.fixture
def start(server, tmp_path, caplog):
    @contextlib.asynccontextmanager
    async def started(*flags):
        editor, log = Editor(), tmp_path / "stderr"
        with log.open("w") as stderr:
            transport = {"stderr": stderr, "shutdown_timeout": 60}
            async with acp.spawn_agent_process(
                editor, *command(server, *flags), env=os.environ, transport_kwargs=transport
            ) as (editor.agent, editor.process):
                editor.hello = await editor.agent.initialize(protocol_version=1)
                yield editor
        editor.stderr = log.read_text()
        assert editor.process.returncode == 0
        assert "Traceback" not in editor.stderr
        assert not caplog.records  # the SDK logs what it cannot take, and failed handlers

    return started


def descendants(pid):
    found = []
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, children.read_text().split())
    return found + [below for child in found for below in descendants(child)]


async def refused(request):
    with pytest.raises(acp.RequestError) as caught:
        await request
    return caught.value.code, str(caught.value)


async def check_a_turn(editor, session, server, workspace):
    (workspace / "a b.txt").write_text("old\n")
    code = "import os\nos.write(1, b'{\"id\": 1}\\n```\\x1bc\\n')\nedit('a b.txt', 'old', 'new')"
    thinking = [chunk(reasoning_content="Let me "), chunk(reasoning_content="see.")]
    server.responses = [
        Response([*thinking, chunk(content="Editing."), *calls(code, USAGE).parts]),
        Response([chunk(content="Do"), *says("ne.", USAGE).parts]),
    ]
    link = schema.ResourceContentBlock(name="a", uri=(workspace / "a b.txt").as_uri())
    unsaved = schema.TextResourceContents(uri="file:///x.py#L3:4", text="\ufeffa = 1\r\n```\r\n")
    embedded = schema.EmbeddedResourceContentBlock(resource=unsaved)
    response = await editor.ask(session, "Fix ", link, " like", embedded)

    assert server.requests[0].body["messages"][-1]["content"].partition("</context>\n")[2] == (
        f"Fix `{workspace}/a b.txt` like `/x.py` (L3:4)\n\n`/x.py` (L3:4):\n````\na = 1\n```\n````"
    )
    assert response.stop_reason == "end_turn"
    assert [u.content.text for u in editor.of("agent_thought_chunk")] == ["Let me ", "see."]
    assert [u.content.text for u in editor.of("agent_message_chunk")] == ["Editing.", "Do", "ne."]
    cell, edit, files = editor.cards.values()
    assert (files["status"], files["content"][0]["new_text"]) == ("completed", "new\n")
    assert (cell["kind"], cell["raw_input"]) == ("execute", {"code": code})
    assert editor.shown()[0][0] == edit["status"] == "completed"
    assert editor.shown()[0][2].startswith('````text\n{"id": 1}\n```\\x1bc\n')
    path = str(workspace / "a b.txt")
    assert (edit["kind"], edit["locations"]) == ("edit", [{"path": path}])
    assert edit["content"][0] == {
        "type": "diff",
        "path": path,
        "old_text": "old",
        "new_text": "new",
    }
    spent = response.usage
    assert (spent.input_tokens, spent.cached_read_tokens, spent.output_tokens) == (800, 1200, 100)
    assert spent.total_tokens == 2100
    usage = editor.of("usage_update")[-1]
    assert (usage.used, usage.size) == (1050, 50_000)
    assert usage.cost.amount == pytest.approx((800 * 2 + 100 * 10 + 1200 * 1) / 1e6)


async def check_permissions(editor, session, other, server):
    code = "for n in 'abcde':\n  try: print(deploy(n))\n  except PermissionError: print('no')"
    editor.answers = ["allow_once", "reject_once", "no such option", "allow_always"]
    server.responses = [calls(code), says("ok")]
    await editor.ask(session, "deploy")
    cell, *deploys = editor.cards.values()
    assert cell["raw_output"] == "a\nno\nno\nd\ne"
    assert [c["status"] for c in deploys] == ["completed", "failed", "failed", *["completed"] * 2]
    assert [a.tool_call_id for a in editor.asked] == [c["tool_call_id"] for c in deploys[:4]]
    assert editor.asked[0].content[0].content.text == '```python\ndeploy("a")\n```'

    editor.answers = ["reject_always"]  # an "always" holds for one session
    server.responses = [calls(code), says("ok")]
    await editor.ask(other, "deploy")
    assert next(iter(editor.cards.values()))["raw_output"].split() == ["no"] * 5
    assert (len(editor.asked), {id for id, _ in editor.updates}) == (5, {other})

    editor.answers = ["allow_once"]
    await editor.ask(session, "/ship")
    assert (editor.text(), editor.asked[-1].title) == ("True", "ship it")
    assert [card["status"] for card in editor.cards.values()] == ["completed"]


async def check_cancelling(editor, session, other, server):
    async def cancelled_when(condition):
        turn = asyncio.create_task(editor.ask(session, "go"))
        await asyncio.sleep(0)
        await editor.until(condition)
        await editor.agent.cancel(session_id=session)
        assert (await turn).stop_reason == "cancelled"
        assert {card["status"] for card in editor.cards.values()} <= {"failed"}

    server.responses = [Response([chunk(content="Well"), *[0.02, b": wait\n\n"] * 3000])]
    await cancelled_when(lambda: editor.text() == "Well")
    await editor.until(server.hung_up.is_set)

    editor.answers = ["never answers"]
    server.responses = [calls("open('.envrc', 'w'); open('never', 'w')")]
    await cancelled_when(lambda: not editor.answers)

    server.responses = [calls(f"kept = 42\n{SPIN}"), says("meanwhile")]
    turn = asyncio.create_task(editor.ask(session, "spin"))
    await asyncio.sleep(0)
    await editor.until(editor.shows_spinning)
    words = [schema.TextContentBlock(text="and you?")]
    assert (
        "middle of a turn"
        in (await refused(editor.agent.prompt(session_id=session, prompt=words)))[1]
    )
    assert (await editor.agent.prompt(session_id=other, prompt=words)).stop_reason == "end_turn"
    server.responses = [calls("finish(kept)")]
    await editor.agent.cancel(session_id=session)
    after = await editor.agent.prompt(session_id=session, prompt=words)  # without waiting
    assert ((await turn).stop_reason, after.stop_reason) == ("cancelled", "end_turn")
    status, _, result = editor.shown()[0]
    assert (status, result.split()[1]) == ("failed", "spinning")
    assert editor.text() == "meanwhile42"


async def check_endings(editor, session, server):
    server.responses = [failure(401, {"error": {"message": "bad key"}})]
    code, message = await refused(editor.ask(session, "hi"))
    assert code == -32603
    assert "bad key" in message

    server.responses = [Response([chunk(content="Half")]), says("Whole")]
    await editor.ask(session, "hi")
    half, notice, whole = editor.text().split("\n\n")
    assert (half, whole) == ("Half", "Whole")
    assert "the reply above is void" in notice

    server.responses = [Response([chunk("content_filter"), END])]
    assert (await editor.ask(session, "hi")).stop_reason == "refusal"

    server.responses = [calls("for _ in range(30): doc('ls')"), calls("1 / 0"), calls("3")]
    server.responses += [says("It is 3.")]
    assert (await editor.ask(session, "hi")).stop_reason == "max_turn_requests"
    assert editor.text().startswith("It is 3.\n\n> the limit of steps was reached")
    assert [card[0] for card in editor.shown()] == [*["completed"] * 21, "failed", "completed"]


async def check_a_handoff(editor, session, server):
    server.responses = [says("word " * 20_000)]
    await editor.ask(session, "Say much.")
    too_long = failure(400, {"error": {"message": "x", "code": "context_length_exceeded"}})
    server.responses = [says("long " * 1500), too_long, says("gist"), too_long, says("gist")]
    server.responses.append(says("Taken over."))
    await editor.ask(session, "Say more.")
    await editor.ask(session, "Go on.")
    assert editor.text().endswith("compacted prompt\n\nTaken over.")
    assert {id for id, _ in editor.updates} == {session}


async def check_commands_and_bad_requests(editor, session, server, workspace):
    await editor.ask(session, "/goal ship *it*")
    assert editor.text().startswith(r"active: ship \*it\*")
    assert editor.of("plan")[0].entries[0].status == "in_progress"
    await editor.ask(session, "/goal cancel")
    assert editor.of("plan")[0].entries == []
    server.responses = [says("a path")]
    await editor.ask(session, "/etc/hosts is what? \ud800")
    assert editor.text() == "a path"

    for block, why in (
        (schema.AudioContentBlock(data="", mime_type="audio/wav"), "but no audio"),
        (schema.ImageContentBlock(data="", mime_type="image/png"), "the image is damaged"),
    ):
        code, message = await refused(editor.ask(session, "What is this?", block))
        assert (code, why in message) == (-32602, True)
    assert (await refused(editor.ask(session, " ")))[0] == -32602
    assert (await refused(editor.ask("nope", "hi")))[0] == -32002
    assert (await refused(editor.new("relative")))[0] == -32602
    for name, code in (("nope", -32002), ("../nope", -32602), ("last", -32602)):
        load = editor.agent.load_session(session_id=name, cwd=str(workspace), mcp_servers=[])
        assert (await refused(load))[0] == code


def test_an_editor_works_with_two_sessions_and_then_goes_away(start, server, workspace, tmp_path):
    (tmp_path / "noisy.py").write_text(EXTENSION)
    flags = ["--extension", tmp_path / "noisy.py", "--max-steps", 3, "--context-limit", 50_000]

    async def main():
        async with start(*flags, "--prices", "2,10,1,2") as editor:
            assert editor.hello.agent_capabilities.load_session
            session, other = await editor.new(workspace), await editor.new(workspace)
            await editor.until(lambda: len(editor.of("available_commands_update")) == 2)
            commands = editor.of("available_commands_update")[0].available_commands
            assert {c.name: c.description for c in commands}["ship"] == "Ask first."

            await check_a_turn(editor, session, server, workspace)
            await check_permissions(editor, session, other, server)
            await check_cancelling(editor, session, other, server)
            await check_endings(editor, session, server)
            await check_a_handoff(editor, session, server)
            await check_commands_and_bad_requests(editor, session, server, workspace)

            server.responses = [calls(SPIN)]
            turn = asyncio.create_task(editor.ask(session, "spin"))
            await asyncio.sleep(0)
            await editor.until(editor.shows_spinning)
            processes = descendants(editor.process.pid)
        await asyncio.gather(turn, return_exceptions=True)
        assert processes
        eventually(lambda: not any(map(alive, processes)))
        assert "noise from setup" in editor.stderr
        assert "noise from a tool" in editor.stderr
        assert not (workspace / "never").exists()

    asyncio.run(main())


def test_a_session_is_loaded_across_handoffs_with_the_editors_mcp_servers(
    start, server, scripted, workspace
):
    decisions = iter(["continue", "continue", "hand off"])
    agent, _ = scripted(
        {"text": "<think>Hm.</think>Setting.\n```python\nx = 6 * 7\nprint(x)\n```"},
        {"text": "It is set."},
        {"text": "the gist"},
        {"text": "Still here."},
        actions="fenced",
        session_id="first",
        policy=lambda _: Decision(next(decisions), "a test"),
    )
    agent.run("Set x.")
    agent.run("Are you there?")
    successor = agent.session_id
    shop = schema.McpServerStdio(
        name="shop",
        command=sys.executable,
        args=[str(Path(__file__).parents[1] / "tools" / "mcp_server.py")],
        env=[schema.EnvVariable(name="KEY", value="${literal}")],
    )
    old = schema.SseMcpServer(name="old", url=server.url, headers=[])

    async def main():
        async with start("--yolo") as editor:

            def load(*servers):
                editor.updates.clear()
                return editor.agent.load_session(
                    session_id="first", cwd=str(workspace), mcp_servers=list(servers)
                )

            assert "busy" in (await refused(load()))[1]
            agent.close()
            (listed,) = (await editor.agent.list_sessions(cwd=str(workspace))).sessions
            assert (listed.session_id, listed.title) == ("first", "Set x.")
            assert not (await editor.agent.list_sessions(cwd=str(workspace.parent))).sessions

            await load()
            await load(shop, old)  # again, while it is open
            said = [
                (update.session_update, update.content.text.strip())
                for _, update in editor.updates
                if update.session_update.endswith("chunk")
            ]
            assert said[:7] == [
                ("user_message_chunk", "Set x."),
                ("agent_thought_chunk", "Hm."),
                ("agent_message_chunk", "Setting."),
                ("agent_message_chunk", "It is set."),
                ("user_message_chunk", "Are you there?"),
                ("agent_message_chunk", f"> handed off to {successor}: a test"),
                ("agent_message_chunk", "Still here."),
            ]
            cell = ("completed", "```python\nx = 6 * 7\nprint(x)\n```", "```text\n42\n```")
            assert editor.shown()[-1] == cell
            await editor.until(lambda: "'old' was left out" in editor.text())

            server.responses = [calls("finish([x, *shop_whereabouts()])")]
            await editor.ask("first", "Where is the shop?")
            x, pid, cwd, key, _ = json.loads(editor.text())
            assert (x, cwd, key) == (42, str(workspace), "${literal}")
            await editor.agent.close_session(session_id="first")
            eventually(lambda: not alive(pid))
            assert (await refused(editor.ask("first", "hi")))[0] == -32002

            await editor.agent.resume_session(session_id="first", cwd=str(workspace))
            assert not editor.text()
            server.responses = [calls("finish(x)")]
            await editor.ask("first", "And x?")
            assert editor.text() == "42"

    asyncio.run(main())


def test_sigterm_ends_it_though_the_client_has_stopped_reading(server, workspace, closing, home):
    flood = Response([chunk(content="word " * 200_000), *calls(SPIN).parts])
    server.responses = [flood]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = closing(subprocess.Popen(command(server), **pipes, text=True))

    def send(method, **params):
        request = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        print(json.dumps(request), file=process.stdin, flush=True)

    try:
        print("not JSON", file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["error"]["code"] == -32700
        send("session/new", cwd=str(workspace), mcpServers=[])
        session = json.loads(process.stdout.readline())["result"]["sessionId"]
        send("session/prompt", sessionId=session, prompt=[{"type": "text", "text": "go"}])
        journal = home / "sessions" / session / "journal.jsonl"
        eventually(lambda: "cell_started" in journal.read_text(), 60)
        processes = descendants(process.pid)
        process.send_signal(signal.SIGTERM)
        assert (process.wait(60), process.stderr.read()) == (0, "")
    finally:
        process.kill()
    eventually(lambda: not any(map(alive, processes)))
    assert json.loads(journal.read_text().splitlines()[-1])["stop_reason"] == "cancelled"


def test_without_pipes_it_says_what_it_is_for():
    done = addenda("acp")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "for an editor to start" in done.stderr


def test_images_go_both_ways_and_come_back_with_a_session(start, server, workspace):
    given = schema.ImageContentBlock(
        data=base64.b64encode(picture()).decode(), mime_type="image/png"
    )
    server.responses = [calls(showing(7)), says("Red.")]

    def shown_by_cell(editor):
        (card,) = editor.cards.values()
        return decoded(base64.b64decode(card["content"][-1]["content"]["data"])).getpixel((0, 0))

    async def main():
        async with start("--vision") as editor:
            assert editor.hello.agent_capabilities.prompt_capabilities.image
            await editor.ask(session := await editor.new(workspace), "Draw this.", given)
            assert given.data.encode() in server.requests[0].raw
            assert shown_by_cell(editor) == (7, 0, 0)
            editor.cards.clear()
            await editor.agent.load_session(session_id=session, cwd=str(workspace), mcp_servers=[])
            assert editor.of("user_message_chunk")[-1].content.data == given.data
            assert shown_by_cell(editor) == (7, 0, 0)

    asyncio.run(main())
