"""`kill -9` at 200 random moments. Any lost step or repeated cell fails an assertion.

The session shows images, starts jobs and children, waits for approvals and undoes turns. Its blob
store is too small for it, and before every tenth kill its disk is filled.
"""

import os
import tempfile

from benchmarks.conditions import under_each
from benchmarks.disk import small_disk
from tests.loop.crashing import survive

KILLS = int(os.environ.get("CRASHES", "200"))
PREAMBLE = "import numpy, pandas; frame = pandas.DataFrame(numpy.random.random((300, 300))).T.cov()"


def main():
    under_each(run)


def run():
    with tempfile.TemporaryDirectory() as folder, small_disk(folder, 256) as disk:
        os.environ.update(ADDENDA_HOME=str(disk.path / "home"), ADDENDA_STORE_MB="8")
        (workspace := disk.path / "workspace").mkdir()
        counts = survive(workspace, KILLS, PREAMBLE, disk if disk.can_fill else None)
    print(f"{KILLS} kills:", ", ".join(f"{count:,} {what}" for what, count in counts.items()))
