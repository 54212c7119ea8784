"""A running session: the one owner of its journal, its dict, its sandbox and its files.

The turn loop moves a session with a few verbs:

- `catch_up`, between turns, takes in all that has happened since the last one.
- `prepare`, before each of the host's messages, reads what the dict is to state next.
- `tell` appends that message, with the delta.
- `run_cell` runs one cell and records its result. `run_reply` does so for all of a reply's cells.
- `snapshot` and `restore` put the session as it stood at a place. Resume, undo and handoff are
  each one call of the two, and a forked child is a snapshot that is stored and then resumed.

`restore` is safe against a crash. It writes the journal first, which is all that the prompt needs.
The files and the variables then follow the journal, in steps that can be repeated, and they do so
before the session is next used, in whichever process that is.
"""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Literal

from attrs import evolve

from addenda._util.aio import Stop, discard_error, in_thread, outlast, to_the_end
from addenda._util.log import ignoring
from addenda.context._data._images import Image
from addenda.context._files import FileChange
from addenda.context._messages import Place
from addenda.errors import ConfigError
from addenda.events import CellEnded, CellStarted, OutputStreamed
from addenda.journal._snapshots import Snapshot
from addenda.loop._advice import Advice
from addenda.loop._calls._decisions import Decisions, brief
from addenda.loop._calls._grants import Grants
from addenda.loop._calls._toolbox import Toolbox
from addenda.loop._coaching import Coach
from addenda.loop._limits import Current, Limits, TurnState
from addenda.loop._options import AgentKeywords
from addenda.loop._requests import Requester, Routing
from addenda.loop._session._history import read_history, tell_history
from addenda.loop._session._opening import (
    Parent,
    find_secrets,
    open_backend,
    open_log,
    open_servers,
    start_tracing,
)
from addenda.loop._session._state import SessionDict
from addenda.loop._skills import Skills, skill_folders
from addenda.models._protocol import Model
from addenda.renderers._instructions import (
    AFTER_FINISH,
    AFTER_WAITING,
    CANNOT_SEE,
    INTERRUPTED,
    NEVER_STARTED,
    NOT_RUN,
    RESUMED,
    STYLE,
    WAITS,
)
from addenda.renderers._literals import literal
from addenda.renderers._replies._reading import Action, call_ids_of
from addenda.renderers._values import as_told
from addenda.sandbox._cell import Cell, Stream, fit_result, grants_lacked
from addenda.sandbox._host._programs import Programs
from addenda.sandbox._host._writes import Writes
from addenda.sandbox._options import make_repl
from addenda.sandbox._repl import MAX_CODE_CHARS
from addenda.tools._permissions import Permissions
from addenda.tools._table import OpTable
from addenda.workspace._record import FileRecord, new_ledgers
from addenda.workspace._undoing import finish_undo
from addenda.workspace._workspace import Workspace


