"""Each library gives plain CPython's result: in a cell, after a killed cell, and after a resume."""

import asyncio
import os
import subprocess

import pytest

from addenda.models import ScriptedModel
from tests.conformance.libraries import TRIALS
from tests.support import DONE, results

pytestmark = pytest.mark.conformance


class Thinking(ScriptedModel):
    """It pauses before each reply, which is when the variables are saved."""

    async def stream(self, prompt):
        await asyncio.sleep(0.3)
        async for part in super().stream(prompt):
            yield part


@pytest.mark.parametrize("library", TRIALS)
def test_a_library(library, make_agent, tmp_path):
    trial, python = TRIALS[library], os.environ["ADDENDA_CONFORMANCE_PYTHON"]
    show = f"print('=', repr({trial.result}))"
    work = trial.work.split("\n---\n")
    program = "\n".join([*work, show])
    plain = subprocess.check_output([python, "-c", program], cwd=tmp_path, text=True)

    def run(*cells):
        model = Thinking([*({"code": cell} for cell in cells), DONE])
        with make_agent(model, python=python, session_id="s") as agent:
            agent.run("go")
        return results(model)[-len(cells) :]

    *worked, first, killed, second = run(*work, show, "import os; os._exit(1)", show)
    assert "Traceback" not in str(worked)
    assert "refused" not in str(worked)
    assert "back as they were before this cell" in killed
    assert [first, second, *run(show)] == [plain.strip().splitlines()[-1]] * 3
