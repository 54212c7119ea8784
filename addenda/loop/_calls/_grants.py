"""Asking the user at the walls: for a host or a path that a cell needs and may not reach.

A connection waits while the user is asked. A path cannot, since a running process keeps its walls.
So a path that a cell's code spells out is asked for before the cell, and any other after it.
"""

import asyncio
import concurrent.futures
import contextlib
import re
import threading
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from pathlib import Path
from typing import Any

from attrs import Factory, frozen

from addenda._util.aio import Stop, in_thread, outlast
from addenda._util.log import ignoring
from addenda.context._messages import Place
from addenda.errors import AddendaError
from addenda.events import MessageQueued, PermissionDecided, Said
from addenda.journal._log import Log
from addenda.renderers._instructions import GRANTED
from addenda.sandbox._access._access import Grant
from addenda.sandbox._access._network import Host
from addenda.sandbox._repl import Repl
from addenda.tools._permissions import Answer, PermissionRequest, Permissions, Reject, is_yes

_SECONDS_TO_WAIT_FOR_A_CELL = 120
_INSTALLER = re.compile(
    r"\b(?:pip3? .*\b(?:install|download)|uvx? |poetry |pdm |tox\b|nox\b|cargo )"
)
_WITH_DOWNLOADS = ", and to the hosts that its packages are downloaded from"


@frozen
class _RunningCell:
    """The cell during which the user can be asked for hosts, with the questions so far."""

    place: Place
    loop: asyncio.AbstractEventLoop
    questions: dict[Host, concurrent.futures.Future[bool]] = Factory(dict)
    downloads: set[Host] = Factory(set)  # hosts that a yes for this cell has covered too


