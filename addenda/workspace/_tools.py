"""The built-in tools that work on the workspace: the file tools, `shell` and `start`.

To add a file tool, give `FileTools` a `@tool` method that passes its arguments to `_call`. Its work
goes in the function of `_confined` that this call names, which runs in a confined helper process
and gets a `Scope` before those arguments. `Workspace` says whether its result holds the contents of
files, and whether it needs permission.
"""

import contextlib
import importlib.util
import os
import re
import shlex
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from addenda._util.aio import in_thread, stoppable
from addenda._util.files import read_beneath
from addenda._util.git import folders_from_repository
from addenda._util.text import decode_text
from addenda.context._data._plain import Data
from addenda.sandbox._access._access import Access
from addenda.sandbox._access._interpreter import borrowed_packages
from addenda.sandbox._host._backends import Backend
from addenda.sandbox._host._bridge import cell_folder, seconds_to_wait
from addenda.sandbox._host._programs import Finished, Program
from addenda.sandbox._host._wardens import Helper, retried
from addenda.sandbox._host._writes import Writes
from addenda.sandbox._protocol import JOB_CALL
from addenda.sandbox._repl import Repl
from addenda.sandbox._secrets._finding import PLACEHOLDER, is_named_as_secret
from addenda.tools._op import tool
from addenda.workspace._confined._files import MAX_CHARS, Scope, Seen
from addenda.workspace._confined._restoring import Step

_CONFINED = "addenda.workspace._confined"
_WRITING = ("_files:write", "_files:edit")
_STAYS = "{placeholder} was written as it is, since this file did not hold that secret"

_APPLICATIONS_CHARS = 1_000_000  # after which `read` stops, when no cell has called it
_MOST_AT_ONCE = 12  # commands; each takes several descriptors, and some systems allow only 256
_TICK_SECONDS = 0.05
_INSTALL = re.compile(r"\bpip3?\b.{0,100}\binstall\b")
# Functions of the shell that run {ready} just before an installer, and so after all before it.
_BEFORE_INSTALLERS = (
    'pip() {{ {ready} pip && hash -r && command pip "$@"; }}; pip3() {{ pip "$@"; }}; '
    'uv() {{ [ "$1" != pip ] || {ready} uv || return; command uv "$@"; }}; '
    'python() {{ [ "$1 $2" != "-m pip" ] || {ready} pip || return; '
    'hash -r; command python "$@"; }}; '
    'python3() {{ python "$@"; }}; '
)
_OF_WHOLE_REPOSITORY = re.compile(r"\bgit +(?:status|diff)\b")
_UNREACHED = re.compile(
    r"Connection refused|ECONNREFUSED|(?:Couldn't|Could not) (?:connect to server|resolve host)"
    r"|EAI_AGAIN|failure in name resolution|Network is unreachable"
)


