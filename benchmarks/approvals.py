"""`kill -9` around 100 deferred approvals. A call made twice or unapproved fails an assertion."""

import tempfile
from pathlib import Path

from tests.loop.deferring import survive


def main():
    with tempfile.TemporaryDirectory() as workspace:
        kills, made, unsure = survive(Path(workspace), 100)
    print(
        f"{kills} kills: {made} calls started, none twice; {unsure} reported as perhaps cut short"
    )
