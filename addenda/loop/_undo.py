"""Undo: putting the prompt, `memory`, the variables and the files back as they stood at a step.

The order makes it safe against a crash. First the whole plan goes to the journal, as `Undone`,
which is all that the prompt needs. Then `finish_undo` carries out the rest, in steps that can be
repeated. A session that is opened with an unfinished undo finishes it.
"""

import functools
import os
from collections.abc import Sequence

from attrs import evolve, frozen

from addenda import events as ev
from addenda._util.aio import Stop, to_the_end
from addenda.context._files import FileChange, is_bytecode, worth_showing
from addenda.context._messages import Place
from addenda.context._transcript import Transcript, break_between
from addenda.errors import ConfigError
from addenda.journal._lines import Record
from addenda.journal._snapshots import Cursor, standing, starts
from addenda.loop._session._session import Parts
from addenda.renderers._dialects._align import common_length
from addenda.renderers._instructions import NOT_UNDONE
from addenda.renderers._values import cut_text
from addenda.workspace._restoring import FilePlan, plan_taking_back
from addenda.workspace._scanning import touched_folders
from addenda.workspace._trees import render_changed_files

_MOST_NAMED = 10
_CLOCK_SLACK = 0.005  # a file's times come from a coarser clock than the journal's


@frozen
class Undo:
    """What an undo did, and what it could not."""

    step: str  # the session stands as it did before this
    message: str | None  # the user's, if its whole turn was undone
    files: tuple[FileChange, ...]  # that it made
    conflicts: tuple[str, ...]  # paths that it left alone, since the user has changed them too
    remains: tuple[str, ...]  # a sentence for each thing that it could not take back

    def __str__(self) -> str:
        lines = [f"back to before {self.step}"]
        if self.files:
            lines.append(f"files: {render_changed_files({c.path: c.kind for c in self.files})}")
        if self.conflicts:
            lines.append(
                f"left alone, since you may have changed them too: {_some(self.conflicts)}"
            )
            lines.append("to overwrite those, redo, and then undo with --force")
        return "\n".join([*lines, *(f"not taken back: {remain}" for remain in self.remains)])


async def undo(parts: Parts, step: str | None, *, force: bool, is_redo: bool) -> Undo:
    """Once it has begun to change things, a cancellation waits for its end."""
    if not parts.log.transcript.frozen:
        raise ConfigError("there is nothing to undo")
    await parts.look_at_files()
    await parts.toolbox.connect()  # since a saved variable may be a tool
    if not parts.log.variables.newest_line():
        await parts.state.open()  # those of release 0.1 must be loaded, to be saved for a redo
    done = await to_the_end(lambda: _undo(parts, step, force, is_redo), stop := Stop())
    stop.raise_if_set()
    return done


def _undo(parts: Parts, step: str | None, force: bool, is_redo: bool) -> Undo:
    log, place = parts.log, parts.log.transcript.next_cell
    parts.files.before_turn(place, thorough=True)
    parts.files.wait()
    records = log.stored_records()
    target, index = _target(records, step, is_redo)
    then, since = Cursor(), records[index:]
    for record in records[: index + isinstance(since[0].event, ev.RequestSent)]:
        then.feed(record.event)
    plan, effects = _plan_files(parts, records, index, force), _lasting_effects(parts, since)

    parts.repl.save_now()  # for a redo
    undone = _back_to(then.transcript, log.transcript, place, target)
    log.record(
        ev.BreakDeclared("undo", sum(log.meter.sizes()[0 if undone.frozen else undone.kept + 1 :]))
    )
    pending = _still_waiting(then.transcript, since)
    log.record(evolve(undone, pending=pending, files=tuple(plan.changes), is_redo=is_redo))
    log.sync()
    failed = parts.finish_undo()
    lost = parts.state.rewind()

    saved = log.folder.saved_variables(target).newest_line()
    last_cell = then.transcript.last_finished
    if saved and last_cell and saved.after != str(last_cell) and "/" in saved.after:
        lost.insert(0, f"the variables are as they were after {saved.after}, their last save")
    effects = [] if is_redo else effects
    remains = [*effects, *_by_reason(plan.unkept | failed)]
    if remains and not is_redo:
        told = NOT_UNDONE.format(remains=cut_text("; ".join(remains), 1000))
        log.record(ev.MessageQueued(told, "undo"))
    log.sync()
    opening = since[0].event
    return Undo(
        step=str(target),
        message=opening.text
        if isinstance(opening, ev.TurnStarted) and opening.by == "user"
        else None,
        files=tuple(worth_showing(c for c in plan.changes if c.path not in failed)),
        conflicts=tuple(plan.conflicts),
        remains=(*remains, *lost),
    )


