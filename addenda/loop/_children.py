"""Child agents: the tools `spawn` and `adopt`.

A child is a session of its own, with its own sandbox and journal, that takes one turn inside its
parent's cell. It shares the parent's walls, advice, approver and budget.
"""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from attrs import evolve

from addenda import events as ev
from addenda._util.aio import Stop, in_thread, to_the_end
from addenda._util.options import read_options
from addenda.context._data._plain import Data
from addenda.context._events import StopReason
from addenda.context._messages import NO_USAGE, Place
from addenda.journal._folder import new_session_id
from addenda.journal._log import Log
from addenda.loop._copies import Copies
from addenda.loop._options import AgentKeywords, RunKeywords
from addenda.loop._running import take_turn
from addenda.loop._session._session import FromParent, Parts, assemble
from addenda.loop._turn import Turn
from addenda.renderers._instructions import CHILDS_TASK
from addenda.sandbox._host._bridge import off_the_clock
from addenda.tools._op import tool
from addenda.tools._types import JsonSchema

MOST_DEPTH = 2  # a child may have children, and they may not
MOST_AT_ONCE, MOST_IN_A_TURN = 8, 200  # of one parent


def offer_children(parts: Parts, closing: contextlib.ExitStack, depth: int = 0) -> None:
    """Give the agent's cells `spawn`, and with a workspace `adopt`."""
    if parts.options["builtins"]:
        copies = closing.enter_context(contextlib.closing(Copies(parts)))
        tools = [Children(parts, copies, depth), *([copies] if parts.workspace else [])]
        parts.toolbox.add(tools, built_in=True)


