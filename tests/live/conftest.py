import contextlib
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
import pytest

from tests.live.provision import find_model, find_server

_START_SECONDS = 180


@pytest.fixture(scope="module")
def base_url(request: pytest.FixtureRequest, tmp_path_factory) -> Iterator[str]:
    """A llama-server with the test module's `MODEL`. It ends with the module, to free the cores."""
    server, model = find_server(), find_model(request.module.MODEL)
    if not (server and model):
        pytest.fail("llama-server or the model is missing: run make test-live", pytrace=False)
    with _serving(server, model, tmp_path_factory.mktemp("llama") / "server.log") as address:
        yield f"{address}/v1"


@pytest.fixture
def sent(monkeypatch: pytest.MonkeyPatch) -> list[bytes]:
    """The body of each POST as httpx was given it: a witness that owes nothing to the journal."""
    bodies, send = [], httpx.AsyncClient.send

    async def record(client, request, **options):
        if request.method == "POST":
            bodies.append(request.content)
        return await send(client, request, **options)

    monkeypatch.setattr(httpx.AsyncClient, "send", record)
    return bodies


@contextlib.contextmanager
def _serving(server: str, model: Path, log: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [server, "--model", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--ctx-size", "12288", "--flash-attn", "on"]
    command += ["--override-kv", "llama.context_length=int:12288"]  # past what SmolLM2 was taught
    command += ["--threads", str(min(os.cpu_count() or 1, 8))]
    command += ["--parallel", "1"]  # one slot, so that every request meets the same cache
    command += ["--temp", "0", "--seed", "1"]
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        address, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
        while not _healthy(address):
            if process.poll() is not None or time.monotonic() > deadline:
                tail = log.read_text(errors="replace")[-2000:]
                pytest.fail(f"llama-server did not start:\n{tail}", pytrace=False)
            time.sleep(0.2)
        yield address
    finally:
        process.kill()
        process.wait()


def _healthy(address: str) -> bool:
    try:
        return httpx.get(f"{address}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
