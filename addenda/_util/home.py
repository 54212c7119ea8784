"""Where addenda keeps its own files. This is the one place that names the state folder's entries.

A number in a name is the version of what is stored there.
"""

import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs
from attrs import frozen

from addenda._util.files import PathLike
from addenda._util.log import ignoring
from addenda.errors import ConfigError

Home = PathLike | None  # in place of ADDENDA_HOME


@frozen
class StateFolder:
    """The folder that holds what addenda remembers on this machine.

    Only the folder store may look inside `sessions`, `blobs` and `owners`, since another store has
    none of them.
    """

    path: Path

    @property
    def sessions(self) -> Path:
        return self.path / "sessions"

    @property
    def blobs(self) -> Path:
        return self.path / "blobs.1"

    @property
    def owners(self) -> Path:
        """Has a folder for each owner, with `sessions` and `blobs` of its own."""
        return self.path / "owners.1"

    @property
    def scratch(self) -> Path:
        """For what is on its way to a store that is elsewhere."""
        return self.path / "scratch.1"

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
    return StateFolder((_chosen(home) or _usual(platformdirs.user_state_path)).absolute())


def config_folder(home: Home = None) -> Path:
    """The folder of the user's settings."""
    return _chosen(home) or _usual(platformdirs.user_config_path)


def users_home() -> Path:
    """The user's home folder. One that does not exist stands in if they have none."""
    return Path(home) if (home := os.path.expanduser("~")) != "~" else Path("/nonexistent")


def temp_folder() -> Path:
    try:
        return Path(tempfile.gettempdir())
    except FileNotFoundError:
        raise ConfigError("no temp folder can be written; set TMPDIR to one that can") from None


def _usual(place_for: Callable[[str], Path]) -> Path:
    """The usual place. A user with no home, as in many containers, gets one in the temp folder."""
    with ignoring(RuntimeError):
        place = place_for("addenda")
        nearest = next(folder for folder in (place, *place.parents) if os.path.exists(folder))
        if place.is_absolute() and (nearest != Path("/") or os.access("/", os.W_OK)):
            return place
    (folder := temp_folder() / f"addenda-user-{os.getuid()}").mkdir(0o700, exist_ok=True)
    if (status := folder.lstat()).st_uid != os.getuid() or status.st_mode != stat.S_IFDIR | 0o700:
        raise ConfigError(f"{folder} is not yours alone; set ADDENDA_HOME to a folder that is")
    return folder


def _chosen(home: Home) -> Path | None:
    chosen = home or os.environ.get("ADDENDA_HOME")
    return Path(chosen).expanduser() if chosen else None
