"""Where addenda keeps its state and the user's settings."""

import os
from pathlib import Path

import platformdirs


def state_folder(home: str | os.PathLike[str] | None = None) -> Path:
    chosen = home or os.environ.get("ADDENDA_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_state_path("addenda")


def config_folder(home: str | os.PathLike[str] | None = None) -> Path:
    chosen = home or os.environ.get("ADDENDA_HOME")
    return Path(chosen).expanduser() if chosen else platformdirs.user_config_path("addenda")
