"""A real PostgreSQL server of a test's own, on a socket in a temp folder."""

import contextlib
import glob
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

PASSWORD = "open-sesame-4711"


class Postgres:
    @staticmethod
    def programs():
        found = [
            *filter(None, [shutil.which("initdb")]),
            *glob.glob("/usr/lib/postgresql/*/bin/initdb"),
        ]
        return Path(found[0]).resolve().parent if found else None

    def __init__(self, *, durable=False):
        self.folder, self._names = Path(tempfile.mkdtemp(prefix="pg-")), itertools.count()
        self._durable = durable
        self._user = {"user": 65534, "group": 65534} if os.geteuid() == 0 else {}  # it refuses root
        (secret := self.folder / "password").write_text(PASSWORD)
        if self._user:
            os.chown(self.folder, 65534, 65534)
        self._run("initdb", "-D", "data", "-N", "-U", "app", "-A", "md5", f"--pwfile={secret}")
        self.start()

    def url(self, database):
        return f"postgresql://app:{PASSWORD}@{quote(str(self.folder), safe='')}/{database}"

    def query(self, statement, url=None):
        import psycopg

        with psycopg.connect(url or self.url("postgres"), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self):
        self.query(f"create database {(name := f'test_{next(self._names)}')}")
        return self.url(name)

    def start(self):
        options = f"-k {self.folder} -h '' -c max_connections=300" + " -F" * (not self._durable)
        self._run("pg_ctl", "-D", "data", "-l", "log", "-w", "-o", options, "start")

    def crash(self):
        self._run("pg_ctl", "-D", "data", "-w", "-m", "immediate", "stop")

    @contextlib.contextmanager
    def refusing_connections(self):
        """As it does while it recovers. Here it is waiting for its last client, to shut down."""
        import psycopg

        with contextlib.closing(psycopg.connect(self.url("postgres"))):
            self._run("pg_ctl", "-D", "data", "-W", "-m", "smart", "stop")
            yield

    def _run(self, program, *arguments):
        command = [self.programs() / program, *arguments]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **self._user)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)
