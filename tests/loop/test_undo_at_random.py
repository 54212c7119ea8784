"""Undo over random sessions: the files, variables and dict come back, but for the user's edits."""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from addenda import Agent, events, lab
from addenda.loop import Decision
from addenda.models import ScriptedModel
from tests.loop.trees import fill, snapshot
from tests.support import DONE, asks_for_gist, exact, run_prompt

paths = st.sampled_from(["a", "b", "d", "d/x", "d/e/y"])
numbers = st.integers(0, 99)
commands = st.one_of(
    st.builds("mkdir -p $(dirname {0}); echo {1} > {0}".format, paths, numbers),
    st.builds("rm -rf {}".format, paths),
    st.builds("mv {} {}".format, paths, paths),
    st.builds("mkdir -p {}".format, paths),
    st.builds("ln -sfn /nowhere/{} {}".format, numbers, paths),
    st.builds("chmod {} {}".format, st.sampled_from([700, 755]), paths),
)
cells = st.one_of(
    commands.map("shell({!r})".format),
    st.builds("print({}, file=open({!r}, 'a'), flush=True)".format, numbers, paths),
    st.builds("write('shared', '{}')".format, numbers),
    st.builds("kept.append({0}); session['memory']['n'] = {0}".format, numbers),
    st.just("kept = kept[1:]"),
    st.just("kept.append('rolled back'); write('a', 'stays'); import os; os.abort()"),
)
KILLED_HOST = """
import os, sys
from addenda import Agent
from addenda.models import ScriptedModel

model = ScriptedModel([{"code": "write('killed', str(session['turn']))"}, {"text": "-"}])
with Agent(model, session_id=sys.argv[1], workspace=sys.argv[2]) as agent:
    agent.subscribe(lambda event: getattr(event, "by", "") == "agent" and os._exit(9))
    agent.run("go")
"""


class Undoing(RuleBasedStateMachine):
    """At each request, all is noted. The user edits `mine`, and `shared`, which cells write too."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.noted, self.replies, self.hand_off = {}, [], False
        self.kept = None  # the variable, as the last cell that ended well left it

    def open(self, session_id=None):
        def policy(_):
            action, self.hand_off = "hand off" if self.hand_off else "continue", False
            return Decision(action, "chosen")

        def saw(kept):
            self.kept = kept

        options = {"workspace": self.root, "yolo": True, "policy": policy, "tools": [saw]}
        self.agent = Agent(ScriptedModel([self.reply] * 999), session_id=session_id, **options)
        self.agent.subscribe(self.note_place)

    def note_place(self, event):
        if isinstance(event, events.RequestSent):
            self.place = str(event.place)

    def reply(self, prompt):
        if asks_for_gist(prompt.messages[-1].text):
            return {"text": "A gist."}
        self.noted[self.place] = snapshot(self.root), self.kept, prompt
        return {"code": f"{self.replies.pop(0)}\nsaw(kept)"} if self.replies else DONE

    @initialize(others=st.sampled_from([0, 120]))
    def first_turn(self, others):
        fill(self.root, {"a": "first", "d/x": "first", **{f"many/{n}": "" for n in range(others)}})
        self.open()
        self.turn(["kept = []"])
        del self.noted["t1/i1"]

    @rule(replies=st.lists(cells, min_size=1, max_size=4), hand_off=st.sampled_from([0, 0, 0, 1]))
    def turn(self, replies, hand_off=False):
        self.replies, self.hand_off = list(replies), hand_off
        assert self.agent.run("go").answer == "done"

    @rule(name=st.sampled_from(["mine", "shared"]), number=numbers)
    def users_edit(self, name, number):
        fill(self.root, {name: f"the user's {number}"})

    @rule()
    def compact(self):
        self.agent.command("/fold")

    @rule(by_killing=st.booleans())
    def resume(self, by_killing):
        self.agent.close()
        if by_killing:
            command = [sys.executable, "-c", KILLED_HOST, self.agent.session_id, self.root]
            assert subprocess.run(command).returncode == 9
        self.open(self.agent.session_id)

    @precondition(lambda self: self.noted)
    @rule(data=st.data())
    def undo(self, data):
        step = data.draw(st.sampled_from(sorted(self.noted)))
        (files, self.kept, prompt), before = self.noted[step], snapshot(self.root)
        undone, after = self.agent.undo(step), snapshot(self.root)
        assert undone.remains == ()
        assert after.get("mine") == before.get("mine")
        is_users = b"user's" in after.get("shared", (0, b""))[1]
        assert after.get("shared") == files.get("shared") or is_users or undone.conflicts
        assert set(undone.conflicts) <= {"shared"}
        if undone.conflicts:
            assert after.get("shared") == before.get("shared")
        theirs = {"mine": None, "shared": None}
        assert after | theirs == files | theirs
        assert self.agent.get("kept") == self.kept
        assert exact(self.agent.session) == exact(run_prompt(prompt))
        now = lab.load(self.agent.journal_path).prompt()
        assert (now.system, now.messages) == (prompt.system, prompt.messages)

    def teardown(self):
        with contextlib.suppress(AttributeError):  # it was never opened
            self.agent.close()
        shutil.rmtree(self.root)
        if self.noted:
            assert lab.verify(lab.load(self.agent.journal_path)).problem is None


TestUndoing = pytest.mark.slow(Undoing.TestCase)
TestUndoing.settings = settings(max_examples=12, stateful_step_count=14)
