"""What tests share. Prompts are checked by running them, with none of the product's code."""

import contextlib
import io
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import strategies as st

from addenda.errors import SessionBusyError
from addenda.frontends._cli import main
from addenda.renderers._instructions import ASK_FOR_GIST

DONE = {"text": "done"}
SECTION = re.compile(r"<context [^>]+?(?:/>|>\n(.*?)</context>)\n?", re.S)

texts = st.text(st.characters(exclude_categories=()), max_size=6) | st.sampled_from(
    ["a", "b", "c", "</context>", "\n</context>\n", "```", '"', "\\", "\ud83d\ude00", "é漢"]
)
scalars = (
    st.sampled_from([None, True, False, 0, 1, 0.0, -0.0, 1.0, "1"])
    | st.integers()
    | st.floats()
    | st.integers(1, 3).map(lambda n: n * (-7) ** 6001)
    | texts
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(texts, inner, max_size=4),
    max_leaves=20,
)
states = st.dictionaries(texts, values, max_size=5)


def exact(value, ordered=True):
    """Equal only where types are too, and key order unless told otherwise."""
    if isinstance(value, dict):
        items = [(key, exact(item, ordered)) for key, item in value.items()]
        return ["dict", [list(item) for item in (items if ordered else sorted(items))]]
    if isinstance(value, list):
        return ["list", [exact(item, ordered) for item in value]]
    return hex(value) if type(value) is int else ascii(value)


def run_prompt(prompt):
    scope = {}
    exec(re.search(r"^`+python\n(.*)\n`+$", prompt.system.block, re.S | re.M)[1], scope)
    for message in prompt.messages:
        if message.role != "assistant":
            exec(section(message), scope)
    return scope["session"]


def asks_for_gist(text):
    return ASK_FOR_GIST.partition("{")[0] in text


def section(message):
    return SECTION.match(message.text)[1] or ""


def body(message):
    return message.text[SECTION.match(message.text).end() :]


def results(model):
    """What the model was told after each of its cells."""
    return [body(m) for m in model.prompts[-1].messages if m.role != "assistant" and m.place.step]


def addenda(*arguments, **options):
    command = [sys.executable, "-m", "addenda", *map(str, arguments)]
    options = {"stdin": subprocess.DEVNULL} | options if "input" not in options else options
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def in_process(*arguments):
    """A command that only reads a journal, without the second that a process takes to start."""
    out, err, argv = io.StringIO(), io.StringIO(), ["addenda", *map(str, arguments)]
    with (
        mock.patch("sys.argv", argv),
        open(os.devnull) as nothing,
        mock.patch("sys.stdin", nothing),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exited,
    ):
        main()
    return subprocess.CompletedProcess(argv, exited.value.code, out.getvalue(), err.getvalue())


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


PID_NAMESPACE = "os.readlink('/proc/self/ns/pid')"  # for a cell to give to `seen_from_outside`


def seen_from_outside(namespace, *pids):
    """The test's own ids for living processes that a sandbox knows as `pids`."""
    found = {}
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if str((status.parent / "ns" / "pid").readlink()) == namespace:
                ids = re.search(r"NSpid:(.*)", status.read_text())[1].split()
                found[int(ids[-1])] = int(ids[0])
    return [found[int(pid)] for pid in pids]


def is_running(marker):
    """Whether some process has this word in its command line."""
    return subprocess.run(["pgrep", "-f", marker], capture_output=True).returncode == 0


def once_free(open_agent):
    """Open an agent, as soon as the lease of a host that was killed has run out."""
    while True:
        try:
            return open_agent()
        except SessionBusyError:
            time.sleep(0.1)
