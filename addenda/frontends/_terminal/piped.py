"""What is piped to a command."""

import io
import os
import select
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from addenda._util.log import ignoring
from addenda._util.text import MAX_FILE_BYTES, decode_text, is_binary, open_text
from addenda.errors import ConfigError

_PATIENCE = 2  # seconds, for a pipe that may never be written to


def piped_text(*, needed: bool) -> str:
    """All of stdin. Unless it is `needed`, a terminal or a pipe left open is not read."""
    if sys.stdin is None or not (needed or _has_input()):
        return ""
    data = sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"the piped input is larger than {MAX_FILE_BYTES >> 20} MB")
    if is_binary(data):
        raise ConfigError("the piped input is not text")
    return decode_text(data).strip("\n")


def input_lines() -> Iterator[str]:
    """The lines of stdin, each as soon as it has come."""
    if sys.stdin is None or not isinstance(stream := sys.stdin.buffer, io.BufferedReader):
        return
    text = open_text(stream, stream.peek(4096))
    while line := text.readline(MAX_FILE_BYTES + 1):
        if len(line) > MAX_FILE_BYTES:
            raise ConfigError(f"a line of the input is longer than {MAX_FILE_BYTES >> 20} MB")
        yield line.removesuffix("\n")


def _has_input() -> bool:
    status = os.fstat(0)
    if stat.S_ISCHR(status.st_mode):
        return False
    if select.select([0], [], [], _PATIENCE)[0]:
        return True
    if stat.S_ISFIFO(status.st_mode) and not _parent_holds(status):
        return True  # a shell's pipeline, whose other command may take its time
    print("addenda: stdin is open and silent, so it is not read", file=sys.stderr)
    return False


def _parent_holds(pipe: os.stat_result) -> bool:
    """Where there is no /proc to tell, it is taken to: a wait might never end."""
    if not os.access(descriptors := Path(f"/proc/{os.getppid()}/fd"), os.R_OK):
        return True
    for path in descriptors.glob("*"):
        with ignoring(OSError):
            if os.path.samestat(path.stat(), pipe):
                return True
    return False
