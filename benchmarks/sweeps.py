"""Where deltas win and where they lose: the cheapest rival's simulated cost over addenda's."""

import itertools
import tempfile

from addenda import lab
from addenda.lab._cache import Conditions, answers
from tests.live.test_strategies import record_session

STATES, CHURNS, CACHES = (50, 200, 1000, 5000), (0, 0.02, 0.2, 1), ("llama.cpp", "anthropic")


def main():
    with tempfile.TemporaryDirectory() as workspace:
        history = lab.load(record_session(workspace))
    found = lab.compare(history, caches=CACHES, sweep={"state": STATES, "churn": CHURNS})
    print(f"Counted with {found.tokenizer}. Churn: {CHURNS}, on each of {CACHES}")
    for state in STATES:
        cells = []
        for cache, churn in itertools.product(CACHES, CHURNS):
            at = Conditions(state=state, churn=churn)
            ours, *rivals = (
                row for row in found.rows if (row.cache, row.conditions) == (cache, at)
            )
            best = min(rivals, key=lambda row: row.cost)
            cells.append(f"{best.cost / ours.cost:.3f} {best.strategy:12}")
        print(f"{state:6,}  {' '.join(cells)}")
    print(next(answers(found)))
