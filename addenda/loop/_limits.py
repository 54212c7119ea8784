"""When a turn ends: the limits on its steps, cost and time, its goal, and its own state.

A `Budget` counts what is spent, for a turn and for a supervised run alike. `TurnState` holds all
that one turn remembers, and the agent's longer-lived parts find it through `Current`. `Goals` says
when the loop goes on by itself, and when it must stop.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, Literal

from attrs import Factory, define, evolve, frozen

from addenda._util import clock
from addenda._util.log import ignoring
from addenda.context._data._images import Image
from addenda.context._data._plain import to_json, to_plain, to_rich
from addenda.context._events import StopReason
from addenda.context._goal import Goal, moved
from addenda.context._messages import NO_USAGE, Place, Route, Span, Usage
from addenda.errors import ConfigError, ModelError, StateError
from addenda.events import CellStarted, GoalSet
from addenda.journal._log import Log
from addenda.renderers._literals import literal
from addenda.renderers._values import cut_text
from addenda.sandbox._host._bridge import off_the_clock
from addenda.tools._op import tool
from addenda.workspace._tools import Shell

MAX_PROSE_IN_A_ROW = 3
MAX_SAME_STEP = 10
_CHECK_SECONDS = 1800


# Limits and budgets


@frozen(kw_only=True)
class Limits:
    """How much a piece of work may take. None is no limit."""

    steps: int | None = None
    cost: float | None = None  # US dollars
    seconds: float | None = None


@frozen
class Reached:
    """A limit that lets no further request be made, and the sentence that says so."""

    limit: Literal["max_steps", "max_cost"]
    why: str


class Budget:
    """What one piece of work has spent of its `limits`. Its clock starts when it is made.

    What it spends is spent by its `parent` too, and it ends when its parent does.
    """

    def __init__(self, limits: Limits, parent: "Budget | None" = None) -> None:
        self.limits = limits
        self.cost: float | None = 0.0  # None once any reply's cost was unknown
        self._parent = parent
        self._is_uncounted = False  # a reply came with no counts of its tokens
        self._steps = 0
        self._started = clock.monotonic()

    def for_a_child(self) -> "Budget":
        """Make a child's budget, which shares the whole call's money and time but not steps."""
        whole = self._parent if self._parent and self.limits.steps is not None else self
        return Budget(Limits(), whole)

    def charge(self, usage: Usage) -> None:
        self._is_uncounted |= usage.input is None or usage.output is None
        unknown = self.cost is None or usage.cost is None
        self.cost = None if unknown else (self.cost or 0) + (usage.cost or 0)
        if self._parent:
            self._parent.charge(usage)

    def count_step(self) -> None:
        self._steps += 1
        if self._parent:
            self._parent.count_step()

    @property
    def seconds_left(self) -> float | None:
        own = self.limits.seconds and self.limits.seconds - (clock.monotonic() - self._started)
        inherited = self._parent.seconds_left if self._parent else None
        return min((left for left in (own, inherited) if left is not None), default=None)

    @property
    def reached(self) -> Reached | None:
        """The limit on steps or cost that is used up, if any."""
        if self.limits.steps is not None and self._steps >= self.limits.steps:
            return Reached("max_steps", f"no answer within {self.limits.steps} steps")
        if why := self.overspent:
            return Reached("max_cost", why)
        return self._parent.reached if self._parent else None

    def can_pay(self, cost: float) -> bool:
        """Whether this much more can be spent within the limit on cost."""
        limit = self.limits.cost
        fits = limit is None or (self.cost is not None and self.cost + cost <= limit)
        return fits and (not self._parent or self._parent.can_pay(cost))

    @property
    def overspent(self) -> str | None:
        """Why no more money may be spent. A cost that is unknown cannot be kept under a limit."""
        if (limit := self.limits.cost) is not None:
            if self.cost is None:
                why = "the server reports no usage" if self._is_uncounted else "state --prices"
                return f"the cost is unknown, so its limit cannot be kept; {why}"
            if self.cost >= limit:
                return f"the cost, ${self.cost:.4f}, has reached its limit of ${limit:g}"
        return self._parent.overspent if self._parent else None


class Repeats:
    """Counts how many steps in a row have done the same thing."""

    def __init__(self) -> None:
        self.count = 0
        self._last: object = None

    def add(self, work: object) -> None:
        self.count = self.count + 1 if work == self._last else 1
        self._last = work


# The state of one turn


@frozen
class Finish:
    """What the model gave to `finish`: as the output type, and as the data that it was."""

    value: Any
    given: Any

    @property
    def answer(self) -> str:
        """The value as text: a string as it is, else JSON, else a Python literal."""
        try:
            plain = to_plain(self.value)
        except StateError:
            with ignoring(StateError):
                return literal(to_rich(self.value))
            return Finish(self.given, None).answer  # the type is not data, as a Fraction is not
        return plain if isinstance(plain, str) else to_json(plain, ensure_ascii=False)


@frozen
class AskedFold:
    """A fold that a cell asked for, which is made once its step has ended."""

    spans: list[Span]
    gist: str


@frozen
class GuessedOverflow:
    """A refusal that gave no cause and was taken for an overflow, and the route before that."""

    refusal: ModelError
    route: Route


@define
class TurnState:
    """All that is remembered only for one turn. Each turn gets a new one, so nothing is reset."""

    budget: Budget
    place: Place = Factory(lambda: Place(0))  # of the last request
    rejected: int = 0  # replies in a row
    overflows: int = 0  # refusals in a row of a prompt as too long
    mends: int = 0  # of the prompt, in a row, each after a refusal
    guess: GuessedOverflow | None = None  # until a request gets through
    prose: int = 0  # replies in a row with no cell, under a goal
    repeats: Repeats = Factory(Repeats)
    last_usage: Usage = NO_USAGE  # of the last step's request
    finished: Finish | None = None
    asked_folds: list[AskedFold] = Factory(list)
    deferred: list[str] = Factory(list)  # the calls that now wait, as the user is shown them
    held_back: int = 0  # calls that the cell made after it should have stopped
    images: list[Image] = Factory(list)  # that its cells have shown
    children: list[asyncio.Task[Any]] = Factory(list)  # the calls of `spawn`


class Current:
    """Which turn and which cell of one agent are running, for the tools that cells call."""

    def __init__(self, limits: Limits) -> None:
        self.cell = contextvars.ContextVar[Place | None]("cell", default=None)
        self.instructions: dict[str, str] = {}  # that were given to this call of `run` alone
        self.must_finish = False  # this call has an output type that prose cannot satisfy
        self.turn: TurnState | None = None
        self._limits = limits

    @property
    def budget(self) -> Budget:
        """The running turn's budget. Outside a turn, each request has a whole one of its own."""
        return self.turn.budget if self.turn else Budget(self._limits)

    @contextlib.contextmanager
    def running(self, budget: Budget | None = None) -> Iterator[TurnState]:
        """Make a new turn the running one. Without a `budget`, it has that of a whole call."""
        outer, self.turn = self.turn, TurnState(budget or Budget(self._limits))
        try:
            yield self.turn
        finally:
            self.turn = outer


