"""Finding broken prompt prefixes in any agent's traffic."""

from addenda.lab._audit._breaks import Break, first_break

__all__ = ["Break", "first_break"]
