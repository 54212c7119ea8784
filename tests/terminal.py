"""A command in a pseudo-terminal, and the screen that a terminal emulator draws from it."""

import contextlib
import os
import sys

import pexpect
import pyte

from tests.support import eventually


class Terminal:
    def __init__(self, *arguments, columns=80, rows=30, **environment):
        self.raw = b""
        self._screen = pyte.HistoryScreen(columns, rows, history=5000)
        self._stream = pyte.ByteStream(self._screen)
        self.process = pexpect.spawn(
            sys.executable,
            ["-m", "addenda", *map(str, arguments)],
            dimensions=(rows, columns),
            env={**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment},
        )
        self.process.delaybeforesend = None

    @property
    def lines(self):
        """With those that have scrolled away."""
        with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
            while True:
                self.raw += (data := self.process.read_nonblocking(65536, 0.01))
                self._stream.feed(data)
        columns = range(self._screen.columns)
        gone = ("".join(line[x].data for x in columns) for line in self._screen.history.top)
        return "\n".join(map(str.rstrip, [*gone, *self._screen.display])).rstrip().split("\n")

    @property
    def text(self):
        return "\n".join(self.lines)

    def wait_for(self, words, times=1):
        self.wait_until(lambda: self.text.count(words) >= times)

    def wait_until(self, condition):
        try:
            eventually(condition, 40)
        except AssertionError:
            raise AssertionError(f"the screen never showed it:\n{self.text}") from None

    def type(self, keys):
        self.process.send(keys)

    def enter(self, line, then, times=1):
        self.type(line + "\r")
        self.wait_for(then, times)

    def exit_status(self):
        self.wait_until(lambda: self.lines and not self.process.isalive())
        return self.process.exitstatus

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.close(force=True)
