"""What cells import, and what they could.

The worker watches imports to adapt a module as it loads, to find cached bytecode, and to notice a
module that is stale. It also tells the host the cells' surroundings: their working folder, and the
well-known packages that they can import.
"""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

_MOST_MISSING = 5000

# Well-known packages, by the names that are imported. A list of all that is installed would bury
# these in dependencies.
_NOTABLE = (
    *("pandas", "polars", "numpy", "scipy", "pyarrow", "duckdb", "openpyxl", "xlrd", "xarray"),
    *("matplotlib", "seaborn", "plotly", "sklearn", "statsmodels", "sympy", "networkx", "xgboost"),
    *("lightgbm", "torch", "jax", "tensorflow", "transformers", "spacy", "nltk", "geopandas"),
    *("PIL", "cv2", "skimage", "pypdf", "pdfplumber", "fitz", "docx", "pptx", "reportlab", "bs4"),
    *("lxml", "yaml", "requests", "sqlalchemy", "django", "flask", "fastapi", "pytest"),
)


def after_import(name: str, adapt: Callable[[Any], object]) -> None:
    """Call `adapt` with the module `name` when it is imported, without importing it now."""
    sys.meta_path.insert(0, _Adapter(name, adapt))


class _Adapter:
    def __init__(self, name: str, adapt: Callable[[Any], object]) -> None:
        self._name, self._adapt = name, adapt

    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == self._name else None
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        run = loader.exec_module

        def run_and_adapt(module: Any) -> None:
            del loader.exec_module  # so that the loader is as ever, and can be pickled
            run(module)
            with contextlib.suppress(Exception):  # another version, or a file of that name
                self._adapt(module)

        loader.exec_module = run_and_adapt
        return spec


class Bytecode:
    """Finds compiled modules in the host's cache, for installed packages that came without them.

    The worker cannot write there, or one session could leave code for the next. It only reports
    what was missing.
    """

    def __init__(self, cache: str | None) -> None:
        self._missing: list[str] = []
        if not cache:
            return
        machinery: Any = importlib.import_module("importlib._bootstrap_external")
        beside = machinery.cache_from_source

        def cache_from_source(source: str, *arguments: Any, **keywords: Any) -> str:
            usual: str = beside(source, *arguments, **keywords)
            is_import = sys._getframe(1).f_code.co_name == "get_code"
            if not is_import or "-packages/" not in usual or os.path.exists(usual):
                return usual
            with contextlib.suppress(OSError):
                if os.stat(cache + usual).st_mtime >= os.stat(source).st_ctime:
                    return cache + usual
            self._missing.append(source)
            return usual

        machinery.cache_from_source = cache_from_source

    def take_missing(self) -> list[str]:
        missing, self._missing = self._missing, []
        return missing[:_MOST_MISSING]


class StaleModules:
    """Modules of the workspace that were edited after their import.

    Python goes on running the old code, so a fix would look as if it had not worked.
    """

    def __init__(self, workspace: str) -> None:
        self._workspace = os.path.join(workspace, "")
        self._module_count = len(sys.modules)
        self._loaded: dict[str, tuple[object, str, int]] = {}  # its spec, file and time, by name

    def notices(self) -> list[str]:
        """A notice for each module that was edited since the last call."""
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self._take_in_new()
        notices = []
        for name, (spec, file, changed_at) in self._loaded.items():
            now = _spec_of(name), file, _changed_at(file)
            if now[0] is spec and now[2] != changed_at:  # a reload makes a new spec
                notices.append(
                    f"{file.removeprefix(self._workspace)} has changed since it was imported; "
                    f"shell runs the new code, and cells do after importlib.reload({name})"
                )
            self._loaded[name] = now
        return notices[:5]

    def _take_in_new(self) -> None:
        for name in sys.modules.keys() - self._loaded.keys():
            spec = _spec_of(name)
            file = spec.origin if isinstance(spec, ModuleSpec) else None
            if file and file.startswith(self._workspace) and "-packages/" not in file:
                self._loaded[name] = spec, file, _changed_at(file)


def _spec_of(name: str) -> object:
    try:
        return object.__getattribute__(sys.modules[name], "__spec__")  # a lazy one stays unloaded
    except (KeyError, AttributeError):
        return None


def _changed_at(file: str) -> int:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return 0


# The cells' surroundings


def working_folder() -> str:
    """The cells' working folder, or an empty string if it has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def notable_packages() -> list[str]:
    """The well-known packages that are installed, found by their folders without importing any."""
    present: set[str] = set()
    for folder in sys.path[1:]:  # the first is the workspace
        with contextlib.suppress(OSError, TypeError):
            present |= _notable_in(folder, os.stat(folder).st_mtime_ns)
    return [name for name in _NOTABLE if name in present]


@functools.lru_cache(64)
def _notable_in(folder: str, changed_at: int) -> frozenset[str]:
    return frozenset(os.listdir(folder)).intersection(_NOTABLE)
