"""An MCP tool's result as plain data."""

import json
from typing import TYPE_CHECKING, Any

from addenda._util.log import ignoring

if TYPE_CHECKING:
    from mcp_types import CallToolResult


def plain_result(result: "CallToolResult") -> Any:
    parts: list[Any] = []
    for block in result.content:
        part = block.model_dump(mode="json", exclude_none=True, exclude={"meta", "annotations"})
        part |= part.pop("resource", {})
        parts.append(block.text if block.type == "text" else part)
    if result.structured_content is not None:
        return _structured(result.structured_content, parts)
    if parts and all(isinstance(part, str) for part in parts):
        return "\n".join(parts)
    return parts[0] if len(parts) == 1 else parts or None


def _structured(sent: Any, parts: list[Any]) -> Any:
    """The data, and under `_content` whatever came beside it that is not a copy of it."""
    # Older revisions allow only objects here, so the SDK wraps all else.
    is_wrapped = isinstance(sent, dict) and [*sent] == ["result"]
    inner = sent["result"] if is_wrapped else sent
    data = sent if type(inner) is dict else inner
    is_itemised = isinstance(inner, list) and len(inner) == len(parts)
    if is_itemised and all(map(_is_copy, parts, inner)):
        return data
    more = [part for part in parts if not (_is_copy(part, sent) or _is_copy(part, inner))]
    if not more:
        return data
    return (data if isinstance(data, dict) else {"result": data}) | {"_content": more}


def _is_copy(part: Any, value: Any) -> bool:
    with ignoring(ValueError, TypeError, RecursionError):
        return bool(part in (value, str(value)) or json.loads(part) == value)
    return False
