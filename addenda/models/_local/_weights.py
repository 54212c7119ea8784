"""Getting a model's GGUF file from a repository on the hub onto this disk, only once.

Whether the machine has the disk and the memory for the model is checked first, before time is spent
on fetching it.
"""

import contextlib
import fcntl
import importlib
import json
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import platformdirs
from attrs import frozen

from addenda._util.extras import require
from addenda._util.log import ignoring
from addenda.errors import ConfigError, ModelError
from addenda.events import Waiting
from addenda.models._local._hub import Hub, HubFile, NotServed, partial_path
from addenda.renderers._values import render_bytes

CONTEXT_TOKENS = 16_384  # of the window that a local model is given
_BUFFERS_SHARE = 0.15  # of the weights' size
# The cache that one token takes in Qwen3-4B and 8B. Smaller weights are taken to need less.
_CACHE_BYTES, _AT_WEIGHTS_BYTES = 147_456, 2_400_000_000
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_SOURCE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.-]*))?")
_PREFERRED_QUANTS = ("Q4_K_M", "Q4_0", "Q8_0")
_CHECKPOINT_FILE = re.compile(
    r"(?:config|tokenizer|tokenizer_config)\.json|chat_template\.jinja|model[^/]*\.safetensors"
)
_CONVERTED_SHARES = {"Q4_0": 0.31, "Q8_0": 0.54}  # of the checkpoint's size
_SMALL_CHECKPOINT_BYTES = 4_000_000_000  # a model below this loses too much at 4 bits
_REPORT_SECONDS = 0.2


@frozen
class Source:
    """A model on the hub: `OWNER/NAME`, with a `:QUANT` if one is wanted."""

    repository: str
    quant: str | None = None

    @classmethod
    def parse(cls, name: str) -> "Source":
        if name.endswith(".gguf") or not (match := _SOURCE.fullmatch(name)):
            raise ConfigError(
                f"{name} is neither a GGUF file nor a hub repository like OWNER/NAME[:QUANT]"
            )
        return cls(match[1], match[2])

    def __str__(self) -> str:
        return f"{self.repository}:{self.quant}" if self.quant else self.repository

    @property
    def path(self) -> Path:
        """Where the model's GGUF file is kept. A file is there only if it is whole."""
        chosen = os.environ.get("ADDENDA_MODELS")
        models = Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("addenda")
        return models.absolute() / self.repository / f"{(self.quant or 'default').upper()}.gguf"


# For `local:` alone, the best first. A later one is used where the hub refuses those before it.
DEFAULT_SOURCES = (
    Source("unsloth/Qwen3-4B-Instruct-2507-GGUF", "Q4_K_M"),
    Source("HuggingFaceTB/SmolLM3-3B", "Q4_0"),
)


class Stopped(Exception):
    """The host no longer waits for the model. What has arrived is kept."""


