"""A session's goal, and the changes of status that are allowed."""

from typing import Literal

from attrs import evolve, frozen

from addenda.context._plain import Data
from addenda.errors import ConfigError

Status = Literal["active", "paused", "blocked", "out of budget", "complete", "cancelled"]

DEFAULT_BUDGET = 200
MAX_OBJECTIVE_CHARS = 20_000

TRANSITIONS: dict[Status, tuple[Status, ...]] = {
    "active": ("paused", "blocked", "out of budget", "complete", "cancelled"),
    "paused": ("active", "cancelled"),
    "blocked": ("active", "cancelled"),
    "out of budget": ("active", "cancelled"),
    "complete": (),
    "cancelled": (),
}


@frozen
class Goal:
    objective: str
    status: Status = "active"
    budget: int = DEFAULT_BUDGET  # steps, counted afresh each time that it becomes active
    check: str | None = None  # a command that must pass for it to be complete
    reason: str = ""  # for its last change of status

    def __attrs_post_init__(self) -> None:
        if not self.objective.strip() or len(self.objective) > MAX_OBJECTIVE_CHARS:
            raise ConfigError(f"a goal needs from 1 to {MAX_OBJECTIVE_CHARS:,} characters")
        if type(self.budget) is not int or self.budget < 1:
            raise ConfigError(f"a goal's budget must be a whole number from 1, not {self.budget!r}")

    def to(self, status: Status, reason: str = "") -> "Goal":
        if status not in TRANSITIONS[self.status]:
            raise ConfigError(f"a goal that is {self.status} cannot become {status}")
        return evolve(self, status=status, reason=reason[:1000])

    def stated(self) -> Data:
        return {name: value for name in self.__match_args__ if (value := getattr(self, name))}
