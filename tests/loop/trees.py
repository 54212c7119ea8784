"""Folders for tests. `snapshot` reads one with none of the product's code."""

import os
import stat

from addenda import lab


def snapshot(root, leave_out=()):
    found = {}
    for parent, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in leave_out]
        for name in (*folders, *files):
            status = os.lstat(path := os.path.join(parent, name))
            if stat.S_ISLNK(status.st_mode):
                state = "link", os.readlink(path)
            elif stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:
                    state = status.st_mode, file.read()
            else:
                state = (status.st_mode,)
            found[os.path.relpath(path, root)] = state
    return found


def fill(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def recorded(agent):
    """The paths whose contents the session has kept."""
    agent.close()
    history = lab.load(agent.journal_path)
    history.fork(files=(folder := agent.workspace.with_name("recorded")))
    return sorted(snapshot(folder))