def _target(records: Sequence[Record], step: str | None, is_redo: bool) -> tuple[Place, int]:
    """The step to go back to, and the index of its first record."""
    begins = starts(records)
    if step is not None:
        if (place := Place.parse(step)) not in begins:
            raise ConfigError(f"the session has no turn, step or undo named {place}")
        return place, begins[place]
    for record in reversed(standing(records)):
        match record.event:
            case ev.Undone(place, is_redo=False) if is_redo:
                return place, begins[place]
            case ev.TurnStarted() if is_redo:
                break
            case ev.TurnStarted(turn, by="user"):
                return Place(turn), begins[Place(turn)]
    raise ConfigError(f"there is nothing to {'redo' if is_redo else 'undo'}")


def _back_to(then: Transcript, now: Transcript, place: Place, step: Place) -> ev.Undone:
    messages = then.messages
    if then.route and now.route and break_between(then.route, now.route) not in (None, "effort"):
        messages = [evolve(message, opaque=None) for message in messages]  # of another model
    kept = common_length(messages, now.messages)
    return ev.Undone(
        place,
        step,
        kept,
        tuple(messages[kept:]),
        frozen=then.frozen if then.frozen != now.frozen else None,
        request_ends=then.request_ends,
        answered=then.answered,
        request=tuple(then.request),
        request_turn=then.request_turn,
        goal=then.goal,
    )


def _still_waiting(then: Transcript, since: Sequence[Record]) -> tuple[ev.CallDeferred, ...]:
    """A call that has been decided never waits again, or it could be made twice."""
    events = [record.event for record in since]
    if any(isinstance(event, ev.Forked) for event in events):  # they are the original's
        return ()
    decided = {event.id for event in events if isinstance(event, ev.CallDecided)}
    return tuple(call for call in then.pending.values() if call.id not in decided)


def _plan_files(parts: Parts, records: Sequence[Record], index: int, force: bool) -> FilePlan:
    """Only from the newest record of the workspace, since an older one may be of another folder."""
    tree, since = parts.files.tree, [record.event for record in records[index:]]
    found = max((n for n, e in enumerate(since) if isinstance(e, ev.FilesFound)), default=0)
    changed = [e for e in since[found:] if isinstance(e, ev.FilesChanged) and tree is not None]
    is_there = functools.cache(lambda blob: parts.log.folder.blob_store().renew([blob]))
    plan = plan_taking_back(changed, lambda state: not is_there(state.blob), force=force)
    unkept = {path: why for path, why in plan.unkept.items() if not is_bytecode(path)}
    unrecorded = since if tree is None else since[:found]
    if parts.workspace and any(isinstance(event, ev.CellStarted) for event in unrecorded):
        unkept["any files that cells changed"] = "no record of this workspace was kept then"
    if parts.workspace and tree and any(isinstance(event, ev.CellStarted) for event in since):
        root, began = os.fspath(parts.workspace.root), records[index].time + _CLOCK_SLACK
        unkept = touched_folders(root, tree, began) | unkept
    return evolve(plan, unkept=unkept)


def _lasting_effects(parts: Parts, since: Sequence[Record]) -> list[str]:
    """What happened outside the workspace and the sandbox."""
    events, toolbox = [record.event for record in since], parts.toolbox
    reads = {op.python_name for op in toolbox.table if op.tag == "read"}
    own = toolbox.names - set(toolbox.given)
    asked = {e.key for e in events if isinstance(e, ev.PermissionDecided) and e.allowed}
    asked |= {e.name for e in events if isinstance(e, ev.CallDeferred)}
    ran = [e.name for e in events if isinstance(e, ev.ToolEnded) and e.ran]
    # A tool that this agent was not given is known to write only by its having needed permission.
    writers = [n for n in ran if n not in own | reads and (n in toolbox.names or n in asked)]
    writers += [name for e in events if isinstance(e, ev.ChildEnded) for name in e.wrote]
    effects = [f"calls of {_some(list(dict.fromkeys(writers)))}"] if writers else []
    if jobs := parts.repl.jobs.running():
        effects.append(f"jobs, which still run: {_some(jobs)}")
    if any(isinstance(event, ev.CellStarted) for event in events):
        stated = parts.state.baseline.get("access", {})
        if stated.get("network") or stated.get("hosts") or stated.get("isolation") == "none":
            effects.append("whatever cells did on the network")
        own_folders = (
            (parts.state.baseline.get("workspace") or {}).get("root"),
            "$TMPDIR",
            "/dev/shm",
        )
        if outside := [path for path in stated.get("write", ()) if path not in own_folders]:
            effects.append(f"whatever cells wrote in {_some(outside)}")
    return effects


def _by_reason(paths: dict[str, str]) -> list[str]:
    reasons = dict.fromkeys(paths.values())
    return [f"{_some([p for p in paths if paths[p] == why])} ({why})" for why in reasons]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
