"""The face of `tools`: what the other packages may use of it. It is not for users."""

from addenda.tools._callables import callables_and_docs
from addenda.tools._listing import announcements, render_tools, signatures
from addenda.tools._mcp import McpServers
from addenda.tools._mcp_config import ServerConfig, parse_servers
from addenda.tools._op import Op, arguments_by_name, tool
from addenda.tools._schemas import JsonSchema
from addenda.tools._table import OpTable, invoke
from addenda.tools._types import Checker

__all__ = [
    "Checker",
    "JsonSchema",
    "McpServers",
    "Op",
    "OpTable",
    "ServerConfig",
    "announcements",
    "arguments_by_name",
    "callables_and_docs",
    "invoke",
    "parse_servers",
    "render_tools",
    "signatures",
    "tool",
]
