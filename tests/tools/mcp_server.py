"""Real MCP servers for the tests: `stdio`, `http FD`, or `odd`, whose tool list is awkward."""

import base64
import os
import socket
import sys

import anyio
import mcp_types as types
import pydantic
import uvicorn
from mcp import MCPError
from mcp.server import MCPServer, Server
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.stdio import stdio_server

shop = MCPServer("shop")


class Item(pydantic.BaseModel):
    name: str
    price: float


@shop.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def add(a: int, b: int = 10) -> int:
    """Add two numbers."""
    return a + b


@shop.tool()
def discount(item: Item, tags: list[str] | None = None) -> Item:
    return Item(name=item.name, price=item.price / 2)


@shop.tool()
def whereabouts() -> list[str]:
    return [str(os.getpid()), os.getcwd(), os.environ.get("KEY", ""), os.environ.get("OTHER", "")]


@shop.tool(structured_output=False)
def repeat(text: str, times: int):
    return text * times


@shop.tool(structured_output=False)
def picture():
    note = types.TextResourceContents(uri="note://a", text="hello")
    return [
        "a dot",
        types.ImageContent(data=base64.b64encode(b"dot").decode(), mime_type="image/png"),
        types.EmbeddedResource(resource=note),
    ]


@shop.tool()
def fail(message: str) -> str:
    raise ToolError(message)


@shop.tool()
async def wait() -> str:
    await anyio.sleep_forever()


ECHO = {
    "type": "object",
    "properties": {
        "max-results": {"type": "integer", "description": "How many."},
        "from": {"type": "string"},
        "max_results": {"enum": ["a", "b"]},
        "note": {"type": ["string", "null"]},
    },
    "required": ["from"],
}
PAGES = {None: (["refuse", "echo"], "2"), "2": (["a_b", "a-b"], "3"), "3": (["last"], "2")}


async def list_tools(context, params):
    names, cursor = PAGES[params and params.cursor]
    tools = [types.Tool(name=name, input_schema=ECHO) for name in names]
    return types.ListToolsResult(tools=tools, next_cursor=cursor)


async def call_tool(context, params):
    if params.name == "refuse":
        raise MCPError(types.INVALID_PARAMS, "not today")
    return types.CallToolResult(content=[], structured_content=params.arguments)


async def serve_odd():
    server = Server("odd", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def serve_http(fd):
    app = shop.streamable_http_app()

    async def guarded(scope, receive, send):
        if scope["type"] != "http" or (b"x-key", b"Bearer sesame-123") in scope["headers"]:
            return await app(scope, receive, send)
        await send({"type": "http.response.start", "status": 401})
        return await send({"type": "http.response.body"})

    uvicorn.Server(uvicorn.Config(guarded, log_level="critical")).run([socket.socket(fileno=fd)])


if __name__ == "__main__":
    print("starting up", file=sys.stderr, flush=True)
    match sys.argv[1:]:
        case ["http", fd]:
            serve_http(int(fd))
        case ["odd"]:
            anyio.run(serve_odd)
        case _:
            shop.run()