@frozen
class Fetcher:
    """Gets weights, in a thread, until `stop` is set."""

    say: Callable[[str], object]
    on_waiting: Callable[[Waiting], object]
    stop: threading.Event
    context_tokens: int = CONTEXT_TOKENS  # for which the memory must have room too

    def first_of(self, sources: Sequence[Source]) -> Source:
        """Return the first source on this disk, else fetch the first that the hub serves."""
        if stored := next((source for source in sources if source.path.is_file()), None):
            return stored
        for source in sources[:-1]:
            try:
                return self._fetch(source)
            except NotServed:
                self.say(f"the hub does not serve {source.repository} here; trying the next choice")
        return self._fetch(sources[-1])

    def _fetch(self, source: Source) -> Source:
        folder = source.path.parent
        try:
            with contextlib.closing(Hub()) as hub:
                names = hub.names_in(source.repository)
                with self._alone_in(folder):
                    if source.path.is_file():  # another process has just fetched it
                        return source
                    if any(name.endswith(".gguf") for name in names):
                        self._fetch_gguf(hub, source, names)
                    else:
                        self._fetch_checkpoint(hub, source, names)
        except OSError as error:
            raise ModelError(
                f"cannot store the model in {folder} ({error.strerror or error}); free some space, "
                "or set ADDENDA_MODELS to another folder"
            ) from None
        return source

    def _fetch_gguf(self, hub: Hub, source: Source, names: list[str]) -> None:
        file = hub.describe(source.repository, _choose_gguf(source, names))
        check_memory(file.size, self.context_tokens)
        self._download(hub, source, {source.path: file}, spare=0)

    def _fetch_checkpoint(self, hub: Hub, source: Source, names: list[str]) -> None:
        require("local", "converting a model")
        from addenda.models._local._convert import QUANTS, check_convertible, convert

        if not {"config.json", "tokenizer.json"} <= set(names):
            raise ModelError(f"{source.repository} has neither a GGUF file nor a checkpoint")
        checkpoint = source.path.with_name("checkpoint")
        wanted = filter(_CHECKPOINT_FILE.fullmatch, names)
        files = {checkpoint / name: hub.describe(source.repository, name) for name in wanted}
        size = sum(file.size for file in files.values())
        quant = (source.quant or ("Q8_0" if size < _SMALL_CHECKPOINT_BYTES else "Q4_0")).upper()
        if quant not in QUANTS:
            raise ConfigError(f"{source.repository} can be converted to {' or '.join(QUANTS)} only")
        converted_size, draft = int(size * _CONVERTED_SHARES[quant]), checkpoint / "draft.part"
        try:
            hub.download(files[config := checkpoint / "config.json"], config, lambda done: None)
            check_convertible(json.loads(config.read_bytes()), source.repository)
            check_memory(converted_size, self.context_tokens)
            self._download(hub, source, files, spare=converted_size)
            self.say(f"converting it to a file of about {render_bytes(converted_size)}")
            convert(checkpoint, draft, quant, self._reporter("converting the model"))
            with draft.open("rb") as written:
                os.fsync(written.fileno())
            draft.replace(source.path)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            shutil.rmtree(checkpoint)
            raise ModelError(
                f"{source.repository} cannot be converted ({error!r:.100}); "
                "name a repository with GGUF files of it"
            ) from None
        finally:
            draft.unlink(missing_ok=True)
        shutil.rmtree(checkpoint)

    def _download(self, hub: Hub, source: Source, files: dict[Path, HubFile], spare: int) -> None:
        """Download the missing files, if the disk has room for them and for `spare` more bytes."""
        total = sum(file.size for file in files.values())
        missing = {target: file for target, file in files.items() if not target.exists()}
        parts = (partial_path(file, target) for target, file in missing.items())
        done = total - sum(file.size for file in missing.values())
        left = total - done - sum(part.stat().st_size for part in parts if part.exists())
        check_disk(source.path.parent, left + spare)
        resuming = f", of which {render_bytes(left)} is left" if left < 0.99 * total else ""
        self.say(
            f"downloading {source} to {source.path.parent}: {render_bytes(total)}{resuming}. "
            "Ctrl-C stops it, and it can resume"
        )
        report = self._reporter("downloading the model")
        for target, file in missing.items():
            hub.download(file, target, lambda size: report(done + size, total))  # noqa: B023
            done += file.size

    def _reporter(self, what: str) -> Callable[[int, int], None]:
        """Make a progress callback that reports a few times a second.

        It raises `Stopped` when the work is no longer wanted.
        """
        next_at = 0.0

        def report(done: int, total: int) -> None:
            nonlocal next_at
            if self.stop.is_set():
                raise Stopped
            if done == total or time.monotonic() >= next_at:
                next_at = time.monotonic() + _REPORT_SECONDS
                self.on_waiting(Waiting(what, done, total, "bytes"))

        return report

    @contextlib.contextmanager
    def _alone_in(self, folder: Path) -> Iterator[None]:
        """Lock the folder, so that two processes, such as a batch's workers, never share a file."""
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            if not _try_lock(lock.fileno()):
                self.say("waiting for another process that is fetching this model")
            while not _try_lock(lock.fileno()):
                if self.stop.wait(_REPORT_SECONDS):
                    raise Stopped
            yield


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _choose_gguf(source: Source, names: list[str]) -> str:
    """Choose a GGUF file that holds a whole model, not a vision adapter or one of several parts."""
    whole = [n for n in names if n.endswith(".gguf") and not re.search(r"mmproj|-of-\d+\.", n)]
    for quant in [source.quant] if source.quant else _PREFERRED_QUANTS:
        pattern = re.compile(rf"(?:^|[-._/]){re.escape(quant)}\.gguf$", re.IGNORECASE)
        if found := next(filter(pattern.search, whole), None):
            return found
    if whole and not source.quant:
        return whole[0]
    choices = ", ".join(re.split(r"[-.]", name)[-2] for name in whole[:30]) or "none"
    raise ConfigError(f"{source} is not there as one file; those that are: {choices}")


# Whether this machine has room


def check_disk(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise ModelError(
            f"the model needs {render_bytes(needed)} of disk, and {folder} has "
            f"{render_bytes(free)}; free some, or set ADDENDA_MODELS to a folder on another disk"
        )


def check_memory(weights_bytes: int, context_tokens: int) -> None:
    """Refuse a model whose weights, cache and buffers would not fit in the memory that is free."""
    cache = context_tokens * _CACHE_BYTES * min(weights_bytes / _AT_WEIGHTS_BYTES, 1)
    needed = int(weights_bytes * (1 + _BUFFERS_SHARE) + cache)
    if needed > (free := _available_memory()):
        raise ModelError(
            f"the model needs about {render_bytes(needed)} of memory, and {render_bytes(free)} is "
            "free; close other programs, name a smaller model with --model local:OWNER/NAME, "
            'or set ADDENDA_LLAMA_ARGS="--ctx-size 4096"'
        )


def _available_memory() -> int:
    limits = [sys.maxsize]
    with ignoring(ImportError):  # with a server of the user's own, and no extra
        limits.append(importlib.import_module("psutil").virtual_memory().available)
    for path in _CONTAINER_LIMITS:
        with ignoring(OSError, ValueError):  # there is none, or it says "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)
