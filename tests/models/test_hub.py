"""`local:` fetching its weights, from a hub on loopback."""

import asyncio
import hashlib
import json
import shutil
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from addenda.errors import ConfigError, ModelError
from addenda.models import create_model
from addenda.models._local import _weights
from addenda.models._local._weights import DEFAULT_SOURCES, Fetcher, Source, Stopped
from tests.support import in_process

WEIGHTS = b"GGUF" + bytes(range(256)) * 4000
TINY = Source("owner/tiny")


class Hub(ThreadingHTTPServer):
    """As the real one does, it states a file's hash in the redirect to its store."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repositories = {
            "owner/tiny": {"tiny-Q8_0.gguf": b"GGUF8", "tiny-Q4_K_M.gguf": WEIGHTS}
        }
        self.starts = []  # of each download
        self.cuts = []  # how many bytes each download gets before it breaks off
        self.on_download = lambda: None
        self.damaged = self.ignores_ranges = False


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.strip("/").split("/")
        if parts[0] == "api":
            files = hub.repositories.get("/".join(parts[2:]))
            listing = {"siblings": [{"rfilename": name} for name in files or ()]}
            return self.answer(200 if files else 404, json.dumps(listing).encode())
        data = hub.repositories["/".join(parts[:2])][parts[-1]]
        if parts[2] == "resolve":
            stated = {"x-linked-etag": f'"{hashlib.sha256(data).hexdigest()}"'}
            return self.answer(302, b"", location=self.path.replace("resolve", "store"), **stated)
        if self.command == "HEAD":
            return self.answer(200, data)
        asked = 0 if hub.ignores_ranges else int(self.headers.get("range", "bytes=0-")[6:-1])
        hub.starts.append(asked)
        hub.on_download()
        data = data[::-1] if hub.damaged else data
        return self.answer(
            206 if asked else 200, data[asked:], hub.cuts.pop(0) if hub.cuts else None
        )

    do_HEAD = do_GET

    def answer(self, status, body, cut=None, **headers):
        self.send_response(status)
        for name, value in {"content-length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setenv("ADDENDA_MODELS", str(tmp_path / "models"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("PATH", "")  # so that no llama-server is found
        monkeypatch.delenv("LLAMA_SERVER", raising=False)
        yield hub
        hub.shutdown()


def fetch(*sources, told=None, stop=None):
    tell = (told if told is not None else []).append
    return Fetcher(tell, tell, stop or threading.Event()).first_of(sources).path


def models_in(folder):
    return list(folder.rglob("*.gguf"))


def test_it_says_the_size_first_shows_progress_and_fetches_once(hub):
    told = []
    assert fetch(TINY, told=told).read_bytes() == WEIGHTS
    assert "1.0 MB" in told[0]
    assert (told[-1].done, told[-1].total) == (len(WEIGHTS), len(WEIGHTS))
    hub.repositories.clear()
    assert fetch(TINY).read_bytes() == WEIGHTS


def test_a_quantisation_is_chosen_by_name(hub):
    assert fetch(Source("owner/tiny", "q8_0")).read_bytes() == b"GGUF8"
    with pytest.raises(ConfigError, match="those that are: Q4_K_M, Q8_0"):
        fetch(Source("owner/tiny", "Q2_K"))


@pytest.mark.parametrize(("ignores_ranges", "start"), [(False, 300_000), (True, 0)])
def test_a_broken_download_is_no_model_and_resumes(hub, tmp_path, ignores_ranges, start):
    hub.cuts = [100_000, 200_000, 0, 0, 0]
    with pytest.raises(ModelError, match="broke off; run the command again to resume"):
        fetch(TINY)
    assert models_in(tmp_path) == []
    hub.ignores_ranges = ignores_ranges
    assert fetch(TINY).read_bytes() == WEIGHTS
    assert hub.starts[-1] == start


def test_a_server_that_always_starts_over_and_breaks_off_is_given_up(hub):
    hub.ignores_ranges, hub.cuts = True, [1000, 2000] * 50
    with pytest.raises(ModelError, match="broke off"):
        fetch(TINY)
    assert len(hub.starts) < 10


def test_a_download_that_is_stopped_keeps_what_came(hub, tmp_path):
    stop, hub.cuts = threading.Event(), [1000]
    hub.on_download = stop.set
    with pytest.raises(Stopped):
        fetch(TINY, stop=stop)
    assert models_in(tmp_path) == []
    assert fetch(TINY).read_bytes() == WEIGHTS
    assert hub.starts[-1] > 0


def test_a_damaged_download_is_removed(hub, tmp_path):
    hub.damaged = True
    with pytest.raises(ModelError, match="arrived damaged"):
        fetch(TINY)
    assert models_in(tmp_path) == list(tmp_path.rglob("*.part")) == []


def test_a_page_in_place_of_the_file_is_no_model(hub, tmp_path):
    hub.repositories["owner/tiny"] = {"tiny_BF16.gguf": WEIGHTS, "tiny_Q4_K_M.gguf": b"<html>"}
    with pytest.raises(ModelError, match=r"tiny_Q4_K_M\.gguf arrived damaged"):
        fetch(TINY)
    assert models_in(tmp_path) == []


def test_several_at_once_download_it_once(hub):
    with ThreadPoolExecutor() as pool:
        assert {path.read_bytes() for path in pool.map(fetch, [TINY] * 3)} == {WEIGHTS}
    assert hub.starts == [0]


def test_the_next_default_is_used_where_the_hub_refuses_the_first(hub):
    hub.repositories[DEFAULT_SOURCES[1].repository] = {"a-Q4_0.gguf": b"GGUF2"}
    told = []
    assert fetch(*DEFAULT_SOURCES, told=told).read_bytes() == b"GGUF2"
    assert DEFAULT_SOURCES[0].repository in told[0]


def test_too_little_disk_is_said_before_the_download(hub, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(ModelError, match=r"needs 1.0 MB of disk.*5.0 kB.*ADDENDA_MODELS"):
        fetch(TINY)
    assert hub.starts == []


def test_too_little_memory_is_said_before_the_download(hub, monkeypatch, tmp_path):
    (limit := tmp_path / "memory.max").write_text("1000000\n")
    monkeypatch.setattr(_weights, "_CONTAINER_LIMITS", [limit])
    with pytest.raises(ModelError, match=r"2.2 MB of memory.*a smaller model"):
        fetch(TINY)
    assert hub.starts == []


def test_a_hub_that_cannot_be_reached_is_one_line(hub, monkeypatch, workspace):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unused.getsockname()[1]}")
        ran = in_process("run", "go", "--model", "local:", "--cwd", workspace)
    assert (ran.returncode, ran.stderr.count("\n")) == (1, 1)
    assert "cannot be reached" in ran.stderr
    assert "local:FILE.gguf" in ran.stderr


def test_a_missing_engine_names_its_extra(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(ConfigError, match=r"install 'addenda\[local\]'"):
        create_model("local:")


def test_the_real_engine_says_that_a_file_is_no_model(hub):
    with pytest.raises(ModelError, match=r"could not serve owner/tiny: .*is damaged, remove it"):
        asyncio.run(create_model("local:owner/tiny").describe())


def checkpoint(model_type="llama"):
    """One layer of nothing but the tensors whose conversion differs."""
    import numpy as np

    config = {"model_type": model_type, "vocab_size": 49_152, "num_hidden_layers": 1}
    config |= {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 64}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    config |= {"rope_theta": 1e4, "rms_norm_eps": 1e-5}
    rows = np.repeat(np.arange(32, dtype=np.float32), 32).reshape(32, 32)
    data = (rows.view(np.uint32) >> 16).astype("<u2").tobytes()
    entry = {"dtype": "BF16", "shape": [32, 32], "data_offsets": [0, len(data)]}
    names = [f"model.layers.0.self_attn.{part}_proj.weight" for part in "qv"]
    header = json.dumps(dict.fromkeys(names, entry)).encode()
    tokenizer = {"model": {"vocab": {"a": 0}, "merges": ["a a"]}, "added_tokens": []}
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": len(header).to_bytes(8, "little") + header + data,
    }


def test_a_checkpoint_is_converted_and_then_removed(hub):
    import gguf

    hub.repositories["owner/tiny"] = checkpoint()
    path = fetch(TINY)
    tensors = {
        t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors
    }
    assert tensors["blk.0.attn_v.weight"][:8, 0].round().tolist() == [0, 1, 2, 3, 4, 5, 6, 7]
    assert tensors["blk.0.attn_q.weight"][:8, 0].round().tolist() == [0, 2, 1, 3, 4, 6, 5, 7]
    assert sorted(file.name for file in path.parent.iterdir()) == [path.name, "lock"]


def test_a_checkpoint_of_another_kind_is_refused_before_its_weights_are_fetched(hub):
    hub.repositories["owner/tiny"] = checkpoint("mamba")
    with pytest.raises(ModelError, match="only SmolLM2 and SmolLM3 can be converted"):
        fetch(TINY)
    assert len(hub.starts) == 1


def test_a_checkpoint_that_is_cut_short_leaves_no_model(hub, tmp_path):
    files = hub.repositories["owner/tiny"] = checkpoint()
    files["model.safetensors"] = files["model.safetensors"][:-100]
    with pytest.raises(ModelError, match="cannot be converted"):
        fetch(TINY)
    assert models_in(tmp_path) == []
