"""Choosing a kind, and `addenda models`."""

import asyncio
import json
import time

import pytest

from addenda.errors import ConfigError
from addenda.models import create_model
from addenda.models._registry import default_model
from tests.servers import failure
from tests.support import in_process


def test_the_default_model(monkeypatch):
    with pytest.raises(ConfigError) as caught:
        default_model()
    assert len(str(caught.value).splitlines()) == 3
    for name, value, start in [
        ("GEMINI_API_KEY", "k", "gemini:gemini"),
        ("ANTHROPIC_API_KEY", "k", "anthropic:claude"),
        ("ADDENDA_MODEL", "ollama:m", "ollama:m"),
    ]:
        monkeypatch.setenv(name, value)
        assert default_model().startswith(start)


def test_kinds_from_entry_points(tmp_path, monkeypatch):
    (info := tmp_path / "parrot-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: parrot\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[addenda.models]\nparrot = parrot_kind:create\nbroken = parrot_kind:absent\n"
    )
    (tmp_path / "parrot_kind.py").write_text(
        "from addenda.models import ScriptedModel\n"
        "def create(name, settings): return ScriptedModel([], name=name)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert asyncio.run(create_model("parrot:a:b").describe()).model == "a:b"
    with pytest.raises(ConfigError, match="parrot_kind:absent cannot be loaded"):
        create_model("broken:m")
    with pytest.raises(ConfigError, match=r"anthropic, .*broken, .*chat, .*parrot"):
        create_model("nonesuch:m")


def run(server, *arguments, status=0):
    ran = in_process("models", *arguments, "--base-url", server.url)
    assert ran.returncode == status, ran.stderr
    return ran


def listed(server, *arguments):
    return {e.pop("model"): e for e in json.loads(run(server, *arguments, "--json").stdout)}


def test_models_from_the_endpoint(server):
    entries = [{"id": "claude-haiku-4-5", "max_input_tokens": 123_456}, {"id": "[new]"}, 7]
    server.pages["/v1/models?limit=1000"] = {"data": entries}
    prices = {"input": 1, "output": 5, "cache_read": 0.1, "cache_write": 1.25}
    assert listed(server, "anthropic") == {
        "anthropic:claude-haiku-4-5": {
            "context_limit": 123_456,
            "prices": prices,
            "source": "endpoint",
        },
        "anthropic:[new]": {"context_limit": None, "prices": None, "source": "endpoint"},
    }
    rows = [" ".join(line.split()) for line in run(server, "anthropic").stdout.splitlines()]
    assert rows[1:] == [
        "anthropic:[new] ? ? ? ? endpoint",
        "anthropic:claude-haiku-4-5 123,456 1 0.1 5 endpoint",
    ]


def test_models_fall_back_to_the_price_data_and_say_so(server):
    server.pages["/v1/models?limit=1000"] = failure(401, {"error": {"message": "bad key"}})
    assert "warning" in run(server, "anthropic", "--json").stderr
    found = listed(server, "anthropic")
    assert found["anthropic:claude-haiku-4-5"]["source"] == "price data"
    assert found["anthropic:claude-sonnet-5-6"]["context_limit"] == 1_000_000
    assert "gave no list" in run(server, "vllm", status=1).stderr


def test_the_list_is_kept_for_five_minutes(server, monkeypatch, home):
    def offer(name):
        server.pages["/v1/models"] = {"data": [{"id": name, "max_model_len": 9}]}

    monkeypatch.setenv("ADDENDA_API_KEY", "secret-key")
    offer("a")
    first = listed(server)
    offer("b")
    assert listed(server) == first
    assert list(listed(server, "--refresh")) == ["chat:b"]
    offer("c")
    now = time.time()
    for seconds, name in ((280, "chat:b"), (301, "chat:c")):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: now + seconds)
        assert list(listed(server)) == [name]
    (cache,) = home.glob("cache/*")
    assert "secret" not in cache.read_text()
