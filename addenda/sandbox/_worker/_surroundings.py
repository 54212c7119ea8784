"""Where cells stand: their working folder, and the well-known packages that they can import."""

import contextlib
import functools
import os
import sys

# By the name that is imported. Listing all that is installed would bury these in dependencies.
_NOTABLE = (
    *("pandas", "polars", "numpy", "scipy", "pyarrow", "duckdb", "openpyxl", "xlrd", "xarray"),
    *("matplotlib", "seaborn", "plotly", "sklearn", "statsmodels", "sympy", "networkx", "xgboost"),
    *("lightgbm", "torch", "jax", "tensorflow", "transformers", "spacy", "nltk", "geopandas"),
    *("PIL", "cv2", "skimage", "pypdf", "pdfplumber", "fitz", "docx", "pptx", "reportlab", "bs4"),
    *("lxml", "yaml", "requests", "sqlalchemy", "django", "flask", "fastapi", "pytest"),
)


def working_folder() -> str:
    """Empty if it has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def notable_packages() -> list[str]:
    """Found by their folders, so that nothing is imported."""
    present: set[str] = set()
    for folder in sys.path[1:]:  # the first is the workspace
        with contextlib.suppress(OSError, TypeError):
            present |= _notable_in(folder, os.stat(folder).st_mtime_ns)
    return [name for name in _NOTABLE if name in present]


@functools.lru_cache(64)
def _notable_in(folder: str, changed_at: int) -> frozenset[str]:
    return frozenset(os.listdir(folder)).intersection(_NOTABLE)