class FileTools:
    """The file tools as cells see them. Each call asks anew for the back end and the instance."""

    def __init__(self, repl: Repl, backend: Callable[[], Backend]) -> None:
        self._repl, self._backend = repl, backend
        self._helper: tuple[Access, Helper] | None = None
        self._seen: dict[str, Seen] = {}  # by real path; kept here, since a helper may be replaced
        self._calling = threading.Lock()

    @tool
    async def read(
        self, path: str, line: int = 1, end_line: int | None = None, encoding: str = ""
    ) -> Data:
        """A text file or a PDF, or some lines of it. Returns {"text", "lines", ...}."""
        in_a_cell = cell_folder() is not None
        most = MAX_CHARS if in_a_cell else _APPLICATIONS_CHARS
        found = await self._call("_files:read", path, line, end_line, encoding, most)
        if in_a_cell and found.get("truncated"):  # a cell would go on as if it had it all
            raise ValueError(
                f"that is more of {path} than read can give, {most:,} characters; "
                "ask for fewer lines with end_line=, or use open()"
            )
        return found

    @tool(tag="write")
    async def write(self, path: str, text: str, encoding: str = "") -> Data:
        """Create or replace a file, and its folders. Returns {"path", "bytes"}."""
        text, warning = await self._with_secrets(path, text)
        return await self._call("_files:write", path, text, encoding) | warning

    @tool(tag="write")
    async def edit(
        self, path: str, old: str, new: str, every: bool = False, encoding: str = ""
    ) -> Data:
        """Replace the exact text `old`, which must occur once unless `every`. Returns {"line"}."""
        old, _ = await self._with_secrets(path, old)
        new, warning = await self._with_secrets(path, new)
        return await self._call("_files:edit", path, old, new, every, encoding) | warning

    @tool(ceilings={"limit": 5000})
    async def ls(self, path: str = ".", limit: int = 5000) -> Data:
        """List a folder. Returns {"entries": [{"name", "bytes" or "type"}]}."""
        return await self._call("_searching:ls", path, limit)

    @tool(ceilings={"limit": 50_000})
    async def find(self, pattern: str = "*", path: str = ".", limit: int = 50_000) -> Data:
        """Files by glob, such as "src/**/*.py", without ignored ones. Returns {"paths"}."""
        return await self._call("_searching:find", pattern, path, limit)

    @tool(ceilings={"limit": 2000})
    async def grep(
        self,
        pattern: str,
        path: str = ".",
        glob: str | None = None,
        ignore_case: bool = False,
        limit: int = 2000,
        context: int = 0,
    ) -> Data:
        """Lines by regex, not in ignored files. Returns {"matches": [{"path", "line", "text"}]}.
        With `context`, each also has that many lines "before" and "after"."""
        options = glob, ignore_case, limit, context
        return await self._call("_searching:grep", pattern, path, *options)

    def carry_out(self, steps: list[Step]) -> dict[str, str]:
        """Put recorded files in place, inside the walls. Returns the paths that failed."""
        root = str(self._backend().access.workspace)
        function = f"{_CONFINED}._restoring:carry_out"
        with self._writing(dict.fromkeys(f"{root}/{step.path}" for step in steps)):
            return dict(self._current_helper().call(function, (root, steps), threading.Event()))

    def note_stale(self, paths: Iterable[str]) -> None:
        for real in paths:
            self._seen.setdefault(real, Seen("", 0, is_whole=False))

    def put_secrets_back(self, real: str, old: bytes) -> bool:
        values = self._secrets_for(real, self._text_of(real), decode_text(old))
        for placeholder, value in values.items():
            self._call_now("_files:edit", (real, placeholder, value, True, ""), threading.Event())
        return bool(values)

    async def _with_secrets(self, path: str, text: str) -> tuple[str, Data]:
        """Put secrets in place of their placeholders. Also returns a warning of any that stay."""
        if not self._repl.secrets or not PLACEHOLDER.search(text):
            return text, {}
        real = self._real(path)
        values = await in_thread(lambda: self._secrets_for(real, text, self._text_of(real)))
        text = PLACEHOLDER.sub(lambda found: values.get(found[0], found[0]), text)
        left = self._repl.secrets.to_put_back(text, "", is_secret_file=True)
        return text, {"warning": _STAYS.format(placeholder=min(left))} if left else {}

    def _secrets_for(self, real: str, text: str, old: str) -> dict[str, str]:
        is_secret_file = is_named_as_secret(os.path.basename(real))
        return self._repl.secrets.to_put_back(text, old, is_secret_file=is_secret_file)

    def _text_of(self, real: str) -> str:
        root = self._backend().access.workspace
        return (root and read_beneath(root, real, _APPLICATIONS_CHARS)) or ""

    def _real(self, path: str) -> str:
        return os.path.realpath(os.path.join(self._folder, path))

    @property
    def _folder(self) -> str:
        return cell_folder() or str(self._backend().access.workspace)

    def _writing(self, paths: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        """Guard and record a write, unless a warden will."""
        if self._repl.process.brokered:
            return contextlib.nullcontext()
        return self._repl.writes.by_a_tool(paths, [*map(str, self._backend().access.write)])

    def close(self) -> None:
        if self._helper:
            self._helper[1].close()

    def _current_helper(self) -> Helper:
        backend = self._backend()
        if not self._helper or self._helper[0] != backend.access:
            self.close()
            self._helper = (
                backend.access,
                backend.make_helper(lambda: self._repl.instance, _libraries_of_tools()),
            )
        return self._helper[1]

    async def _call(self, function: str, *arguments: object) -> Data:
        return await stoppable(lambda stop: self._call_now(function, arguments, stop))

    def _call_now(self, function: str, arguments: Sequence[object], stop: threading.Event) -> Data:
        access = self._backend().access
        read, write = map(str, access.read), (*map(str, access.write), self._repl.instance.temp)
        real = self._real(str(arguments[0]) if function.startswith("_files:") else "")
        writing = self._writing([real]) if function in _WRITING else contextlib.nullcontext()
        with self._calling, writing:
            scope = Scope(
                str(access.workspace), (*read,), write, self._folder, self._seen.get(real)
            )
            helper = self._current_helper()
            found: Data = helper.call(f"{_CONFINED}.{function}", (scope, *arguments), stop)
            if "seen" in found:
                self._seen[real] = Seen(*found.pop("seen"))
        return found


def _libraries_of_tools() -> list[Path]:
    """The paths of the libraries that find a text's encoding and read a PDF."""
    specs = map(importlib.util.find_spec, ("chardet", "pypdf"))
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    return [*folders, *folders[0].parent.glob("*__mypyc.*")]  # chardet's compiled part


class Shell:
    """Runs commands with the cells' reach, interpreter and temp folder, and none of the keys."""

    def __init__(self, repl: Repl, backend: Callable[[], Backend]) -> None:
        self._repl, self._backend = repl, backend
        self._turns = threading.Semaphore(_MOST_AT_ONCE)

    @tool(tag="execute")
    async def shell(self, command: str, timeout: float | None = None, cwd: str = ".") -> Data:
        """Run a command in a new shell. Returns {"exit_code", "stdout", "stderr"}.
        All that it starts ends with it. `timeout`, in seconds, may be longer than a cell's."""
        with seconds_to_wait(timeout, self._repl.timeout) as seconds:
            ran = await self.run(command, seconds, cwd, start=cell_folder())
        complaints = ran.stderr if ran.exit_code == 0 else ran.stdout + ran.stderr
        self._repl.note_denials(complaints, str(self._folder(cwd, cell_folder())))
        hint = self._hint(command, ran)
        return ran.as_result() | ({"hint": hint} if hint else {})

    @tool(tag="execute")
    async def start(self, command: str) -> object:
        """Run a command in the background. Returns a job, with output(), wait() and stop()."""
        await self._repl.programs.check(command)
        folder, jobs = self._folder(".", cell_folder()), self._repl.jobs
        number = await in_thread(lambda: jobs.add(command, lambda: self._start(command, folder)))
        return {JOB_CALL: number}

    async def run(
        self, command: str, seconds: float, cwd: str = ".", *, start: str | None = None
    ) -> Finished:
        """Run a command to its end. `cwd` is relative to `start`, or else to the workspace."""
        folder = self._folder(cwd, start)

        def work(stop: threading.Event) -> Finished:
            while not self._turns.acquire(timeout=_TICK_SECONDS):
                if stop.is_set():
                    return Finished(None, "", "", "interrupted", 0)
            try:
                program, awaited = self._start(command, folder), self._repl.awaited
                with awaited.following(command, program, stop):
                    return program.finish(seconds, stop, awaited.clock)
            finally:
                self._turns.release()

        return await stoppable(work)

    def _hint(self, command: str, ran: Finished) -> str | None:
        """A hint for a failure that the sandbox may have caused, which the program cannot know."""
        if ran.stopped == "timeout":
            return "give shell a longer timeout=, or use start"
        root = self._backend().access.workspace
        if (
            root
            and _OF_WHOLE_REPOSITORY.search(command)
            and " ." not in command
            and folders_from_repository(root)[1:]
        ):
            return "git cannot read files above this folder, and may take them for changed; add `.`"
        is_walled_in = self._backend().confined and not self._backend().access.network
        if is_walled_in and ran.exit_code and _UNREACHED.search(ran.stdout + ran.stderr):
            return (
                "if that server is outside the sandbox, the user can allow it with "
                "--allow-host NAME[:PORT]"
            )
        return None

    def _folder(self, cwd: str, start: str | None) -> Path:
        folder = Path(start or self._backend().access.workspace or ".", cwd)
        if not folder.is_dir():
            raise NotADirectoryError(f"there is no folder {cwd}")
        return folder

    def _start(self, command: str, folder: Path) -> Program:
        instance, backend = self._repl.instance, self._backend()
        command = _with_a_place_for_packages(command, backend.access)
        return Program(instance, backend.shell_launch(instance, command, folder))


def _with_a_place_for_packages(command: str, access: Access) -> str:
    """Have a command that installs Python packages first make sure of an environment for them."""
    if access.is_guarded or not _INSTALL.search(command):
        return command
    script = os.path.join(borrowed_packages()["addenda"], "sandbox/_worker/_environments.py")
    places = access.environments or (access.interpreter.parent.parent,)
    ready = shlex.join(map(str, [access.interpreter, "-P", script, *places]))
    return _BEFORE_INSTALLERS.format(ready=ready) + command


def run_command(backend: Backend, command: str, seconds: float) -> Finished:
    """Run one command outside any session, such as a check of what a model left behind."""
    with (
        contextlib.closing(Writes()) as writes,
        contextlib.closing(
            retried(lambda: backend.open_instance(lambda _: False, writes))
        ) as instance,
    ):
        launch = backend.shell_launch(
            instance, command, backend.access.workspace or Path(instance.temp)
        )
        return Program(instance, launch).finish(seconds, threading.Event())
