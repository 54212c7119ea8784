"""Child agents: the tools `spawn` and `adopt`.

A child is a session of its own, with its own sandbox and journal, that takes one turn inside its
parent's cell. It shares the parent's walls, advice, approver and budget.
"""

import asyncio
import contextlib
import functools
import weakref
from typing import Any

from attrs import evolve

from addenda import events as ev
from addenda._util.aio import Stop, in_thread, to_the_end
from addenda._util.options import read_options
from addenda.context._data._plain import Data
from addenda.context._events import StopReason
from addenda.context._messages import NO_USAGE, Place
from addenda.journal._sessions import new_session_id
from addenda.loop._loop import AgentLoop
from addenda.loop._options import AgentKeywords, RunKeywords
from addenda.loop._session._opening import Parent, first_event
from addenda.loop._session._session import Session
from addenda.loop._turn import Turn
from addenda.renderers._instructions import CHILDS_TASK
from addenda.sandbox._host._bridge import off_the_clock
from addenda.tools._op import tool
from addenda.tools._types import JsonSchema
from addenda.workspace._child_copies import Copies

MOST_DEPTH = 2  # a child may have children, and they may not
MOST_AT_ONCE, MOST_IN_A_TURN = 8, 200  # children of one parent


def offer_children(session: Session, closing: contextlib.ExitStack, depth: int = 0) -> None:
    """Give the session's cells `spawn`, and with a workspace `adopt`."""
    if session.options["builtins"]:
        copies = Copies(session.files, session.repl, session.log.store, session.current.cell.get)
        closing.callback(copies.close)
        tools = [Children(session, copies, depth), *([copies] if session.workspace else [])]
        session.toolbox.add(tools, built_in=True)


