"""The face of `tools`: what the other packages may use of it. It is not for users."""

from addenda.tools._listing import signatures
from addenda.tools._mcp import McpServers
from addenda.tools._mcp_config import ServerConfig, parse_servers
from addenda.tools._names import by_python_name, signature_of
from addenda.tools._op import Op, arguments_by_name, tool
from addenda.tools._table import OpTable, invoke
from addenda.tools._types import Checker

__all__ = [
    "Checker",
    "McpServers",
    "Op",
    "OpTable",
    "ServerConfig",
    "arguments_by_name",
    "by_python_name",
    "invoke",
    "parse_servers",
    "signature_of",
    "signatures",
    "tool",
]
