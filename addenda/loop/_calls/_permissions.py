"""The names for asking the user, which an agent shares with a bare `Sandbox`."""

from addenda.tools._permissions import (
    Approval,
    Approver,
    Defer,
    PermissionRequest,
    Permissions,
    Reject,
    ToolCall,
)

__all__ = [
    "Approval",
    "Approver",
    "Defer",
    "PermissionRequest",
    "Permissions",
    "Reject",
    "ToolCall",
]
