"""The state of one turn, and how the agent's longer-lived parts find the turn that is running."""

import asyncio
import contextlib
import contextvars
import json
from collections.abc import Iterator
from typing import Any

from attrs import Factory, define, frozen

from addenda.context._api import NO_USAGE, Image, Place, Route, Span, Usage, to_plain, to_rich
from addenda.errors import ModelError, StateError
from addenda.loop._limits import Budget, Limits, Repeats
from addenda.renderers._api import literal


@frozen
class Finish:
    """What the model gave to `finish`."""

    value: Any

    @property
    def answer(self) -> str:
        """As text: JSON where that can state it."""
        try:
            plain = to_plain(self.value)
        except StateError:
            return literal(to_rich(self.value))
        return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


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
    images: list[Image] = Factory(list)  # that its cells have shown
    children: list[asyncio.Task[Any]] = Factory(list)  # the calls of `spawn`


class Current:
    """Which turn and which cell of one agent are running, for the tools that cells call."""

    def __init__(self, limits: Limits) -> None:
        self.cell = contextvars.ContextVar[Place | None]("cell", default=None)
        self._limits = limits
        self._turn: TurnState | None = None

    @property
    def turn(self) -> TurnState | None:
        return self._turn

    @property
    def budget(self) -> Budget:
        """The running turn's. Outside a turn, each request has a whole budget of its own."""
        return self._turn.budget if self._turn else Budget(self._limits)

    @contextlib.contextmanager
    def running(self, budget: Budget) -> Iterator[TurnState]:
        outer, self._turn = self._turn, TurnState(budget)
        try:
            yield self._turn
        finally:
            self._turn = outer
