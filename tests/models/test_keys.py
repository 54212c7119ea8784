"""Which server gets which key. Only loopback is contacted: the rest are read off the endpoint."""

import pytest

from addenda.errors import ModelError
from addenda.models import ModelSettings
from addenda.models._wires._access import endpoint_of, key_command_of
from tests.models.helpers import ask
from tests.servers import failure


def key_for(url, **settings):
    endpoint, _ = endpoint_of("chat", ModelSettings(base_url=url, **settings))
    return endpoint.headers.get("authorization", "").removeprefix("Bearer ")


@pytest.mark.parametrize(
    ("url", "key"),
    [
        ("http://localhost:8080/v1", "openai"),
        ("http://127.0.0.1:1", "openai"),
        ("http://[::1]:1/v1", "openai"),
        ("https://API.openai.com:443/v1/", "openai"),
        ("https://gateway.invalid/other", "openai"),
        (None, "openai"),
        ("http://api.openai.com/v1", ""),
        ("https://api.openai.com.invalid/v1", ""),
        ("https://api.openai.com@other.invalid/v1", ""),
        ("https://other.invalid/api.openai.com", ""),
        ("http://localhost.invalid/v1", ""),
        ("https://gateway.invalid:8443/v1", ""),
    ],
)
def test_chat_gives_openais_key_only_to_whom_it_is_meant_for(monkeypatch, url, key):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("OPENAI_BASE_URL", "https://gateway.invalid/v1")
    assert key_for(url) == key
    monkeypatch.setenv("ADDENDA_API_KEY", "ours")
    assert (key_for(url), key_for(url, api_key="given")) == ("ours", "given")


@pytest.mark.parametrize("kind", ["chat", "vllm"])
def test_a_refusal_says_when_no_key_was_sent(server, kind):
    refusal = failure(401, {"error": "who are you? " * 200})
    with pytest.raises(ModelError, match=r"401: who.*no key was sent; set ADDENDA_API_KEY"):
        ask(server, refusal, f"{kind}:m")
    with pytest.raises(ModelError) as caught:
        ask(server, refusal, f"{kind}:m", api_key="secret-key")
    assert "no key" not in str(caught.value)


def test_a_blank_key_leaves_the_presets_key_command_in_force():
    assert key_command_of("vertex", ModelSettings(api_key=" ")) == "gcloud auth print-access-token"
