"""A local model: a llama.cpp server on loopback, which lives as long as the agent needs it."""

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
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path

from attrs import evolve

from addenda._util.aio import do_nothing
from addenda._util.extras import require
from addenda._util.log import ignoring
from addenda.context._messages import Prompt, Reply, Route
from addenda.errors import ConfigError, ModelError
from addenda.models._local._weights import (
    CONTEXT_TOKENS,
    DEFAULT_SOURCES,
    Fetcher,
    Source,
    check_memory,
)
from addenda.models._protocol import Fragment, ModelSettings
from addenda.models._wires._model import HttpModel

# The server takes this shell's place. The subshell ends it when stdin closes, so that it
# cannot outlive a host that was killed.
_TETHER = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@" 3<&- </dev/null'
_PROGRESS_SECONDS = 3
_EMBEDDED = [sys.executable, "-P", str(Path(__file__).with_name("_engine.py"))]
# Every token reads all the weights, which huge pages make much quicker in a virtual machine.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
_CONTEXT_FLAG = re.compile(r"(?<!\S)(?:--ctx-size|-c)[ =](\d{1,9})\b")
_OUT_OF_MEMORY = re.compile(r"failed to allocate|out of memory|bad_alloc|cannot allocate", re.I)


class LocalModel:
    """A model that is served by a llama.cpp process, which starts at the first use.

    `name` is a GGUF file, a repository on the hub, or empty for the default.
    """

    def __init__(self, name: str, settings: ModelSettings) -> None:
        file = Path(os.path.expanduser(name)).absolute()
        self._file = file if name and os.path.isfile(file) else None
        self._source = Source.parse(name) if name and not self._file else None
        self._name = Path(name).name if name.endswith(".gguf") else name
        self._engine = _find_engine()
        try:
            self._arguments = shlex.split(os.environ.get("ADDENDA_LLAMA_ARGS", ""))
        except ValueError as error:
            raise ConfigError(f"ADDENDA_LLAMA_ARGS cannot be read: {error}") from None
        # Left to itself, llama.cpp gives a model its whole window, in all the memory that there is.
        asked = _CONTEXT_FLAG.findall(" ".join(self._arguments))
        self._context_tokens = int(asked[-1]) if asked else CONTEXT_TOKENS
        self._arguments += [] if asked else ["--ctx-size", str(CONTEXT_TOKENS)]
        self._settings = settings
        self._running = contextlib.ExitStack()
        self._served: tuple[subprocess.Popen[bytes], HttpModel] | None = None
        self._stored: Route | None = None

    async def describe(self) -> Route:
        return evolve(await (await self._model()).describe(), provider="local")

    async def resume(self, stored: Route) -> Route:
        self._stored = stored
        return evolve(await (await self._model()).resume(stored), provider="local")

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
                self._served = await self._start(await self._weights())
                if self._stored:
                    await self._served[1].resume(self._stored)
            except BaseException:
                self.close()
                raise
        return self._served[1]

    async def _weights(self) -> list[str]:
        """Fetch the weights if need be, and return the arguments that name them to the engine."""
        embedded = self._engine == _EMBEDDED
        if self._source and not embedded:  # `llama-server` has a store of its own
            return ["--hf-repo", str(self._source)]
        if not self._file:
            stop = threading.Event()
            fetcher = Fetcher(
                self._say, self._settings.on_waiting or do_nothing, stop, self._context_tokens
            )
            sources = [self._source] if self._source else DEFAULT_SOURCES
            try:
                source = await asyncio.to_thread(fetcher.first_of, sources)
            finally:
                stop.set()
            self._file, self._name = source.path, str(source)
        if embedded and self._file.exists():
            check_memory(self._file.stat().st_size, self._context_tokens)
        return ["--model", str(self._file)]

    async def _start(self, weights: list[str]) -> tuple[subprocess.Popen[bytes], HttpModel]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        key = secrets.token_hex(16)  # or any user of this machine could use it, and read its cache
        log = self._running.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        command = [*self._engine, *weights, "--host", "127.0.0.1", "--parallel", "1"]
        process = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, "sh", *command, *self._arguments, "--port", str(port)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={**_HUGE_PAGES, **os.environ, "LLAMA_API_KEY": key},
            start_new_session=True,
        )
        self._running.callback(_stop, process)
        settings = evolve(
            self._settings, base_url=f"http://127.0.0.1:{port}/v1", api_key=key, key_command=None
        )
        model = HttpModel("llamacpp", self._name, settings)
        self._say(f"starting llama-server with {self._name}")
        reported, report_at = "", time.monotonic() + _PROGRESS_SECONDS
        while process.poll() is None:
            with ignoring(ModelError):  # not listening yet, or still loading
                await model.describe()
                return process, model
            # Only an installed server has news worth showing, such as of its download.
            due = time.monotonic() > report_at and self._engine != _EMBEDDED
            if due and (line := _last_lines(log.fileno())[-1]) != reported:
                self._say(reported := line)
                report_at = time.monotonic() + _PROGRESS_SECONDS
            await asyncio.sleep(0.1)
        why = self._why_it_ended(process.returncode, _last_lines(log.fileno()))
        raise ModelError(f"llama-server could not serve {self._name}: {why}")

    def _why_it_ended(self, status: int, lines: list[str]) -> str:
        if status == -signal.SIGKILL or any(map(_OUT_OF_MEMORY.search, lines)):
            return (
                "it ran out of memory; close other programs, name a smaller model, "
                'or set ADDENDA_LLAMA_ARGS="--ctx-size 4096"'
            )
        if status == -signal.SIGILL:
            return "it is not built for this processor; install llama.cpp, and set LLAMA_SERVER"
        errors = (line for line in lines if re.search(r"error|fail| E ", line, re.IGNORECASE))
        why = next(errors, lines[-1]) or "no output"
        if self._engine == _EMBEDDED and "arguments" not in why:
            return f"{why}; if {self._file} is damaged, remove it and fetch it again"
        return why

    def _say(self, text: str) -> None:
        if self._settings.on_progress:
            self._settings.on_progress(text)


def _find_engine() -> list[str]:
    """The command that starts the engine: an installed `llama-server`, else the embedded one.

    The user's own build comes first, since it may use their graphics card.
    """
    named = os.environ.get("LLAMA_SERVER")
    if found := shutil.which(named or "llama-server"):
        return [found]
    if named:
        raise ConfigError(f"{named} was not found; install llama.cpp, or unset LLAMA_SERVER")
    require("local", "a local: model, without llama.cpp's llama-server,")
    return _EMBEDDED


def _last_lines(fd: int) -> list[str]:
    tail = os.pread(fd, 4096, max(os.fstat(fd).st_size - 4096, 0)).decode(errors="replace")
    return [line.strip()[:200] for line in tail.splitlines() if line.strip()] or [""]


def _stop(process: subprocess.Popen[bytes]) -> None:
    with process, ignoring(OSError):
        os.killpg(process.pid, signal.SIGKILL)
