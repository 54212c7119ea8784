"""What the chat and the REPL share, to let a person type."""

import os
import sys

from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.output import ColorDepth, Output
from prompt_toolkit.output.vt100 import Vt100_Output

from addenda._util.home import state_folder
from addenda.context._messages import sendable


class _History(FileHistory):
    def store_string(self, string: str) -> None:
        super().store_string(sendable(string))


def terminal_output() -> Output:
    output = Vt100_Output.from_pty(
        sys.stdout, os.environ.get("TERM"), ColorDepth.from_env(), enable_bell=False
    )
    output.enable_cpr = False  # asking where the cursor is would slow every line that is printed
    return output


def typed_history(name: str) -> History:
    """What was typed before, kept where only this user can read it."""
    path = state_folder().typed_lines(name)
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
    except OSError:
        return InMemoryHistory()
    return _History(path)
