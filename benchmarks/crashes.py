"""`kill -9` at 200 random moments. Any lost step or repeated cell fails an assertion."""

import tempfile
from pathlib import Path

from tests.loop.crashing import survive

PREAMBLE = "import numpy, pandas; frame = pandas.DataFrame(numpy.random.random((300, 300))).T.cov()"


def main():
    with tempfile.TemporaryDirectory() as workspace:
        finished, cut_short = survive(Path(workspace), 200, PREAMBLE)
    print(f"200 kills: {finished:,} steps finished and kept, {cut_short} cut short, none run twice")
