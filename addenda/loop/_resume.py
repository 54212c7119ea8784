"""Bringing a stored session's dict and variables back, and saying what could not be."""

from addenda._util.aio import in_thread
from addenda.events import CellEnded
from addenda.loop._session import Session
from addenda.renderers._api import read_literal, state_of

_MOST_NAMED = 40


def resume_dict(session: Session) -> None:
    """The prompt is the truth, so the baseline is read from it."""
    transcript, repl = session.log.transcript, session.repl
    session.baseline = state_of(transcript.prompt)
    repl.reset(session.baseline)
    cell = transcript.last_cell
    if isinstance(cell, CellEnded) and cell.memory:  # the host may have died before telling it
        repl.memory = read_literal(cell.memory)
        repl.reset(session.baseline | {"memory": repl.memory})
        repl.memory_moved = True


async def resume_variables(session: Session) -> str | None:
    """Returns the line for the model, if anything is not as it knows it."""
    transcript, repl = session.log.transcript, session.repl
    if transcript.last_finished is None:
        return None
    after, unsaved = await in_thread(repl.restore_variables)
    known = [*session.baseline.get("symbols", ()), *unsaved]
    listed = "..." not in repl.symbols  # else the table is full, and absence from it says nothing
    lost = [
        n
        for n in dict.fromkeys(known)
        if n != "..." and n not in repl.symbols and (listed or n in unsaved)
    ]
    facts = []
    if after and after != str(transcript.last_finished):
        facts.append(f"variables are as they were after {after}, without what later cells did")
    if lost:
        more = f" and {len(lost) - _MOST_NAMED} more" if len(lost) > _MOST_NAMED else ""
        facts.append(f"these variables are lost: {', '.join(lost[:_MOST_NAMED])}{more}")
    if transcript.just_forked:
        facts.append("it is a fork, and files were not rewound to this step")
    return f"[The session was resumed; {'; '.join(facts)}.]" if facts else None
