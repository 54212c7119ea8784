"""Replay: running a stored session's cells again, with no model."""

from addenda.lab._replay._stage import Replayed, replay, staged

__all__ = ["Replayed", "replay", "staged"]
