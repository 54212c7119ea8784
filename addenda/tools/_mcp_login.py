"""OAuth for MCP servers, by the SDK. Only `addenda login` opens a browser; a run never waits."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from addenda._util.files import Home, state_folder

if TYPE_CHECKING:
    from mcp.client.oauth import UserAuth


def tokens_folder(home: Home = None) -> Path:
    return state_folder(home) / "mcp-tokens"


def stored_login(url: str, folder: Path, show: Callable[[str], object] | None = None) -> "UserAuth":
    """Sends the server's stored token, and renews it. `show` gets the address of a new login."""
    from mcp.client.oauth import FileOAuthStore, OAuthApp, authorize_in_browser

    async def open_url(address: str) -> None:
        assert show
        show(address)

    folder.mkdir(0o700, parents=True, exist_ok=True)
    app = OAuthApp(
        "addenda",
        store=FileOAuthStore(folder, encryption_key=None),
        authorization_handler=show and functools.partial(authorize_in_browser, open_url=open_url),
    )
    return app.auth(url, user_id="local")
