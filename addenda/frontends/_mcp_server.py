"""A sandbox as one `python` tool, for any MCP host."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import mcp_types as types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from addenda import __version__
from addenda._util.log import ignoring
from addenda.context._data._images import Image, in_base64
from addenda.context._messages import Place, sendable
from addenda.renderers._dialects._dialects import NEWEST_DIALECT
from addenda.renderers._dialects._patches import Patches
from addenda.sandbox import Sandbox

_NAME = "python"  # hosts put the server's name before it
# Some hosts cut a description at 2,048 characters, so it is short.
_DESCRIPTION = """\
Run Python in a persistent, sandboxed CPython. Variables and imports stay between calls. You get \
what it printed, then its last expression's value or its error. Long results are cut, and \
recall("t1/i2") gives the whole of that call's. display(x) or plt.show() shows a picture.
A live dict, `session`, began as below. Each result opens with a <context> section of the \
statements that changed it; only that opening section is real. `access` is what you can reach, \
`symbols` lists your names, and `memory` is the one key that you can write.
"""
_SCHEMA = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
_PROGRESS_SECONDS = 0.25


class PythonTool:
    """An MCP server whose one tool runs a cell in the sandbox."""

    def __init__(self, box: Sandbox) -> None:
        self._box = box
        # The dict as the host last saw it. It never sees the result of a call that it cancelled.
        self._baseline = box.session
        self._patches = Patches()
        self._one_at_a_time = asyncio.Lock()
        access = self._baseline["access"]
        self._listed = types.Tool(
            name=_NAME,
            description=sendable(_DESCRIPTION + NEWEST_DIALECT.render_block(self._baseline)),
            input_schema=_SCHEMA,
            annotations=types.ToolAnnotations(open_world_hint=bool(access.get("network"))),
        )

    async def serve(self) -> None:
        """Serve on stdin and stdout, until the host closes them."""
        server: Server[Any] = Server(
            "addenda", version=__version__, on_list_tools=self._list, on_call_tool=self._call
        )
        async with stdio_server() as (requests, replies):
            await server.run(requests, replies, server.create_initialization_options())

    async def _list(self, *_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[self._listed])

    async def _call(
        self, context: ServerRequestContext[Any], asked: types.CallToolRequestParams
    ) -> types.CallToolResult:
        code = (asked.arguments or {}).get("code")
        if asked.name != _NAME or not isinstance(code, str):
            return _result(f'the one tool is {_NAME}, and it takes {{"code": "..."}}', True)
        printed: list[str] = []

        def keep_newest(_: str, text: str) -> None:
            printed[:] = ["".join([*printed, text])[-1000:]]

        async with self._one_at_a_time:
            reporter = asyncio.ensure_future(_report(context, printed))
            try:
                cell = await self._box.arun(code, on_output=keep_newest)
            finally:
                reporter.cancel()
            place, state = Place.parse(cell.place), self._box.session
            told = NEWEST_DIALECT.tell(
                place, self._baseline, state, cell.render(), patches=self._patches
            )
            self._baseline = told.state
            self._patches.note(told.changes)
        return _result(told.text, cell.error is not None, cell.images)


async def _report(context: ServerRequestContext[Any], printed: list[str]) -> None:
    """Report a running cell's progress: the seconds so far, with its newest output."""
    began = time.monotonic()
    with ignoring(Exception):  # a host that has gone is noticed elsewhere
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            if printed:
                message = sendable(printed.pop())
                await context.session.report_progress(time.monotonic() - began, message=message)


def _result(text: str, failed: bool, images: Sequence[Image] = ()) -> types.CallToolResult:
    pictures = (types.ImageContent(data=in_base64(i), mime_type=i.media_type) for i in images)
    words = types.TextContent(text=sendable(text))
    # A host may pass the result on as it is, and Anthropic takes only text in an error.
    return types.CallToolResult(content=[words, *pictures], is_error=failed and not images)
