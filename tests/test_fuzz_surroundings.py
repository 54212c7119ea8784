"""Like `test_fuzz`, for what lies around a session: settings, secrets, ledgers and messages."""

import hashlib
import json
import re
from pathlib import Path

import pytest

from addenda import Tracker
from addenda.sandbox._access._installers import read_installers
from addenda.sandbox._dumps import read_dump
from addenda.sandbox._protocol import Recording
from addenda.sandbox._secrets._masks import Masks
from addenda.sandbox._writes._ledger import Ledger, Trace, read_ledger, status_at
from tests.mutation import altered, rounds, scratched, scratched_text

KEY = "zq8Vt3xkWm5rT9pLd2Hs7bYc"
SETTINGS = {
    ".pip/pip.conf": f"[global]\nindex-url = https://me:{KEY}@mirror.example/simple\n",
    ".npmrc": f"registry=https://mirror.example/\n//mirror.example/:_authToken={KEY}\n",
    ".config/uv/uv.toml": f'[[index]]\nurl = "https://me:{KEY}@mirror.example/simple"\n',
    ".cargo/config.toml": '[registries.a]\nindex = "sparse+https://mirror.example/index/"\n',
    ".netrc": f"machine mirror.example login me password {KEY}\n",
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_of_installers(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("XDG_CONFIG_HOME", "CARGO_HOME", "PIP_CONFIG_FILE", "PIP_INDEX_URL", "NETRC"):
        monkeypatch.delenv(variable, raising=False)
    (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    for chance in rounds(100):
        path.write_bytes(data := scratched(chance, SETTINGS[name].encode()))
        found = read_installers()
        assert all(host.port for host in found.hosts)
        if re.search(rf"https://me:{KEY}@|\n//mirror.example/:_authToken={KEY}".encode(), data):
            assert data.count(KEY.encode()) > 1 or KEY not in str((found.files, found.variables))


def test_a_secret_is_found_after_any_text():
    real = 'A="x y"\nexport URL=postgres://u:p4ssw0rd@db/x\nkey: |\n  abc\n{"token": "t-123456"}\n'
    for chance in rounds(200):
        masks = Masks(None)
        masks.remember(".env", text := f"{scratched_text(chance, real)}\nDB_PASSWORD={KEY}\n")
        assert KEY not in masks.hide(text) + masks.hide(KEY)


def test_a_ledger_that_is_torn_anywhere_keeps_only_whole_files(tmp_path, workspace):
    ledger = Ledger(Recording(str(workspace), str(tmp_path / "writes"), 1000, None))
    for path in (workspace / "a", workspace / "b"):
        path.write_text(old := 'line\n["left", "a", null, false]\n')
        ledger.before(str(path), status_at(str(path)))
        ledger.after(str(path), Trace(None))
    ledger.end(0)
    (file,) = (tmp_path / "writes").iterdir()
    whole, counts = file.read_bytes(), set()
    for end in range(len(whole) + 1):
        file.write_bytes(whole[:end])
        sources = [write.source for write in read_ledger(file) if write.keeping == "kept"]
        assert all(whole[:end][at : at + size] == old.encode() for _, at, size in sources)
        counts.add(len(sources))
    assert counts == {0, 1, 2}


@pytest.mark.filterwarnings("ignore:invalid")  # of escapes and numbers, from Python's parser
def test_dumps_of_a_sandbox_whose_checksum_fits(refusable):
    real = (Path(__file__).parent / "formats/1-sandbox/dump.bin").read_bytes()
    first, fields, blobs = real.split(b"\n", 2)
    for chance in rounds(200):
        rest = json.dumps(altered(chance, [json.loads(fields)])[0]).encode() + b"\n" + blobs
        checksum = hashlib.sha256(rest).hexdigest().encode()
        with refusable:
            dump = read_dump(re.sub(rb"[\da-f]{64}", checksum, first) + b"\n" + rest)
            assert (type(dump.memory), dump.cells >= 0) == (dict, True)


@pytest.mark.filterwarnings("ignore:invalid")
def test_a_tracker_mends_any_history(refusable):
    tracker, real = Tracker({"cart": []}), []
    for count in range(1, 5):
        section = tracker.update({"cart": ["pen"] * count, "total": count}, real)
        real += [{"role": "user", "content": [{"type": "text", "text": section}]}]
        real += [{"role": "assistant", "content": "ok"}]
    for chance in rounds(300):
        history, state = altered(chance, real), {"cart": ["ink"], "total": 4}
        with refusable:
            history.append({"role": "user", "content": tracker.update(state, history)})
            assert tracker.known(history) == state
