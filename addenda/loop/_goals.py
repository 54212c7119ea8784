"""Working towards a goal: when the loop goes on by itself, and when it stops."""

import re
from typing import Literal

from addenda.context._api import Goal, GoalStatus, StopReason, moved
from addenda.errors import ConfigError
from addenda.events import GoalSet
from addenda.loop._log import Log
from addenda.renderers._api import cut_text
from addenda.sandbox._api import Shell, off_the_clock
from addenda.tools._api import tool

MAX_PROSE_IN_A_ROW = 3
MAX_SAME_STEP = 10
GO_ON = "[The goal is still active. Go on with it, or end it with update_goal.]"
_CHECK_SECONDS = 1800


class Goals:
    def __init__(self, log: Log) -> None:
        self.shell: Shell | None = None
        self._log = log
        self._last: object = None
        self._repeats = self._prose = 0

    @property
    def active(self) -> Goal | None:
        goal = self._log.transcript.goal
        return goal if goal and goal.status == "active" else None

    def set(self, goal: Goal) -> None:
        if goal.check and self.shell is None:
            raise ConfigError("a goal's check needs a workspace and a shell that may run")
        self._log.record(GoalSet(goal))

    def move(self, status: GoalStatus, reason: str = "") -> None:
        if not (goal := self._log.transcript.goal):
            raise ConfigError("there is no goal")
        self._log.record(GoalSet(moved(goal, status, reason)))

    def note_step(self, work: object) -> None:
        """`work` is a step's code, results and memory, or None for prose."""
        self._prose = 0 if work else self._prose + 1
        if work:
            work = re.sub(r"t\d+/i\d+", "", ascii(work))  # a traceback names its step
            self._last, self._repeats = work, self._repeats + 1 if work == self._last else 1

    @property
    def repeats(self) -> int:
        """How many steps in a row have had the same code and the same results."""
        return self._repeats

    def start_turn(self) -> None:
        self._last, self._repeats, self._prose = None, 0, 0

    def stop(self) -> tuple[StopReason, str] | None:
        """Why no further step may be taken for the goal, which then ceases to be active."""
        if not (goal := self.active):
            return None
        if self._log.transcript.goal_steps >= goal.budget:
            self.move("out of budget")
            return "out_of_budget", f"the goal's budget of {goal.budget} steps is spent"
        if self._repeats >= MAX_SAME_STEP or self._prose >= MAX_PROSE_IN_A_ROW:
            why = f"{max(self._repeats, self._prose)} steps in a row made no progress"
            self.move("blocked", why)
            return "stalled", why
        return None

    @tool
    async def update_goal(self, status: Literal["complete", "blocked"], reason: str = "") -> None:
        """End work on session["goal"]. Until then, prose does not end your turn."""
        if not (goal := self.active):
            raise RuntimeError("no goal is active")
        if status == "complete" and goal.check:
            await self._check(goal.check)
        if self.active is goal:
            self.move(status, reason)

    async def _check(self, command: str) -> None:
        if self.shell is None:
            raise PermissionError("the goal's check cannot run without a shell; it is blocked")
        with off_the_clock():
            ran = await self.shell.run(command, _CHECK_SECONDS)
        if ran.exit_code != 0:
            outcome = ran.stopped or f"exit status {ran.exit_code}"
            output = cut_text(ran.stdout + ran.stderr, 6000)
            raise RuntimeError(
                f"the goal is not complete: `{command}` failed ({outcome})\n{output}"
            )
