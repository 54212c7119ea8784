"""What is true: plain data, the session dict, messages and events.

The package does no I/O, except to load the vocabulary with which it counts tokens.
"""

from addenda.context._data._plain import register_converter, to_plain
from addenda.context._state import current_map, static_map

__all__ = ["current_map", "register_converter", "static_map", "to_plain"]