# Goals


class Goals:
    """The session's goal, and the tool that ends it. `shell` runs a goal's check."""

    def __init__(self, log: Log, shell: Shell | None) -> None:
        self._log = log
        self._shell = shell
        self._passed_in: CellStarted | None = None  # the cell in which the check last passed

    @property
    def active(self) -> Goal | None:
        goal = self._log.transcript.goal
        return goal if goal and goal.status == "active" else None

    def checked(self, goal: Goal) -> Goal:
        """Return the goal, or raise `ConfigError` if this agent could not run its check."""
        if goal.check and self._shell is None:
            raise ConfigError("a goal's check needs a workspace and a shell that may run")
        if goal.check and self._log.hide_secrets(goal.check) != goal.check:
            raise ConfigError(
                "a goal's check is shown to the model, so it cannot hold a secret of the "
                "workspace; have the command read it from its file"
            )
        return goal

    def stop(self, turn: TurnState) -> tuple[StopReason, str] | None:
        """End the goal if it has spent its budget or stalled. Returns why, or None to go on."""
        if not (goal := self.active):
            return None
        if self._log.transcript.goal_steps >= goal.budget:
            self._log.record(GoalSet(moved(goal, "out of budget", "")))
            return "out_of_budget", f"the goal's budget of {goal.budget} steps is spent"
        if turn.repeats.count >= MAX_SAME_STEP or turn.prose >= MAX_PROSE_IN_A_ROW:
            why = f"{max(turn.repeats.count, turn.prose)} steps in a row made no progress"
            self._log.record(GoalSet(moved(goal, "blocked", why)))
            return "stalled", why
        return None

    @tool
    async def update_goal(self, status: Literal["complete", "blocked"], reason: str = "") -> None:
        """End work on session["goal"], if any. While it is active, prose does not end your turn."""
        if not (goal := self.active):
            raise RuntimeError("no goal is active")
        if status == "complete" and goal.check:
            await self._check(goal.check)
            cell = self._log.transcript.last_cell
            self._passed_in = cell if isinstance(cell, CellStarted) else None
        if self.active is goal:
            self._log.record(GoalSet(moved(goal, status, reason)))

    def needs_another_check(self, turn: int) -> bool:
        """Whether code has run in this turn since the check passed, and may have broken it."""
        if not (cell := self._passed_in) or cell.place.turn != turn:
            return False
        was_last_line = "update_goal" in cell.code.strip().splitlines()[-1]
        return not was_last_line or cell.place != self._log.transcript.last_finished

    async def check_again(self) -> None:
        if (goal := self._log.transcript.goal) and goal.status == "complete" and goal.check:
            try:
                await self._check(goal.check)
            except RuntimeError:
                why = f"`{goal.check}` passed, but fails after the code that ran later"
                self._log.record(GoalSet(evolve(goal, status="blocked", reason=why[:1000])))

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
