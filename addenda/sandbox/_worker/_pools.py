"""Process pools that start a new interpreter, with functions that cells defined.

Such a child gets a script's functions by running the script again. Cells have no script, so their
functions and classes are sent along, by value, with the globals that they use.
"""

import contextlib
import sys
import types
from typing import Any

import cloudpickle

from addenda.sandbox._worker._imports import after_import
from addenda.sandbox._worker._saving._pickling import our_modules

_IN_THE_CHILD = """
import importlib.util, pickle, sys
sys.path[:] = path
if importlib.util.find_spec("cloudpickle") is None:
    spec = importlib.util.spec_from_file_location("cloudpickle", package)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
vars(sys.modules["__main__"]).update(pickle.loads(definitions))
"""


def share_definitions() -> None:
    after_import("multiprocessing.spawn", _send_with_preparation)


def _send_with_preparation(spawn: Any) -> None:
    usual = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: usual(name) | {"definitions": _Definitions()}


class _Definitions:
    """Unpickling this puts the cells' definitions in `__main__`."""

    def __reduce__(self) -> tuple[Any, ...]:
        defined = {}
        with our_modules():
            for name, value in list(vars(sys.modules["__main__"]).items()):
                if isinstance(value, type | types.FunctionType) and value.__module__ == "__main__":
                    with contextlib.suppress(Exception):  # it uses a global that cannot be sent
                        cloudpickle.Pickler(_Nowhere()).dump(value)
                        defined[name] = value
            definitions = cloudpickle.dumps(defined)
        scope = {
            "path": list(sys.path),
            "package": cloudpickle.__file__,
            "definitions": definitions,
        }
        return exec, (_IN_THE_CHILD, scope)


class _Nowhere:
    def write(self, data: bytes) -> None:
        """Only whether pickling works is wanted."""
