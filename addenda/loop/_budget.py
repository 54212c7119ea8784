"""What one call of `run` may spend."""

import asyncio

from addenda.context._api import Usage


class Budget:
    def __init__(self, max_cost: float | None = None, max_time: float | None = None) -> None:
        self.max_time = max_time
        self.deadline = max_time and asyncio.get_running_loop().time() + max_time
        self._max_cost = max_cost
        self._spent: float | None = 0.0

    def charge(self, usage: Usage) -> None:
        self._spent = (
            None if self._spent is None or usage.cost is None else self._spent + usage.cost
        )

    @property
    def overspent(self) -> str | None:
        """Why no further request may be made."""
        if self._max_cost is None:
            return None
        if self._spent is None:
            return "the cost is unknown, so its limit cannot be kept; state --prices"
        if self._spent >= self._max_cost:
            return f"the cost, ${self._spent:.4f}, has reached its limit of ${self._max_cost:g}"
        return None
