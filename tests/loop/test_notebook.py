"""A turn in a real Jupyter kernel."""

import pytest

pytestmark = pytest.mark.slow

CELL = """
from addenda import Agent
from addenda.models import ScriptedModel
agent = Agent(ScriptedModel([{"code": "6 * 7"}, {"text": "<b>42</b>"}]), workspace=None)
agent.run("Multiply.")
"""


def test_a_running_turn_shows_progress_and_then_itself():
    from jupyter_client.manager import run_kernel

    shown = []
    with run_kernel() as kernel:
        reply = kernel.execute_interactive(CELL, output_hook=shown.append, timeout=100)
    assert reply["content"]["status"] == "ok"

    def of(kind):
        return [message["content"]["data"] for message in shown if message["msg_type"] == kind]

    progress = [data["text/plain"] for data in of("update_display_data")]
    assert "t1/i1: running\n6 * 7" in progress
    assert progress[-1] == "t1: answered"
    assert "&lt;b&gt;42&lt;/b&gt;" in of("execute_result")[0]["text/html"]