class Children:
    """The child agents of one session, and the tool that starts them."""

    def __init__(self, session: Session, copies: Copies, depth: int) -> None:
        self._session, self._copies, self._depth = session, copies, depth
        self._slots: weakref.WeakKeyDictionary[object, asyncio.Semaphore] = (
            weakref.WeakKeyDictionary()
        )
        # By the turn, the model and whether they are forks: set once that prefix is in the cache.
        self._cached: dict[tuple[int, str | None, bool], asyncio.Event] = {}

    @tool
    async def spawn(
        self,
        task: str,
        fork: bool = False,
        model: str | None = None,
        schema: dict[str, Any] | None = None,
        variables: dict[str, Any] | None = None,
        copy: bool = False,
    ) -> Any:
        """Have a child agent do a large, separate task, and return its result. Threads run several.
        A fork knows this conversation and earlier cells' variables. With `copy` it gets its own
        workspace, and you get {"value", "id", "diff"}."""
        parent = self._session
        self._count_one_more()
        if model is not None:
            parent.other_model(model)  # refuses one that is not allowed
        keywords: Data = {
            "output_type": JsonSchema(schema) if schema else None,
            "variables": variables,
        }
        keywords["instructions"] = "\n".join(parent.current.instructions.values()) or None
        given = read_options(RunKeywords, keywords, "spawn")
        slots = self._slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MOST_AT_ONCE))
        with off_the_clock():
            async with slots:
                return await self._run(task, given, model, fork=fork, copy=copy)

    def _count_one_more(self) -> None:
        if self._depth >= MOST_DEPTH:
            raise RuntimeError(f"children may be only {MOST_DEPTH} deep; do this task yourself")
        if (turn := self._session.current.turn) and (task := asyncio.current_task()):
            if len(turn.children) >= MOST_IN_A_TURN:
                raise RuntimeError(f"a turn may have only {MOST_IN_A_TURN} children")
            turn.children.append(task)

    async def _run(
        self, task: str, given: RunKeywords, model: str | None, *, fork: bool, copy: bool
    ) -> Any:
        parent, child_id, closing = self._session, new_session_id(), contextlib.ExitStack()
        if why := parent.current.budget.overspent:
            raise RuntimeError(why)
        if not (cell := parent.current.cell.get()):  # the host's own call, between turns
            await parent.catch_up_with_files()
            await parent.prepare()
            await in_thread(parent.repl.variables.save_now)
        place = cell or parent.log.transcript.next_cell
        parent.log.record(ev.ChildStarted(place, child_id, task, fork))
        child: AgentLoop | None = None
        reason: StopReason = "cancelled"
        wrote: list[str] = []
        try:
            opening = functools.partial(self._open, child_id, place, model, fork, copy, closing)
            child = await to_the_end(opening, stop := Stop())
            stop.raise_if_set()
            child.session.log.subscribe(lambda event: wrote.extend(self._writing_tools(event)))
            turn = await self._take_turn(child, child_id, task, given, model, fork)
            reason = turn.stop_reason
        except Exception as error:
            reason = "error"
            raise RuntimeError(f"the child {child_id} failed: {error}") from None
        finally:
            usage = child.session.log.transcript.usage if child else NO_USAGE
            ended = ev.ChildEnded(place, child_id, reason, usage, (*dict.fromkeys(wrote),))
            try:
                parent.log.record(ended)
            finally:  # even if the disk is full
                await to_the_end(closing.close, Stop())
        if reason != "answered":
            found = f". It said: {turn.answer}" if turn.answer else ""
            raise RuntimeError(f"the child {child_id} stopped as {reason}: {turn.error}{found}")
        value = turn.answer if turn.value is None and turn.answer != "null" else turn.value
        if not copy:
            return value
        changes = child.session.files.of_turn(turn.number)
        return {"value": value} | await in_thread(lambda: self._copies.keep(child_id, changes))

    def _writing_tools(self, event: ev.Event) -> tuple[str, ...]:
        toolbox = self._session.toolbox
        if isinstance(event, ev.ToolEnded) and event.ran and event.name in toolbox.given:
            return (event.name,) if toolbox.table[event.name].tag != "read" else ()
        return event.wrote if isinstance(event, ev.ChildEnded) else ()

    async def _take_turn(
        self,
        child: AgentLoop,
        child_id: str,
        task: str,
        given: RunKeywords,
        model: str | None,
        fork: bool,
    ) -> Turn:
        """Take the child's turn. The first sibling goes ahead, to warm the cache for the rest."""
        parent, key = self._session, (self._session.log.transcript.turn, model, fork)
        is_first = key not in self._cached
        cached = self._cached.setdefault(key, asyncio.Event())

        def pass_on(event: ev.Event) -> None:
            parent.log.record(ev.ChildEvent(child_id, event))
            if isinstance(event, ev.TextStreamed | ev.ReplyReceived):
                cached.set()

        child.session.log.subscribe(pass_on)
        if not is_first and not (fork and model is None):  # the parent has cached a fork's prefix
            await cached.wait()
        try:
            with child.session.current.running(parent.current.budget.for_a_child()) as call:
                return await child.take_turn(call, CHILDS_TASK.format(task=task), given)
        finally:
            cached.set()

    def _open(
        self,
        child_id: str,
        place: Place,
        model: str | None,
        fork: bool,
        copy: bool,
        closing: contextlib.ExitStack,
    ) -> AgentLoop:
        parent, backend = self._session, self._session.repl.backend
        if copy:
            backend = evolve(backend, access=backend.access.in_a_copy(*self._copies.make(child_id)))
        own: Data = {"session_id": child_id, "workspace": backend.access.workspace}
        own |= {"keep_workspace": copy, "mcp_servers": None, "history": (), "output_type": None}
        own["tools"] = [op for op in parent.toolbox.table if op.python_name in parent.toolbox.given]
        if not fork:
            own["context"] = None
        if model is not None:  # these settings describe only the parent's model
            own |= {"context_limit": None, "actions": "auto", "vision": None, "effort": None}
        options = read_options(AgentKeywords, {**parent.options, **own}, "spawn")
        route = parent.routing.route if model is None else None
        shared = Parent(
            parent.log.id,
            backend,
            parent.advice,
            parent.permissions,
            parent.other_model,
            parent.repl.secrets,
            None if copy else parent.repl.writes.ledgers,
            route,
        )
        chosen = parent.routing.in_force if model is None else parent.other_model(model)
        if fork:  # it starts as its parent stood before the running step, whose request is cached
            step = evolve(place, cell=1) if parent.log.transcript.in_turn else place
            started = first_event(child_id, backend.access.workspace, spawned_by=parent.log.id)
            parent.log.stored.sibling(child_id).restore(parent.snapshot(step).for_child(started))
        child = AgentLoop(Session(chosen, options, closing, shared))
        offer_children(child.session, closing, self._depth + 1)
        return child
