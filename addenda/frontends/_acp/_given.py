"""What the client gives, as an agent takes it: a folder, a prompt and MCP servers."""

import base64
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from acp import schema

from addenda._util.extras import require
from addenda.errors import ConfigError
from addenda.renderers._api import fenced
from addenda.tools._api import ServerConfig

Block = (
    schema.TextContentBlock
    | schema.ImageContentBlock
    | schema.AudioContentBlock
    | schema.ResourceContentBlock
    | schema.EmbeddedResourceContentBlock
)
McpServer = schema.McpServerStdio | schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer


def workspace_at(cwd: str) -> Path:
    if not os.path.isabs(cwd) or not os.path.isdir(cwd):
        raise ConfigError(f"cwd must be the absolute path of a folder, not {cwd!r:.200}")
    return Path(cwd)


def prompt_text(blocks: Sequence[Block]) -> str:
    """A mention stays where it stands in the sentence. What is embedded follows the words."""
    words, embedded, after_text = "", [], False
    for block in blocks:
        match block:
            case schema.TextContentBlock(text=part):
                pass
            case schema.ResourceContentBlock(uri=uri):
                part = _mention(uri)
            case schema.EmbeddedResourceContentBlock(resource=resource):
                part = _mention(resource.uri)
                if isinstance(resource, schema.TextResourceContents):
                    text = resource.text.removeprefix("\ufeff").replace("\r\n", "\n")
                    embedded.append(f"{part}:\n" + fenced(text.removesuffix("\n"), ""))
            case schema.ImageContentBlock():
                continue
            case _:
                raise ConfigError(f"addenda reads text, files and images, but no {block.type}")
        is_text = isinstance(block, schema.TextContentBlock)
        if words[-1:].strip() and part[:1].strip():
            words += "\n" if is_text and after_text else " "
        words, after_text = words + part, is_text
    return "\n\n".join([words, *embedded])


def prompt_images(blocks: Sequence[Block]) -> list[bytes]:
    images = (block for block in blocks if isinstance(block, schema.ImageContentBlock))
    try:
        return [base64.b64decode(image.data) for image in images]
    except ValueError:
        raise ConfigError("an image's data is not base64") from None


def _mention(uri: str) -> str:
    """A local file by its path, which is what cells can open."""
    if not uri.startswith(("file:///", "file://localhost/")):
        return uri
    parts = urlsplit(uri)
    path = unquote(parts.path, errors="surrogateescape")
    return f"`{path}`" + (f" ({parts.fragment})" if parts.fragment else "")


def mcp_servers(given: Sequence[McpServer]) -> tuple[dict[str, ServerConfig], list[str]]:
    """Those that can be used, and warnings. Values are literal: the editor has expanded them."""
    try:
        if given:
            require("mcp", "an editor's MCP server")
    except ConfigError as missing:
        return {}, [str(missing)]
    servers, warnings = {}, []
    for server in given:
        match server:
            case schema.McpServerStdio(command=command, args=args):
                env = {variable.name: variable.value for variable in server.env}
                servers[server.name] = ServerConfig(command=command, args=tuple(args), env=env)
            case schema.HttpMcpServer(url=url):
                headers = {header.name: header.value for header in server.headers}
                servers[server.name] = ServerConfig(url=url, headers=headers)
            case _:
                why = f"type {server.type!r} is not supported"
                warnings.append(f"MCP server {server.name!r:.80} was left out: {why}")
    return servers, warnings
