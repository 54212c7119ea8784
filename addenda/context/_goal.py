"""A session's goal, and the changes of status that are allowed."""

from typing import Literal

from attrs import asdict, evolve, frozen

from addenda.context._data._plain import Data
from addenda.errors import ConfigError

GoalStatus = Literal["active", "paused", "blocked", "out of budget", "complete", "cancelled"]

DEFAULT_BUDGET = 200
MAX_OBJECTIVE_CHARS = 20_000

TRANSITIONS: dict[GoalStatus, tuple[GoalStatus, ...]] = {
    "active": ("paused", "blocked", "out of budget", "complete", "cancelled"),
    "paused": ("active", "cancelled"),
    "blocked": ("active", "cancelled"),
    "out of budget": ("active", "cancelled"),
    "complete": (),
    "cancelled": (),
}


@frozen
class Goal:
    """What a session works towards, across turns."""

    objective: str
    status: GoalStatus = "active"
    budget: int = DEFAULT_BUDGET  # steps, counted afresh each time that it becomes active
    check: str | None = None  # a command that must pass for it to be complete
    reason: str = ""  # for its last change of status

    def __attrs_post_init__(self) -> None:
        if not self.objective.strip() or len(self.objective) > MAX_OBJECTIVE_CHARS:
            raise ConfigError(f"a goal needs from 1 to {MAX_OBJECTIVE_CHARS:,} characters")
        if type(self.budget) is not int or self.budget < 1:
            raise ConfigError(f"a goal's budget must be a whole number from 1, not {self.budget!r}")


def moved(goal: Goal, status: GoalStatus, reason: str = "") -> Goal:
    if status not in TRANSITIONS[goal.status]:
        raise ConfigError(f"a goal that is {goal.status} cannot become {status}")
    return evolve(goal, status=status, reason=reason[:1000])


def stated(goal: Goal) -> Data:
    """The goal as `session["goal"]` holds it, without its empty fields."""
    return asdict(goal, filter=lambda _, value: bool(value))
