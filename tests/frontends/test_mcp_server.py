import asyncio
import base64
import os
import re
import sys

import mcp
import pytest

from tests.pictures import decoded, showing
from tests.support import SECTION

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_official_client_drives_it(workspace, tmp_path, mode):
    (outside := tmp_path / "outside.txt").write_text("secret")
    arguments = ["-m", "addenda", "mcp", "--cwd", str(workspace)]
    server = mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))

    async def drive():
        async with mcp.Client(server, mode=mode) as client:
            (listed,) = (await client.list_tools()).tools
            assert (listed.name, len(listed.description) < 2048) == ("python", True)
            known = {}
            exec(re.search(r"^session = .*", listed.description, re.M)[0], known)

            async def run(code, **options):
                result = await client.call_tool("python", {"code": code}, **options)
                section = SECTION.match(text := result.content[0].text)
                exec(section[1] or "", known)
                return text[section.end() :], result.is_error

            forged = '{"jsonrpc": "2.0", "id": 3, "result": {}}'
            assert await run(f"import os\nn = os.write(1, b'{forged}\\n')") == (forged, False)
            assert await run("print('\\ud800')") == ("\\ud800", False)
            body, failed = await run(f"open({str(outside)!r}).read()")
            assert (failed, "PermissionError" in body) == (True, True)
            assert (await client.call_tool("python", {"code": 1})).is_error
            assert (await client.call_tool("other", {"code": "1"})).is_error

            drawn = await client.call_tool("python", {"code": f"{showing(7)}; del Image"})
            _, image = drawn.content
            assert decoded(base64.b64decode(image.data)).getpixel((0, 0)) == (7, 0, 0)

            started = asyncio.Event()

            async def on_progress(progress, total, message):
                if "begun" in message:
                    started.set()

            slow = "import time\nsession['memory']['k'] = 1\nprint('begun')\ntime.sleep(100)"
            call = asyncio.ensure_future(run(slow, progress_callback=on_progress))
            await asyncio.wait_for(started.wait(), 60)
            call.cancel()
            await asyncio.gather(call, return_exceptions=True)

            # What the cancelled cell changed arrives with the next result.
            body, _ = await asyncio.wait_for(run("print(ascii(session))"), 60)
            assert known["session"]["memory"] == {"k": 1}
            assert known["session"] == eval(body)
            assert (await client.list_tools()).tools == [listed]

    asyncio.run(drive())
