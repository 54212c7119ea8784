"""The first code of a fork server or a worker, run by path in an interpreter without addenda.

    python _boot.py ROLE NAME=FOLDER...

ROLE is "worker" or "helper", or for a fork server the namespaces that its wardens are to have.
It loads addenda's own copies of a few pure-Python packages from those folders, and nothing else
from addenda's environment.
"""

import importlib.util
import sys
import types
import typing
from importlib.machinery import ModuleSpec


class _Borrowed:
    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        folder = self._folders.get(name)
        return (
            importlib.util.spec_from_file_location(name, f"{folder}/__init__.py")
            if folder
            else None
        )


def _boot(role: str, *packages: str) -> None:
    folders = dict(package.split("=", 1) for package in packages)
    finder = _Borrowed(folders)
    # A .pth file may have imported the environment's own versions.
    theirs = {n: sys.modules.pop(n) for n in list(sys.modules) if n.partition(".")[0] in folders}
    sys.meta_path.insert(0, finder)
    # Each of these packages gets an empty stand-in, since its __init__ loads what the host needs.
    for name in ("context", "renderers", "sandbox"):
        package = sys.modules[f"addenda.{name}"] = types.ModuleType(f"addenda.{name}")
        package.__path__ = [f"{folders['addenda']}/{name}"]

    from addenda.sandbox._walls import _server
    from addenda.sandbox._worker import _helper, _main

    sys.meta_path.remove(finder)
    ours = [name for name in sys.modules if name.partition(".")[0] in folders]

    def work(job: str) -> None:
        if job == "warm-up":
            return _main.warm_up()
        if job == "helper":
            return _helper.serve()
        # Cells get their own environment's attrs, or addenda, if they import one.
        hidden = {name: sys.modules.pop(name) for name in ours}
        sys.modules.update(theirs)
        return _main.serve(hidden)

    if role in ("worker", "helper"):
        work(role)
    else:
        _main.warm_up()
        _server.serve(work, typing.cast(typing.Any, role))


if __name__ == "__main__":
    _boot(*sys.argv[1:])
