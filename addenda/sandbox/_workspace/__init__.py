"""The workspace: what the host says of it, and the built-in tools that work on it."""