class Children:
    """Those of one parent."""

    def __init__(self, parts: Parts, copies: Copies, depth: int) -> None:
        self._parts, self._copies, self._depth = parts, copies, depth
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
        parts = self._parts
        self._count_one_more()
        if model is not None:
            parts.other_model(model)  # refuses one that is not allowed
        terms: Data = {
            "output_type": JsonSchema(schema) if schema else None,
            "variables": variables,
        }
        terms["instructions"] = "\n".join(parts.terms.instructions.values()) or None
        given = read_options(RunKeywords, terms, "spawn")
        slots = self._slots.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MOST_AT_ONCE))
        with off_the_clock():
            async with slots:
                return await self._run(task, given, model, fork=fork, copy=copy)

    def _count_one_more(self) -> None:
        if self._depth >= MOST_DEPTH:
            raise RuntimeError(f"children may be only {MOST_DEPTH} deep; do this task yourself")
        if (turn := self._parts.current.turn) and (task := asyncio.current_task()):
            if len(turn.children) >= MOST_IN_A_TURN:
                raise RuntimeError(f"a turn may have only {MOST_IN_A_TURN} children")
            turn.children.append(task)

    async def _run(
        self, task: str, given: RunKeywords, model: str | None, *, fork: bool, copy: bool
    ) -> Any:
        parts, child_id, closing = self._parts, new_session_id(), contextlib.ExitStack()
        if why := parts.current.budget.overspent:
            raise RuntimeError(why)
        if not (cell := parts.current.cell.get()):  # the host's own call, between turns
            await parts.look_at_files()
            await parts.prepare()
            await in_thread(parts.repl.save_now)
        place = cell or parts.log.transcript.next_cell
        parts.log.record(ev.ChildStarted(place, child_id, task, fork))
        child: Parts | None = None
        reason: StopReason = "cancelled"
        wrote: list[str] = []
        try:
            opening = functools.partial(self._open, child_id, place, model, fork, copy, closing)
            child = await to_the_end(opening, stop := Stop())
            stop.raise_if_set()
            child.log.subscribe(lambda event: wrote.extend(self._writing_tools(event)))
            async with parts.files.while_waiting(place) if copy else contextlib.nullcontext():
                turn = await self._take_turn(child, child_id, task, given, model, fork)
            reason = turn.stop_reason
        except Exception as error:
            reason = "error"
            raise RuntimeError(f"the child {child_id} failed: {error}") from None
        finally:
            usage = child.log.transcript.usage if child else NO_USAGE
            ended = ev.ChildEnded(place, child_id, reason, usage, (*dict.fromkeys(wrote),))
            try:
                parts.log.record(ended)
            finally:  # even if the disk is full
                await to_the_end(closing.close, Stop())
        if reason != "answered":
            found = f". It said: {turn.answer}" if turn.answer else ""
            raise RuntimeError(f"the child {child_id} stopped as {reason}: {turn.error}{found}")
        value = turn.answer if turn.value is None and turn.answer != "null" else turn.value
        if not copy:
            return value
        changes = child.files.of_turn(turn.number)
        return {"value": value} | await in_thread(lambda: self._copies.keep(child_id, changes))

    def _writing_tools(self, event: ev.Event) -> tuple[str, ...]:
        toolbox = self._parts.toolbox
        if isinstance(event, ev.ToolEnded) and event.ran and event.name in toolbox.given:
            return (event.name,) if toolbox.table[event.name].tag != "read" else ()
        return event.wrote if isinstance(event, ev.ChildEnded) else ()

    async def _take_turn(
        self,
        child: Parts,
        child_id: str,
        task: str,
        given: RunKeywords,
        model: str | None,
        fork: bool,
    ) -> Turn:
        """The first of some siblings writes their prefix to the cache, and the others read it."""
        parts, key = self._parts, (self._parts.log.transcript.turn, model, fork)
        is_first = key not in self._cached
        cached = self._cached.setdefault(key, asyncio.Event())

        def pass_on(event: ev.Event) -> None:
            parts.log.record(ev.ChildEvent(child_id, event))
            if isinstance(event, ev.TextStreamed | ev.ReplyReceived):
                cached.set()

        child.log.subscribe(pass_on)
        if not is_first and not (fork and model is None):  # whose prefix the parent has written
            await cached.wait()
        try:
            with child.current.running(parts.current.budget.for_a_child()) as call:
                return await take_turn(child, call.budget, CHILDS_TASK.format(task=task), given)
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
    ) -> Parts:
        parts, backend = self._parts, self._parts.repl.backend
        if copy:
            backend = evolve(backend, access=backend.access.in_a_copy(self._copies.make(child_id)))
        own: Data = {"session_id": child_id, "workspace": backend.access.workspace}
        own |= {"keep_workspace": copy, "mcp_servers": None, "history": (), "output_type": None}
        own["tools"] = [op for op in parts.toolbox.table if op.python_name in parts.toolbox.given]
        if not fork:
            own["context"] = None
        if model is not None:  # what the user stated of the parent's model
            own |= {"context_limit": None, "actions": "auto", "vision": None, "effort": None}
        options = read_options(AgentKeywords, {**parts.options, **own}, "spawn")
        seed: Callable[[Log], None] = functools.partial(self._seed, place, model is None, fork)
        inherited = FromParent(
            parts.log.folder.id, backend, parts.advice, parts.permissions, parts.other_model, seed
        )
        chosen = parts.routing.in_force if model is None else parts.other_model(model)
        child = assemble(chosen, options, closing, inherited)
        offer_children(child, closing, self._depth + 1)
        return child

    def _seed(self, place: Place, is_same_model: bool, fork: bool, log: Log) -> None:
        """A fork starts as its parent stood before the running step, whose request is cached."""
        parent = self._parts.log
        old = parent.transcript
        if is_same_model or fork:
            log.record(ev.Routed(self._parts.routing.route))
        if not fork:
            return
        assert old.frozen
        step = evolve(place, cell=1) if old.in_turn else place
        messages = [message for message in old.messages if message.place < step]
        saves = parent.folder.saved_variables(step)
        saves.pass_to(log.variables)
        last = Place.parse(saved.after) if (saved := saves.newest_line()) else None
        for app, text in old.notes.items():
            log.record(ev.NoteSet(app, text))
        log.record(old.frozen)
        for message in messages:
            log.record(ev.MessageAdded(message))
        ends = tuple(end for end in old.request_ends if end <= len(messages))
        log.record(ev.Inherited(old.turn, (), NO_USAGE, NO_USAGE, None, 0, last, ends))
