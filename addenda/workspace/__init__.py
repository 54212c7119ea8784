"""The folder that cells work in: its tools, the record of its changes, and its copies."""

__all__: list[str] = []
