"""Undo: choosing the step to go back to, and saying what could not be taken back.

The move itself is `Session.restore`, which a crash cannot leave half done.
"""

from collections.abc import Sequence

from attrs import field, frozen

from addenda import events as ev
from addenda._util.aio import Stop, in_thread, to_the_end
from addenda.context._files import FileChange
from addenda.context._messages import Place
from addenda.errors import ConfigError
from addenda.journal._lines import Record
from addenda.journal._snapshots import standing, starts
from addenda.loop._session._session import Session
from addenda.renderers._instructions import NOT_UNDONE
from addenda.renderers._values import cut_text
from addenda.sandbox._access._access import Grant
from addenda.workspace._trees import render_changed_files
from addenda.workspace._undoing import plan_undo

_MOST_NAMED = 10


@frozen
class Undo:
    """What an undo did, and what it could not."""

    step: str  # the session stands as it did before this
    message: str | None  # the user's, if its whole turn was undone
    files: tuple[FileChange, ...]  # the changes that it made
    conflicts: tuple[str, ...]  # paths that it left alone, since the user has changed them too
    remains: tuple[str, ...]  # a sentence for each thing that it could not take back

    _is_redo: bool = field(default=False, repr=False)

    def __str__(self) -> str:
        lines = ["the undo is taken back" if self._is_redo else f"back to before {self.step}"]
        if self.files:
            lines.append(f"files: {render_changed_files({c.path: c.kind for c in self.files})}")
        if self.conflicts:
            lines.append(
                f"left alone, since you may have changed them too: {_some(self.conflicts)}"
            )
            lines.append("to overwrite those, redo, and then undo with --force")
        return "\n".join([*lines, *(f"not taken back: {remain}" for remain in self.remains)])


async def undo(session: Session, step: str | None, *, force: bool, is_redo: bool) -> Undo:
    """Take the session back to before `step` or its last turn, or take back the last undo.

    Once it has begun to change things, a cancellation waits for its end.
    """
    if not session.log.transcript.frozen:
        raise ConfigError("there is nothing to undo")
    unfinished = session.log.transcript.unfinished_undo
    if unfinished and step is None and unfinished.is_redo == is_redo:  # this is its second try
        made, failed = await in_thread(session.finish_undo)
        return Undo(str(unfinished.step), None, tuple(made), (), tuple(_by_reason(failed)), is_redo)
    await session.catch_up_with_files()
    await session.toolbox.connect()  # to know which tools write, and since a variable may be one
    if not session.log.variables.newest_line():
        await session.load_variables()  # those of release 0.1 must be saved anew, for a redo
    # All in one thread. A task would not do, since an event loop that closes cancels every task.
    done = await to_the_end(lambda: _undo(session, step, force, is_redo), stop := Stop())
    stop.raise_if_set()
    return done


def _undo(session: Session, step: str | None, force: bool, is_redo: bool) -> Undo:
    log = session.log
    snapshot = session.snapshot(_target(log.stored_records(), step, is_redo))
    session.repl.variables.save_now()  # for a redo
    session.repl.jobs.stop_since(snapshot.later[0].time)
    session.repl.exit_worker()  # so that no thread or open file writes after the plan
    snapshot = session.snapshot(snapshot.place)  # whose records are read after the plan's look
    plan, planned = plan_undo(session.files, snapshot, force=force)
    effects = [] if is_redo else _lasting_effects(session, snapshot.later)
    session.restore(snapshot.for_undo(planned, log.meter.sizes(), is_redo=is_redo))
    made, failed = session.finish_undo()
    lost = session.load_variables_now()
    saved, last_cell = snapshot.variables.newest_line(), snapshot.transcript.last_finished
    if saved and last_cell and saved.after != str(last_cell) and "/" in saved.after:
        lost.insert(0, f"the variables are as they were after {saved.after}, their last save")
    remains = [*effects, *_by_reason(plan.unkept | failed)]
    if remains and not is_redo:
        told = NOT_UNDONE.format(remains=cut_text("; ".join(remains), 1000))
        log.record(ev.MessageQueued(told, "undo"))
    log.sync()
    opening = snapshot.later[0].event
    message = opening.text if isinstance(opening, ev.TurnStarted) and opening.by == "user" else None
    return Undo(
        step=str(snapshot.place),
        message=message,
        files=tuple(made),
        conflicts=tuple(plan.conflicts),
        remains=(*remains, *lost),
        is_redo=is_redo,
    )


def _target(records: Sequence[Record], step: str | None, is_redo: bool) -> Place:
    """The step to go back to."""
    if step is not None:
        if (place := Place.parse(step)) not in starts(records):
            raise ConfigError(f"the session has no turn, step or undo named {place}")
        return place
    for record in reversed(standing(records)):
        match record.event:
            case ev.Undone(place, is_redo=False) if is_redo:
                return place
            case ev.TurnStarted() if is_redo:
                break
            case ev.TurnStarted(turn, by="user"):
                return Place(turn)
    raise ConfigError(f"there is nothing to {'redo' if is_redo else 'undo'}")


def _lasting_effects(session: Session, since: Sequence[Record]) -> list[str]:
    """What cells did outside the workspace and the sandbox, which no undo can take back."""
    events, toolbox = [record.event for record in since], session.toolbox
    reads = {op.python_name for op in toolbox.table if op.tag == "read"}
    own = toolbox.names - set(toolbox.given)
    asked = {e.key for e in events if isinstance(e, ev.PermissionDecided) and e.allowed}
    asked |= {e.name for e in events if isinstance(e, ev.CallDeferred)}
    ran = [e.name for e in events if isinstance(e, ev.ToolEnded) and e.ran]
    # A tool that this agent was not given is known to write only by its having needed permission.
    writers = [n for n in ran if n not in own | reads and (n in toolbox.names or n in asked)]
    writers += [name for e in events if isinstance(e, ev.ChildEnded) for name in e.wrote]
    effects = [f"calls of {_some(list(dict.fromkeys(writers)))}"] if writers else []
    if jobs := session.repl.jobs.running():
        effects.append(f"earlier jobs, which still run: {_some(jobs)}")
    if any(isinstance(event, ev.CellStarted) for event in events):
        stated = session.state.baseline.get("access", {})
        granted = [grant for grant in map(Grant.of_flag, sorted(asked)) if grant]
        had_hosts = stated.get("hosts") or any(grant.kind == "host" for grant in granted)
        if stated.get("network") or had_hosts or stated.get("isolation") == "none":
            effects.append("whatever cells did on the network")
        own_folders = (
            (session.state.baseline.get("workspace") or {}).get("root"),
            "$TMPDIR",
            "/dev/shm",
            (recording := session.repl.writes.ledgers.recording) and recording.git,
        )
        written = [*stated.get("write", ()), *(g.target for g in granted if g.kind == "write")]
        if outside := [path for path in dict.fromkeys(written) if path not in own_folders]:
            effects.append(f"whatever cells wrote in {_some(outside)}")
    return effects


def _by_reason(paths: dict[str, str]) -> list[str]:
    reasons = dict.fromkeys(paths.values())
    return [f"{_some([p for p in paths if paths[p] == why])} ({why})" for why in reasons]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
