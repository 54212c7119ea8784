"""Where addenda keeps its own files. This is the one place that names the state folder's entries.

A number in a name is the version of what is stored there.
"""

import os
from pathlib import Path

import platformdirs
from attrs import frozen

from addenda._util.files import PathLike

Home = PathLike | None  # in place of ADDENDA_HOME


@frozen
class StateFolder:
    """The folder that holds what addenda remembers on this machine.

    Only the folder store may look inside `sessions` and `blobs`, since another store has neither.
    """

    path: Path

    @property
    def sessions(self) -> Path:
        return self.path / "sessions"

    @property
    def blobs(self) -> Path:
        return self.path / "blobs.1"

    @property
    def supervised_runs(self) -> Path:
        return self.path / "supervised"

    @property
    def trusted_projects(self) -> Path:
        return self.path / "trusted.1"

    @property
    def answers(self) -> Path:
        return self.path / "answers.1"

    @property
    def mcp_tokens(self) -> Path:
        return self.path / "mcp-tokens"

    @property
    def model_lists(self) -> Path:
        return self.path / "cache"

    @property
    def bytecode(self) -> Path:
        return self.path / "bytecode.1"

    def typed_lines(self, program: str) -> Path:
        """The file of what a person has typed into the chat, or into the REPL."""
        return self.path / f"{program}-history.1"


def state_folder(home: Home = None) -> StateFolder:
    """The state folder at `home`, else at ADDENDA_HOME, else where this system keeps such files."""
    return StateFolder((_chosen(home) or platformdirs.user_state_path("addenda")).absolute())


def config_folder(home: Home = None) -> Path:
    """The folder of the user's settings."""
    return _chosen(home) or platformdirs.user_config_path("addenda")


def _chosen(home: Home) -> Path | None:
    chosen = home or os.environ.get("ADDENDA_HOME")
    return Path(chosen).expanduser() if chosen else None
