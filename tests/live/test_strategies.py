"""One 50-step session under each way of carrying state, on a real server's cache."""

import shutil
import statistics
import sysconfig
from pathlib import Path

import pytest

from addenda import Agent, lab
from addenda.models import ModelSettings, ScriptedModel
from benchmarks.queues import Queue
from tests.live.provision import SMALL

MODEL = SMALL
pytestmark = [pytest.mark.live, pytest.mark.timeout(3600)]

STEPS = 50


def record_session(workspace, **options):
    """A scripted model reads the standard library's modules, one a step, and keeps its place."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))[: STEPS - 1]
    for module in modules:
        shutil.copy(module, workspace)
    cells = [f'session["memory"]["at"] = f = "{m.name}"\nopen(f).read(50)' for m in modules]
    model = ScriptedModel([*({"code": cell} for cell in cells), {"text": "Done."}])
    options |= {"workspace": workspace, "builtins": False, "actions": "fenced", "max_steps": STEPS}
    with Agent(model, **options) as agent:
        assert agent.run("Read how each module starts.").stop_reason == "answered"
        return agent.session_id


def record_queue():
    """A scripted model watches a queue of about 2,000 tokens. A ticket changes at each step."""
    queue = Queue(58)

    def context():
        queue.change()
        return queue.state()

    model = ScriptedModel([*[{"code": 'len(session["tickets"])'}] * (STEPS - 1), {"text": "Done."}])
    options = {"workspace": None, "builtins": False, "actions": "fenced", "max_steps": STEPS}
    with Agent(model, context=context, **options) as agent:
        assert agent.run("Watch the queue.").stop_reason == "answered"
        return agent.session_id


def test_a_changing_queue_costs_its_changes_and_not_its_size(base_url):
    history = lab.load(record_queue())
    live = lab.measure(history, f"chat:{MODEL}", ModelSettings(base_url=base_url))
    trials = {trial.strategy: trial for trial in live.trials}
    for name, trial in trials.items():
        wait = statistics.median(trial.first_token_seconds[1:])
        print(f"{name}: {len(trial.reported)} requests, {trial.computed} tokens computed,")
        print(f"  {wait:.2f} s to the first token at the median")
    assert len(trials["addenda"].reported) == STEPS
    assert trials["last-message"].computed >= 10 * trials["addenda"].computed


def test_ours_computes_each_token_once_and_the_simulator_agrees(base_url, workspace):
    history = lab.load(record_session(workspace))
    live = lab.measure(history, f"chat:{MODEL}", ModelSettings(base_url=base_url))
    trials = {trial.strategy: trial for trial in live.trials}
    for name, trial in trials.items():
        cached = trial.usage.cache_read
        print(f"{name}: {len(trial.reported)} requests, {trial.computed} tokens computed,")
        print(f"  {cached} cached, {trial.predicted_cached} predicted")
        assert trial.predicted_cached == pytest.approx(cached, rel=0.02)
        # Snapshots outgrow the window before the end.
        assert len(trial.reported) >= (5 if name == "snapshots" else STEPS)
    ours = trials["addenda"]
    assert ours.computed <= 1.05 * ours.reported[-1].input
    assert trials["rerender"].computed >= 10 * ours.computed