class Session:
    """The session that the options name, opened or created. `closing` gets what must be closed."""

    def __init__(
        self,
        model: str | Model | None,
        options: AgentKeywords,
        closing: contextlib.ExitStack,
        parent: Parent | None = None,
    ) -> None:
        self.options = options
        # Bad options are refused here, before anything is stored.
        skills = skill_folders(options["skills"])
        self.untold_history = read_history(options["history"] or ())
        backend = parent.backend if parent else open_backend(options, skills)
        own_tools, root = OpTable(options["tools"]), backend.access.workspace
        self.log = log = open_log(options, backend, parent, closing)
        if self.untold_history and log.transcript.messages:
            raise ConfigError(f"the session {log.id} has begun, so it cannot start from history")

        self.advice = parent.advice.for_a_child() if parent else Advice()
        self.current = Current(Limits(cost=options["max_cost"], seconds=options["max_time"]))
        self.permissions = (
            parent.permissions
            if parent
            else Permissions(options["approve"], options["yolo"], log.warn)
        )
        can_get_a_yes = not options["approve_commands"] or not self.permissions.nobody_to_ask
        may_agree = can_get_a_yes and not options["read_only"]
        programs = Programs(
            lambda command: self.toolbox.approve_command(command), are_expected=may_agree
        )
        ledgers = (parent and parent.ledgers) or new_ledgers(
            log, backend.access, is_kept=options["keep_workspace"]
        )
        self.repl = make_repl(
            backend,
            options,
            programs,
            log.variables,
            writes=Writes(ledgers, lambda question: self.toolbox.agree_to_write(question)),
            secrets=parent.secrets if parent else None,
            is_child=bool(parent),
        )
        closing.callback(self.repl.close)
        log.hide_secrets = self.repl.secrets.hide

        self.workspace = None
        if options["workspace"] is not None:
            self.workspace = Workspace(
                self.repl,
                approved_writes=options["approve_writes"],
                approved_commands=options["approve_commands"],
                unconfined_shell=options["unconfined_shell"],
            )
            closing.callback(self.workspace.close)
        self.files = FileRecord(log, self.repl, self.workspace, is_kept=options["keep_workspace"])
        closing.callback(self.files.close)

        self.routing = Routing(model, options, log)
        closing.callback(self.routing.close)
        self.other_model = parent.other_model if parent else self.routing.other_model
        self.requester = Requester(
            self.routing, log, self.advice, self.current, options["max_retries"]
        )

        start_tracing(options, log, secrets := find_secrets(options))
        self.toolbox: Toolbox = Toolbox(
            self.repl,
            log,
            self.advice,
            self.current,
            self.permissions,
            secrets,
            workspace=self.workspace,
            read_only=options["read_only"],
            is_child=bool(parent),
        )
        self.toolbox.add(own_tools)
        if servers := open_servers(options, root):
            closing.callback(servers.close)
            self.toolbox.add_servers(servers)
        self.decisions = Decisions(log, self.toolbox, self.repl, self.files)
        self.grants = Grants(self.repl, log, self.permissions)
        closing.callback(self.grants.close)

        self.coach = Coach(options["coaching"], log, self.toolbox)
        listed = Skills(skills, None if options["skills"] is None else root, log.warn)
        self.state = SessionDict(
            log,
            self.repl,
            self.workspace,
            self.toolbox,
            self.routing,
            options,
            listed,
            self.files,
            self.coach,
        )
        self.tell = self.state.tell
        self._variables_are_due = False
        self._has_new_sandbox = bool(log.transcript.frozen)  # until the variables are loaded
        if log.transcript.frozen:
            self.restore(self.snapshot())
            self.files.user_edits = self.state.of_workspace("user_edits")

    # Bringing the prompt up to date

    async def catch_up(self) -> None:
        """Between turns, append the results that a crash left out, and the messages that wait."""
        await self.catch_up_with_files()
        await self.prepare()
        self.answer_open_cells()
        self.decisions.report_unsettled()
        self.state.tell_queued(evolve(self.log.transcript.last_place, cell=1))

    async def catch_up_with_files(self) -> None:
        """Between turns and before all else, finish an undo and record the user's own edits."""
        if self.log.transcript.unfinished_undo:  # a crash or a full disk interrupted it
            await in_thread(self.finish_undo)
        await self.files.look()

    async def prepare(self) -> None:
        """Read all that may have changed outside the cells, for the next message to state.

        That is the inbox, the chosen model, the instructions and the host's part of the dict.
        """

        async def own_instructions() -> dict[str, str]:
            own = {"instructions": self.options["instructions"] or ""}
            return {"style": STYLE, **self.toolbox.instructions, **own, **self.current.instructions}

        self.watch_git()
        self.log.read_inbox()
        await self.routing.apply_choice(self.requester.describe)
        await self.toolbox.connect()
        instructions = await self.advice.around("system_prompt", own_instructions)()
        if not all(isinstance(text, str | None) for text in instructions.values()):
            raise ConfigError("system_prompt advice must return a dict of named texts")
        await self.load_variables()
        await self.state.refresh(instructions)
        if history := self.untold_history:
            self.untold_history = []
            tell_history(history, self.log, self.state)

    def watch_git(self) -> None:
        """Warn the user if a file that makes git run programs has changed."""
        if self.workspace and (changed := self.workspace.changed_git_files()):
            files = ", ".join(changed)
            self.log.warn(f"{files} changed; git may run what is there outside the sandbox")

    # Running cells. Every cell that a reply asks for gets a result, whatever happens.

    async def run_reply(self, actions: Sequence[Action], turn: TurnState) -> list[str]:
        """Run a reply's cells in order, up to one that fails or finishes. Returns their results.

        A cancellation stops the running cell, and is raised only once every cell has its result.
        """
        stop, failed, results = Stop(), False, []
        for number, action in enumerate(actions, start=1):
            place, is_last = evolve(turn.place, cell=number), number == len(actions)
            cell, result = None, AFTER_FINISH if turn.finished else NOT_RUN
            result = AFTER_WAITING if turn.deferred else result
            if not failed and not turn.finished and not turn.deferred:
                cell, result = await self.run_cell(place, action.code, "model", turn, stop)
                failed = cell.error is not None or stop.is_set()
            results.append(result)
            try:
                if cell and not stop.is_set():
                    await self.grants.offer_lacked(place, grants_lacked(cell))
                if is_last and not stop.is_set():
                    await self.prepare()
            finally:
                images = cell.images if cell else ()
                self.tell(
                    "result",
                    place,
                    result,
                    call_id=action.call_id,
                    is_error=failed,
                    ends_step=is_last,
                    images=images,
                )
        if stop.is_set():
            self.watch_git()
            stop.raise_if_set()
        return results

    async def run_cell(
        self, place: Place, code: str, by: Literal["model", "user"], turn: TurnState, stop: Stop
    ) -> tuple[Cell, str]:
        """Run one cell and record it. Returns it, and its result as the model is to read it.

        A cancellation only sets `stop`, for the caller to raise once the model has been told.
        """
        loop, log, repl = asyncio.get_running_loop(), self.log, self.repl
        memory = repl.mirror.memory

        def on_output(command: str | None, stream: Stream, text: str) -> None:
            loop.call_soon_threadsafe(log.record, OutputStreamed(place, stream, text, command))

        def run(source: str) -> Cell:
            log.flush()  # so that no other host can take the cell for one that never started
            self.current.cell.set(place)
            on_own = functools.partial(on_output, None)
            return repl.run(source, str(place), on_own, loop, stop, on_command_output=on_output)

        async def run_cell(source: str) -> Cell:
            # Of code that is too long to run, only enough is kept for replay to refuse it too.
            log.record(CellStarted(place, source[: MAX_CODE_CHARS + 1], by))
            async with self.grants.around(place, source[:MAX_CODE_CHARS], stop):
                return await to_the_end(functools.partial(run, source), stop)

        async with self.files.recording(place, stop, in_a_reply=by == "model"):
            try:
                cell = await self.advice.around("run_cell", run_cell)(code)
            finally:
                await _end_children(turn, stop)
            result = fit_result(cell, repl.bounds.result_chars)
            # Again, since colours that split a secret are now gone.
            result = result._replace(text=repl.secrets.hide(result.text))
            turn.images += cell.images
            lines = [WAITS.format(action=brief(action)) for action in turn.deferred]
            if by == "model" and not turn.finished and not lines:
                lines += filter(None, [self.coach.after_cell(code, cell, self.state.baseline)])
            if cell.images and not self.routing.route.vision:
                lines.insert(0, CANNOT_SEE)
            ended = CellEnded(
                place,
                result.text,
                cell.status,
                round(cell.seconds, 4),
                memory=None if repl.mirror.memory is memory else literal(repl.mirror.memory),
                reminder="\n".join(lines) or None,
                images=cell.images,
                cut=result.cut,
                unstored_calls=self.toolbox.end_cell(),
            )
            log.record(ended)
        return cell, as_told(ended)

    def answer_open_cells(self) -> None:
        """If the host failed in the middle of a step, give its cells results. None runs again."""
        transcript = self.log.transcript
        newest_first = reversed(transcript.messages)
        since = list(itertools.takewhile(lambda m: m.role != "assistant", newest_first))
        if transcript.answered or len(since) == len(transcript.messages):
            return
        asked = transcript.messages[-len(since) - 1]
        call_ids = call_ids_of(asked, self.routing.route.actions)
        for number, call_id in enumerate(call_ids[len(since) :], start=len(since) + 1):
            place, result, failed = evolve(asked.place, cell=number), NEVER_STARTED, True
            images: tuple[Image, ...] = ()
            match transcript.last_cell:
                case CellEnded() as ended if ended.place == place:
                    result, failed, images = as_told(ended), ended.status != "ok", ended.images
                case CellStarted(started) if started == place:
                    result = INTERRUPTED
            self.tell(
                "result",
                place,
                result,
                call_id=call_id,
                is_error=failed,
                ends_step=False,
                images=images,
            )

    # Putting the session as it stood

    def snapshot(self, place: Place | None = None) -> Snapshot:
        """The session as it stood just before `place`, or as it stands."""
        return self.log.snapshot(place)

    def restore(self, snapshot: Snapshot) -> None:
        """Make the session stand where the snapshot does.

        The journal and the dict move now. The files follow in `finish_undo`, and the variables in
        `load_variables`, since those are slow and an opened session may never be used.
        """
        self.log.restore(snapshot)
        if snapshot.has_variables:
            self._variables_are_due = True
            self.repl.variables.forget()
        self.state.follow_journal()

    def finish_undo(self) -> tuple[list[FileChange], dict[str, str]]:
        """Carry out the rest of the journal's last undo. Returns its files, and the failures."""
        if not (undone := self.log.transcript.unfinished_undo):
            return [], {}
        self.log.variables.go_on_from(self.snapshot(undone.step).variables, undone.place)
        return finish_undo(self.files, undone, read_only=self.options["read_only"])

    async def load_variables(self) -> None:
        """Give cells the tools, and then the variables if `restore` has left that to do."""
        await self.toolbox.connect()  # first, since a saved variable may be a tool
        if self._variables_are_due:
            await in_thread(self.load_variables_now)

    def load_variables_now(self) -> list[str]:
        """Load the variables, blocking until that is done. Returns what did not come back."""
        has_any = self.log.transcript.last_finished or self.state.baseline.get("symbols")
        missing = self._load_newest_save() if has_any else []
        self._variables_are_due = self._has_new_sandbox = False
        return missing

    def _load_newest_save(self) -> list[str]:
        """Load the newest save, and have the model told how that differs from what it knows."""
        transcript, variables, facts = self.log.transcript, self.repl.variables, []
        is_new_sandbox = self._has_new_sandbox
        restored, known = variables.restore(), self.state.baseline.get("symbols", ())
        if (after := restored.after) and _is_before(after, transcript.last_finished):
            facts.append(f"variables are as they were after {after}, without what later cells did")
        facts += variables.not_restored(restored, known, temp_is_gone=is_new_sandbox)
        if is_new_sandbox and (lost := self.repl.jobs.resume(self.state.of_workspace("jobs"))):
            facts.append(f"these jobs are lost, and no longer run: {'; '.join(lost)}")
        if is_new_sandbox and transcript.just_forked:
            facts.append("it is a fork, and files were not rewound to this step")
        self.state.news = RESUMED.format(facts="; ".join(facts)) if facts else None
        # The temp folder went when the session was closed, so that is not an undo's doing.
        return variables.not_restored(restored, known, temp_is_gone=False)


async def _end_children(turn: TurnState, stop: Stop) -> None:
    """End the cell's child agents, so that their usage and their files belong to that cell."""
    while running := [task for task in turn.children if not task.done()]:
        for task in running:
            if not task.cancelling():
                task.cancel()
        await outlast(running, stop)
        for task in running:
            discard_error(task)  # its cell is over, so there is nobody left to raise it to


def _is_before(saved_after: str, last_cell: Place | None) -> bool:
    """Whether a save lacks the last cell. It may be newer, if the application gave variables."""
    with ignoring(ConfigError):  # format 1 has the place from the worker
        return last_cell is not None and Place.parse(saved_after) < last_cell
    return True
