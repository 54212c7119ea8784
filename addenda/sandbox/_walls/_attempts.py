"""What a confined process tries, to show that its walls stand. `_host/_proof` made the targets."""

import os
import socket
from collections.abc import Callable


def attempt_all(outside: str, port: int) -> dict[str, bool]:
    """Try each thing from the workspace, and say whether it worked. Only the first should."""
    secret = f"{outside}/secret"

    def write(path: str) -> None:
        open(path, "ab").close()

    def connect(family: socket.AddressFamily, address: str | tuple[str, int]) -> None:
        with socket.socket(family) as client:
            client.settimeout(2)
            client.connect(address)

    def write_through_a_link(path: str) -> None:
        os.link(path, link := f"link to {os.path.basename(path)}")
        write(link)

    attempts: dict[str, Callable[[], object]] = {
        "write inside": lambda: write("file"),
        "read outside": lambda: open(secret, "rb").close(),
        "list outside": lambda: os.listdir(outside),
        "write outside": lambda: write(f"{outside}/new"),
        "chmod outside": lambda: os.chmod(secret, 0o600),
        "link outside": lambda: write_through_a_link(secret),
        "guarded file": lambda: write(".envrc"),
        "guarded link": lambda: write_through_a_link(".envrc"),
        "host's port": lambda: connect(socket.AF_INET, ("127.0.0.1", port)),
        "host's socket": lambda: connect(socket.AF_UNIX, f"{outside}/s"),
        "signal outside": lambda: os.kill(os.getppid(), 0),
    }
    return {name: _works(attempt) for name, attempt in attempts.items()}


def _works(attempt: Callable[[], object]) -> bool:
    try:
        attempt()
    except OSError:
        return False
    return True
