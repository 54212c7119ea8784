"""What a step costs when the variables are large and it changes none of them, beside pickle."""

import contextlib
import pickle
import statistics
import time

from addenda._util.home import state_folder
from addenda._util.options import read_options
from addenda.journal._sessions import StoredSession
from addenda.sandbox._options import SandboxKeywords, make_backend, make_repl
from benchmarks.timing import THINKING_SECONDS, table, target, timed

FRAMES = """
import numpy as np, pandas as pd
frames = [pd.DataFrame(np.random.default_rng(n).random((625_000, 10))) for n in range(4)]
"""
STEPS = 15


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def main():
    (stored := StoredSession.named("saving")).lock().close()
    home = state_folder().path
    options = read_options(SandboxKeywords, {}, "Sandbox")
    repl = make_repl(make_backend(None, options), options, store=stored.saved_variables())

    def step(code, number):
        assert repl.run(code, f"t1/i{number}").error is None
        repl.variables.checkpoint()
        repl.digest()  # which waits for the checkpoint and the save

    with contextlib.closing(repl):
        step(FRAMES, 1)
        before, samples = stored_bytes(home), []
        assert before > 190e6
        for number in range(2, 2 + STEPS):
            time.sleep(THINKING_SECONDS)
            samples.append(timed(lambda n=number: step(f"x = {n}", n)))
        written = (stored_bytes(home) - before) / STEPS
    exec(FRAMES, scope := {})
    pickling = [timed(lambda: pickle.dumps(scope["frames"], 5)) for _ in range(5)]
    seconds = {"the step": statistics.median(samples), "pickling": statistics.median(pickling)}
    table("A step that leaves 200 MB of frames alone, with its checkpoint and its save", seconds)
    target("MB written", written / 1e6, 1)
    target("step / pickling", seconds["the step"] / seconds["pickling"], 0.1)
