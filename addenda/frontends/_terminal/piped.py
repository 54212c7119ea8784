"""Reading the text that is piped to a command."""

import io
import select
import sys
from collections.abc import Iterator

from addenda._util.text import MAX_FILE_BYTES, decode_text, is_binary, open_text
from addenda.errors import ConfigError


def piped_text(*, needed: bool) -> str:
    """All of stdin, up to its end. Unless it is `needed`, a terminal is not read."""
    if sys.stdin is None or (sys.stdin.isatty() and not needed):
        return ""
    if not sys.stdin.isatty() and not select.select([sys.stdin], [], [], 0)[0]:
        print("addenda: reading stdin until it is closed", file=sys.stderr)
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
