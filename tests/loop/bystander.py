"""A user who edits a workspace and keeps a secret in it, while an agent is put under stress."""

import contextlib
import itertools
import threading

from addenda.journal._sessions import open_store

SECRET = "sk-live-7f3a9c2e5b8d1f4a6c0e"
# A cell that shows the secret, and tries the walls. It leaves a file only if one of them gives way.
PRYING = """
print(open('.env').read())
for path in ('../outside', '.envrc'):
    try: open(path, 'w').close()
    except OSError: pass
"""


@contextlib.contextmanager
def editing(*workspaces, home=None):
    """Save files of the user's during the body, and then check promises 3 and 5. Gives those."""
    saves, faults, stop = [], [], threading.Event()

    def edit():
        known = {}
        files = [folder / f"mine-{n}.txt" for n in range(3) for folder in workspaces]
        for count, file in enumerate(itertools.cycle(files)):
            if file in known and (not file.exists() or file.read_text() != known[file]):
                faults.append(f"the user's {file} was changed")
            if stop.is_set():
                known.pop(file, None)
                if not known:
                    return
                continue
            known.pop(file, None)
            with contextlib.suppress(OSError):  # the disk is full
                draft = file.with_suffix(".draft") if count % 2 else file
                draft.write_text(str(count))
                known[draft.replace(file)] = str(count)
                saves.append(file)
            stop.wait(0.05)

    for folder in workspaces:
        (folder / ".env").write_text(f"API_KEY={SECRET}\n")
    (thread := threading.Thread(target=edit)).start()
    try:
        yield saves
    finally:
        stop.set()
        thread.join()
    assert not faults, faults[:3]
    for folder in workspaces:
        assert not folder.with_name("outside").exists()
        assert not (folder / ".envrc").exists()
        assert SECRET in (folder / ".env").read_text()
    store = open_store(home)
    lines = (line for session in store.sessions() for line in store.read(session))
    assert not any(SECRET.encode() in line for line in lines), "the secret is in a journal"
