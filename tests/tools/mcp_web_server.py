"""Real MCP servers over HTTP, built on the SDK: `sse FD`, or `oauth FD`, which wants a login."""

import os
import secrets
import socket
import sys
import time

import mcp_types as types
import uvicorn
from mcp.server import MCPServer
from mcp.server.auth import provider
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import Context
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)


class Logins:
    """It lets everybody in. An access token lasts a second, so that it has to be renewed."""

    def __init__(self):
        self.known = {}

    def for_one_client(self, redirect_uri):
        self.known["ours"] = OAuthClientInformationFull(
            client_id="ours",
            client_secret="very-secret",
            token_endpoint_auth_method="client_secret_post",
            redirect_uris=[redirect_uri],
        )
        return self

    async def get_client(self, client_id):
        return self.known.get(client_id)

    async def register_client(self, client_info):
        self.known[client_info.client_id] = client_info

    async def authorize(self, client, params):
        code = secrets.token_hex()
        self.known[code] = provider.AuthorizationCode(
            code=code,
            scopes=[],
            expires_at=time.time() + 60,
            client_id=client.client_id,
            **params.model_dump(exclude={"state", "scopes"}),
        )
        return provider.construct_redirect_uri(
            str(params.redirect_uri), code=code, state=params.state
        )

    async def load_authorization_code(self, client, code):
        return self.known.get(code)

    load_refresh_token = load_authorization_code

    async def load_access_token(self, token):
        return self.known.get(token)

    async def exchange_authorization_code(self, client, *_):
        access, refresh = (f"granted-{secrets.token_hex()}" for _ in range(2))
        owner = {"client_id": client.client_id, "scopes": []}
        until = int(time.time()) + 2
        self.known[access] = provider.AccessToken(token=access, expires_at=until, **owner)
        self.known[refresh] = provider.RefreshToken(token=refresh, **owner)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=1)

    exchange_refresh_token = exchange_authorization_code


def serve(kind, listener):
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    registered = os.environ.get("REGISTERED_REDIRECT")
    logins = Logins().for_one_client(registered) if registered else Logins()
    settings = AuthSettings(
        issuer_url=address,
        validate_token_resource=False,
        resource_server_url=f"{address}/mcp",
        client_registration_options=ClientRegistrationOptions(enabled=not registered),
    )
    auth = {"auth": settings, "auth_server_provider": logins} if kind == "oauth" else {}
    server = MCPServer("web", instructions="Ask for stock first.", **auth)

    @server.tool()
    def stock() -> types.CallToolResult:
        picture = types.ImageContent(data=PIXEL, mime_type="image/png")
        texts = [types.TextContent(text=text) for text in ('{"pens": 3}', "Counted today.")]
        return types.CallToolResult(content=[*texts, picture], structured_content={"pens": 3})

    @server.tool()
    async def grow(context: Context) -> str:
        server.add_tool(lambda: "new", name="later")
        await context.notify_tools_changed()
        await context.session.send_tool_list_changed()
        return "grown"

    app = server.sse_app() if kind == "sse" else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


if __name__ == "__main__":
    serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
