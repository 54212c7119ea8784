"""Headers, body fields, key commands, proxies and certificates, and `doctor --model`."""

import socket
import ssl
import subprocess
import threading

import pytest

from addenda._util import network
from addenda.errors import ConfigError, ModelError
from addenda.models import ModelSettings, create_model
from addenda.models._presets import PRESETS
from addenda.models._wires._access import endpoint_of
from tests.models.helpers import ask, parts_of
from tests.servers import END, Response, Server, calls, chunk, failure, says
from tests.support import addenda

ADDRESSES = {kind: preset.base_url for kind, preset in PRESETS.items()}


@pytest.mark.parametrize(
    ("kind", "variables", "address", "headers"),
    [
        (
            "anthropic",
            {"ANTHROPIC_AUTH_TOKEN": "t", "ANTHROPIC_CUSTOM_HEADERS": "Anthropic-Workspace-Id: w"},
            "https://api.anthropic.com/v1",
            {"authorization": "Bearer t", "anthropic-workspace-id": "w"},
        ),
        (
            "openai",
            {"OPENAI_API_KEY": "k", "OPENAI_ORG_ID": "o"},
            "https://api.openai.com/v1",
            {"openai-organization": "o"},
        ),
        ("gemini", {"GOOGLE_API_KEY": "k"}, ADDRESSES["gemini"], {"authorization": "Bearer k"}),
        (
            "azure",
            {"AZURE_OPENAI_API_KEY": "k", "AZURE_OPENAI_ENDPOINT": "https://a.example/"},
            "https://a.example/openai/v1",
            {"api-key": "k"},
        ),
        (
            "bedrock-claude",
            {"AWS_BEARER_TOKEN_BEDROCK": "k", "AWS_REGION": "eu-west-1"},
            "https://bedrock-mantle.eu-west-1.api.aws/anthropic/v1",
            {"authorization": "Bearer k", "anthropic-version": "2023-06-01"},
        ),
        (
            "vertex",
            {"GOOGLE_CLOUD_PROJECT": "p", "GOOGLE_CLOUD_LOCATION": ""},
            "https://aiplatform.googleapis.com/v1/projects/p/locations/global/endpoints/openapi",
            {},
        ),
    ],
)
def test_the_variables_of_the_vendors_sdks(monkeypatch, rehome, kind, variables, address, headers):
    rehome(kind, ADDRESSES[kind])  # nothing is sent
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    endpoint, _ = endpoint_of(kind, ModelSettings())
    assert endpoint.base_url == address
    assert endpoint.headers.items() >= headers.items()


def test_a_missing_part_of_an_address_is_named(monkeypatch, rehome):
    rehome("azure", ADDRESSES["azure"])
    monkeypatch.delenv("AZURE_OPENAI_ENDPOINT", raising=False)
    with pytest.raises(ConfigError, match="AZURE_OPENAI_ENDPOINT"):
        create_model("azure:m")


@pytest.mark.slow
def test_flags_and_settings_add_to_a_request(server, home, workspace):
    (home / "config.toml").write_text(
        'model = "chat:m"\nheaders = {X-Team = "a"}\n'
        "[extra_body]\ntop_k = 3\nstream_options = {more = 1}\n"
    )
    server.respond = lambda _: says("ok")
    run = ["run", "go", "--base-url", server.url, "--cwd", workspace]
    addenda(*run)
    addenda(*run, "--header", "X-Key: hidden-value", "--extra-body", '{"stream_options": null}')
    addenda(*run, "--model", "vllm:m")
    filed, flagged, other = server.requests
    assert (filed.headers["x-team"], filed.body["top_k"]) == ("a", 3)
    assert filed.body["stream_options"] == {"include_usage": True, "more": 1}
    assert (flagged.headers["x-key"], "stream_options" in flagged.body) == ("hidden-value", False)
    assert "x-team" not in other.headers
    assert not any(b"hidden-value" in path.read_bytes() for path in home.rglob("*.jsonl"))


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"extra_body": "[1]"}, "JSON object"),
        ({"extra_body": {"messages": []}}, "may not set messages"),
        ({"extra_body": {"api_key": "x"}}, "in a header"),
        ({"headers": ["no colon"]}, "Name: value"),
    ],
)
def test_bad_additions(server, agent_at, options, why):
    with pytest.raises(ConfigError, match=why):
        agent_at(server, "chat:m", **options)