class Grants:
    """Gets the user's answer on each grant that a cell needs, which holds as long as it says."""

    def __init__(self, repl: Repl, log: Log, permissions: Permissions) -> None:
        self._repl, self._log, self._permissions = repl, log, permissions
        self._cell: _RunningCell | None = None
        self._cell_changed = threading.Condition()
        self._is_closed = False
        self._open: list[concurrent.futures.Future[bool]] = []  # questions of a cell that has ended
        self._granted_at = 0.0
        self._for_one_cell: list[Grant] = []
        repl.ask_for_host = self._allows_host

    @contextlib.asynccontextmanager
    async def around(self, place: Place, code: str, stop: Stop) -> AsyncIterator[None]:
        """Ask what the cell in the body needs. A cancellation only sets `stop`."""
        if self._permissions.user:
            await _until_stopped([asyncio.ensure_future(self._ask_ahead(place, code))], stop)
        with self._cell_changed:
            cell = self._cell = _RunningCell(place, asyncio.get_running_loop())
            self._cell_changed.notify_all()
        try:
            yield
        finally:
            with self._cell_changed:
                self._cell = None
                self._open = [asked for asked in cell.questions.values() if not asked.done()]
            self._repl.end_connections_of_one_cell()
            # A job's question may outlast its cell. That yes then holds until the next one ends.
            await _until_stopped([*map(asyncio.wrap_future, self._open)], stop)
            if self._for_one_cell:
                await outlast([in_thread(self._take_back)], stop)

    async def offer_lacked(self, place: Place, lacked: Iterable[Grant]) -> None:
        """Ask for the paths that a cell lacked, unless the user has refused them before."""
        new = [
            g
            for g in lacked
            if g.kind != "host" and g.target not in self._repl.declined and self._is_open(g)
        ]
        if self._permissions.user:
            for grant in await self._ask_for_paths(place, new, "for the next cell"):
                self._log.record(MessageQueued(GRANTED.format(action=grant.action), "host"))

    async def for_named_path(self, path: Path, *, asks: bool) -> None:
        """Allow reading a path that the user has named, if it lies outside the walls."""
        grant, place = Grant("read", str(path.resolve())), self._log.transcript.next_cell
        if await in_thread(lambda: self._repl.can_read(Path(grant.target))):
            return
        if asks:
            await self._ask_for_paths(place, [grant], "for the next cell")
        else:
            await in_thread(lambda: self._allow_paths([grant], {grant: "allow_always"}))

    def close(self) -> None:
        with self._cell_changed:
            self._is_closed = True
            for question in (*self._open, *(self._cell.questions.values() if self._cell else ())):
                question.cancel()
            self._cell_changed.notify_all()

    # Paths

    async def _ask_ahead(self, place: Place, code: str) -> None:
        needed = await in_thread(lambda: self._repl.grants_needed(code))
        once = "for this cell, whose jobs end with it" if "start(" in code else "for this cell"
        await self._ask_for_paths(place, [*filter(self._is_open, needed)], once)

    def _is_open(self, grant: Grant) -> bool:
        """Whether the user has not said never for a folder above this path."""
        above = (
            Grant(kind, str(f)) for f in Path(grant.target).parents for kind in ("read", grant.kind)
        )
        return not any(self._permissions.known(each.flag) == "reject_always" for each in above)

    async def _ask_for_paths(self, place: Place, grants: list[Grant], once: str) -> list[Grant]:
        """Ask for each, and add those that are allowed to the walls. Returns those."""
        lost = await in_thread(self._repl.variables.unsaved) if grants else ()
        cost = f" (which loses the variables {', '.join(lost[:10])})" if lost else ""
        if not cost and not self._repl.variables.are_untouched:
            cost = " (which restarts the interpreter, with its variables)"
        recording = self._repl.writes.ledgers.recording
        answers = {}
        for grant in grants:
            no_undo = " with no undo" * (
                grant.kind == "write" and not (recording and recording.git == grant.target)
            )
            request = PermissionRequest(grant.flag, f"{grant.action}{no_undo}{cost}", once=once)
            answers[grant] = await self._ask(place, request)
        if allowed := [grant for grant, answer in answers.items() if is_yes(answer)]:
            await outlast([in_thread(lambda: self._allow_paths(allowed, answers))], stop := Stop())
            stop.raise_if_set()
        return allowed

    def _allow_paths(self, grants: list[Grant], answers: dict[Grant, Answer]) -> None:
        try:
            self._repl.allow_paths(grants)
            self._granted_at = self._granted_at if self._for_one_cell else time.time()
            self._for_one_cell += [grant for grant in grants if answers[grant] == "allow_once"]
        except AddendaError as error:
            self._log.warn(f"{grants[0].action} cannot be allowed: {error}")

    def _take_back(self) -> None:
        """Withdraw the paths that were allowed for one cell, and stop the jobs that have them."""
        grants, self._for_one_cell = self._for_one_cell, []
        self._repl.jobs.stop_since(self._granted_at)
        with ignoring(AddendaError):  # a sandbox that is gone has nothing left open
            self._repl.withdraw_paths(grants)

    # Hosts

    def _allows_host(self, host: Host) -> bool:
        """Answer the proxy, in its thread.

        Between cells the user may be typing or away, so a job's connection waits for the next cell.
        """
        if known := self._permissions.known(_key_of(host)):
            return self._follow(host, known)
        with self._cell_changed:
            if self._permissions.user:
                self._cell_changed.wait_for(
                    lambda: self._cell or self._is_closed, _SECONDS_TO_WAIT_FOR_A_CELL
                )
            if not (cell := self._cell) or not self._permissions.user:
                return False
            if host in cell.downloads:
                return True
            if not (question := cell.questions.get(host)):
                asking = self._ask_for_host(cell, host)
                question = cell.questions[host] = asyncio.run_coroutine_threadsafe(
                    asking, cell.loop
                )
        with ignoring(concurrent.futures.CancelledError, AddendaError):
            return question.result()
        return False

    async def _ask_for_host(self, cell: _RunningCell, host: Host) -> bool:
        is_registry = any(
            map(_INSTALLER.search, [*self._repl.awaited.commands, *self._repl.jobs.running()])
        )
        action = Grant("host", str(host)).action + _WITH_DOWNLOADS * is_registry
        request = PermissionRequest(_key_of(host), action, once="for this cell")
        with self._repl.waiting_for_user():
            answer = await self._ask(cell.place, request)
        if is_yes(answer) and is_registry:
            for other in await in_thread(lambda: self._repl.instance.download_hosts(host)):
                if not self._permissions.known(_key_of(other)) and other not in cell.questions:
                    cell.downloads.add(other)
                    self._permissions.remember(_key_of(other), answer)
                    self._log.record(Said(f"its packages come from {other}, which is allowed too"))
        return await in_thread(lambda: self._follow(host, answer))

    def _follow(self, host: Host, answer: Answer) -> bool:
        if is_yes(answer) and answer != "allow_once":
            self._repl.allow_host(host)
        return is_yes(answer)

    async def _ask(self, place: Place, request: PermissionRequest) -> Answer:
        answer = await self._permissions.ask_user(request)
        self._log.record(PermissionDecided(place, request.key, is_yes(answer)))
        if isinstance(answer, Reject):
            self._log.record(MessageQueued(answer.reason, "user"))
        if not is_yes(answer) and (grant := Grant.of_flag(request.key)):
            self._repl.declined.add(grant.target)
        return answer


def _key_of(host: Host) -> str:
    return Grant("host", str(host)).flag


async def _until_stopped(questions: "Sequence[asyncio.Future[Any]]", stop: Stop) -> None:
    """Wait for the answers. If the turn is stopped, the questions are withdrawn."""
    try:
        if questions and not stop.is_set():
            await asyncio.wait(questions)
    except asyncio.CancelledError as cancellation:
        stop.cancellation = cancellation
        stop.set()
    for question in questions:
        question.cancel()
    await outlast(questions, stop)
