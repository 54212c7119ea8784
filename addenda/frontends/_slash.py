"""Telling a slash command from a message to the model."""

from collections.abc import Container


def is_command(line: str, commands: Container[str]) -> bool:
    """Only a known name counts, since a message may well begin with a path such as /etc/hosts."""
    return line.startswith("/") and line.split()[0].removeprefix("/") in commands
