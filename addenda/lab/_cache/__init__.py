"""Prompt-cache experiments."""

from addenda.lab._cache._wrapper import with_strategy

__all__ = ["with_strategy"]
