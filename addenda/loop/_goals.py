"""Working towards a goal: when the loop goes on by itself, and when it stops."""

from typing import Literal

from addenda.context._events import StopReason
from addenda.context._goal import Goal, GoalStatus, moved
from addenda.errors import ConfigError
from addenda.events import GoalSet
from addenda.journal._log import Log
from addenda.loop._limits import TurnState
from addenda.renderers._values import cut_text
from addenda.sandbox._host._bridge import off_the_clock
from addenda.tools._op import tool
from addenda.workspace._tools import Shell

MAX_PROSE_IN_A_ROW = 3
MAX_SAME_STEP = 10
_CHECK_SECONDS = 1800


class Goals:
    """The session's goal, and the tool that ends it. `shell` runs a goal's check."""

    def __init__(self, log: Log, shell: Shell | None) -> None:
        self._log = log
        self._shell = shell

    @property
    def active(self) -> Goal | None:
        goal = self._log.transcript.goal
        return goal if goal and goal.status == "active" else None

    def set(self, goal: Goal) -> None:
        if goal.check and self._shell is None:
            raise ConfigError("a goal's check needs a workspace and a shell that may run")
        self._log.record(GoalSet(goal))

    def move(self, status: GoalStatus, reason: str = "") -> None:
        if not (goal := self._log.transcript.goal):
            raise ConfigError("there is no goal")
        self._log.record(GoalSet(moved(goal, status, reason)))

    def stop(self, turn: TurnState) -> tuple[StopReason, str] | None:
        """Why no further step may be taken for the goal, which then ceases to be active."""
        if not (goal := self.active):
            return None
        if self._log.transcript.goal_steps >= goal.budget:
            self.move("out of budget")
            return "out_of_budget", f"the goal's budget of {goal.budget} steps is spent"
        if turn.repeats.count >= MAX_SAME_STEP or turn.prose >= MAX_PROSE_IN_A_ROW:
            why = f"{max(turn.repeats.count, turn.prose)} steps in a row made no progress"
            self.move("blocked", why)
            return "stalled", why
        return None

    @tool
    async def update_goal(self, status: Literal["complete", "blocked"], reason: str = "") -> None:
        """End work on session["goal"], if any. While it is active, prose does not end your turn."""
        if not (goal := self.active):
            raise RuntimeError("no goal is active")
        if status == "complete" and goal.check:
            await self._check(goal.check)
        if self.active is goal:
            self.move(status, reason)

    async def _check(self, command: str) -> None:
        if self._shell is None:
            raise PermissionError("the goal's check cannot run without a shell; it is blocked")
        with off_the_clock():
            ran = await self._shell.run(command, _CHECK_SECONDS)
        if ran.exit_code != 0:
            outcome = ran.stopped or f"exit status {ran.exit_code}"
            output = cut_text(ran.stdout + ran.stderr, 6000)
            raise RuntimeError(
                f"the goal is not complete: `{command}` failed ({outcome})\n{output}"
            )
