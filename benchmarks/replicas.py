"""Three hosts serve 50 sessions from PostgreSQL, while they and the database are upset."""

import os
import tempfile
from pathlib import Path

from tests.journal.replicas import survive
from tests.postgres import Postgres


def main():
    seconds = int(os.environ.get("REPLICAS_SECONDS", 240))
    with Postgres(durable=True) as server, tempfile.TemporaryDirectory() as folder:
        counts = survive(server, server.new_database(), Path(folder), sessions=50, seconds=seconds)
    for what, count in counts.items():
        print(f"  {what:24} {count:6,}")
