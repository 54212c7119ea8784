"""`local:`, a model that addenda serves itself with llama.cpp."""

import asyncio
import contextlib
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

from attrs import evolve

from addenda.context._messages import Prompt, Reply, Route
from addenda.errors import ConfigError, ModelError
from addenda.models._protocol import Fragment, ModelSettings
from addenda.models._wires._model import HttpModel

# The server takes this shell's place. The subshell ends it when stdin closes, so that it
# cannot outlive a host that was killed.
_TETHER = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" 3<&- </dev/null'
_PROGRESS_SECONDS = 3


class LocalModel:
    def __init__(self, name: str, settings: ModelSettings) -> None:
        program = os.environ.get("LLAMA_SERVER") or "llama-server"
        if not (found := shutil.which(program)):
            raise ConfigError(f"{program} was not found; install llama.cpp, or set LLAMA_SERVER")
        self._command = [found, *_source(name), "--host", "127.0.0.1", "--parallel", "1"]
        try:
            self._command += shlex.split(os.environ.get("ADDENDA_LLAMA_ARGS", ""))
        except ValueError as error:
            raise ConfigError(f"ADDENDA_LLAMA_ARGS cannot be read: {error}") from None
        self._name = Path(name).name if name.endswith(".gguf") else name
        self._settings = settings
        self._running = contextlib.ExitStack()
        self._served: tuple[subprocess.Popen[bytes], HttpModel] | None = None

    async def describe(self) -> Route:
        return evolve(await (await self._model()).describe(), provider="local")

    async def stream(self, prompt: Prompt) -> AsyncIterator[Fragment | Reply]:
        async with contextlib.aclosing((await self._model()).stream(prompt)) as parts:
            async for part in parts:
                yield part

    def close(self) -> None:
        self._served = None
        self._running.close()

    async def _model(self) -> HttpModel:
        if self._served is None or self._served[0].poll() is not None:
            self.close()
            try:
                self._served = await self._start()
            except BaseException:
                self.close()
                raise
        return self._served[1]

    async def _start(self) -> tuple[subprocess.Popen[bytes], HttpModel]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        key = secrets.token_hex(16)  # or any user of this machine could use it, and read its cache
        log = self._running.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        process = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "sh", *self._command, "--port", str(port)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"LLAMA_API_KEY": key},
            start_new_session=True,
        )
        self._running.callback(_stop, process)
        settings = evolve(self._settings, base_url=f"http://127.0.0.1:{port}/v1", api_key=key)
        model, report = HttpModel("llamacpp", self._name, settings), settings.on_progress or len
        report(f"starting llama-server with {self._name}")
        reported, report_at = "", time.monotonic() + _PROGRESS_SECONDS
        while process.poll() is None:
            with contextlib.suppress(ModelError):  # not listening yet, or still loading
                await model.describe()
                return process, model
            if time.monotonic() > report_at and (line := _last_lines(log.fileno())[-1]) != reported:
                report(reported := line)
                report_at = time.monotonic() + _PROGRESS_SECONDS
            await asyncio.sleep(0.1)
        lines = _last_lines(log.fileno())
        why = next(
            (line for line in lines if re.search(r"error|fail", line, re.IGNORECASE)), lines[-1]
        )
        raise ModelError(f"llama-server could not serve {self._name}: {why or 'no output'}")


def _source(name: str) -> list[str]:
    if os.path.isfile(path := os.path.expanduser(name)):
        return ["--model", str(Path(path).absolute())]
    if not name.endswith(".gguf") and re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]+)?", name):
        return ["--hf-repo", name]
    raise ConfigError(f"{name} is neither a GGUF file nor a hub repository like OWNER/NAME[:QUANT]")


def _last_lines(fd: int) -> list[str]:
    tail = os.pread(fd, 4096, max(os.fstat(fd).st_size - 4096, 0)).decode(errors="replace")
    return [line.strip()[:200] for line in tail.splitlines() if line.strip()] or [""]


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process, contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
