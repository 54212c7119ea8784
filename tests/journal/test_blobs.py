"""The blob store: its limit, and a collector that is safe against a kill and a second process."""

import os
import random
import signal
import subprocess
import sys
import time

import pytest

from addenda.errors import ConfigError
from addenda.journal._sessions import open_store
from addenda.journal._store import blob_name

KB = 1024
# Each prints a line for each blob that it has stored, or for each pass that it has made.
WRITER = """
import itertools, os, pathlib, sys
from addenda.journal._sessions import open_store
home = pathlib.Path(sys.argv[1])
for _ in itertools.count():
    print(open_store(home).put("a", os.urandom(50_000)), flush=True)
"""
COLLECTOR = """
import pathlib, sys
from addenda.journal._sessions import open_store
while True:
    open_store(pathlib.Path(sys.argv[1])).collect()
    print(flush=True)
"""


@pytest.fixture
def sessions(home):
    folders = [home / "sessions" / name for name in "ab"]
    for folder in folders:
        folder.mkdir(parents=True)
    return folders


def kept(home):
    return {path.name for path in (home / "blobs.1").iterdir()}


def test_the_same_bytes_are_kept_once_for_as_long_as_a_session_lists_them(home, sessions):
    store = open_store(home)
    shared, own = store.put("a", b"shared"), store.put("a", b"own")
    assert store.put("b", b"shared") == shared
    assert kept(home) == {shared, own}
    (sessions[0] / "blobs.1").unlink()
    store.collect()
    assert (store.get(shared), store.get(own)) == (b"shared", None)


def test_past_the_limit_the_oldest_go(home, sessions, monkeypatch):
    monkeypatch.setenv("ADDENDA_STORE_MB", "1")
    store, names = open_store(home), []
    for number in range(30):
        names.append(store.put("a", bytes([number]) * 100 * KB))
        os.utime(home / "blobs.1" / names[-1], (number, number))
        assert len(kept(home)) <= 10
    assert kept(home) == set(names[-len(kept(home)) :])
    assert len(kept(home)) >= 9
    assert store.put("a", bytes(300 * KB)) is None


def test_a_limit_that_is_no_number_is_refused(home, monkeypatch):
    monkeypatch.setenv("ADDENDA_STORE_MB", "2 GB")
    with pytest.raises(ConfigError, match="ADDENDA_STORE_MB must be a whole number"):
        open_store(home)


def test_a_damaged_blob_is_not_given_out_and_is_mended_by_the_next_put(home, sessions):
    store = open_store(home)
    name = store.put("a", b"whole")
    (home / "blobs.1" / name).write_bytes(b"who")
    assert store.get(name) is None
    store.put("a", b"whole")
    assert store.get(name) == b"whole"


def test_a_name_from_a_journal_cannot_lead_out_of_the_store(home, sessions):
    (home / "other").write_bytes(b"other")
    open_store(home).put("a", b"x")
    assert open_store(home).get("../other") is None


@pytest.mark.slow
def test_no_blob_is_lost_beside_a_collector_when_both_are_killed(home, sessions):
    chance, stored = random.Random(0), []
    for _ in range(4):
        writer, collector = (
            subprocess.Popen([sys.executable, "-c", code, home], stdout=subprocess.PIPE, text=True)
            for code in (WRITER, COLLECTOR)
        )
        collector.stdout.readline()
        stored.append(writer.stdout.readline().strip())
        time.sleep(chance.uniform(0.02, 0.1))
        for process in (writer, collector):
            process.send_signal(signal.SIGKILL)
        stored += [line for line in writer.communicate()[0].split() if len(line) == 64]
        collector.communicate()
    (home / "blobs.1" / "draft-of-a-killed-writer").touch()
    store = open_store(home)
    store.collect()
    assert set(stored) <= kept(home)
    assert all(blob_name(store.get(name)) == name for name in kept(home))
