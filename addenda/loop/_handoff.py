"""Going on in a fresh, linked journal, with the same sandbox and the same totals."""

import json
import os
from collections.abc import Iterator

import attrs

from addenda import __version__
from addenda import events as ev
from addenda._util.files import private
from addenda._util.log import ignoring
from addenda.context._api import Stored
from addenda.loop import _store
from addenda.loop._journal import Journal
from addenda.loop._records import JOURNAL
from addenda.loop._session import Session
from addenda.renderers._api import literal, rebase, state_of

MANIFEST_FORMAT = 1


def hand_off(session: Session, gist: str, reason: str) -> None:
    log, successor = session.log, _store.new_session_id()
    path, seed = log.journal.path, list(_seed(session, successor, gist))
    _write_manifest(session, successor, gist, reason)
    journal = Journal(_store.sibling(path, successor))
    for slot in _store.SLOTS:  # the worker goes on writing the files that it has open
        with ignoring(OSError):
            os.link(path.with_name(slot), journal.path.with_name(slot))
    log.move_to(journal, seed, ev.HandedOff(successor, reason[:500]))
    session.adopt(state_of(log.transcript.prompt))


def _seed(session: Session, successor: str, gist: str) -> Iterator[Stored]:
    old, workspace = session.log.transcript, session.repl.access.workspace
    rebased = rebase(old.prompt, len(old.messages), gist)
    assert old.frozen
    assert rebased.system
    root = str(workspace) if workspace else None
    yield ev.SessionStarted(JOURNAL.version, successor, __version__, root, session.id)
    yield ev.Inherited(
        old.turn,
        tuple(old.request),
        old.usage,
        old.turn_usage,
        old.goal,
        old.goal_steps,
        old.last_finished,
    )
    yield ev.Routed(session.route)
    yield from (ev.NoteSet(app, text) for app, text in old.notes.items())
    yield from map(ev.MessageQueued, old.queued)
    yield attrs.evolve(old.frozen, system=rebased.system)
    yield ev.MessageAdded(rebased.message)


def _write_manifest(session: Session, successor: str, gist: str, reason: str) -> None:
    """For people and other programs. The new journal does not depend on it."""
    transcript, stated = session.log.transcript, ("goal", "notes", "memory", "symbols")
    manifest = {
        "format": MANIFEST_FORMAT,
        "from": session.id,
        "to": successor,
        "reason": reason,
        **{key: literal(session.baseline.get(key)) for key in stated},
        "request": transcript.request,
        "gist": gist,
        "usage": attrs.asdict(transcript.usage),
    }
    path = session.log.journal.path.with_name("handoff.json")
    with ignoring(OSError), open(path, "w", opener=private) as file:
        json.dump(manifest, file, indent=1)
