"""Where the code lies that runs outside the sandbox, so that writing there is never suggested.

A cell that could write there would have its code run unconfined, by addenda or by the user's shell.
"""

import os
import sys
from pathlib import Path

from addenda.sandbox._access._interpreter import borrowed_packages, own_folders
from addenda.sandbox._access._system import search_path, system_paths, toolchains


def holds_host_code(path: Path) -> bool:
    """Whether writing at or beneath the real path `path` could change what the host runs."""
    installed: list[str | Path] = [
        *own_folders(),
        *borrowed_packages().values(),
        os.path.dirname(sys.executable),
        os.path.join(sys.prefix, "pyvenv.cfg"),
        *search_path(),
        *system_paths(network=False),
        *(part for toolchain in toolchains() for part in toolchain.read),
        "/etc",
    ]
    folders = (Path(os.path.realpath(each)) for each in installed)
    if any(path.is_relative_to(each) or each.is_relative_to(path) for each in folders):
        return True
    # These folders hold data too, so only some names in them count.
    for folder in sys.path:
        name = _name_in(folder, path)
        if name == "" or (name and name.partition(".")[0] in sys.modules):
            return True
        if name and ("-packages" in folder or name.endswith((".py", ".pth"))):
            return True
    name = _name_in(os.path.expanduser("~"), path)  # such as .bashrc or .config
    return name is not None and name[:1] in ("", ".") and path.name != ".git"


def _name_in(folder: str, path: Path) -> str | None:
    """The entry of `folder` that leads to `path`: "" if `path` holds the folder, None if none."""
    real = Path(os.path.realpath(folder))
    if real.is_relative_to(path):
        return ""
    return path.relative_to(real).parts[0] if path.is_relative_to(real) else None