def test_a_key_command_is_run_again_when_its_key_is_refused(server, agent_at, tmp_path):
    (key := tmp_path / "key").write_text("first-secret\n")
    agent = agent_at(server, "chat:m", key_command=f"cat {key}")
    server.responses = [says("a"), says("b"), failure(401, {}), says("c")]
    agent.run("go")
    key.write_text("second-secret")
    assert [agent.run("go").answer for _ in range(2)] == ["b", "c"]
    sent = [request.headers["authorization"] for request in server.requests]
    assert sent == ["Bearer first-secret"] * 3 + ["Bearer second-secret"]
    server.responses = [failure(401, {"error": "second-secret is wrong"})] * 2
    with pytest.raises(ModelError, match=r"\[redacted\] is wrong"):
        agent.run("go")
    assert "-secret" not in agent.journal_path.read_text()
    with pytest.raises(ModelError, match="failed with status 3: log in first"):
        ask(server, says("x"), "chat:m", key_command="echo log in first >&2; exit 3")


@pytest.fixture
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.mark.usefixtures("no_proxies")
def test_a_socks_proxy_and_ranges_that_pass_it_by(server, monkeypatch, closing):
    listener, asked_for = closing(socket.create_server(("127.0.0.1", 0))), []

    def socks():
        """It hands every connection to the test's server, whatever name was asked for."""
        while len(asked_for) < 3:  # two pages, and the request
            connection, address = listener.accept()
            connection.recv(3)
            connection.sendall(b"\x05\x00")
            asked_for.append(connection.recv(300))
            connection.sendall(b"\x05\x00\x00\x01" + bytes(6))
            server.process_request(connection, address)

    threading.Thread(target=socks, daemon=True).start()
    monkeypatch.setenv("ALL_PROXY", proxy := f"socks5://127.0.0.1:{listener.getsockname()[1]}")
    monkeypatch.setenv("NO_PROXY", "fd00::/8, 10.0.0.0/8,.corp.example")
    assert ask(server, says("straight"), "chat:m").text == "straight"
    server.responses = [says("proxied")]
    model = create_model("chat:m", ModelSettings(base_url="http://model.invalid/v1"))
    assert parts_of(model)[-1].text == "proxied"
    assert b"model.invalid" in asked_for[-1]
    hosts = ("[fd00::1]", "10.1.2.3:80", "ai.corp.example", "11.0.0.1")
    assert [network.proxy_for(f"http://{host}/") for host in hosts] == [None, None, None, proxy]


def test_a_companys_own_authority(tmp_path, monkeypatch, closing):
    certificate, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    class Secure(Server):
        def get_request(self):
            connection, address = super().get_request()
            return context.wrap_socket(connection, server_side=True), address

    server = closing(Secure())
    server.url = server.url.replace("http:", "https:")
    try:
        with pytest.raises(ModelError, match=r"is not trusted.*SSL_CERT_FILE") as caught:
            ask(server, says("ok"), "chat:m")
        assert caught.value.fault == "refused"
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        network.tls.cache_clear()
        assert ask(server, says("ok"), "chat:m").text == "ok"
    finally:
        network.tls.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize(("cached", "status", "word"), [(1200, 0, "ok: hit"), (0, 1, "FAILED")])
def test_the_doctor_tries_a_model(server, monkeypatch, cached, status, word):
    def counted(read):
        details = {"cached_tokens": read}
        usage = {"prompt_tokens": 1300, "completion_tokens": 5, "prompt_tokens_details": details}
        pieces = [chunk(content="1 2"), chunk("stop", content=" 3")]
        return Response([*pieces, {"choices": [], "usage": usage}, END])

    refusal = failure(400, {"error": "stream_options, says secret-key-1"})
    server.responses = [refusal, counted(0), counted(cached), calls("1"), says("Green.")]
    monkeypatch.setenv("ADDENDA_API_KEY", "secret-key-1")
    flags = ["--base-url", server.url, "--vision", "--prices", "1,2"]
    ran = addenda("doctor", "--model", "chat:m", *flags)
    found = {line[:15].strip(): line[15:] for line in ran.stdout.splitlines()}
    assert (ran.returncode, found["cache"].startswith(word)) == (status, True)
    working = ("key", "streaming", "usage", "native call", "images")
    assert all(found[name].startswith("ok") for name in working)
    assert found["adapted"] == 'without: ["stream_options"]'
    assert "4 requests" in ran.stderr
    assert "secret-key-1" not in ran.stdout + ran.stderr
