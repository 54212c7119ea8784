"""What the kinds of agent share: a base class, checks of options, and an agent's process.

The process runs in a group of its own, so that it can be ended with all that it started.
"""

import asyncio
import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Self

from addenda._util.aio import in_thread
from addenda._util.log import ignoring
from addenda.context._messages import Usage, sendable
from addenda.errors import AddendaError, ConfigError
from addenda.models._refusals import says_overflow
from addenda.supervision._protocol import Activity, AgentSettings

_LONGEST_LINE = 64 << 20
_LAST_WORDS_BYTES = 8192


class PromptedAgent:
    """A base for agents that have sessions and live events, and take input only as prompts.

    Injected context is held back, and sent with the next prompt.
    """

    def __init__(self, settings: AgentSettings) -> None:
        self.session_id: str | None = None
        self._settings = settings
        self._context: list[str] = []
        self._tell: Callable[[Activity], None] = lambda _: None

    async def inject(self, context: str) -> None:
        self._context.append(context)

    async def reset(self, seed: str) -> None:
        self.session_id, self._context = None, [seed]

    async def resume(self, session_id: str, spent: Usage) -> None:
        self.session_id = session_id

    def watch(self, listener: Callable[[Activity], None]) -> None:
        self._tell = listener

    def _with_context(self, prompt: str) -> str:
        parts, self._context = [*self._context, prompt], []
        return sendable("\n\n".join(parts)).replace("\0", r"\x00")


def check_options(settings: AgentSettings, known: Collection[str]) -> None:
    if unknown := sorted(settings.options.keys() - set(known)):
        raise ConfigError(f"this agent has no option {unknown[0]!r:.60} ({', '.join(known)})")


def is_overflow(error: str | None) -> bool:
    return bool(error and says_overflow(error))


# An agent's process


def parse_command(line: str) -> list[str]:
    """Split a command line as a shell would, and find its program. No shell ever runs it.

    A relative path is taken from the current folder.
    """
    try:
        program, *arguments = shlex.split(line)
    except ValueError:
        raise ConfigError("the agent's command is empty, or has an unclosed quote") from None
    if not (found := shutil.which(os.path.expanduser(program))):
        raise ConfigError(
            f"cannot find the program {program!r:.200}: install it, or name it with "
            "--agent-option command=PATH"
        )
    return [os.path.abspath(found), *arguments]


class Child:
    """A running agent, with its pipes as asyncio streams. Use it in an `async with`."""

    stdin: asyncio.StreamWriter

    def __init__(self, command: list[str], cwd: Path) -> None:
        self.name = Path(command[0]).name
        self.stdout = asyncio.StreamReader(_LONGEST_LINE)
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._pipes = contextlib.ExitStack()
        try:
            self._process = subprocess.Popen(
                command,
                cwd=cwd,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._stderr,
                start_new_session=True,
            )
        except OSError as error:
            self._stderr.close()
            raise AddendaError(f"cannot start {self.name}: {error.strerror}") from None
        self._exit = in_thread(self._wait)

    async def __aenter__(self) -> Self:
        loop, process = asyncio.get_running_loop(), self._process
        try:
            reading, _ = await loop.connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(self.stdout), process.stdout
            )
            self._pipes.callback(reading.close)
            writing, protocol = await loop.connect_write_pipe(
                lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), process.stdin
            )
        except BaseException:
            await self.__aexit__()
            raise
        self.stdin = asyncio.StreamWriter(writing, protocol, None, loop)
        self._pipes.callback(self.stdin.close)
        # A daemon that it left behind may hold the pipe open for ever.
        self._exit.add_done_callback(lambda _: loop.call_later(1, reading.close))
        return self

    async def __aexit__(self, *_: object) -> None:
        self.send(signal.SIGKILL)
        with self._stderr, self._pipes:
            await self.wait()

    def send(self, number: signal.Signals) -> None:
        if self._process.returncode is None:
            self._signal_group(number)

    async def wait(self, seconds: float | None = None) -> int | None:
        """Wait for the process to end. Return its exit status, or None if it is still running."""
        await asyncio.wait([self._exit], timeout=seconds)
        return self._process.returncode

    def last_words(self) -> str:
        """The last lines of the process's stderr, joined into one."""
        start = max(os.fstat(fd := self._stderr.fileno()).st_size - _LAST_WORDS_BYTES, 0)
        lines = os.pread(fd, _LAST_WORDS_BYTES, start).decode(errors="replace").splitlines()
        whole = filter(None, map(str.strip, lines[1:] if start else lines))
        return " | ".join(list(whole)[-5:])

    def obituary(self) -> str:
        status = self._process.returncode
        how = "closed its output" if status is None else f"ended with status {status}"
        return f"{self.name} {how}: {self.last_words() or 'it gave no reason'}"

    def _wait(self) -> None:
        # Not reaped until its group is gone, so that the id cannot have become another's.
        with ignoring(ChildProcessError, AttributeError):  # macOS lacks it before 3.13
            os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
            self._signal_group(signal.SIGKILL)
        self._process.wait()

    def _signal_group(self, number: signal.Signals) -> None:
        with ignoring(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, number)
