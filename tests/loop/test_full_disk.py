"""The disk fills at each write of a call in turn. Once there is room, the session goes on."""

import contextlib
import itertools

import pytest

from addenda import lab
from addenda.errors import JournalError
from addenda.journal._lines import AppendOnlyFile
from addenda.loop import Decision, default_policy
from addenda.models import ScriptedModel
from addenda.sandbox._repl import Repl
from tests.support import body


def obey(prompt):
    """A message that starts with > is a cell to run."""
    last = prompt.messages[-1]
    _, marker, code = body(last).rpartition("> ")
    return {"code": code} if marker and last.kind == "turn" else {"text": "Done."}


CALLS = {
    "a turn": lambda agent: agent.run("> c = 3; write('c.txt', 'c')"),
    "a handoff": lambda agent: agent.run("> c = 3"),
    "an undo and a redo": lambda agent: (agent.undo(), agent.redo()),
    "a child": lambda agent: agent.run("> spawn('Say hello.')"),
}


class Disk:
    """Lets `room` more lines be appended to any journal. None is no limit."""

    def __init__(self, monkeypatch):
        self.room, self.was_full = None, False
        write = AppendOnlyFile._write

        def write_if_there_is_room(file, data):
            if self.room == 0:
                self.was_full = True
                raise JournalError("No space left on device")
            if self.room:
                self.room -= 1
            write(file, data)

        monkeypatch.setattr(AppendOnlyFile, "_write", write_if_there_is_room)


@pytest.fixture
def open_sandboxes(monkeypatch):
    found, start, close = set(), Repl.__init__, Repl.close

    def noting_start(repl, *arguments, **keywords):
        start(repl, *arguments, **keywords)
        found.add(repl)

    def noting_close(repl):
        found.discard(repl)
        close(repl)

    monkeypatch.setattr(Repl, "__init__", noting_start)
    monkeypatch.setattr(Repl, "close", noting_close)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
def test_the_prompt_stays_true_and_nothing_leaks(call, make_agent, monkeypatch, open_sandboxes):
    disk, decisions = Disk(monkeypatch), []

    def policy(situation):
        return decisions.pop() if decisions else default_policy(situation)

    for room in itertools.count():
        with make_agent(ScriptedModel([obey] * 20), policy=policy) as agent:
            agent.run("> a = 1")
            agent.run("> b = 2; write('b.txt', 'b')")
            decisions[:] = [Decision("hand off", "a test")] if call == "a handoff" else []
            disk.room, disk.was_full = room, False
            with contextlib.suppress(JournalError):
                CALLS[call](agent)
            disk.room = None
            decisions.clear()
            names = agent.run("> finish([name for name in 'abc' if name in globals()])").value
            assert names == sorted(agent.session["symbols"]), room
        assert lab.verify(lab.load(agent.journal_path)).problem is None, room
        assert not open_sandboxes, room
        if not disk.was_full:
            break
    assert room > 5
