"""A large frame into a sandbox and out again, beside a round trip through Arrow in one process."""

import numpy as np
import pandas as pd
import pyarrow as pa

from addenda import Agent
from addenda.lab._cache._simulator import TextTokenizer
from addenda.models import ScriptedModel
from benchmarks.timing import THINKING_SECONDS, race, table, target

ROWS, ROUNDS = 500_000, 9


def orders():
    chance = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "placed": pd.Timestamp("2026-01-01") + pd.to_timedelta(np.arange(ROWS), "min"),
            "region": pd.Categorical(chance.choice(["north", "south", "east", "west"], ROWS)),
            "customer": [f"customer {number}" for number in chance.integers(0, 50_000, ROWS)],
            "units": pd.array(chance.integers(1, 20, ROWS), "Int64"),
            "price": chance.random(ROWS),
        }
    )
    return frame.mask(chance.random(frame.shape) < 0.05)


def through_arrow(frame):
    table = pa.Table.from_pandas(frame)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return pa.ipc.open_stream(sink.getvalue()).read_all().to_pandas()


def main():
    frame, model = orders(), ScriptedModel([{"text": "Noted."}] * (ROUNDS + 2))
    with Agent(model, workspace=None) as agent:
        repl = agent._session.repl

        def crossing():
            repl.variables.put(repl.variables.pack({"df": frame}), "t9")
            return repl.variables.get("df")

        def whole_turn():
            agent.run("Here.", variables={"df": frame})
            return agent.get("df")

        agent.run("Hello.")
        pd.testing.assert_frame_equal(whole_turn(), frame)
        told = model.prompts[-1].messages[-1].text
        contestants = {"Arrow, in one process": lambda: through_arrow(frame)}
        contestants |= {"in and out": crossing, "with a turn, which saves it": whole_turn}
        seconds = race(contestants, ROUNDS, pause=THINKING_SECONDS)
    table(f"A frame of {ROWS:,} rows, with dates, categories and missing values", seconds)
    target("in and out / Arrow", seconds["in and out"] / seconds["Arrow, in one process"], 3)
    target("tokens of the message that tells of it", TextTokenizer().count(told), 200)
